"""A short question beside another caller's long prompt: python -m benchmarks.fairness"""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.batching import seconds
from langchain_localllm import ChatHuggingFace, ChatLlamaCpp
from tests.support.models import SMALL, gguf

ROUNDS = 5
LONG_TOKENS, SHORT_REPLY = 2000, 4


def one_round(chat, number):
    """The question arrives at a random moment in the first half of the long prefill."""

    def long(mark):
        return seconds(lambda: chat.invoke(f"{number}{mark}" + " word" * LONG_TOKENS, max_tokens=1))

    def short(mark):
        question = f"{mark}{number}: Is fire hot?"
        return seconds(lambda: chat.invoke(question, max_tokens=SHORT_REPLY, ignore_eos=True))

    long_alone, short_alone = long("a"), short("A")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(long, "b")
        time.sleep(random.Random(number).uniform(0.05, 0.5) * long_alone)
        return short("B") / long_alone, running.result() / (long_alone + short_alone)


def main():
    print("| Engine | The question / the long prompt | Both together / one after the other |")
    print("|---|---|---|")
    for cls, model in ((ChatLlamaCpp, gguf(SMALL)), (ChatHuggingFace, SMALL)):
        with cls(model=model, temperature=0) as chat:
            chat.invoke("Hello", max_tokens=1)
            columns = zip(*(one_round(chat, number) for number in range(ROUNDS)), strict=True)
            cells = [f"{statistics.median(c):.3f} ({min(c):.3f} to {max(c):.3f})" for c in columns]
            print(f"| {chat.provider} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
