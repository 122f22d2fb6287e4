"""Scores tool calls: ours beside the same model, unconstrained, under its model card's prompt.

BFCL_DIR=path/to/bfcl python -m benchmarks.tool_calls
"""

import argparse
import json
import os
import re
from pathlib import Path
from unittest.mock import patch

from huggingface_hub import hf_hub_download
from jinja2.sandbox import SandboxedEnvironment
from langchain_core.runnables import RunnableLambda

from benchmarks.bfcl import CATEGORIES, SLICES, is_right, load_cases
from langchain_localllm import load_chat_model
from langchain_localllm._runtime.sampling.grammar import GrammarMatcher
from tests.support.models import LARGE, gguf

AT_ONCE = 10


def ours(chat):
    def answer(case):
        reply = chat.bind_tools(case.tools).invoke(case.messages)
        calls = [(call["name"], call["args"]) for call in reply.tool_calls]
        # An invalid call is still an attempt to call, which is wrong where none is wanted.
        return calls + [(call["name"], None) for call in reply.invalid_tool_calls], reply.text

    return answer


def card(chat):
    """The card's system prompt and its way of reading the reply. What it cannot read is no call."""
    readme = Path(hf_hub_download(LARGE, "README.md")).read_text(encoding="utf-8")
    prompt = SandboxedEnvironment().from_string(
        re.search(r'Template\("""(.*?)"""', readme, re.S)[1]
    )

    def answer(case):
        system = {"role": "system", "content": prompt.render(tools=json.dumps(case.tools))}
        text = chat.invoke([system, *case.messages]).text
        try:
            written = json.loads(re.search(r"<tool_call>(.*?)</tool_call>", text, re.S)[1])
            return [(call["name"], call["arguments"]) for call in written], text
        except (TypeError, KeyError, ValueError):
            return [], text

    return answer


def answer_all(answerers, cases, log):
    """A few cases at a time, so that sides with one prompt read it once. The log is not redone."""
    lines = log.read_text(encoding="utf-8").splitlines() if log and log.exists() else []
    known = {(row["side"], row["id"]): row["calls"] for row in map(json.loads, lines)}
    for start in range(0, len(cases), AT_ONCE):
        for side, answer in answerers.items():
            left = [case for case in cases[start : start + AT_ONCE] if (side, case.id) not in known]
            forced = (lambda _: []) if side == "unforced" else GrammarMatcher.forced
            with patch.object(GrammarMatcher, "forced", forced):
                replies = RunnableLambda(answer).batch(left, {"max_concurrency": AT_ONCE})
            for case, (calls, text) in zip(left, replies, strict=True):
                known[side, case.id] = calls
                row = {"side": side, "id": case.id, "calls": calls, "text": text}
                if log:
                    with log.open("a", encoding="utf-8") as file:
                        print(json.dumps({**row, "right": is_right(case, calls)}), file=file)
    return known


def table_row(side, cases, known):
    verdicts = [
        [is_right(case, known[side, case.id]) for case in cases if case.category == category]
        for category in CATEGORIES
    ]
    cells = " | ".join(f"{sum(own)}/{len(own)}" for own in verdicts)
    return f"| {side} | {cells} | {sum(map(sum, verdicts)) / len(cases):.0%} |"


def main():
    # "unforced" asks the model for every token, also where the grammar leaves no choice.
    sides = {"card": card, "ours": ours, "unforced": ours}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"default: {LARGE} as Q8_0")
    parser.add_argument("--slice", choices=SLICES, default="report")
    parser.add_argument("--per-category", type=int, default=25)
    parser.add_argument("--sides", nargs="+", choices=sides, default=list(sides))
    parser.add_argument("--log", type=Path, help="keeps every answer, and resumes from them")
    args = parser.parse_args()
    if "BFCL_DIR" not in os.environ:
        parser.error("Set BFCL_DIR to the leaderboard's data folder.")
    cases = load_cases(Path(os.environ["BFCL_DIR"]), args.slice, args.per_category)
    with load_chat_model(args.model or gguf(LARGE), temperature=0, max_tokens=384) as chat:
        known = answer_all({side: sides[side](chat) for side in args.sides}, cases, args.log)
    print(f"| Prompt | {' | '.join(CATEGORIES)} | All |\n{'|---' * (len(CATEGORIES) + 2)}|")
    for side in args.sides:
        print(table_row(side, cases, known))


if __name__ == "__main__":
    main()
