"""Ways to reshape a conversation, without losing any of it, for a template that is strict."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ..call_writer import write_calls
from ..syntax import CallSyntax, Span
from ..turns import Call, Turn, join
from .escaping import with_flagged_keys
from .instructions import results_as_text


def merge_repeats(turns: Sequence[Turn]) -> list[Turn]:
    """Merge neighbouring turns of the same role, unless they are calls or results."""
    merged: list[Turn] = []
    for turn in turns:
        last = merged[-1] if merged else None
        if last and last.role == turn.role != "tool" and not last.calls and not turn.calls:
            text, reasoning = join(last.text, turn.text), join(last.reasoning, turn.reasoning)
            merged[-1] = replace(last, text=text, reasoning=reasoning)
        else:
            merged.append(turn)
    return merged


def later_system_as_user(turns: Sequence[Turn]) -> list[Turn]:
    """Turn each system message after the first turn into a user message."""
    first, *rest = merge_repeats(turns)
    return merge_repeats([first, *map(_system_as_user, rest)])


def system_as_user(turns: Sequence[Turn]) -> list[Turn]:
    return merge_repeats([_system_as_user(turn) for turn in turns])


def one_call_each(turns: Sequence[Turn]) -> list[Turn]:
    """Split parallel calls into turns of one call, each followed by its result."""
    result: list[Turn] = []
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        if len(turn.calls) < 2:
            result.append(turn)
            continue
        answers = []
        while at < len(turns) and turns[at].role == "tool":
            answers.append(turns[at])
            at += 1
        for index, call in enumerate(turn.calls):
            result.append(replace(Turn("assistant") if index else turn, calls=(call,)))
            result += [answer for answer in answers if answer.call_id == call.id]
            answers = [answer for answer in answers if answer.call_id != call.id]
        result += answers
    return result


def text_before_calls(turns: Sequence[Turn]) -> list[Turn]:
    """Move the text of a turn with calls into a turn of its own."""
    result = []
    for turn in turns:
        if turn.calls and turn.text:
            result += [Turn("assistant", turn.text), replace(turn, text="")]
        else:
            result.append(turn)
    return result


def calls_as_text(turns: Sequence[Turn], syntax: CallSyntax, lead: str = "") -> list[Turn]:
    """Write calls into their turn's text. `lead` precedes a call that opens its turn."""
    reshaped = list(turns) if syntax.parallel else one_call_each(turns)
    if not syntax.trigger:
        reshaped = text_before_calls(reshaped)
    result, count = [], 0
    for turn in reshaped:
        if turn.calls:
            written = write_calls(syntax, turn.calls, count)
            count += len(turn.calls)
            turn = replace(turn, text=f"{turn.text}\n{written}" if turn.text else lead + written)
        result.append(replace(turn, calls=()))
    return result


def flag_keys(turns: Sequence[Turn]) -> list[Turn]:
    """Keep the key `think` from becoming the marker `<think>` where keys are written as tags."""

    def flagged(call: Call) -> Call:
        return replace(call, arguments=with_flagged_keys(call.arguments))

    return [replace(turn, calls=tuple(map(flagged, turn.calls))) for turn in turns]


def reasoning_as_text(turns: Sequence[Turn], markers: Span) -> list[Turn]:
    """Write the reasoning since the user's last message into each turn's text.

    A model that cannot see its plan makes its calls again.
    """
    asked = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    result = list(turns)
    for at, turn in enumerate(turns[asked:], asked):
        if turn.reasoning:
            thought = f"{markers.open}\n{turn.reasoning.strip()}\n{markers.close}"
            result[at] = replace(turn, text=join(thought, turn.text), reasoning="")
    return result


def results_as_user(turns: Sequence[Turn]) -> list[Turn]:
    """Quote each run of tool results in one user turn."""
    result: list[Turn] = []
    for are_results, group in groupby(turns, key=lambda turn: turn.role == "tool"):
        run = list(group)
        result += [Turn("user", results_as_text(run))] if are_results else run
    return result


def alternate(turns: Sequence[Turn]) -> list[Turn]:
    """Add empty turns until the user and the assistant take turns, apart from calls and results."""
    result, expected = [], "user"
    for turn in merge_repeats(turns):
        if turn.role in ("user", "assistant"):
            if turn.role != expected:
                result.append(Turn(expected, " "))
            is_answered = turn.role == "assistant" and not turn.calls
            expected = "user" if is_answered else "assistant"
        result.append(turn)
    return result


def _system_as_user(turn: Turn) -> Turn:
    return replace(turn, role="user") if turn.role == "system" else turn
