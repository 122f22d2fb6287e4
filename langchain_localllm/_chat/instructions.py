"""Our own words, for telling a model what its template does not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langchain_localllm._chat.call_writer import to_json, write_calls
from langchain_localllm._chat.schema import map_subschemas
from langchain_localllm._chat.syntax import CallSyntax
from langchain_localllm._chat.tools import ToolDefinition
from langchain_localllm._chat.turns import Call


def tool_instructions(tools: Sequence[ToolDefinition], syntax: CallSyntax) -> str:
    example = write_calls(syntax, [Call("tool_name", {"parameter": "value"}, "a1b2c3d4e")])
    return (
        f"You can call these tools:\n<tools>{to_json(tools)}</tools>\n\n"
        f"To call tools, reply in this form:\n{example}\n"
        "If no tool fits the request, answer in plain words."
    )


def result_as_text(result: str) -> str:
    return f"<tool_response>\n{result}\n</tool_response>"


def schema_instructions(schema: Any, *, has_tools: bool) -> str:
    when = "Once you need no more tools, answer" if has_tools else "Answer"
    if schema == {"type": "object"}:
        return f"{when} with a JSON object only."
    return f"{when} with JSON only, following this schema:\n{to_json(_without_titles(schema))}"


def _without_titles(node: Any, keyword: str = "") -> Any:
    """Pydantic gives each property a title that only repeats its name."""
    result = map_subschemas(node, _without_titles)
    if keyword == "properties" and isinstance(result, dict):
        result.pop("title", None)
    return result
