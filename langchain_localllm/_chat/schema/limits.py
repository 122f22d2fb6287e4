"""The limits on a schema, which are checked before anything walks it or writes it out."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

MOST_TOOLS = 1024
_DEEPEST = 64
_MOST_VALUES = 50_000
_MOST_CHARACTERS = 1_000_000


def check_schema_size(schema: Mapping[str, Any]) -> None:
    characters = 0
    for count, (value, depth) in enumerate(_values(schema)):
        characters += len(value) if isinstance(value, str) else 0
        _check(count, depth, characters)
    try:
        order = list(TopologicalSorter(_references(schema)).static_order())
    except CycleError:
        return  # A recursive schema keeps its references.
    parts, sizes = _parts(schema), dict[str, tuple[int, int]]()
    for name in order:
        count = deepest = 0
        for value, depth in _values(parts.get(name)):
            more, deeper = sizes.get(_target(value), (0, 0))
            count, deepest = count + 1 + more, max(deepest, depth + deeper)
        _check(count, deepest, 0)
        sizes[name] = count, deepest


def is_recursive(schema: Mapping[str, Any]) -> bool:
    try:
        TopologicalSorter(_references(schema)).prepare()
    except CycleError:
        return True
    return False


def _check(count: int, depth: int, characters: int) -> None:
    if count > _MOST_VALUES or depth > _DEEPEST or characters > _MOST_CHARACTERS:
        raise ModelInvalidRequestError(
            f"The schema is too large. With its references written out it may have "
            f"{_MOST_VALUES:,} values and {_DEEPEST} levels, and its texts {_MOST_CHARACTERS:,} "
            "characters. Simplify it, or split it over several calls."
        )


def _values(root: Any) -> Iterator[tuple[Any, int]]:
    unseen = [(root, 0)]
    while unseen:
        value, depth = unseen.pop()
        yield value, depth
        if isinstance(value, Mapping):
            unseen += [(item, depth + 1) for pair in value.items() for item in pair]
        elif isinstance(value, list | tuple):
            unseen += [(item, depth + 1) for item in value]


def _target(value: Any) -> str:
    reference = value.get("$ref") if isinstance(value, Mapping) else None
    return reference if isinstance(reference, str) else ""


def _parts(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The root and each definition, by the reference that names it."""
    sections = [name for name in ("$defs", "definitions") if isinstance(schema.get(name), Mapping)]
    named = {f"#/{at}/{name}": body for at in sections for name, body in schema[at].items()}
    return {"#": {key: value for key, value in schema.items() if key not in sections}, **named}


def _references(schema: Mapping[str, Any]) -> dict[str, set[str]]:
    return {
        name: {_target(value) for value, _ in _values(part)} - {""}
        for name, part in _parts(schema).items()
    }
