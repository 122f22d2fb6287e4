"""What a grammar can enforce of a schema. The rest is checked after the reply."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from .nodes import map_subschemas
from .patterns import portable

_ADDS_PROPERTIES = {"anyOf", "oneOf", "allOf", "$ref", "if", "patternProperties", "minProperties"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OF_SCALARS = (*_BOUNDS, "pattern", "format", "minLength", "maxLength")


def enforceable(node: Any, keyword: str = "", *, is_tool: bool = False) -> Any:
    """A tool also loses rules that contradict each other, which would fail every other tool."""
    if not isinstance(node, Mapping):
        return node
    properties = node.get("properties")
    combines = not _ADDS_PROPERTIES.isdisjoint(node)
    # A schema that is only one of several for an object cannot close it.
    partial = keyword == "part" or "allOf" in node or bool(combines and properties)

    def change(child: Any, under: str) -> Any:
        return enforceable(
            child, "part" if partial and under.endswith("Of") else under, is_tool=is_tool
        )

    result = map_subschemas(node, change)
    if "pattern" in result:
        result["pattern"] = portable(result["pattern"])
    for name in result.keys() & _OF_SCALARS:
        if not _compiles({name: result[name]}):
            del result[name]
    if is_tool and not _compiles(rules := {n: result[n] for n in _OF_SCALARS if n in result}):
        result = {name: value for name, value in result.items() if name not in rules}
    if not all(_compiles({"pattern": key}) for key in result.get("patternProperties", ())):
        del result["patternProperties"]
        result.pop("additionalProperties", None)
    is_complete = properties and set(node.get("required", ())) <= set(properties)
    if is_complete and not combines and keyword != "part":
        result.setdefault("additionalProperties", False)
    return result


def _compiles(rules: Mapping[str, Any]) -> bool:
    kinds = {"integer" if name in _BOUNDS else "string" for name in rules}
    if any(isinstance(value, float) for value in rules.values()):
        kinds = {kind.replace("integer", "number") for kind in kinds}
    return all(_is_valid(json.dumps({"type": kind, **rules})) for kind in kinds)


@lru_cache(maxsize=4096)
def _is_valid(schema: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(f"start: %json {schema}")
