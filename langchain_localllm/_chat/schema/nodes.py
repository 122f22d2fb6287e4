"""Walks a JSON Schema, and follows its references."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from langchain_core.exceptions import ModelInvalidRequestError

Node = dict[str, Any]

_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")

_CHILDREN = (
    *("items", "prefixItems", "additionalProperties", "contains", "propertyNames"),
    *("additionalItems", "unevaluatedProperties", "unevaluatedItems"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)


def map_subschemas(node: Any, change: Callable[[Any, str], Any]) -> Any:
    """Return a copy of `node`, with each direct subschema replaced by `change(child, keyword)`."""
    if not isinstance(node, Mapping):
        return node
    result = dict(node)
    for keyword, value in node.items():
        if keyword in _MAPS and isinstance(value, Mapping):
            result[keyword] = {name: change(child, keyword) for name, child in value.items()}
        elif keyword in _CHILDREN and isinstance(value, list):
            result[keyword] = [change(child, keyword) for child in value]
        elif keyword in _CHILDREN:
            result[keyword] = change(value, keyword)
    return result


def resolve(root: Mapping[str, Any], reference: str) -> Any:
    """Return the node that a local `$ref` points to. Raise for any other reference."""
    node: Any = root
    try:
        anchor, *steps = unquote(reference).split("/")
        if anchor != "#":
            raise KeyError(anchor)
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key)] if isinstance(node, list) else node[key]
    except (LookupError, TypeError, ValueError):
        raise ModelInvalidRequestError(
            f"The schema's $ref {reference!r} does not point into the schema itself. "
            'Put what it refers to under "$defs".'
        ) from None
    return node


def without_nulls(node: Any, _keyword: str = "") -> Any:
    """Return a schema without null keywords, such as the `"required": null` of many servers."""
    if not isinstance(node, Mapping):
        return node
    kept = {k: v for k, v in node.items() if v is not None or k in ("const", "default")}
    return map_subschemas(kept, without_nulls)


def without_keywords(node: Any, *keywords: str) -> Any:
    if not isinstance(node, Mapping):
        return node
    kept = {keyword: value for keyword, value in node.items() if keyword not in keywords}
    return map_subschemas(kept, lambda child, _: without_keywords(child, *keywords))


def subschemas(node: Any) -> Iterator[Node]:
    """Yield a schema and all its subschemas, without following references."""
    unseen = [node]
    while unseen:
        if isinstance(node := unseen.pop(), dict):
            yield node
            map_subschemas(node, lambda child, _: unseen.append(child))
