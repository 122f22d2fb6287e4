"""Times the six workloads on ours and on its peers, one side at a time: make bench"""

import argparse
import json
import random
import statistics
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from benchmarks import report, sides
from benchmarks.isolation import isolated
from benchmarks.workloads import WORKLOADS
from tests.support.models import MEDIUM, SMALL, checkpoint, gguf


def time_rounds(wanted, args):
    """For each workload and side, the seconds of each round."""
    times = {name: {label: [] for label in wanted} for name in args.workloads}
    with ExitStack() as stack:
        opened = {label: stack.enter_context(isolated(*side)) for label, side in wanted.items()}
        for round_, name in product(range(args.rounds), args.workloads):
            fresh = f"{random.Random(f'{name}{round_}').randrange(1000, 9999)}."
            for label in worth_timing(times[name], name):
                seconds, texts = opened[label](WORKLOADS[name], fresh)
                if seconds is None:
                    print(f"{name}, {label}: {texts[0]}", flush=True)
                    continue
                times[name][label].append(seconds)
                written = sum(map(len, texts))
                print(f"{name}, {label}: {seconds:.2f} s, {written} characters", flush=True)
    return times


def worth_timing(times, workload):
    """After the first round, the server runs only with the flags that suited it best."""
    labels = [label for label in times if (label, workload) != ("Hugging Face", "structured")]
    tried = [label for label in labels if label in sides.SERVER_FLAGS and times[label]]
    best = min(tried, key=lambda label: times[label][0], default=None)
    return [
        label for label in labels if not tried or label not in sides.SERVER_FLAGS or label == best
    ]


def against(times, peer, labels):
    rows = {}
    for workload, own in times.items():
        label = max(labels, key=lambda label: (len(own[label]), -sum(own[label])))
        ratios = [theirs / ours for theirs, ours in zip(own[label], own["ours"], strict=False)]
        if ratios:
            medians = {
                side: statistics.median(own[key])
                for side, key in (("peer", label), ("ours", "ours"))
            }
            rows[workload] = {"ratios": ratios, "settings": label, **medians}
    return {peer: rows}


def on_llama_cpp(model, args):
    device = args.device
    wanted = {"ours": (sides.ours, model, device), "community": (sides.community, model, device)}
    wanted |= {name: (sides.server, model, device, f) for name, f in sides.SERVER_FLAGS.items()}
    times = time_rounds(wanted, args)
    return {
        **against(times, "langchain-community", ["community"]),
        **against(times, "llama-server", sides.SERVER_FLAGS),
    }


def on_transformers(model, args):
    wanted = {"ours": sides.ours, "Hugging Face": sides.hugging_face}
    times = time_rounds({label: (side, model, args.device) for label, side in wanted.items()}, args)
    return against(times, "langchain-huggingface", ["Hugging Face"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, help=f"default: {MEDIUM} as Q8_0")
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
        model = args.gguf or gguf(MEDIUM)
        report.add(results, model.stem, on_llama_cpp(model, args))
    if "transformers" in args.engines:
        found = on_transformers(args.checkpoint or checkpoint(SMALL), args)
        report.add(results, Path(args.checkpoint or SMALL).name, found)
    (args.out / "speed.json").write_text(json.dumps(results, indent=1) + "\n")
    report.write(results, args.out)


if __name__ == "__main__":
    main()
