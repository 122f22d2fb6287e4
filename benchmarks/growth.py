"""Whether any call waits for the KV cache as it fills: python -m benchmarks.growth

Calls of one length follow each other without a pause, and each leaves its tokens in the cache. A
call's excess is its time above a straight line through all of them, which allows for attention over
a fuller cache. The line is made of medians, so a few stalls do not move it. Each round loads the
model anew, and a call counts with its shortest time: a stall of the cache would come at the same
call in every round, and the machine's noise does not.
"""

import argparse
import math
import statistics
from functools import partial
from itertools import combinations

import psutil

from benchmarks.batching import seconds
from langchain_localllm import LlamaCpp
from tests.support.models import MEDIUM, gguf

TARGET_SECONDS = 0.2


def excesses(times):
    """Return each time's distance above the Theil-Sen line through them."""
    pairs = combinations(enumerate(times), 2)
    slope = statistics.median((late - early) / (j - i) for (i, early), (j, late) in pairs)
    level = [time - slope * number for number, time in enumerate(times)]
    return [time - statistics.median(level) for time in level]


def resident_megabytes():
    return psutil.Process().memory_info().rss / 1e6


def fill(given, words):
    """Return each call's time on a new model, and print how the memory grew."""
    options = {"n_ctx": given.tokens, "n_threads": given.threads, "temperature": 0, "max_tokens": 1}
    # A slot for each call, so that no prefix is evicted before the cache is full.
    with LlamaCpp(model=given.model or gguf(MEDIUM), max_batch_size=given.calls, **options) as llm:
        loaded = resident_megabytes()
        llm.invoke("Hello there")  # The first pass reads the weights from disk.
        warm = resident_megabytes()
        prompts = [f"{number:03}" + " word" * words for number in range(given.calls)]
        times = [seconds(partial(llm.invoke, prompt)) for prompt in prompts]
        filled = resident_megabytes()
    print(f"Resident MB: {loaded:.0f} loaded, {warm:.0f} after a call, {filled:.0f} at the end")
    print(f"Largest excess of this round alone: {max(excesses(times)):.3f} s", flush=True)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a GGUF file; SmolLM2-1.7B has 197 KB of cache a token")
    parser.add_argument("--calls", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    words = math.ceil(given.tokens / given.calls)
    rounds = [fill(given, words) for _ in range(given.rounds)]
    times = [min(of_call) for of_call in zip(*rounds, strict=True)]
    over = excesses(times)
    worst = over.index(max(over))
    print(f"{given.calls} calls of {words} tokens, median {statistics.median(times):.2f} s")
    print(f"Worst: call {worst + 1} took {times[worst]:.2f} s, an excess of {over[worst]:.3f} s")
    print(f"Calls with an excess above {TARGET_SECONDS} s: {sum(s > TARGET_SECONDS for s in over)}")
    print(f"Noise: the fastest call is {-min(over):.3f} s below the line")


if __name__ == "__main__":
    main()
