"""Renders turns and tools into a prompt, with one template and one tool format."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from ..family import Family
from ..schema.tools import ToolDefinition
from ..syntax import ReplySyntax
from ..turns import Turn, with_instructions
from .escaping import END
from .history import History
from .instructions import tool_instructions
from .template import RenderError, Template
from .tool_display import ToolDisplay


@dataclass(frozen=True, kw_only=True)
class TemplateFormat:
    """A template, with all that was found out about it and the tool format in use."""

    template: Template
    tool_format: str
    family: Family
    history: History
    syntax: ReplySyntax
    syntax_without_tools: ReplySyntax
    tool_display: ToolDisplay | None
    """None where the template does not show tools, so that our instructions must."""
    writes_calls: bool
    misses_own_calls: bool
    """Whether the template has its own call syntax, and another is used without being chosen."""
    reasons_in_text: bool
    markup: str
    """All text in which to look for the markers that this format uses."""

    def render(
        self, turns: Sequence[Turn], tools: Sequence[ToolDefinition], variables: Mapping[str, Any]
    ) -> str:
        """Return the prompt's text. The turns and tools must be escaped, and so is the result."""
        if tools and self.misses_own_calls:
            warnings.warn(
                "The chat template has its own syntax for tool calls, which could not be read. "
                f"The {self.tool_format!r} syntax is used instead, and the model may call tools "
                f"less reliably. Set `tool_format` to the model's syntax, or to "
                f"{self.tool_format!r} to accept this, or pass another `chat_template`.",
                stacklevel=2,
            )
        if self.family.present:
            turns, tools = self.family.present(turns, tools), ()
        variables = {"add_generation_prompt": not turns[-1].text.endswith(END), **variables}
        if tools and self.tool_display:
            with suppress(RenderError):
                fitted = self.history.fit(turns, has_tools=True)
                text = self.template.render(
                    fitted, [*map(self.tool_display.fit, tools)], **variables
                )
                if text and all(word in text for tool in tools for word in _words_of(tool)):
                    return text
        if tools:
            turns = with_instructions(turns, tool_instructions(tools, self.syntax.calls[0]))
        return self.template.render(self.history.fit(turns, has_tools=False), **variables)

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        """Refuse variables that would replace the call's inputs, and warn of unread ones."""
        if "messages" in variables or "tools" in variables:
            raise ModelInvalidRequestError("Pass `messages` and `tools` to the call itself.")
        for name in variables:
            if not self.template.reads(name) and name != "add_generation_prompt":
                warnings.warn(f"The chat template does not read {name!r}.", stacklevel=2)


def _words_of(tool: ToolDefinition) -> list[str]:
    """Return the tool's and parameters' names that must appear in the prompt unchanged."""
    function = tool["function"]
    names = [function["name"], *function["parameters"]["properties"]]
    return [name for name in names if name.isidentifier() and name.isascii()]
