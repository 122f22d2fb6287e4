"""A model family's way with tools, as data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .schema.tools import ToolDefinition
from .syntax import ReplySyntax
from .turns import Turn

Present = Callable[[Sequence[Turn], Sequence[ToolDefinition]], list[Turn]]


@dataclass(frozen=True)
class Family:
    syntax: ReplySyntax
    present: Present | None = None
    """Writes the tools, calls and results into the turns, for a family with a prompt of its own."""
    result_role: str | None = "tool"
    """The role that takes results. With None, they are quoted in a user's turn."""
    calls_follow_role: bool = False
    """Whether a call begins right after the role's marker, before the usual line break."""
    id_pattern: str = ""
    """How results name their calls, where the model makes up the ids."""
    reminder: str = ""
    """Follows each request while the model may choose between a call and an answer."""
    always_applies: bool = False
    """Whether replies have this syntax even without tools."""
    stops_only_with_tools: bool = False
    known_by: str = ""
    """Text of the templates that have this syntax, where a probe would find less than all of it."""
    implied_by: str = ""
    """Text of the templates that show tools to a model that calls them, but drop past calls."""
