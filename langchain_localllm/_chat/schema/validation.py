"""Checks a value against a whole schema, within a time limit."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

import jsonschema
from langchain_core.exceptions import ModelInvalidRequestError
from referencing import Registry
from referencing.exceptions import Unresolvable

from langchain_localllm._runtime.vocabulary import any_of

from .nodes import Node, map_subschemas, subschemas
from .patterns import compiled, is_pattern
from .quotes import QUOTE_FORMAT
from .string_formats import CHECKED_FORMATS

_SECONDS = 2.0
_DRAFT = jsonschema.Draft202012Validator
_deadline: ContextVar[float] = ContextVar("deadline")
_quotable: ContextVar[Sequence[str] | None] = ContextVar("quotable")

Errors = Iterator[Exception]


def check_schema(node: Any) -> None:
    if error := next(_DRAFT(_DRAFT.META_SCHEMA).iter_errors(node), None):
        error = jsonschema.exceptions.best_match([error])
        raise ModelInvalidRequestError(
            f"This is not a valid JSON Schema. At {error.json_path:.300}: {error.message:.300}"
        )


class Validator:
    def __init__(self, schema: Node) -> None:
        self._schema = schema
        self._has_key_patterns = any("patternProperties" in node for node in subschemas(schema))
        own: dict[str, Any] = {"pattern": _pattern, "format": _format, "multipleOf": _multiple_of}
        keywords = {name: _timed(check) for name, check in (_DRAFT.VALIDATORS | own).items()}
        self._draft = jsonschema.validators.extend(_DRAFT, keywords)  # type: ignore[no-untyped-call]

    def problem_with(
        self, value: Any, part: Any = None, quotable: Sequence[str] | None = None
    ) -> str | None:
        """Return why `value` does not fit the schema, or the given `part` of it, or else None.

        If `quotable` is given, each `Quote` must stand in one of those texts.
        """
        _quotable.set(quotable)
        _deadline.set(time.thread_time() + _SECONDS)
        try:
            root = self._with_literal_keys(self._schema, value)
            node = root if part is None else self._with_literal_keys(part, value)
            # An empty registry never fetches a reference.
            error = next(self._draft(root, registry=Registry()).descend(value, node), None)
        except (TimeoutError, RecursionError):
            return f"checking it takes more than {_SECONDS:g} seconds, or never ends"
        except Unresolvable as cause:
            return f"a reference leads nowhere ({cause!s:.200})"
        return error and f"{error.json_path} breaks `{error.validator}`: {error.message}"

    def _with_literal_keys(self, schema: Any, value: Any) -> Any:
        """Replace each key pattern by the keys it matches, as jsonschema's `re` has no timeout."""
        if not self._has_key_patterns:
            return schema
        keys = set(_keys_in(value))

        def rewrite(node: Any, _keyword: str = "") -> Any:
            node = map_subschemas(node, rewrite)
            if isinstance(node, dict) and "patternProperties" in node:
                literal = {}
                for index, (pattern, child) in enumerate(node["patternProperties"].items()):
                    matches = any_of(key for key in keys if _finds(pattern, key))
                    literal[rf"(?#{index})^(?:{matches.pattern})\Z"] = child
                node["patternProperties"] = literal
            return node

        return rewrite(schema)


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _keys_in(item)


def _time_left() -> float:
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _timed(check: Callable[..., Errors | None]) -> Callable[..., Errors | None]:
    def timed(*arguments: Any) -> Errors | None:
        _time_left()
        return check(*arguments)

    return timed


def _finds(pattern: str, text: str) -> bool:
    matcher = compiled(pattern)
    return not matcher or bool(matcher.search(text, concurrent=True, timeout=_time_left()))


def _pattern(_validator: Any, pattern: str, value: Any, _schema: Node) -> Errors:
    if isinstance(value, str) and not _finds(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _format(_validator: Any, name: str, value: Any, _schema: Node) -> Errors:
    if not isinstance(value, str):
        return
    texts = _quotable.get() if name == QUOTE_FORMAT else None
    if texts is not None and not (value.strip(" ") and any(value in text for text in texts)):
        yield jsonschema.ValidationError(f"{value!r} is not in the user's or the tools' text")
    if not (is_pattern(value) if name == "regex" else _finds(CHECKED_FORMATS.get(name, ""), value)):
        yield jsonschema.ValidationError(f"{value!r} is not a valid {name}")


def _multiple_of(validator: Any, step: float, value: Any, _schema: Node) -> Errors:
    """Check `multipleOf` in decimal, since in binary 19.99 is no multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    if abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")
