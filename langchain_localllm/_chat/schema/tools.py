"""Converts tools and schemas, in every form that LangChain accepts, and applies `tool_choice`."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from langchain_core.utils.json_schema import dereference_refs
from pydantic import BaseModel, TypeAdapter

from .limits import MOST_TOOLS, check_schema_size, is_recursive
from .nodes import resolve, without_keywords, without_nulls
from .schema import Schema
from .string_formats import ZoneAwareGenerator, has_zone_rule, is_from_pydantic, with_optional_zones

ToolDefinition = dict[str, Any]
"""OpenAI's shape: `{"type": "function", "function": {"name", "description", "parameters"}}`."""


def schema_of(schema: Any) -> dict[str, Any]:
    """Return the JSON Schema of a class, a tool or a dict, with its references intact."""
    check_schema_size(found := _schema_of(schema))
    return with_optional_zones(found) if _is_from_python(schema, found) else found


def _is_from_python(source: Any, schema: Mapping[str, Any]) -> bool:
    """Whether a schema came from Python types, so that its formats mean what Pydantic accepts."""
    return not isinstance(source, Mapping) or is_from_pydantic(schema)


def _schema_of(schema: Any) -> dict[str, Any]:
    if isinstance(schema, type) and (issubclass(schema, BaseModel) or is_dataclass(schema)):
        return TypeAdapter(schema).json_schema(schema_generator=ZoneAwareGenerator)
    if isinstance(schema, Mapping):
        function = schema["function"] if isinstance(schema.get("function"), Mapping) else schema
        wrapped = (function.get(key) for key in ("parameters", "input_schema", "schema"))
        return dict(next((inner for inner in wrapped if isinstance(inner, Mapping)), schema))
    if hasattr(schema, "__fields__") and hasattr(schema, "schema"):  # Pydantic 1
        return dict(schema.schema())
    try:
        return convert_to_json_schema(schema)
    except RecursionError:  # LangChain cannot convert a TypedDict that contains itself.
        return TypeAdapter(schema).json_schema()
    except ValueError:
        raise ModelInvalidRequestError(
            f"{schema!r:.200} is no schema. Give a class, or a JSON Schema as a dict."
        ) from None


def define_tool(tool: Any) -> ToolDefinition:
    """Return any form of tool in OpenAI's shape, or raise if it cannot be used."""
    try:
        function = _function_of(tool)
        name, description = function["name"], function.get("description") or ""
        parameters = without_nulls(function.get("parameters") or {})
        if not (name and isinstance(name, str) and isinstance(description, str)):
            raise TypeError("its name and description must be texts")
        properties = parameters.get("properties", {}) if isinstance(parameters, dict) else None
        if not isinstance(properties, dict):
            raise TypeError("its `parameters` and their `properties` must be objects")
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ModelInvalidRequestError(
            f"{reprlib.repr(tool)} cannot be used as a tool: {error!s:.300}"
        ) from error
    parameters = {"type": "object", "properties": {}, **parameters}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def _function_of(tool: Any) -> Mapping[str, Any]:
    """Return a tool's name, description and parameters.

    LangChain's conversion inlines references without a limit and truncates recursive schemas, so
    the size is checked first, and those schemas bypass it.
    """
    if isinstance(tool, Mapping):  # LangChain only unwraps a dict, which is safe.
        tool_dict = with_object_at_root(dict(tool))
        function: dict[str, Any] = convert_to_openai_tool(tool_dict)["function"]
        if isinstance(parameters := function.get("parameters"), Mapping):
            check_schema_size(parameters)
            if _is_from_python(tool, _schema_of(tool)):
                parameters = with_optional_zones(parameters)
            return {**function, "parameters": with_object_at_root(dict(parameters))}
        return function
    source = getattr(tool, "tool_call_schema", tool)
    if callable(source) and not isinstance(source, type):
        from langchain_core.tools import create_schema_from_function

        name = getattr(source, "__name__", "tool")
        source = create_schema_from_function(
            name, source, filter_args=(), parse_docstring=True, include_injected=False
        )
    schema = schema_of({"schema": source} if isinstance(source, Mapping) else source)
    if not (is_recursive(schema) or has_zone_rule(schema) or is_dataclass(tool)):
        function = dict(convert_to_openai_tool(tool)["function"])
        if _is_from_python(source, source):
            function["parameters"] = with_optional_zones(function.get("parameters"))
        return function
    schema = with_object_at_root(schema)
    if hasattr(tool, "tool_call_schema"):
        return {"name": tool.name, "description": tool.description, "parameters": schema}
    name, description = schema.pop("title", tool.__name__), schema.pop("description", "")
    return {"name": name, "description": description, "parameters": schema}


