"""The normal form of a schema: a list of alternatives, each of one type."""

from collections.abc import Mapping
from typing import Any

from .nodes import Node, resolve

_TYPES = ("string", "number", "boolean", "null", "array", "object")


def alternatives(root: Node, node: Any, seen: tuple[str, ...] = ()) -> list[Node]:
    """The schema as alternatives that have one type each and no references or unions."""
    node = dict(node) if isinstance(node, Mapping) else {}
    if reference := node.pop("$ref", None):
        target = resolve(root, reference)
        merged = {**target, **node} if isinstance(target, Mapping) else node
        return [] if reference in seen else alternatives(root, merged, (*seen, reference))
    if parts := node.pop("allOf", None):
        return alternatives(root, _both(_merged(root, parts, seen), node), seen)
    if branches := node.pop("anyOf", None) or node.pop("oneOf", None):
        merged_branches = [_both(node, b) if isinstance(b, Mapping) else node for b in branches]
        return [option for branch in merged_branches for option in alternatives(root, branch, seen)]
    if "const" in node or "enum" in node:
        constants = [node["const"]] if "const" in node else node["enum"]
        return [{"type": _type_of(value), "const": value} for value in constants]
    types = node.get("type") or ("object" if "properties" in node else _TYPES)
    return [{**node, "type": kind} for kind in ([types] if isinstance(types, str) else types)]


def _merged(root: Node, parts: list[Any], seen: tuple[str, ...]) -> Node:
    if len(parts) == 1 and isinstance(parts[0], Mapping):
        return dict(parts[0])
    merged: Node = {}
    for options in (alternatives(root, part, seen) for part in parts):
        if len(options) == 1:
            merged = _both(merged, options[0])
    return merged


def _both(first: Mapping[str, Any], second: Mapping[str, Any]) -> Node:
    merged = {**first, **second}
    if "properties" in first and "properties" in second:
        merged["properties"] = {**first["properties"], **second["properties"]}
    if isinstance(first.get("required"), list) and isinstance(second.get("required"), list):
        merged["required"] = list(dict.fromkeys([*first["required"], *second["required"]]))
    return merged


def _type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return kinds.get(type(value), "number")
