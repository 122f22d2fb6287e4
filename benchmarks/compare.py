"""Times the six workloads on ours and on its peers, one side at a time: make bench"""

import argparse
import json
import random
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from langchain_core.messages import HumanMessage

from benchmarks import report, sides
from benchmarks.workloads import WORKLOADS
from tests.support.models import MEDIUM, SMALL, checkpoint, gguf


def time_rounds(opened, rounds, count_tokens):
    """For each workload and side, the seconds of each round."""
    times = {name: {side: [] for side in opened} for name in WORKLOADS}
    for side in opened.values():
        side.ask([HumanMessage("Hello")], 4)
    for round_ in range(rounds):
        for name, workload in WORKLOADS.items():
            fresh = f"{random.Random(f'{name}{round_}').randrange(1000, 9999)}."
            for label in worth_timing(times[name], name):
                start = time.perf_counter()
                replies = workload(opened[label], fresh)
                times[name][label].append(time.perf_counter() - start)
                written = sum(count_tokens(reply.text) for reply in replies)
                print(
                    f"{name}, {label}: {times[name][label][-1]:.2f} s, {written} tokens", flush=True
                )
    return times


def worth_timing(times, workload):
    """After the first round, the server runs only with the flags that suited it best."""
    labels = [label for label in times if (label, workload) != ("Hugging Face", "structured")]
    tried = [label for label in labels if label in sides.SERVER_FLAGS and times[label]]
    best = min(tried, key=lambda label: times[label][0], default=None)
    return [label for label in labels if label not in tried or label == best]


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


def on_llama_cpp(model, device, rounds):
    with ExitStack() as stack:
        opened = {"ours": sides.ours(model, device), "community": sides.community(model, device)}
        opened |= {name: sides.server(model, device, f) for name, f in sides.SERVER_FLAGS.items()}
        opened = {label: stack.enter_context(side) for label, side in opened.items()}
        times = time_rounds(opened, rounds, opened["ours"].chat.get_num_tokens)
    return {
        **against(times, "langchain-community", ["community"]),
        **against(times, "llama-server", sides.SERVER_FLAGS),
    }


def on_transformers(model, device, rounds):
    with sides.ours(model, device) as ours, sides.hugging_face(model, device) as theirs:
        times = time_rounds(
            {"ours": ours, "Hugging Face": theirs}, rounds, ours.chat.get_num_tokens
        )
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
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--out", type=Path, default=report.DOCS, help="for speed.json and speed.svg"
    )
    args = parser.parse_args()
    results = report.load(args.out)
    if "llamacpp" in args.engines:
        model = args.gguf or gguf(MEDIUM)
        report.add(results, model.stem, on_llama_cpp(model, args.device, args.rounds))
    if "transformers" in args.engines:
        found = on_transformers(args.checkpoint or checkpoint(SMALL), args.device, args.rounds)
        report.add(results, Path(args.checkpoint or SMALL).name, found)
    (args.out / "speed.json").write_text(json.dumps(results, indent=1) + "\n")
    report.write(results, args.out)


if __name__ == "__main__":
    main()
