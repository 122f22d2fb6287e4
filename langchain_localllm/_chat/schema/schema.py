"""JSON Schemas: what a grammar can enforce of one, and checking the rest afterwards."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import regex
from langchain_core.exceptions import ModelInvalidRequestError

Node = dict[str, Any]

_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_CHILDREN = (
    *("items", "prefixItems", "additionalProperties", "contains", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
_ADDS_PROPERTIES = {"anyOf", "oneOf", "allOf", "$ref", "if", "patternProperties", "minProperties"}
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
_ROOT = "#/$defs/root"


def map_subschemas(node: Any, change: Callable[[Any, str], Any]) -> Any:
    """A copy of `node` with `change(child, keyword)` for each schema directly inside it."""
    if not isinstance(node, Mapping):
        return node
    result = dict(node)
    for keyword, value in node.items():
        if keyword in _MAPS:
            result[keyword] = {name: change(child, keyword) for name, child in value.items()}
        elif keyword in _CHILDREN and isinstance(value, list):
            result[keyword] = [change(child, keyword) for child in value]
        elif keyword in _CHILDREN:
            result[keyword] = change(value, keyword)
    return result


def resolve(root: Node, reference: str) -> Any:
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


class Schema:
    def __init__(self, source: Node) -> None:
        self.source = source
        self._validator = _validator_for(source)
        self.enforced: Node = _enforceable(source)
        """What the grammar follows. It leaves out what cannot be enforced, and invented keys."""
        self._check_references(source)

    @staticmethod
    def of(source: Mapping[str, Any]) -> Schema:
        try:
            return _cached(json.dumps(source, allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise ModelInvalidRequestError(f"A schema must be plain JSON: {error}") from None

    def problem_with(self, value: Any) -> str | None:
        error = next(self._validator.iter_errors(value), None)
        return error and f"{error.json_path} breaks `{error.validator}`: {error.message}"

    def accepts_property(self, key: str, value: Any) -> bool:
        other = self.source.get("additionalProperties", True)
        node = self.source.get("properties", {}).get(key, other)
        return next(self._validator.descend(value, node), None) is None

    def standalone(self, node: Any) -> Node:
        """A part of the enforced schema, with whatever it refers to."""
        if not isinstance(node, Mapping):
            return {}
        if '"$ref"' not in json.dumps(node):
            return dict(node)
        return {**_rehomed(node), "$defs": {"root": _rehomed(self.enforced)}}

    def _check_references(self, node: Any, _keyword: str = "") -> None:
        if isinstance(node, Mapping) and "$ref" in node:
            resolve(self.source, node["$ref"])
        map_subschemas(node, self._check_references)


@lru_cache(maxsize=1024)
def _cached(source: str) -> Schema:
    return Schema(json.loads(source))


def _enforceable(node: Any, keyword: str = "") -> Any:
    if not isinstance(node, Mapping):
        return node
    properties = node.get("properties")
    combines = not _ADDS_PROPERTIES.isdisjoint(node)
    # A schema that is only one of several for an object cannot close it.
    partial = keyword == "part" or "allOf" in node or bool(combines and properties)

    def change(child: Any, under: str) -> Any:
        return _enforceable(child, "part" if partial and under.endswith("Of") else under)

    result = map_subschemas(node, change)
    if _BEYOND_REGULAR.search(result.get("pattern", "")):
        del result["pattern"]
    is_complete = properties and set(node.get("required", ())) <= set(properties)
    if is_complete and not combines and keyword != "part":
        result.setdefault("additionalProperties", False)
    return result


def _rehomed(node: Any, _keyword: str = "") -> Any:
    result = map_subschemas(node, _rehomed)
    if isinstance(result, dict):
        result.pop("$id", None)
        if "$ref" in result:
            result["$ref"] = _ROOT + result["$ref"].removeprefix("#")
    return result


def _validator_for(source: Node) -> Any:
    import jsonschema
    from referencing import Registry

    def pattern(validator: Any, expression: str, value: Any, _schema: Node) -> Iterator[Exception]:
        # Unlike `re`, this knows the Unicode classes that JSON Schema allows.
        if isinstance(value, str) and not regex.search(expression, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {expression!r}")

    errors: list[Any] = []
    drafts = jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator
    for draft in drafts:
        errors.append(next(draft(draft.META_SCHEMA).iter_errors(source), None))
        if errors[-1] is None:
            extended = jsonschema.validators.extend(draft, {"pattern": pattern})  # type: ignore[no-untyped-call]
            # An empty registry never fetches a reference.
            return extended(source, registry=Registry())
    first = jsonschema.exceptions.best_match(errors[:1])
    raise ModelInvalidRequestError(
        f"This is not a valid JSON Schema. At {first.json_path}: {first.message}"
    )
