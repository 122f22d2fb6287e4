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
_UNSAID = ("title", "required", "additionalProperties", "$schema", "$id", "nullable")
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
    def __init__(self, template: Template) -> None:
        self._template = template
        self._cached = lru_cache(maxsize=2048)(self._reshape)

    def fit(self, tool: ToolDefinition) -> ToolDefinition:
        return tool if self._shows_everything else self._cached(to_json(tool))

    @cached_property
    def _shows_everything(self) -> bool:
        """As a template does that writes the schema out as JSON."""
        inner = {"type": "string", "name": {"a": ["innerq"]}}
        return self._shows({"properties": {"type": inner}, "oneOf": [{"const": "outerq"}]})

    @cached_property
    def _baseline(self) -> str:
        return self._render({})

    def _reshape(self, source: str) -> ToolDefinition:
        function = json.loads(source)["function"]
        parameters, notes = function["parameters"], []
        for name, node in parameters["properties"].items():
            forms = (f for f in _forms_of(node) if self._shows({"properties": {name: f}}))
            if (form := next(forms, None)) is None:
                notes.append(f"Parameter {name}: {to_json(node)}")
            parameters["properties"][name] = form or self._renderable(name, _forms_of(node)[-1])
        rest = {
            k: v for k, v in parameters.items() if k not in ("type", "properties", "description")
        }
        if not self._shows(rest):
            notes.append(f"The parameters also follow: {to_json(rest)}")
        function["description"] = " ".join(filter(None, [function["description"], *notes]))
        return {"type": "function", "function": function}

    def _renderable(self, name: str, plainest: Node) -> Node:
        """Some templates fail on a type that they do not know, but not on a missing one."""
        if self._render({"properties": {name: plainest}}):
            return plainest
        return {"description": plainest["description"]}

    def _shows(self, parameters: Node) -> bool:
        """Whether each of its words comes more often than without it."""
        text, before = self._render(parameters), self._baseline
        return all(
            sum(text.count(word) - before.count(word) for word in spellings) >= count
            for spellings, count in Counter(_facts(parameters)).items()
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


def _forms_of(node: Any) -> list[Node]:
    """From the schema as it is to the plainest, which says the rest in its description."""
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


def _facts(schema: Node) -> Iterator[tuple[str, ...]]:
    """The words that a model must see, each in any of its spellings."""
    for node in subschemas(schema):
        rules = map_subschemas(node, lambda *_: None)
        kinds = rules.pop("type", [])
        for kind in [kinds] if isinstance(kinds, str) else kinds:
            yield _TYPE_WORDS.get(kind, (kind,))
        if rules.get("nullable"):
            yield _TYPE_WORDS["null"]
        said = [value for keyword, value in rules.items() if keyword not in _UNSAID]
        yield from ((word,) for text in _texts(said) for word in _WORD.findall(text.lower()))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in chain(value, value.values()) if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
