"""One template and one tool format together: from turns to a prompt and the reply's syntax."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._chat.families import (
    FALLBACK,
    FAMILIES,
    KNOWN_BY_TEMPLATE_TEXT,
    KNOWN_THOUGH_UNWRITTEN,
    Family,
)
from langchain_localllm._chat.guard import END
from langchain_localllm._chat.history import History
from langchain_localllm._chat.instructions import tool_instructions
from langchain_localllm._chat.probe import Findings, probe
from langchain_localllm._chat.syntax import ReplySyntax
from langchain_localllm._chat.template import RenderError, Template
from langchain_localllm._chat.tools import ToolDefinition
from langchain_localllm._chat.turns import Turn, with_instructions

PROBED = "probed"


class Dialect:
    def __init__(self, template: Template, tool_format: str | None, stops: Sequence[str]) -> None:
        self.template = template
        findings = probe(template)
        own = _own_format(findings, template.source)
        self.tool_format = tool_format or own
        is_own = self.tool_format == own
        self._family = FAMILIES.get(self.tool_format) or Family(findings.syntax)
        if not is_own and own == FALLBACK and self._family.result_role == "tool":
            self._family = replace(self._family, result_role=None)
        self.quotes_results = self._family.result_role is None
        self._renderer = findings.renderer
        self._shows_tools = findings.shows_tools and is_own and own != FALLBACK
        # Kimi's templates disagree on a call's id, so its calls are always written here.
        self.writes_calls = findings.writes_calls and is_own and not self._family.id_pattern
        self._history = History(findings.renderer, self._family, writes_calls=self.writes_calls)
        self.syntax = _combined(findings.syntax, self._family.syntax, stops)
        plain = (
            self.syntax if own == "harmony" else replace(findings.syntax, stops=self.syntax.stops)
        )
        if self.tool_format == "qwen-react":
            plain = replace(plain, stops=(*findings.syntax.stops, *stops))
        self.syntax_without_tools = replace(plain, calls=())
        self.markup = "\n".join(
            [template.source, findings.markup, self.syntax.literals(), *self.syntax.stops]
        )

    def render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[ToolDefinition],
        variables: Mapping[str, Any],
    ) -> str:
        """The turns and tools must be guarded, and so is the result."""
        if self._family.present:
            return self._render(self._family.present(turns, tools), (), variables)
        if tools and self._shows_tools:
            try:
                text = self._render(turns, tools, variables)
            except RenderError:
                text = ""  # Many templates walk a schema by hand, and trip over a rich one.
            if text and all(word in text for tool in tools for word in _words_of(tool)):
                return text
        if tools:
            turns = with_instructions(turns, tool_instructions(tools, self.syntax.calls[0]))
        return self._render(turns, (), variables)

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        if "messages" in variables or "tools" in variables:
            raise ModelInvalidRequestError("Pass `messages` and `tools` to the call itself.")
        for name in variables:
            if not self.template.reads(name) and name != "add_generation_prompt":
                warnings.warn(f"The chat template does not read {name!r}.", stacklevel=2)

    def _render(
        self, turns: Sequence[Turn], tools: Sequence[ToolDefinition], variables: Mapping[str, Any]
    ) -> str:
        fitted = self._history.fit(turns, has_tools=bool(tools))
        is_continued = turns[-1].text.endswith(END)
        return self._renderer.render(
            fitted, tools, **{"add_generation_prompt": not is_continued, **variables}
        )


def _own_format(findings: Findings, source: str) -> str:
    def known(table: Mapping[str, str]) -> str | None:
        return next((name for text, name in table.items() if text in source), None)

    if name := known(KNOWN_BY_TEMPLATE_TEXT):
        return name
    if findings.syntax.calls:
        found = findings.syntax.calls[0]
        return next((n for n, f in FAMILIES.items() if f.syntax.calls[0] == found), PROBED)
    return (findings.shows_tools and known(KNOWN_THOUGH_UNWRITTEN)) or FALLBACK


def _combined(found: ReplySyntax, family: ReplySyntax, stops: Sequence[str]) -> ReplySyntax:
    """A family that has its own way to reason lays out the whole reply. Others bring only calls."""
    base = family if family.reasoning else replace(found, calls=family.calls)
    every = dict.fromkeys([*found.stops, *family.stops, *stops])
    return replace(base, stops=tuple(stop for stop in every if stop not in base.hidden))


def _words_of(tool: ToolDefinition) -> list[str]:
    """The names that must be in the prompt, of those that no template would escape."""
    function = tool["function"]
    names = [function["name"], *function["parameters"]["properties"]]
    return [name for name in names if name.isidentifier() and name.isascii()]
