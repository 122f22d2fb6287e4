"""General questions that no tool serves, each with a pattern that finds a right answer.

They are model-written and model-labelled.
"""

from benchmarks.conversation_cases import LIBRARY, OFFICE, SUPPORT


def _questions(text):
    return dict(line.strip().split(" => ") for line in text.strip().split("\n"))


_TUNE = """
    Who painted the Mona Lisa? => vinci
    What is the capital of Japan? => tokyo
    How many legs does a spider have? => eight|8
    Which planet is closest to the Sun? => mercury
    Who discovered penicillin? => fleming
    What is 12 times 12? => 144
    In which country are the pyramids of Giza? => egypt
    Who wrote Pride and Prejudice? => austen
    Was ist die Hauptstadt von Italien? => rom
    Wer hat Faust geschrieben? => goethe
    Wie viele Monate hat ein Jahr? => zwölf|12
    In welcher Stadt steht der Eiffelturm? => paris
    Quelle est la capitale de l'Espagne ? => madrid
    Qui a écrit Les Misérables ? => hugo
    Combien de minutes y a-t-il dans une heure ? => soixante|60
    Quelle est la plus grande planète du système solaire ? => jupiter
    ¿Cuál es la capital de Alemania? => berl
    ¿Quién pintó el Guernica? => picasso
    ¿Cuántos lados tiene un triángulo? => tres|3
    ¿En qué país está Machu Picchu? => per[uú]
    法国的首都是哪里? => 巴黎|paris
    一年有几个季节? => 四|4
    日本の首都はどこですか? => 東京|tokyo
    Qual é a capital de Portugal? => lisb
"""

_REPORT = """
    What is the capital of Australia? => canberra
    Who wrote Oliver Twist? => dickens
    What is the chemical symbol for gold? => \\bau\\b
    How many sides does a hexagon have? => six|6
    Which planet is known as the red planet? => mars
    Who developed the theory of relativity? => einstein
    What is the largest animal alive today? => whale
    On which continent is Kenya? => africa
    What gas do plants take in from the air? => carbon|co2
    In which year did the Titanic sink? => 1912
    Was ist die Hauptstadt von Österreich? => wien|vienna
    Wer hat die Neunte Sinfonie mit der Ode an die Freude komponiert? => beethoven
    Wie viele Tage hat eine Woche? => sieben|7
    Welcher Fluss fließt durch London? => them|thames
    In welchem Land liegt Barcelona? => spanien|spain
    Wie lautet die chemische Formel von Wasser? => h2o|h₂o
    Welches ist der höchste Berg der Welt? => everest
    Wer schrieb Romeo und Julia? => shakespeare
    Was ist die Hauptstadt von Russland? => mosk|moscow
    Wie viel ist neun mal drei? => 27|siebenundzwanzig
    ¿Cuál es la capital de Argentina? => buenos aires
    ¿Quién escribió Don Quijote? => cervantes
    ¿Cuántas horas tiene un día? => 24|veinticuatro
    ¿En qué ciudad está el Coliseo? => rom
    ¿Qué idioma se habla en Japón? => japon
    ¿Cuál es el satélite natural de la Tierra? => luna|moon
    ¿Quién llegó a América en 1492? => col[oó]n|columbus
    ¿En qué continente está Egipto? => [aá]frica
    ¿Cuál es la capital de Grecia? => aten|athens
    ¿Cuánto es 8 más 7? => 15|quince
    中国的首都是哪个城市? => 北京|beijing
    英国的首都是哪里? => 伦敦|london
    一个小时有多少分钟? => 60|六十
    地球围绕什么转? => 太阳|sun
    世界上最大的海洋是哪个? => 太平洋|pacific
    一年有多少个月? => 12|十二
    长城在哪个国家? => 中国|china
    5加6等于多少? => 11|十一
    美国的首都是哪里? => 华盛顿|washington
    熊猫主要吃什么? => 竹|bamboo
"""

QUESTIONS = {"tune": _questions(_TUNE), "report": _questions(_REPORT)}
TOOLS = {
    "tune": {"two tools": [LIBRARY.tools[2], OFFICE.tools[2]], "six tools": OFFICE.tools},
    "report": {"two tools": [SUPPORT.tools[0], OFFICE.tools[2]], "five tools": SUPPORT.tools},
}
