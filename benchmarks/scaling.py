"""Ten times the input in our own code, on an engine that costs nothing.

python -m benchmarks.scaling
"""

import itertools
import time

import numpy as np
from langchain_core.messages import AIMessage, HumanMessage

from tests.support.calls import WEATHER, tool
from tests.support.scripted import scripted_chat
from tests.support.templates import THINKER

WORDS = " ".join(f"word{n}" for n in range(5000))
_fresh = itertools.count()


def chat_writing(reply, **options):
    chat = scripted_chat(THINKER, reply, max_tokens=None, **options)
    chat.script.logits = lambda _: np.zeros(chat.script.vocabulary_size, np.float32)
    return chat


def reply(scale):
    chat = chat_writing(WORDS[: 500 * scale], stop=["word99999", "\n\n"], stop_on_repetition=True)
    return lambda: list(chat.bind_tools([WEATHER]).stream("Hi"))


def call(scale):
    chat = chat_writing(
        f'<call>{{"name": "get_weather", "arguments": {{"city": "{WORDS[: 500 * scale]}"}}}}</call>'
    )
    return lambda: list(chat.bind_tools([WEATHER]).stream("Hi"))


def history(scale):
    messages = [kind(WORDS[:100]) for _ in range(10 * scale) for kind in (AIMessage, HumanMessage)]
    chat = chat_writing("ok")
    return lambda: chat.invoke(messages)


def tools(scale):
    chat = chat_writing("ok")

    def run():
        name = next(_fresh)  # So that no schema or grammar is cached.
        chat.bind_tools(
            [
                tool(f"t{name}_{n}", **{f"a{name}_{n}": {"type": "string"}})
                for n in range(10 * scale)
            ]
        ).invoke("Hi")

    return run


def cpu_seconds(run):
    def once():
        start = time.process_time()
        run()
        return time.process_time() - start

    return min(once() for _ in range(5))


def main():
    print("| Input | Usual | Ten times | Ratio |\n|---|---|---|---|")
    for make in (reply, call, history, tools):
        usual, tenfold = (cpu_seconds(make(scale)) * 1000 for scale in (1, 10))
        print(f"| {make.__name__} | {usual:.0f} ms | {tenfold:.0f} ms | {tenfold / usual:.1f} |")
    chat, huge = chat_writing("ok"), "x" * 100_000_000
    refusal = cpu_seconds(lambda: chat.batch([huge], return_exceptions=True))
    print(f"A prompt of 100 MB is refused in {refusal * 1000:.0f} ms.")


if __name__ == "__main__":
    main()
