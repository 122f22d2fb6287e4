"""Reads and scores cases of the Berkeley Function Calling Leaderboard (Gorilla, UC Berkeley)."""

import json
import re
from dataclasses import dataclass
from itertools import permutations

CATEGORIES = ("simple_python", "multiple", "parallel", "irrelevance")
SLICES = {"tune": 0, "report": 1}

_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
_MAY_BE_OMITTED = ""


@dataclass(frozen=True)
class Case:
    id: str
    category: str
    messages: list
    tools: list
    expected: list
    """For each call, {name: {parameter: the values that count as right}}."""


def load_cases(folder, part, per_category):
    """Evenly spread cases. Even lines are for tuning and odd ones for reporting."""
    cases = []
    for category in CATEGORIES:
        name = f"BFCL_v4_{category}.json"
        rows = _rows(folder / name)[SLICES[part] :: 2]
        answers = _rows(folder / "possible_answer" / name) if category != "irrelevance" else []
        truth = {answer["id"]: answer["ground_truth"] for answer in answers}
        count = min(per_category, len(rows))
        for row in (rows[index * len(rows) // count] for index in range(count)):
            tools = [{"type": "function", "function": _as_json_schema(f)} for f in row["function"]]
            cases.append(
                Case(row["id"], category, row["question"][0], tools, truth.get(row["id"], []))
            )
    return cases


def is_right(case, calls):
    """`calls` are (name, arguments) pairs, in any order."""
    return len(calls) == len(case.expected) and any(
        all(_call_matches(case, *pair) for pair in zip(ordered, case.expected, strict=True))
        for ordered in permutations(calls)
    )


def _rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def _as_json_schema(node):
    """The leaderboard writes Python's names for types."""
    if not isinstance(node, dict):
        return node
    result = {key: _as_json_schema(value) for key, value in node.items()}
    if result.get("type") == "any":
        del result["type"]
    elif isinstance(result.get("type"), str):
        result["type"] = _JSON_TYPES.get(result["type"], result["type"])
    return result


def _call_matches(case, call, expected):
    name, arguments = call
    [(wanted, values)] = expected.items()
    if name != wanted or not isinstance(arguments, dict):
        return False
    [tool] = [tool["function"] for tool in case.tools if tool["function"]["name"] == name]
    required = tool["parameters"].get("required", [])
    return all(key in arguments for key in required) and _object_matches(arguments, values)


def _object_matches(given, allowed):
    return given.keys() <= allowed.keys() and all(
        any(_value_matches(given[key], value) for value in values)
        if key in given
        else _MAY_BE_OMITTED in values
        for key, values in allowed.items()
    )


def _value_matches(given, value):
    if isinstance(value, dict):
        allowed = {key: v if isinstance(v, list) else [v] for key, v in value.items()}
        return isinstance(given, dict) and _object_matches(given, allowed)
    if isinstance(value, list):
        is_alike = isinstance(given, list) and len(given) == len(value)
        return is_alike and all(map(_value_matches, given, value))
    if isinstance(value, str):
        return isinstance(given, str) and _loosely(given) == _loosely(value)
    return given == value and isinstance(given, bool) == isinstance(value, bool)


def _loosely(text):
    """As on the leaderboard, case, spaces and some punctuation do not count."""
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')
