"""Instructions that we add to a prompt where the template has none for tools or JSON."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..call_writer import to_json, write_calls
from ..family import Family
from ..plan import ReplyPlan
from ..schema.nodes import map_subschemas
from ..schema.tools import ToolDefinition
from ..syntax import CallSyntax
from ..turns import Call, Turn, join, with_instructions


def tool_instructions(tools: Sequence[ToolDefinition], syntax: CallSyntax) -> str:
    """Return system text that lists the tools and shows how to call one."""
    if syntax.section_close:
        syntax = replace(syntax, section_close=f"{syntax.separator}...{syntax.section_close}")
    example = write_calls(syntax, [Call("tool_name", {"parameter": "value"}, "a1b2c3d4e")])
    several = ", with one entry for each thing asked" if syntax.parallel else ""
    # Small models call a tool for anything, unless the last line says that they need not.
    return (
        "You are an assistant with tools. Call a tool only if it does exactly what the user asks "
        "for. If none of the tools does, answer in plain words.\n\n"
        f"The tools:\n<tools>{to_json(tools)}</tools>\n\n"
        f"If a tool fits, reply in this form{several}:\n{example}\n"
        "If the tools are for something else, do not call any. "
        "Just answer the user as a helpful assistant would."
    )


def results_as_text(results: Sequence[Turn]) -> str:
    # Without the last line, small models repeat the call or echo the result.
    lines = [f"Tool result ({result.name}): {result.text}" for result in results]
    return "\n".join([*lines, "Use it to answer in your own words, or call the next tool."])


TOOL_REMINDER = "If none of the tools is made for this, answer without them."
"""Follows each user message, where a small model heeds it more than in the system message."""

_JSON_REMINDER = "If you have what you need, write the answer now as a JSON object."
"""Follows a tool's result. Without it, a model that is barred from prose calls again."""

_MAX_LISTED_CHARACTERS = 2000
"""A longer list of `choices` is a vocabulary, which would crowd the conversation out."""


def with_guidance(
    turns: list[Turn], plan: ReplyPlan, family: Family, escape: Callable[[Any], Any]
) -> list[Turn]:
    """Add the family's reminder about tools, and what the answer must be: JSON, or a choice."""
    if plan.may_call and family.reminder:
        # Add it to earlier user turns too, so that the prompt's prefix stays cached.
        turns = [
            replace(t, text=join(t.text, family.reminder)) if t.role == "user" else t for t in turns
        ]
    if len(plan.choices) > 1 and sum(map(len, plan.choices)) <= _MAX_LISTED_CHARACTERS:
        turns = _with_choices(turns, [escape(choice) for choice in plan.choices])
    if plan.json_answer:
        schema = escape(plan.json_answer.schema.source)
        turns = with_instructions(turns, _schema_instructions(schema, has_tools=plan.may_call))
        if plan.may_call and turns[-1].role == "tool" and family.result_role is None:
            turns.append(Turn("user", _JSON_REMINDER))
    return turns


def _with_choices(turns: list[Turn], choices: Sequence[str]) -> list[Turn]:
    """List the choices after the last user turn, unless the conversation names them all."""
    text = "\n".join(turn.text for turn in turns).casefold()
    users = [at for at, turn in enumerate(turns) if turn.role == "user"]
    if not users or all(choice.casefold() in text for choice in choices):
        return turns
    listing, last = "\n- ".join(["Choose one:", *choices]), users[-1]
    asked = replace(turns[last], text=join(turns[last].text, listing))
    return [*turns[:last], asked, *turns[last + 1 :]]


def _schema_instructions(schema: Any, *, has_tools: bool) -> str:
    when = "Once you need no more tools, answer" if has_tools else "Answer"
    if schema == {"type": "object"}:
        return f"{when} with a JSON object only."
    shown = without_titles(schema)
    if "properties" in shown:
        # A model that copies the schema then opens with a key that the grammar keeps out.
        shown = {key: shown[key] for key in ("$defs", "properties") if key in shown} | shown
    return f"{when} with JSON only, following this schema:\n{to_json(shown)}"


def without_titles(node: Any, keyword: str = "") -> Any:
    """Return a schema without its properties' titles, which in Pydantic only repeat the names."""
    result = map_subschemas(node, without_titles)
    if keyword == "properties" and isinstance(result, dict):
        result.pop("title", None)
    return result
