"""A conversation as plain records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

Path = tuple[str | int, ...]
"""The keys and indexes that lead to a value."""
Extent = tuple[int, int]
"""The start and the end of a run of characters."""


@dataclass(frozen=True)
class Call:
    """A tool call."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    id: str = ""
    json: str = field(default="", compare=False)
    """The arguments as the model wrote them, where that was JSON."""
    is_recovered: bool = field(default=False, compare=False)
    """Whether it was read without its markers, from a code fence or from unclosed reasoning."""
    written: str = field(default="", compare=False)
    """The text in which the model wrote the arguments, in any syntax."""
    spans: Mapping[Path, Extent] | None = field(default=None, compare=False)
    """Where each value stands in `written`. None if that is the arguments' JSON."""


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: str
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    """In a tool's result, the id of the call that it answers."""
    name: str = ""


def join(*texts: str) -> str:
    """Join the texts that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, texts))


def with_instructions(turns: Sequence[Turn], instructions: str) -> list[Turn]:
    """Put instructions at the start of the system turn, or add such a turn.

    There the prefix cache keeps them when the caller's own system text changes.
    """
    if turns[0].role == "system":
        return [replace(turns[0], text=join(instructions, turns[0].text)), *turns[1:]]
    return [Turn("system", instructions), *turns]
