"""Times the workloads on ours and on its peers, one side at a time: make bench"""

import argparse
import random
import statistics
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks import ollama_server, prompts, report, sides
from benchmarks.isolation import isolated
from benchmarks.rounds import agree, in_turn
from benchmarks.workloads import GENERAL, OPEN_ENDED, WITH_NATIVE_TOOLS, WORKLOADS, start_round
from tests.support.models import MEDIUM, NATIVE_TOOLS, SMALL, gguf

OURS = sides.Setting("ours", "defaults", sides.ours, ())


class Timing(NamedTuple):
    seconds: float
    characters: int


def compare(find_model, settings, workloads, args):
    """Time these workloads on one model, and save each one's rows as soon as it ends."""
    names = [name for name in args.workloads if name in workloads]
    settings = [s for s in settings if s.peer in args.peers and set(names) & set(s.workloads)]
    if not settings:
        return
    model = find_model()
    with ExitStack() as stack:
        opened = cache(lambda side: stack.enter_context(isolated(side, model, args.device)))
        for prompt_set in args.prompts:
            for name in names:
                tried = [s for s in settings if name in s.workloads and can_run(s, name, model)]
                found = rounds_of(name, prompt_set, tried, opened, args)
                rows = [summary(name, setting, pairs) for setting, pairs in found]
                report.add(args.out, "comparison", rows, prompt_set, model)


def can_run(setting, name, model):
    if setting.peer == "Ollama" and name == "tool calls" and not ollama_server.takes_tools(model):
        print(f"Ollama is left out of {name}: it needs a Go template for this model's tools.")
        return False
    return True


def rounds_of(name, prompt_set, tried, opened, args):
    """Return each peer's fastest setting in the first round, with its timings beside ours."""
    found = {}
    numbers = random.Random(f"{prompt_set} {name}").sample(range(1000, 10000), args.rounds)
    for number, digits in enumerate(numbers):
        if not tried:
            break
        timings = {
            setting: timed(name, prompt_set, f"{digits}.", setting, opened(setting.side))
            for setting in in_turn([OURS, *tried], number)
        }
        tried = fastest_of_each_peer([setting for setting in tried if timings[setting]], timings)
        for setting in tried:
            found.setdefault(setting, []).append((timings[setting], timings[OURS]))
        if not args.all_rounds:
            tried = [setting for setting in tried if not agree(ratios(name, found[setting]))]
    return found.items()


def fastest_of_each_peer(settings, timings):
    return [
        min((s for s in settings if s.peer == peer), key=lambda s: timings[s].seconds)
        for peer in dict.fromkeys(setting.peer for setting in settings)
    ]


def timed(name, prompt_set, fresh, setting, side):
    """Return one side's timing of one round, or None if its server failed."""
    texts = prompts.load(prompt_set)
    seconds, replies = side(start_round, name, texts, fresh)
    if seconds:
        seconds, replies = side(WORKLOADS[name], texts, fresh)
    timing = seconds and Timing(seconds, sum(map(len, replies)))
    outcome = f"{seconds:.2f} s, {timing.characters} characters" if timing else replies[0]
    print(f"{name}, {prompt_set}, {setting.peer}, {setting.name}: {outcome}", flush=True)
    return timing


def ratios(name, pairs):
    """Return their time over ours in each round. Text that only they wrote is not counted."""

    def counted_share(theirs, ours):
        wrote_more = name in OPEN_ENDED and theirs.characters > ours.characters
        return ours.characters / theirs.characters if wrote_more else 1

    return [theirs.seconds * counted_share(theirs, ours) / ours.seconds for theirs, ours in pairs]


def summary(name, setting, pairs):
    theirs, ours = zip(*pairs, strict=True)
    return {
        "peer": setting.peer,
        "workload": name,
        "setting": setting.name,
        "ratios": [round(ratio, 3) for ratio in ratios(name, pairs)],
        "their_seconds": round(statistics.median(t.seconds for t in theirs), 2),
        "our_seconds": round(statistics.median(t.seconds for t in ours), 2),
        "text": round(sum(t.characters for t in theirs) / sum(t.characters for t in ours), 3),
    }


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, help=f"default: {MEDIUM} and {NATIVE_TOOLS}")
    parser.add_argument("--checkpoint", default=SMALL, help=f"default: {SMALL}")
    parser.add_argument(
        "--device", choices=["auto", "cpu"], default="auto", help="auto takes a GPU"
    )
    parser.add_argument("--peers", nargs="+", choices=sides.PEERS, default=list(sides.PEERS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--prompts", nargs="+", choices=prompts.NAMES, default=["first"])
    parser.add_argument("--rounds", type=int, default=5, help="at most; default: 5")
    parser.add_argument("--all-rounds", action="store_true", help="go on after three rounds agree")
    parser.add_argument(
        "--out", type=Path, default=report.DOCS, help="for speed.json and speed.svg"
    )
    return parser.parse_args()


def main():
    args = parse_arguments()
    if "Ollama" in args.peers and not ollama_server.binary():
        print(ollama_server.MISSING)
        args.peers = [peer for peer in args.peers if peer != "Ollama"]
    compare(lambda: args.gguf or gguf(MEDIUM), sides.ON_LLAMA_CPP, GENERAL, args)
    compare(lambda: args.gguf or gguf(NATIVE_TOOLS), sides.ON_LLAMA_CPP, WITH_NATIVE_TOOLS, args)
    compare(lambda: args.checkpoint, sides.ON_TRANSFORMERS, GENERAL, args)
    report.finish(args.out)


if __name__ == "__main__":
    main()
