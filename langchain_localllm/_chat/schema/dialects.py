"""Rewrites older drafts and OpenAPI's dialect as draft 2020-12, so one set of rules serves all."""

import re
from collections.abc import Mapping
from typing import Any

from .nodes import Node, map_subschemas

# In drafts before 2019, the keywords beside a `$ref` are ignored.
_OLD_DRAFT = re.compile(r"draft-0\d")
_RULES = (
    *("type", "enum", "const", "required", "additionalProperties", "pattern", "format"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"),
)


def to_draft_2020(node: Any, draft: str) -> Any:
    """Return a schema rewritten as draft 2020-12. `draft` is the root's `$schema`."""
    if not isinstance(node, Mapping):
        return node
    ignored = _RULES if "$ref" in node and _OLD_DRAFT.search(draft) else ()
    node = {k: v for k, v in node.items() if k not in ("$schema", "$id", "id", *ignored)}
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("dependencies"), Mapping):
        needs = node.pop("dependencies").items()
        node["dependentRequired"] = {name: on for name, on in needs if isinstance(on, list)}
        node["dependentSchemas"] = {name: on for name, on in needs if not isinstance(on, list)}
    _move_enum_to_items(node)
    if node.pop("nullable", None) is True:
        _allow_null(node)
    return map_subschemas(node, lambda child, _: to_draft_2020(child, draft))


def _move_enum_to_items(node: Node) -> None:
    """Move an array's `enum` of non-arrays to its items, since no array could satisfy it."""
    choices, items = node.get("enum"), node.get("items", {})
    is_misplaced = isinstance(choices, list) and not any(isinstance(c, list) for c in choices)
    if node.get("type") == "array" and is_misplaced and isinstance(items, Mapping):
        node["items"] = {**items, "enum": node.pop("enum")}


def _allow_null(node: Node) -> None:
    kinds = node.get("type")
    if isinstance(kinds, str | list) and "null" not in kinds:
        node["type"] = [*([kinds] if isinstance(kinds, str) else kinds), "null"]
    rules = ("$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const")
    if moved := {keyword: node.pop(keyword) for keyword in rules if keyword in node}:
        node["anyOf"] = [moved, {"type": "null"}]
