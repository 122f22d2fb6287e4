"""Reshapes a tool for a template that walks its schema by hand, until nothing of it is lost."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

from ..call_writer import to_json
from ..schema.nodes import Node, map_subschemas, subschemas, without_keywords
from ..schema.tools import ToolDefinition
from ..turns import Turn
from .template import RenderError, Template

_WORD = re.compile("[a-z0-9]+")
_ANCHOR = {"anchorq": {"type": "string", "description": "about"}}
_MAY_BE_HIDDEN = ("title", "required", "additionalProperties", "$schema", "$id", "nullable")
_TYPE_WORDS = {
    "string": ("str",),
    "integer": ("int", "number"),
    "number": ("number", "float"),
    "boolean": ("bool",),
    "array": ("array", "list", "[]"),
    "object": ("object", "dict", "{"),
    "null": ("null", "none", "optional"),
}


class ToolDisplay:
    """Reshapes tools for one template, so that the prompt shows all of each schema."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._cached = lru_cache(maxsize=2048)(self._reshape)

    def fit(self, tool: ToolDefinition) -> ToolDefinition:
        """Return the tool in a form that the template shows in full."""
        return tool if self._shows_everything else self._cached(to_json(tool))

    @cached_property
    def _shows_everything(self) -> bool:
        """Whether the template shows any schema in full, as one that writes it as JSON does."""
        inner = {"type": "string", "name": {"a": ["innerq"]}}
        return self._shows({"properties": {"type": inner}, "oneOf": [{"const": "outerq"}]})

    @cached_property
    def _baseline(self) -> str:
        return self._render({})

    def _reshape(self, source: str) -> ToolDefinition:
        function = json.loads(source)["function"]
        parameters, notes = function["parameters"], []
        for name, node in parameters["properties"].items():
            forms = (f for f in _simplifications(node) if self._shows({"properties": {name: f}}))
            if (form := next(forms, None)) is None:
                notes.append(f"Parameter {name}: {to_json(node)}")
            parameters["properties"][name] = form or self._renderable(
                name, _simplifications(node)[-1]
            )
        rest = {
            k: v for k, v in parameters.items() if k not in ("type", "properties", "description")
        }
        if not self._shows(rest):
            notes.append(f"The parameters also follow: {to_json(rest)}")
        function["description"] = " ".join(filter(None, [function["description"], *notes]))
        return {"type": "function", "function": function}

    def _renderable(self, name: str, plainest: Node) -> Node:
        """Return the schema, without its type if the template fails on that type."""
        if self._render({"properties": {name: plainest}}):
            return plainest
        return {"description": plainest["description"]}

    def _shows(self, parameters: Node) -> bool:
        """Whether the prompt gains each word of these parameters when they are added."""
        text, before = self._render(parameters), self._baseline
        return all(
            sum(text.count(word) - before.count(word) for word in spellings) >= count
            for spellings, count in Counter(_required_words(parameters)).items()
        )

    def _render(self, parameters: Node) -> str:
        properties = {**_ANCHOR, **parameters.get("properties", {})}
        whole = {"type": "object", "required": [], **parameters, "properties": properties}
        function = {"name": "toolq", "description": "useq", "parameters": whole}
        try:
            tools = [{"type": "function", "function": function}]
            return self._template.render([Turn("user", "?")], tools).lower()
        except RenderError:
            return ""


def _simplifications(node: Any) -> list[Node]:
    """Return ever plainer forms of a schema. The last has its rules in its description."""
    node = node if isinstance(node, dict) else {}
    branches = node.get("anyOf", ())
    others = [branch for branch in branches if branch != {"type": "null"}]
    plain = node
    if len(branches) == 2 and len(others) == 1 and isinstance(others[0], dict):
        plain = {**others[0], **{k: v for k, v in node.items() if k != "anyOf"}, "nullable": True}
    rules = {k: v for k, v in without_keywords(node, "title").items() if k != "description"}
    description = f"{node.get('description', '')} Schema: {to_json(rules)}".lstrip()
    kind = plain["type"] if isinstance(plain.get("type"), str) else "any"
    return [
        node,
        plain,
        {**plain, "description": description},
        {"type": kind, "description": description},
    ]


def _required_words(schema: Node) -> Iterator[tuple[str, ...]]:
    """Yield the words of a schema that a model must see, each with its accepted spellings."""
    for node in subschemas(schema):
        rules = map_subschemas(node, lambda *_: None)
        kinds = rules.pop("type", [])
        for kind in [kinds] if isinstance(kinds, str) else kinds:
            yield _TYPE_WORDS.get(kind, (kind,))
        if rules.get("nullable"):
            yield _TYPE_WORDS["null"]
        shown = [value for keyword, value in rules.items() if keyword not in _MAY_BE_HIDDEN]
        yield from ((word,) for text in _texts(shown) for word in _WORD.findall(text.lower()))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in chain(value, value.values()) if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
