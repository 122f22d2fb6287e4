"""A choice through a schema or `choices`, beside DecisionModel: python -m benchmarks.choices

The shop's options and their meanings are listed in the message. The assistant's are not: the
question is the field's description, and the message is the bare request.
"""

import argparse
from dataclasses import dataclass

from langchain_core.decisions import Choice

from benchmarks.decision_cases import QUESTIONS, REPORTING, TUNING
from benchmarks.snips import INTENTS, SLICES, utterances
from langchain_localllm import DecisionModel, load_chat_model
from tests.support.models import NATIVE_TOOLS, gguf

METHODS = ("decision", "schema", "schema-reversed", "choices", "choices-reversed")


@dataclass
class Task:
    key: str
    question: Choice
    cases: list[tuple[str, str]]


def tasks(part):
    shop = [(text, labels["team"]) for text, labels in (TUNING if part == "tune" else REPORTING)]
    requests = [(one.text, one.intent) for name in INTENTS for one in utterances(name, part, 10)]
    wish = Choice(instructions="What does the user want?", criteria=dict.fromkeys(INTENTS.values()))
    return [Task("team", QUESTIONS["team"], shop), Task("intent", wish, requests)]


def chooser(chat, decider, task, method):
    """Return a function from a text to the option that this method picks."""
    question, criteria = task.question, task.question.criteria
    if method == "decision":
        ask = {"questions": {task.key: question}}
        return lambda text: decider.invoke({"state": text, **ask}).choices[task.key].choice
    options = list(criteria)[:: -1 if method.endswith("reversed") else 1]
    meanings = [f"{option}: {criteria[option]}" for option in options if criteria[option]]
    asked = "\n".join(["\n", question.instructions, *meanings])
    if method.startswith("choices"):
        return lambda text: chat.invoke(text + asked, choices=options).text
    described = {} if meanings else {"description": question.instructions}
    field = {**described, "enum": options, "type": "string"}
    schema = {"properties": {task.key: field}, "required": [task.key], "type": "object"}
    model = chat.with_structured_output(schema, include_raw=True)

    def choose(text):
        return (model.invoke(text + asked if meanings else text)["parsed"] or {}).get(task.key)

    return choose


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", default=NATIVE_TOOLS, help="a checkpoint, which runs as Q8_0")
    parser.add_argument("--slice", choices=SLICES, default="report")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    args = parser.parse_args()
    with (
        load_chat_model(gguf(args.repo), temperature=0, max_tokens=40, reasoning=False) as chat,
        DecisionModel(chat) as decider,
    ):
        for method in args.methods:
            for task in tasks(args.slice):
                choose = chooser(chat, decider, task, method)
                right = sum(choose(text) == label for text, label in task.cases)
                print(f"| {method} | {task.key} | {right} of {len(task.cases)} |", flush=True)


if __name__ == "__main__":
    main()
