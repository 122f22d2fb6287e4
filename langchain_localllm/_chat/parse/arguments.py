"""Reads a call's arguments in each syntax. Nothing that the model wrote is evaluated."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice, product
from typing import Any, NoReturn

from ..schema.schema import Schema
from ..syntax import (
    BraceArguments,
    CallSyntax,
    ElementArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)
from ..turns import Extent, Path
from .cursor import Cursor, MalformedError
from .elements import read_elements

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_WORD = re.compile("|".join(_WORDS))
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_MORE_OF_A_KEY = re.compile(r"[\w.-]+:")
_MOST_READINGS = 64
_QUOTED = re.compile(r"""(["'])(?:(?!\1)[^\\]|\\.)*\1""", re.DOTALL)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)


def read_arguments(call: CallSyntax, cursor: Cursor, schema: Schema | None) -> dict[str, Any]:
    """Read the arguments at the cursor. `schema` gives types to values that have none."""
    match syntax := call.arguments:
        case JsonArguments():
            return read_json_object(cursor)
        case PythonArguments():
            cursor.expect("(")
            return _Literals(cursor, quote=None).members("=", ")")
        case BraceArguments():
            cursor.expect("{")
            return _Literals(cursor, syntax.quote).members(":", "}")
        case TaggedArguments():
            return _read_tagged(syntax, call.call_close, cursor, schema)
        case ElementArguments():
            return read_elements(syntax, call.call_close, cursor, schema)


def read_json_object(cursor: Cursor) -> dict[str, Any]:
    cursor.skip_space()
    try:
        value, cursor.position = _JSON.raw_decode(cursor.text, cursor.position)
    except ValueError:
        raise MalformedError("the arguments are not valid JSON") from None
    if not isinstance(value, dict):
        raise MalformedError("the arguments are not an object")
    return value


class _Literals:
    """Reads Python literals. With `quote`, strings lie between that marker and have no escapes."""

    def __init__(self, cursor: Cursor, quote: str | None) -> None:
        self._cursor = cursor
        self._quote = quote

    def members(self, colon: str, closer: str, path: Path = ()) -> dict[str, Any]:
        def member(_index: int) -> tuple[str, Any]:
            if (key := self._string()) is None:
                key = self._bare_key(colon)
            else:
                self._cursor.expect(colon)
            return key, self.value((*path, key))

        return dict(self._items(member, closer))

    def value(self, path: Path = ()) -> Any:
        cursor = self._cursor
        cursor.skip_space()
        start, value = cursor.position, self._value(path)
        cursor.spans[path] = start, cursor.position
        return value

    def _value(self, path: Path) -> Any:
        cursor = self._cursor
        if (string := self._string()) is not None:
            return string
        if cursor.take("{"):
            return self.members(":", "}", path)
        for opener, closer in ("[]", "()"):
            if cursor.take(opener):
                return self._items(lambda index: self.value((*path, index)), closer)
        if word := cursor.match(_WORD):
            return _WORDS[word]
        if number := cursor.match(_NUMBER):
            return _JSON.decode(number)
        raise MalformedError("expected a value")

    def _bare_key(self, colon: str) -> str:
        """Read a key without quotes. It may contain colons, as `dc:title` does."""
        key = self._cursor.until(colon)
        while self._quote and (more := self._cursor.match(_MORE_OF_A_KEY)):
            key += colon + more.removesuffix(colon)
        return key.strip()

    def _items(self, read: Callable[[int], Any], closer: str) -> list[Any]:
        items: list[Any] = []
        while not self._cursor.take(closer):
            items.append(read(len(items)))
            if not self._cursor.take(",") and not self._cursor.sees(closer):
                raise MalformedError(f"expected {closer!r}")
        return items

    def _string(self) -> str | None:
        if self._quote:
            return self._cursor.until(self._quote) if self._cursor.take(self._quote) else None
        if (quoted := self._cursor.match(_QUOTED)) is None:
            return None
        try:
            return str(_JSON.decode(quoted))
        except ValueError:
            return str(ast.literal_eval(quoted.replace("\n", "\\n")))


def _read_tagged(
    syntax: TaggedArguments, call_close: str, cursor: Cursor, schema: Schema | None
) -> dict[str, Any]:
    readings: dict[str, list[Any]] = {}
    key_close = syntax.string_open[0]
    closer, another = syntax.value_close.strip(), syntax.separator + syntax.key_open
    while cursor.take(another if readings else syntax.key_open):
        # Spaces are part of a key. Without them it could turn into another one.
        key = cursor.until(key_close).removeprefix(_trailing_space(syntax.key_open)).strip("\n")
        key = syntax.unescape_key(key)
        cursor.position -= len(key_close)
        is_string = cursor.take(syntax.string_open)
        if not is_string and not any(cursor.take(opener) for _, opener in syntax.typed_opens):
            cursor.expect(syntax.json_open)
        start = cursor.position
        cursor.until(closer)
        while not any(cursor.sees(end) or cursor.ends_within(end) for end in (another, call_close)):
            cursor.until(closer)
        # Only the padding that the syntax itself adds is not part of a string.
        text = cursor.text[start : cursor.position - len(closer)]
        start += len(text) - len(text := text.removeprefix(_trailing_space(syntax.string_open)))
        text = text.removesuffix(syntax.value_close.partition(closer)[0])
        cursor.spans |= _spans_inside(text, (key,), start)
        if (wrap := syntax.verbatim) and text.startswith(wrap.open) and text.endswith(wrap.close):
            readings[key] = [text.removeprefix(wrap.open).removesuffix(wrap.close)]
        elif syntax.is_untyped:
            readings[key] = _readings_of(text, key, schema)
        else:
            readings[key] = [text if is_string else _whole_literal(text)]
    # Under a union, one value's type can depend on the other keys.
    ways = islice(product(*readings.values()), _MOST_READINGS)
    first, *others = (dict(zip(readings, values, strict=True)) for values in ways)
    fitting = (
        way for way in (first, *others) if others and schema and not schema.problem_with(way)
    )
    return next(fitting, first)


def _spans_inside(text: str, path: Path, start: int) -> dict[Path, Extent]:
    """Return the span of an unquoted value at `start`, and those of any literals inside it."""
    inner = Cursor(text)
    with suppress(MalformedError, ValueError, SyntaxError, RecursionError):
        _Literals(inner, quote=None).value(path)
    spans = {at: (start + first, start + end) for at, (first, end) in inner.spans.items()}
    return spans | {path: (start, start + len(text) + 1)}


def _trailing_space(literal: str) -> str:
    return literal[len(literal.rstrip()) :]


def _whole_literal(text: str) -> Any:
    cursor = Cursor(text)
    value = _Literals(cursor, quote=None).value()
    if text[cursor.position :].strip():
        raise MalformedError("expected one value")
    return value


def _readings_of(text: str, key: str, schema: Schema | None) -> list[Any]:
    """Return the values that an untyped text may stand for, with a string as the last choice."""
    try:
        value = _whole_literal(text)
    except (MalformedError, ValueError, SyntaxError):
        return [text]
    if isinstance(value, str) or (schema and not schema.accepts_property(key, value)):
        return [text]
    return [value, text] if schema and schema.accepts_property(key, text) else [value]