def with_object_at_root(schema: dict[str, Any]) -> dict[str, Any]:
    """Inline a root `$ref`, as Pydantic gives a recursive model. Templates need `properties`."""
    target = resolve(schema, schema["$ref"]) if isinstance(schema.get("$ref"), str) else None
    if not isinstance(target, dict):
        return schema
    return {**target, **{key: value for key, value in schema.items() if key != "$ref"}}


@dataclass(frozen=True)
class Toolset:
    """The bound tools, and which of them `tool_choice` allows or requires."""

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
            known = by_name.setdefault(name, tool)
            if known is not tool and _signature_of(known) != _signature_of(tool):
                raise ModelInvalidRequestError(
                    f"Two different tools are named {name!r}. Rename one of them."
                )
        schemas = {name: _parameters_of(tool) for name, tool in by_name.items()}
        every = cls(list(by_name.values()), schemas, list(by_name), parallel=parallel is not False)
        return every._with_choice(choice, parallel)

    def _with_choice(self, choice: Any, parallel: bool | None) -> Toolset:
        allowed = choice.get("allowed_tools") if isinstance(choice, Mapping) else None
        if isinstance(allowed, Mapping):
            return self._with_allowed(allowed)._with_choice(allowed.get("mode"), parallel)
        choice = _name_in(choice)
        if choice in (None, False, "auto"):
            return self
        if choice == "none":
            return replace(self, callable_names=())
        if isinstance(choice, str) and choice in self.schemas:
            return replace(self, callable_names=[choice], must_call=True, parallel=bool(parallel))
        if choice in (True, "any", "required") and self.callable_names:
            return replace(self, must_call=True)
        raise ModelInvalidRequestError(
            f'tool_choice={choice!r:.200} cannot be met. It takes "auto", "any", "none" or a '
            f"tool's name, and the bound tools are: {', '.join(self.schemas) or 'none':.500}."
        )

    def _with_allowed(self, allowed: Mapping[str, Any]) -> Toolset:
        """Apply `allowed_tools`. All tools stay in the prompt, which keeps the cached prefix."""
        tools = allowed.get("tools")
        names: list[Any] = [*map(_name_in, tools)] if isinstance(tools, list) else [tools]
        if unknown := [n for n in names if not (isinstance(n, str) and n in self.schemas)]:
            raise ModelInvalidRequestError(
                f"allowed_tools names {unknown[0]!r:.200}, which is not bound."
            )
        return replace(self, callable_names=list(dict.fromkeys(names)))


def _parameters_of(tool: ToolDefinition) -> Schema:
    """Return the schema of a tool's arguments. A tool that lists none accepts none."""
    parameters = tool["function"]["parameters"]
    plain = {"type", "properties", "required", "title", "description"}
    takes_nothing = not parameters["properties"] and set(parameters) <= plain
    closed = {**parameters, "additionalProperties": False} if takes_nothing else parameters
    try:
        return Schema.of(closed)
    except ModelInvalidRequestError as error:
        name = tool["function"]["name"]
        raise ModelInvalidRequestError(f"The tool {name!r:.200} cannot be bound. {error}") from None


def _name_in(choice: Any) -> Any:
    if not isinstance(choice, Mapping):
        return choice
    function = choice.get("function", choice)
    if not isinstance(function, Mapping):
        return choice
    return function.get("name") or choice.get("type") or choice


def _signature_of(tool: ToolDefinition) -> Any:
    """Return a tool's parameters without titles, descriptions and references, for comparison."""
    parameters = tool["function"]["parameters"]
    # LangChain takes any key named "$ref" for a reference, also a property of that name.
    with suppress(TypeError, KeyError, ValueError, AttributeError):
        if not is_recursive(parameters):
            parameters = dereference_refs(parameters)
    return without_keywords(parameters, "title", "description", "$defs", "definitions")
