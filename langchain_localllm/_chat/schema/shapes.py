"""The normal form of a schema, from which grammars are written.

A shape accepts every value that its schema accepts. Rules that it cannot express are left out,
so it may accept more, and validation decides afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .nodes import Node, resolve

Conjunction = tuple[Node, ...]
"""Schemas whose own keywords all apply to one value. Their references and unions are resolved."""

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_PYTHON_TYPES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
# Unions multiply, and so do the combinations of recursive definitions.
_MOST_FORMS, _MOST_SHAPES = 128, 20_000
_LEFT_OUT: Node = {}
"""Stands in a conjunction for a part that was too large or too circular to resolve."""
# Rules about a whole value, which may name keys or change their verdict when one is removed.
_UNMODELLED = {
    *("if", "not", "dependentSchemas", "dependentRequired", "minProperties", "propertyNames"),
    *("unevaluatedProperties", "unevaluatedItems", "uniqueItems", "contains", "const", "enum"),
    "maxProperties",
}


class Shape:
    """The values that fit all of `nodes`, as a list of alternatives."""

    def __init__(self, catalog: Catalog, nodes: Conjunction) -> None:
        self._catalog = catalog
        self.nodes = nodes

    @cached_property
    def forms(self) -> list[Form]:
        """The alternatives, each of one type. Empty if no value fits."""
        conjunctions = _product(self._catalog.expand(node) for node in self.nodes)
        forms = [form for parts in conjunctions for form in _forms_of(self._catalog, parts)]
        return [form for form in forms if form.is_possible]

    def of_type(self, kind: str) -> list[Form]:
        return [form for form in self.forms if form.type == kind]


@dataclass(frozen=True, eq=False)
class Form:
    """One alternative of a shape. It has one JSON type, or "integer"."""

    catalog: Catalog
    type: str
    parts: Conjunction
    constants: Sequence[Any] = ()
    """The scalars that `const` or `enum` allow. Empty if the schema lists none."""

    def values_of(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def counts(self, noun: str) -> tuple[int, int | None]:
        """Return the minimum and maximum of "Length", "Items" or "Properties"."""
        most = self.values_of(f"max{noun}")
        return int(max([0, *self.values_of(f"min{noun}")])), int(min(most)) if most else None

    @property
    def bounds(self) -> tuple[float, float]:
        """A number's inclusive lower and upper bounds. An integer's are whole and exact."""
        low, above = (max([-math.inf, *self.values_of(k)]) for k in ("minimum", "exclusiveMinimum"))
        high, below = (min([math.inf, *self.values_of(k)]) for k in ("maximum", "exclusiveMaximum"))
        if self.type != "integer":
            return max(low, above), min(high, below)
        return max(-_floor(-low), _floor(above) + 1), min(_floor(high), -_floor(-below) - 1)

    @property
    def is_possible(self) -> bool:
        if self.type in ("integer", "number"):
            return self.bounds[0] <= self.bounds[1]
        noun = {"string": "Length", "array": "Items", "object": "Properties"}.get(self.type, "")
        least, most = self.counts(noun)
        return most is None or least <= most

    @property
    def is_whole(self) -> bool:
        """Whether no rule that could concern the value's keys, at any depth, was left out."""
        return all(part is not _LEFT_OUT and _UNMODELLED.isdisjoint(part) for part in self.parts)

    @property
    def lists_its_keys(self) -> bool:
        """Whether an object's schema has `properties`, and says nothing about any other key."""
        is_open = any(
            self.values_of(rule) for rule in ("additionalProperties", "patternProperties")
        )
        return self.is_whole and any(self.values_of("properties")) and not is_open

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(key for keys in self.values_of("required") for key in keys)

    @cached_property
    def keys(self) -> dict[str, Shape]:
        """The keys that an object's schema names, in its order."""
        lists = [*self.values_of("properties"), *self.values_of("required")]
        names = dict.fromkeys(key for keys in lists for key in keys)
        return {name: self._property(name) for name in names}

    @property
    def required_nullable(self) -> list[str]:
        """The required keys whose value may be null."""
        return [key for key in self.keys if key in self.required and self.keys[key].of_type("null")]

    @cached_property
    def other_keys(self) -> Shape:
        return self._property(None)

    @property
    def key_patterns(self) -> list[str]:
        """The patterns of which each key outside `keys` must match one. Empty allows any."""
        closed = (part for part in self.parts if part.get("additionalProperties") is False)
        return list(next(closed, {}).get("patternProperties", ()))

    def value_at(self, key: str) -> Shape:
        return self.keys.get(key, self.other_keys)

    @property
    def prefix_length(self) -> int:
        return max(map(len, self.values_of("prefixItems")), default=0)

    def item_at(self, index: int) -> Shape:
        return self.catalog.shape(
            fixed[index] if index < len(fixed) else part.get("items", True)
            for part in self.parts
            for fixed in [part.get("prefixItems", ())]
        )

    def _property(self, key: str | None) -> Shape:
        return self.catalog.shape(
            part["properties"][key]
            if key in part.get("properties", ())
            else self.catalog.unnamed_property(part)
            for part in self.parts
        )


