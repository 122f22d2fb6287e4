"""The work of scoring grows with the number of options, and not with its square."""

from langchain_core.decisions import Choice

from langchain_localllm import DecisionModel
from tests.support.scripted import scripted_chat


def work_for(count):
    """The characters that are tokenized and the tokens that are run for a choice of `count`."""
    chat, lengths = scripted_chat("chatml", "no"), []
    tokenize = chat.script.vocabulary._tokenize
    chat.script.vocabulary._tokenize = lambda text: lengths.append(len(text)) or tokenize(text)
    question = Choice(instructions="Which?", criteria={f"{n:02}": None for n in range(count)})
    DecisionModel(chat).invoke({"state": "Hi", "questions": {"q": question}})
    return sum(lengths), chat.script.tokens_run


def test_ten_times_the_options_take_at_most_ten_times_the_tokens():
    assert all(many <= 10 * few for few, many in zip(work_for(5), work_for(50), strict=True))
