"""Scores tool calls: ours, the model alone under its own prompt, and llama-server.

BFCL_DIR=path/to/bfcl python -m benchmarks.tool_calls
"""

import argparse
import json
import os
from contextlib import ExitStack
from pathlib import Path

from langchain_core.runnables import RunnableLambda

from benchmarks.bfcl import CATEGORIES, SLICES, is_right, load_cases
from benchmarks.callers import PEERS, SIDES
from tests.support.models import NATIVE_TOOLS, gguf

AT_ONCE = 8
VERDICTS = Path(__file__).with_name("peer_verdicts.json")


def verdicts_of(answerers, cases, known, transcript):
    """A few cases at a time, so that sides with one prompt read it once."""
    for start in range(0, len(cases), AT_ONCE):
        for side, answer in answerers.items():
            left = [case for case in cases[start : start + AT_ONCE] if case.id not in known[side]]
            replies = RunnableLambda(answer).batch(left, {"max_concurrency": AT_ONCE})
            for case, (calls, text) in zip(left, replies, strict=True):
                right = is_right(case, calls)
                row = {"side": side, "id": case.id, "right": right, "calls": calls, "text": text}
                print(json.dumps(row), file=transcript, flush=True)
                yield side, case.id, right


def keep(model, side, case_id, right):
    """Only verdicts, since answers quote the leaderboard's cases."""
    kept = json.loads(VERDICTS.read_bytes())
    kept.setdefault(model, {}).setdefault(side, {})[case_id] = right
    VERDICTS.write_text(json.dumps(kept, indent=0, sort_keys=True) + "\n")


def table_row(side, cases, known):
    verdicts = [[known[c.id] for c in cases if c.category == name] for name in CATEGORIES]
    cells = " | ".join(f"{sum(own)}/{len(own)}" for own in verdicts)
    return f"| {side} | {cells} | {sum(map(sum, verdicts)) / len(cases):.1%} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", default=NATIVE_TOOLS, help="a checkpoint, which runs as GGUF")
    parser.add_argument("--slice", choices=SLICES, default="report")
    parser.add_argument("--per-category", type=int, default=50)
    usual = ["ours", "ours-without-review", *PEERS]
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=usual)
    parser.add_argument("--transcript", type=Path, default=os.devnull, help="takes every answer")
    args = parser.parse_args()
    if "BFCL_DIR" not in os.environ:
        parser.error("Set BFCL_DIR to the leaderboard's data folder.")
    cases = load_cases(Path(os.environ["BFCL_DIR"]), args.slice, args.per_category)
    model = gguf(args.repo).stem
    kept = json.loads(VERDICTS.read_bytes()).get(model, {})
    known = {side: kept.get(side, {}) for side in args.sides}
    with ExitStack() as stack:
        transcript = stack.enter_context(args.transcript.open("a", encoding="utf-8"))
        needed = [side for side in args.sides if any(c.id not in known[side] for c in cases)]
        answerers = {side: stack.enter_context(SIDES[side](args.repo)) for side in needed}
        for side, case_id, right in verdicts_of(answerers, cases, known, transcript):
            known[side][case_id] = right
            if side in PEERS:
                keep(model, side, case_id, right)
    print(f"| {model} | {' | '.join(CATEGORIES)} | All |\n{'|---' * (len(CATEGORIES) + 2)}|")
    for side in args.sides:
        print(table_row(side, cases, known[side]))


if __name__ == "__main__":
    main()
