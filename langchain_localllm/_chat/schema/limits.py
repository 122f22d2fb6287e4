"""Size limits on a schema, checked before anything recurses into it or inlines its references."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._common.graphs import longest_chain

from .nodes import resolve

MOST_TOOLS = 1024
_DEEPEST = 64
_MOST_VALUES = 50_000
_MOST_CHARACTERS = 1_000_000
_LONGEST_CHAIN = 256


@dataclass
class _Size:
    values: int = 0
    depth: int = 0
    characters: int = 0

    def add(self, value: Any, depth: int, target: _Size) -> None:
        """Count a value and the `target` that it refers to, and raise if a limit is passed."""
        self.values += 1 + target.values
        self.depth = max(self.depth, depth + target.depth)
        self.characters += target.characters + (len(value) if isinstance(value, str) else 0)
        is_too_long = self.values > _MOST_VALUES or self.characters > _MOST_CHARACTERS
        if is_too_long or self.depth > _DEEPEST:
            raise ModelInvalidRequestError(
                f"The schema is too large. With its references written out it may have "
                f"{_MOST_VALUES:,} values and {_DEEPEST} levels, and its texts "
                f"{_MOST_CHARACTERS:,} characters. Simplify it, or split it over several calls."
            )


def check_schema_size(schema: Mapping[str, Any]) -> None:
    as_written, nothing = _Size(), _Size()
    for value, depth in _walk(schema):
        as_written.add(value, depth, nothing)
    parts, references = _references(schema)
    try:
        order = list(TopologicalSorter(references).static_order())
    except CycleError:  # A recursive schema keeps its references.
        if longest_chain(references) > _LONGEST_CHAIN:
            raise ModelInvalidRequestError(
                f"The schema is too large: its references lead through more than {_LONGEST_CHAIN} "
                "definitions in a row. Simplify it, or split it over several calls."
            ) from None
        return
    sizes: dict[str, _Size] = {}
    for name in order:
        sizes[name] = size = _Size()
        for value, depth in _walk(parts[name]):
            size.add(value, depth, sizes.get(_reference_in(value), nothing))


def is_recursive(schema: Mapping[str, Any]) -> bool:
    try:
        TopologicalSorter(_references(schema)[1]).prepare()
    except CycleError:
        return True
    return False


def _walk(root: Any) -> Iterator[tuple[Any, int]]:
    unseen = [(root, 0)]
    while unseen:
        value, depth = unseen.pop()
        yield value, depth
        if isinstance(value, Mapping):
            unseen += [(item, depth + 1) for pair in value.items() for item in pair]
        elif isinstance(value, list | tuple):
            unseen += [(item, depth + 1) for item in value]


def _reference_in(value: Any) -> str:
    reference = value.get("$ref") if isinstance(value, Mapping) else None
    return reference if isinstance(reference, str) else ""


def _references(schema: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, set[str]]]:
    """Return the root and each `$ref` target by reference, and the references inside each."""
    parts = {"#": {k: v for k, v in schema.items() if k not in ("$defs", "definitions")}}
    references: dict[str, set[str]] = {}
    unseen = ["#"]
    while unseen:
        name = unseen.pop()
        references[name] = {_reference_in(value) for value, _ in _walk(parts[name])} - {""}
        for target in references[name] - parts.keys():
            parts[target] = resolve(schema, target)
            unseen.append(target)
    return parts, references
