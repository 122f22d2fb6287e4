"""Reads the multi-turn base set of the Berkeley Function Calling Leaderboard.

The conversations, true calls and simulators are the Gorilla team's (UC Berkeley, Apache 2.0).
They are read in place from the `bfcl-eval` package.
"""

import ast
import inspect
import json
from collections import Counter
from copy import deepcopy
from importlib import import_module
from importlib.resources import files

from bfcl_eval.constants import executable_backend_config as backends

from benchmarks.bfcl import _as_json_schema
from benchmarks.prompts import NAMES
from benchmarks.turns import Conversation, Simulation, Turn

IN_A_ROW = 3
"""Conversations taken from one tool set before the next. Each new set must be read from cold."""

_FILE = "BFCL_v4_multi_turn_base.json"


def load_conversations(prompts, count):
    """Return `count` conversations, sorted by tool set.

    The first prompt set has the file's even lines and the second its odd ones. Tool sets take
    turns, the commonest first, and each gives its next `IN_A_ROW` conversations.
    """
    rows = _rows(_FILE)
    ranking = [names for names, _ in Counter(map(_tool_set, rows)).most_common()]
    half = rows[NAMES.index(prompts) :: 2]
    queue = [
        (place // IN_A_ROW, rank, place, row)
        for rank, names in enumerate(ranking)
        for place, row in enumerate(row for row in half if _tool_set(row) == names)
    ]
    chosen = sorted(sorted(queue)[:count], key=lambda entry: entry[1])
    truth = {row["id"]: row["ground_truth"] for row in _rows(f"possible_answer/{_FILE}")}
    return [_conversation(row, truth[row["id"]]) for *_, row in chosen]


def _rows(name):
    text = files("bfcl_eval").joinpath(f"data/{name}").read_text("utf-8")
    return [json.loads(line) for line in text.splitlines()]


def _tool_set(row):
    return tuple(sorted(row["involved_classes"]))


def _conversation(row, truth):
    tools, owners = [], {}
    for name in _tool_set(row):
        simulator = _simulator(name, row["initial_config"].get(name, {}))
        for doc in _rows(f"multi_turn_func_doc/{backends.MULTI_TURN_FUNC_DOC_FILE_MAPPING[name]}"):
            # OpenAI's shape has no place for the schema of a tool's result.
            function = {key: doc[key] for key in ("name", "description", "parameters")}
            tools.append({"type": "function", "function": _as_json_schema(function)})
            owners[doc["name"]] = simulator
    turns = [
        Turn(message["content"], [_parse_call(source, owners) for source in calls])
        for [message], calls in zip(row["question"], truth, strict=True)
    ]
    return Conversation(row["id"], tools, Simulation(owners), turns)


def _simulator(name, state):
    simulator = getattr(import_module(backends.CLASS_FILE_PATH_MAPPING[name]), name)()
    if name not in backends.STATELESS_CLASSES:
        simulator._load_scenario(deepcopy(state))
    return simulator


def _parse_call(source, owners):
    """Return the name and the arguments of a true call, which is Python with literal values."""
    call = ast.parse(source, mode="eval").body
    name = call.func.id
    parameters = inspect.signature(getattr(owners[name], name)).parameters
    nodes = dict(zip(parameters, call.args, strict=False)) | {k.arg: k.value for k in call.keywords}
    return name, {key: ast.literal_eval(node) for key, node in nodes.items()}
