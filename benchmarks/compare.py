"""Times the workloads on ours and on its peers, one side at a time: make bench"""

import argparse
import json
import random
import statistics
from contextlib import ExitStack
from pathlib import Path

from benchmarks import report, sides
from benchmarks.isolation import isolated
from benchmarks.workloads import GENERAL, WITH_NATIVE_TOOLS, WORKLOADS
from tests.support.models import MEDIUM, NATIVE_TOOLS, SMALL, gguf


def compare(model, settings, workloads, args):
    """For each peer and workload, its rounds beside ours."""
    names, found = [name for name in args.workloads if name in workloads], {}
    settings = [setting for setting in settings if set(names) & set(setting.workloads)]
    with ExitStack() as stack:
        ours, *others = (
            stack.enter_context(isolated(side, model, args.device))
            for side in [sides.ours, *(setting.side for setting in settings)]
        )
        for name in names:
            tried = [
                pair for pair in zip(settings, others, strict=True) if name in pair[0].workloads
            ]
            for peer, row in rounds_of(name, ours, tried, args.rounds).items():
                found.setdefault(peer, {})[name] = {"model": Path(model).name, **row}
    return found


def rounds_of(name, ours, tried, count):
    """After the first round, a peer runs only with the setting that was fastest in it."""
    rounds = {}
    for number in range(count if tried else 0):
        fresh = f"{random.Random(f'{name}{number}').randrange(1000, 9999)}."
        own, best = timed(name, "ours", ours, fresh), {}
        results = [(timed(name, f"{s.peer}, {s.name}", run, fresh), s, run) for s, run in tried]
        for result, setting, run in sorted(results, key=lambda row: row[0][0]):
            best.setdefault(setting.peer, (result, setting, run))
        tried = [(setting, run) for _, setting, run in best.values()]
        for result, setting, _ in best.values():
            rounds.setdefault((setting.peer, setting.name), []).append((*result, *own))
    return {peer: summary(setting, rows) for (peer, setting), rows in rounds.items()}


def timed(name, label, run, fresh):
    seconds, texts = run(WORKLOADS[name], fresh)
    written = sum(map(len, texts))
    outcome = f"{seconds:.2f} s, {written} characters" if seconds else texts[0]
    print(f"{name}, {label}: {outcome}", flush=True)
    return seconds or float("inf"), written


def summary(setting, rounds):
    theirs, their_text, ours, our_text = zip(*rounds, strict=True)
    return {
        "ratios": [round(a / b, 3) for a, b in zip(theirs, ours, strict=True)],
        "settings": setting,
        "peer": round(statistics.median(theirs), 2),
        "ours": round(statistics.median(ours), 2),
        "text": round(sum(their_text) / sum(our_text), 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, help=f"default: {MEDIUM} and {NATIVE_TOOLS}")
    parser.add_argument("--checkpoint", help=f"default: {SMALL}")
    parser.add_argument(
        "--device", choices=["auto", "cpu"], default="auto", help="auto takes a GPU"
    )
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=["llamacpp", "transformers"],
        default=["llamacpp", "transformers"],
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--out", type=Path, default=report.DOCS, help="for speed.json and speed.svg"
    )
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    results = report.load(args.out)
    if "llamacpp" in args.engines:
        for repo, workloads in ((MEDIUM, GENERAL), (NATIVE_TOOLS, WITH_NATIVE_TOOLS)):
            report.add(
                results, compare(args.gguf or gguf(repo), sides.ON_LLAMA_CPP, workloads, args)
            )
    if "transformers" in args.engines:
        report.add(results, compare(args.checkpoint or SMALL, sides.ON_TRANSFORMERS, GENERAL, args))
    (args.out / "speed.json").write_text(json.dumps(results, indent=1) + "\n")
    report.write(results, args.out)


if __name__ == "__main__":
    main()
