"""How much faster `batch` is than a loop over the same prompts: python -m benchmarks.batching"""

import argparse
import statistics
import time

from langchain_localllm import load_chat_model
from tests.support.models import MEDIUM, gguf

TOPICS = [
    *("tides", "volcanoes", "honey bees", "glaciers", "jazz", "chess", "bread", "comets"),
    *("bridges", "deserts", "vaccines", "paper", "whales", "clocks", "rainbows", "salt"),
]
PROMPTS = [f"Tell me about {topic}." for topic in TOPICS]


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def measure(model, tokens, rounds):
    # Nothing stays cached, so neither side gains from the other. All replies are equally long.
    options = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "prefix_cache_bytes": 0}
    with load_chat_model(model, **options) as chat:
        chat.batch(PROMPTS[:2], max_tokens=2)
        times = [
            (
                seconds(lambda: [chat.invoke(p) for p in PROMPTS]),
                seconds(lambda: chat.batch(PROMPTS)),
            )
            for _ in range(rounds)
        ]
        loop, batch = (statistics.median(side) for side in zip(*times, strict=True))
        print(
            f"| {chat.provider} | {loop:.1f} s | {batch:.1f} s | {loop / batch:.1f} |", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"default: {MEDIUM} on each engine")
    parser.add_argument("--tokens", type=int, default=48, help="in each reply")
    parser.add_argument("--rounds", type=int, default=1, help="the median is reported")
    args = parser.parse_args()
    print("| Engine | Loop | `batch` | Ratio |\n|---|---|---|---|")
    for model in args.models or [gguf(MEDIUM), MEDIUM]:
        measure(model, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
