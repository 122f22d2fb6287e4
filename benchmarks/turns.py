"""Plays a conversation against simulated tools, and scores each turn after the true history."""

import json
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

SPARE_REPLIES = 2
"""Beyond one for each true call: one to correct a mistake, and one to answer the user."""


class Simulation:
    """Objects whose methods are tools. `owners` maps each tool's name to its object."""

    def __init__(self, owners):
        self._owners = owners

    def call(self, name, arguments):
        """Return a tool's result or error as text. Only listed tools can be reached."""
        if name not in self._owners:
            return f"Error: there is no tool named {name}."
        try:
            # A simulator may keep a list that it is given, and change it later.
            result = getattr(self._owners[name], name)(**deepcopy(arguments))
        except Exception as error:
            return f"Error: {error}"
        return result if isinstance(result, str) else json.dumps(result, default=str)

    def state(self):
        """Return the public attributes of each object."""
        return [
            {key: value for key, value in vars(owner).items() if not key.startswith("_")}
            for owner in self._owners.values()
        ]


@dataclass(frozen=True)
class Turn:
    request: str
    true_calls: list
    """(name, arguments) pairs."""


@dataclass(frozen=True)
class Conversation:
    id: str
    tools: list
    start: Simulation
    turns: list


def play(conversation, respond):
    """Return whether each turn was right. `respond` takes messages and returns the next reply.

    A turn is right if it leaves the state that the true calls leave, and if its calls return
    every result that the true calls return. The next turn follows the true calls in any case.
    """
    history, truth, verdicts = [], deepcopy(conversation.start), []
    for turn in conversation.turns:
        history.append(HumanMessage(turn.request))
        attempt = deepcopy(truth)
        results = _act(respond, history, attempt, len(turn.true_calls) + SPARE_REPLIES)
        true_results = _append_true_calls(history, truth, turn.true_calls)
        has_every_result = Counter(true_results) <= Counter(results)
        verdicts.append(has_every_result and attempt.state() == truth.state())
    return verdicts


def _act(respond, history, simulation, most_replies):
    """Run an agent's loop until a reply has no valid call. Return the calls' results."""
    messages, results = list(history), []
    for _ in range(most_replies):
        reply = respond(messages)
        if not reply.tool_calls:
            break
        # llama-server refuses a history that contains an invalid call.
        messages.append(reply.model_copy(update={"invalid_tool_calls": []}))
        for call in reply.tool_calls:
            results.append(simulation.call(call["name"], call["args"]))
            messages.append(ToolMessage(results[-1], tool_call_id=call["id"]))
    return results


def _append_true_calls(history, simulation, calls):
    """Make the true calls one by one, add them to the history, and return their results."""
    results = []
    for name, arguments in calls:
        call = {"name": name, "args": arguments, "id": f"call_{len(history)}"}
        results.append(simulation.call(name, arguments))
        history.append(AIMessage("", tool_calls=[call]))
        history.append(ToolMessage(results[-1], tool_call_id=call["id"]))
    return results
