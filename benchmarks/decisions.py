"""DecisionModel's cost and accuracy: python -m benchmarks.decisions [GGUF]"""

import statistics
import sys
from collections import Counter

from langchain_core.decisions import Choice, Noul

from benchmarks.batching import seconds
from benchmarks.decision_cases import CASES, QUESTIONS, REPORTING, TEAMS
from langchain_localllm import ChatLlamaCpp, DecisionModel
from tests.support.models import NATIVE_TOOLS, gguf

ROUNDS, TEXT_TOKENS = 3, 500
EIGHT = {
    **QUESTIONS,
    "refund": Noul(instructions="Does the writer ask for money back?"),
    "threat": Noul(instructions="Does the writer threaten to leave?"),
    "repeat": Noul(instructions="Has this happened before?"),
    "deadline": Noul(instructions="Is a deadline named?"),
    "language": Choice(
        instructions="Which language is it in?",
        criteria=dict.fromkeys(["English", "French", "German"]),
    ),
}
TYPES = {
    "team": {"enum": list(TEAMS)},
    "angry": {"type": "boolean"},
    "urgency": {"enum": [0, 1, 2]},
}


def decided(decider, text):
    found = decider.invoke({"state": text, "questions": QUESTIONS})
    levels = found.scores["urgency"].probabilities
    return {
        "team": found.choices["team"].choice,
        "angry": found.nouls["angry"].noul > 0.5,
        "urgency": max(levels, key=levels.get),
    }


def structured(chat, text, method):
    """A call for each question, which is told the same instructions and criteria."""
    found = {}
    for name, question in QUESTIONS.items():
        criteria = question.criteria or {}
        pairs = criteria.items() if isinstance(criteria, dict) else enumerate(criteria)
        prompt = "\n".join([text, "", question.instructions, *(f"{k}: {v}" for k, v in pairs)])
        schema = {"title": "answer", "type": "object", "properties": {name: TYPES[name]}}
        answering = chat.with_structured_output({**schema, "required": [name]}, method=method)
        found |= answering.invoke(prompt)
    return found


def right_answers(answer, cases):
    right = Counter()
    for text, labels in cases:
        found = answer(text)
        right.update(name for name in labels if found[name] == labels[name])
    cells = [f"{right[name]}/{len(cases)}" for name in QUESTIONS]
    return " | ".join([*cells, f"{right.total()}/{len(cases) * len(QUESTIONS)}"])


def cost_of_eight(decider):
    chat = decider.chat
    text = chat.detokenize(chat.tokenize(" ".join(text for text, _ in CASES))[:TEXT_TOKENS])

    def timed(mark, questions):  # The mark keeps the text out of the prefix cache.
        return seconds(lambda: decider.invoke({"state": f"{mark} {text}", "questions": questions}))

    one = {"team": QUESTIONS["team"]}
    decider.invoke(
        {"state": "Hello", "questions": EIGHT}
    )  # Each question's prior is measured once.
    ratios = [timed(f"A{n}", EIGHT) / timed(f"B{n}", one) for n in range(ROUNDS)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main(model=None):
    with (
        ChatLlamaCpp(model=model or gguf(NATIVE_TOOLS), temperature=0) as chat,
        DecisionModel(chat) as decider,
    ):
        print(f"Eight questions / one: {cost_of_eight(decider)}", flush=True)
        print("| Method | Choice | Noul | Score | All |\n|---|---|---|---|---|")
        print(f"| DecisionModel | {right_answers(lambda t: decided(decider, t), REPORTING)} |")
        for method in ("json_schema", "function_calling"):
            row = right_answers(lambda t, method=method: structured(chat, t, method), REPORTING)
            print(f"| {method} | {row} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
