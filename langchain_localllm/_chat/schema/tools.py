"""Tools and schemas, from every form that LangChain accepts."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from pydantic import BaseModel, TypeAdapter

from .limits import MOST_TOOLS, check_schema_size, is_recursive
from .schema import Schema, resolve

ToolDefinition = dict[str, Any]
"""OpenAI's shape: `{"type": "function", "function": {"name", "description", "parameters"}}`."""


def schema_of(schema: Any) -> dict[str, Any]:
    """The JSON Schema of a class, a tool or a schema, with its references intact."""
    check_schema_size(found := _schema_of(schema))
    return found


def _schema_of(schema: Any) -> dict[str, Any]:
    if isinstance(schema, type) and (
        issubclass(schema, BaseModel) or dataclasses.is_dataclass(schema)
    ):
        return TypeAdapter(schema).json_schema()
    if isinstance(schema, Mapping):
        function = schema.get("function", schema)
        wrapped = (function.get(key) for key in ("parameters", "input_schema", "schema"))
        return dict(next((inner for inner in wrapped if isinstance(inner, Mapping)), schema))
    if hasattr(schema, "__fields__") and hasattr(schema, "schema"):  # Pydantic 1
        return dict(schema.schema())
    try:
        return convert_to_json_schema(schema)
    except RecursionError:  # LangChain cannot convert a TypedDict that contains itself.
        return TypeAdapter(schema).json_schema()


def define_tool(tool: Any) -> ToolDefinition:
    source = getattr(tool, "tool_call_schema", tool)
    try:
        original = schema_of(source) if isinstance(source, type | Mapping) else {}
        # LangChain writes references out, which cuts a recursive schema short.
        recursive = with_object_at_root(original) if is_recursive(original) else None
        is_plain_class = isinstance(tool, type) and (recursive or dataclasses.is_dataclass(tool))
        function = convert_to_openai_tool(recursive or original if is_plain_class else tool)[
            "function"
        ]
    except (KeyError, ValueError, TypeError) as error:
        raise ModelInvalidRequestError(
            f"{tool!r:.200} cannot be used as a tool: {error}"
        ) from error
    parameters = recursive or function.get("parameters") or {}
    return {
        "type": "function",
        "function": {
            "name": function["name"],
            "description": function.get("description") or "",
            "parameters": {"type": "object", "properties": {}, **parameters},
        },
    }


def with_object_at_root(schema: dict[str, Any]) -> dict[str, Any]:
    """Pydantic makes a recursive model a mere reference, and templates look for `properties`."""
    if "$ref" not in schema:
        return schema
    rest = {key: value for key, value in schema.items() if key != "$ref"}
    return {**resolve(schema, schema["$ref"]), **rest}


@dataclass(frozen=True)
class Toolset:
    """The bound tools, and what the caller allows the model to do with them."""

    definitions: Sequence[ToolDefinition]
    schemas: Mapping[str, Schema]
    callable_names: Sequence[str]
    must_call: bool = False
    parallel: bool = True

    @classmethod
    def of(cls, tools: Sequence[Any], choice: Any = None, parallel: bool | None = None) -> Toolset:
        if len(tools) > MOST_TOOLS:
            raise ModelInvalidRequestError(
                f"{len(tools):,} tools are bound, and the limit is {MOST_TOOLS:,}. Bind fewer."
            )
        by_name: dict[str, ToolDefinition] = {}
        for tool in map(define_tool, tools):
            name = tool["function"]["name"]
            known = by_name.setdefault(name, tool)["function"]["parameters"]
            if list(known["properties"]) != list(tool["function"]["parameters"]["properties"]):
                raise ModelInvalidRequestError(
                    f"Two different tools are named {name!r}. Rename one of them."
                )
        schemas = {name: _parameters_of(tool) for name, tool in by_name.items()}
        every = cls(list(by_name.values()), schemas, list(by_name), parallel=parallel is not False)
        return every._choosing(choice)

    def _choosing(self, choice: Any) -> Toolset:
        if isinstance(choice, Mapping):
            choice = choice.get("function", choice).get("name") or choice.get("type")
        if choice in (None, "auto"):
            return self
        if choice in (False, "none"):
            return dataclasses.replace(self, callable_names=())
        if choice in self.schemas:
            return dataclasses.replace(
                self, callable_names=[choice], must_call=True, parallel=False
            )
        if choice in (True, "any", "required") and self.schemas:
            return dataclasses.replace(self, must_call=True)
        raise ModelInvalidRequestError(
            f'tool_choice={choice!r} cannot be met. It takes "auto", "any", "none" or the name of '
            f"a bound tool, and the bound tools are: {', '.join(self.schemas) or 'none'}."
        )


def _parameters_of(tool: ToolDefinition) -> Schema:
    parameters = tool["function"]["parameters"]
    plain = {"type", "properties", "required", "title", "description"}
    takes_nothing = not parameters["properties"] and set(parameters) <= plain
    return Schema.of({**parameters, "additionalProperties": False} if takes_nothing else parameters)
