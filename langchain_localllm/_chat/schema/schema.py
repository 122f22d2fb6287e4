"""A JSON Schema of a tool or an answer, checked and ready for grammars and validation."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from .enforceable import enforceable
from .limits import is_recursive
from .nodes import Node, map_subschemas, modernised, resolve, subschemas, without_nulls

_ROOT = "#/$defs/root"
_BRANCHES = ("allOf", "anyOf", "oneOf")


class Schema:
    def __init__(self, source: Node, *, is_tool: bool) -> None:
        # jsonschema is slow to import.
        from .validation import Validator, check_schema

        self.source = source
        self._root = root = _with_targets_as_definitions(modernised(source))
        check_schema(root)
        self._validator = Validator(root)
        self.enforced: Node = enforceable(root, is_tool=is_tool)
        """What the grammar follows. It leaves out what cannot be enforced, and invented keys."""

    @staticmethod
    def of(source: Mapping[str, Any], *, is_tool: bool = False) -> Schema:
        try:
            return _cached(json.dumps(source, allow_nan=False), is_tool)
        except (TypeError, ValueError, RecursionError) as error:
            raise ModelInvalidRequestError(f"A schema must be plain JSON: {error}") from None

    def problem_with(self, value: Any) -> str | None:
        return self._validator.problem_with(value)

    def accepts_property(self, key: str, value: Any) -> bool:
        """Whether the root, or one of its branches that names the key, takes this value."""
        nodes = [
            node["properties"][key] for node in self._roots if key in node.get("properties", ())
        ]
        nodes = nodes or [self._root.get("additionalProperties", True)]
        return any(self._validator.problem_with(value, node) is None for node in nodes)

    def standalone(self, node: Any) -> Node:
        """A part of the enforced schema, with whatever it refers to."""
        if not isinstance(node, Mapping):
            return {}
        if '"$ref"' not in json.dumps(node):
            return dict(node)
        return {**_rehomed(node), "$defs": {"root": _rehomed(self.enforced)}}

    def reachable_from(self, node: Node) -> Iterator[Node]:
        """The parts of the enforced schema that a value of `node` can meet."""
        unseen, followed = [node], set()
        while unseen:
            for part in subschemas(unseen.pop()):
                yield part
                if (reference := part.get("$ref")) and reference not in followed:
                    followed.add(reference)
                    unseen.append(resolve(self.enforced, reference))

    def may_recur_in(self, node: Any) -> bool:
        return self._is_recursive and any("$ref" in part for part in subschemas(node))

    @cached_property
    def _is_recursive(self) -> bool:
        return is_recursive(self._root)

    @cached_property
    def _roots(self) -> list[Node]:
        found = [self._root]
        for node in found:
            inner = [branch for keyword in _BRANCHES for branch in node.get(keyword, ())]
            inner += [resolve(self._root, node["$ref"])] if "$ref" in node else []
            found += [n for n in inner if isinstance(n, dict) and all(n is not f for f in found)]
        return found


@lru_cache(maxsize=1024)
def _cached(source: str, is_tool: bool) -> Schema:
    return Schema(without_nulls(json.loads(source)), is_tool=is_tool)


def _with_targets_as_definitions(root: Node) -> Node:
    """What is referred to outside the schema's keywords, as OpenAPI's components are, moves in."""
    known, names = {id(node) for node in subschemas(root)}, dict[str, str]()
    unseen, moved = [root], {}
    while unseen:
        for node in subschemas(unseen.pop()):
            if not isinstance(reference := node.get("$ref"), str):
                continue
            if reference not in names and id(target := resolve(root, reference)) not in known:
                names[reference] = name = f"moved-{len(names)}"
                moved[name] = modernised(without_nulls(target))
                unseen.append(moved[name])
            if reference in names:
                node["$ref"] = f"#/$defs/{names[reference]}"
    return {**root, "$defs": {**root.get("$defs", {}), **moved}} if moved else root


def _rehomed(node: Any, _keyword: str = "") -> Any:
    result = map_subschemas(node, _rehomed)
    if isinstance(result, dict) and "$ref" in result:
        result["$ref"] = _ROOT + result["$ref"].removeprefix("#")
    return result
