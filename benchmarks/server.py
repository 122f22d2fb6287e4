"""`batch` through `localllm serve`, against in process: python -m benchmarks.server"""

import argparse
import statistics
import time

import psutil
from langchain_openai import ChatOpenAI

from benchmarks.batching import PROMPTS
from langchain_localllm import load_chat_model
from tests.support.models import MEDIUM, gguf
from tests.support.serving import serve_command


def measure(chat, processes):
    """Return the seconds of one batch: on the clock, and of CPU time in all `processes`."""

    def now():
        return time.perf_counter(), sum(sum(one.cpu_times()[:2]) for one in processes)

    before = now()
    # ChatOpenAI would otherwise send only as many requests at once as this machine has cores.
    chat.batch(PROMPTS, {"max_concurrency": len(PROMPTS)})
    return [end - start for start, end in zip(before, now(), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help=f"default: {MEDIUM} as a GGUF")
    parser.add_argument("--tokens", type=int, default=48, help="in each reply")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model = args.model or gguf(MEDIUM)
    # Nothing stays cached, so neither side gains from a round before. All replies are equally long.
    options = {
        "temperature": 0,
        "max_tokens": args.tokens,
        "ignore_eos": 1,
        "prefix_cache_bytes": 0,
    }
    with (
        serve_command(model, *(f"{name}={value}" for name, value in options.items())) as server,
        load_chat_model(model, **options) as own,
    ):
        hosted = ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", model="any")
        processes, rounds = [psutil.Process(), psutil.Process(server.pid)], []
        for chat in (own, hosted):
            chat.batch(PROMPTS[:2], max_tokens=2)
        for index in range(args.rounds):
            order = (own, hosted) if index % 2 else (hosted, own)
            times = {id(chat): measure(chat, processes) for chat in order}
            rounds.append((times[id(own)], times[id(hosted)]))
    print("| Time | In process | Through the server | Ratio |\n|---|---|---|---|")
    for at, label in enumerate(("Clock", "CPU")):
        direct, served = ([pair[side][at] for pair in rounds] for side in (0, 1))
        ratios = [b / a for a, b in zip(direct, served, strict=True)]
        seconds = " | ".join(f"{statistics.median(side):.1f} s" for side in (direct, served))
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {label} | {seconds} | {spread} |")


if __name__ == "__main__":
    main()
