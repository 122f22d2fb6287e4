"""How a model family is shown tools and writes calls, as data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .schema.tools import ToolDefinition
from .syntax import ReplySyntax
from .turns import Turn

Present = Callable[[Sequence[Turn], Sequence[ToolDefinition]], list[Turn]]


@dataclass(frozen=True)
class Family:
    """A named tool format: a reply's syntax, and the layout of tools and results in the prompt."""

    syntax: ReplySyntax
    present: Present | None = None
    """Writes the tools, calls and results into the turns, for a family with a prompt of its own."""
    result_role: str | None = "tool"
    """The role that takes results. With None, they are quoted in a user's turn."""
    calls_follow_role: bool = False
    """Whether a call begins right after the role's marker, before the usual line break."""
    id_pattern: str = ""
    """The format string of a call's id, for a family whose model writes the ids."""
    reminder: str = ""
    """Text added to each user message while the model may either call or answer."""
    always_applies: bool = False
    """Whether replies have this syntax even without tools."""
    stops_only_with_tools: bool = False
    known_by: str = ""
    """Text in a template that selects this family, whatever the probe finds."""
    implied_by: str = ""
    """Text that selects this family in a template that shows tools but drops past calls."""