class Catalog:
    """The shapes of one root schema. Each is made once, which lets a schema contain itself."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._shapes: dict[tuple[int, ...], Shape] = {}
        # By a node's id. Each entry keeps its node, so that the id is not used again.
        self._expanded: dict[int, tuple[Node, list[Conjunction]]] = {}
        self._unnamed: dict[int, tuple[Node, Node]] = {}

    def shape(self, nodes: Iterable[Any]) -> Shape:
        rules = [node for node in nodes if node is not True and node != {}]
        if any(node is False for node in rules):
            return NOTHING
        unique = {id(node): node for node in rules}
        if not unique:
            return ANYTHING
        if (key := tuple(unique)) not in self._shapes and len(self._shapes) >= _MOST_SHAPES:
            return ANYTHING
        return self._shapes.setdefault(key, Shape(self, tuple(unique.values())))

    def expand(self, node: Any, path: tuple[int, ...] = ()) -> list[Conjunction]:
        """Resolve a schema's references and unions into alternatives."""
        if isinstance(node, bool):
            return [()] if node else []
        if id(node) in path:
            return [(_LEFT_OUT,)]
        if id(node) not in self._expanded:
            path += (id(node),)
            inner = [resolve(self._root, node["$ref"])] if "$ref" in node else []
            factors = [self.expand(part, path) for part in (*inner, *node.get("allOf", ()))]
            for branches in filter(None, (node.get("anyOf"), node.get("oneOf"))):
                factors.append([one for branch in branches for one in self.expand(branch, path)])
            self._expanded[id(node)] = node, _product([[(node,)], *factors])
        return self._expanded[id(node)][1]

    def unnamed_property(self, node: Node) -> Any:
        """Return a schema for any key outside `properties`: the union of all that may apply."""
        other = node.get("additionalProperties", True)
        if not node.get("patternProperties"):
            return other
        union = {"anyOf": [*node["patternProperties"].values(), other]}
        return self._unnamed.setdefault(id(node), (node, union))[1]


ANYTHING = Shape(Catalog({}), ())
NOTHING = Shape(Catalog({}), ({"enum": []},))


def with_integers(value: Any, shapes: Sequence[Shape]) -> Any:
    """Turn 5.0 and 1e3 into ints wherever the schema takes integers and no other numbers."""
    forms = [form for shape in dict.fromkeys(shapes) for form in shape.forms]
    if isinstance(value, dict):
        objects = [form for form in forms if form.type == "object"]
        return {k: with_integers(v, [f.value_at(k) for f in objects]) for k, v in value.items()}
    if isinstance(value, list):
        arrays = [form for form in forms if form.type == "array"]
        return [with_integers(v, [f.item_at(i) for f in arrays]) for i, v in enumerate(value)]
    kinds = {form.type for form in forms} & {"integer", "number"}
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and kinds == {"integer"} else value


def _product(factors: Iterable[list[Conjunction]]) -> list[Conjunction]:
    result: list[Conjunction] = [()]
    for factor in factors:
        if min(len(result), len(factor)) > 1 and len(result) * len(factor) > _MOST_FORMS:
            factor = [(_LEFT_OUT,)]
        merged = ({id(n): n for n in (*first, *second)} for first in result for second in factor)
        result = list({frozenset(parts): tuple(parts.values()) for parts in merged}.values())
    return result if len(result) <= _MOST_SHAPES else [(_LEFT_OUT,)]


def _forms_of(catalog: Catalog, parts: Conjunction) -> list[Form]:
    types = [*_TYPES, "integer"]
    for part in parts:
        named = part.get("type", types)
        named = [named] if isinstance(named, str) else named
        types = [t for t in types if t in named or (t == "integer" and "number" in named)]
    lists = [[p["const"]] if "const" in p else p["enum"] for p in parts if {"const", "enum"} & {*p}]
    if not lists:
        return [Form(catalog, t, parts) for t in types if t != "integer" or "number" not in types]
    scalars: dict[str, list[Any]] = {}
    forms = []
    for value in min(lists, key=len):
        kind = _PYTHON_TYPES.get(type(value)) or ("number" if value % 1 else "integer")
        if kind in types and isinstance(value, list | dict):
            forms.append(Form(catalog, kind, (_schema_of_constant(value),)))
        elif kind in types:
            scalars.setdefault(kind, []).append(value)
    return [Form(catalog, kind, parts, values) for kind, values in scalars.items()] + forms


def _schema_of_constant(value: list[Any] | dict[str, Any]) -> Node:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _floor(number: float) -> float:
    return number if abs(number) == math.inf else math.floor(number)
