"""Reads arguments that are nested elements, such as `<city>Oslo</city>`.

Elements have no types. `<a>7</a>` may be a number or a string, and `<a></a>` an empty string, array
or object. So each element gets a list of readings, and the schema chooses among them.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, product
from typing import Any, TypeVar

from ..schema.schema import Schema
from ..schema.shapes import ANYTHING, Form, Shape
from ..syntax import ElementArguments, json_type
from ..turns import Extent, Path
from .cursor import Cursor
from .leaves import json_spans

_MOST_READINGS = 64
_Value = TypeVar("_Value")

Element = tuple[str, str]
"""A tag's name, and the raw text between that tag and its closing tag."""


def read_elements(
    syntax: ElementArguments, call_close: str, cursor: Cursor, schema: Schema | None
) -> dict[str, Any]:
    """Read a call's arguments. If no reading fits the schema, return the most likely one."""
    reader, start = _ElementReader(syntax), cursor.position
    arguments = _likeliest(reader, reader.split(cursor, call_close), schema)
    cursor.spans |= reader.spans(arguments, cursor.text[start : cursor.position], start, ())
    return arguments


def _likeliest(
    reader: "_ElementReader", elements: Sequence[Element], schema: Schema | None
) -> dict[str, Any]:
    forms = (schema.shape if schema else ANYTHING).of_type("object")
    readings = _limited(chain.from_iterable(reader.objects(elements, form) for form in forms))
    if len(readings) > 1 and schema:
        return next((way for way in readings if not schema.problem_with(way)), readings[0])
    if readings:
        return readings[0]
    return {
        key: reader.best_reading(text, [form.value_at(key) for form in forms])
        for key, text in elements
    }


def _limited(readings: Iterable[_Value]) -> list[_Value]:
    return list(islice(readings, _MOST_READINGS))


class _ElementReader:
    def __init__(self, syntax: ElementArguments) -> None:
        self._syntax = syntax
        self._opening_tag = re.compile(rf"\s*{re.escape(syntax.prefix)}<([^/<>][^<>]*)>")
        self._readings: dict[tuple[str, Shape], list[Any]] = {}

    def split(self, cursor: Cursor, end: str = "") -> list[Element]:
        """Read the complete elements at the cursor, up to the literal `end`."""
        elements = []
        while tag := self._opening_tag.match(cursor.text, cursor.position):
            if (end.strip() and cursor.sees(end)) or not (close := self._closing_tag(tag)):
                break
            elements.append((tag[1], cursor.text[tag.end() : close.start()]))
            cursor.position = close.end()
        return elements

    def spans(self, value: Any, text: str, start: int, path: Path) -> dict[Path, Extent]:
        """Return where a value that was read from `text` stands, and each value inside it."""
        spans = {path: (start, start + len(text) + 1)}
        if not (isinstance(value, dict | list) and value):
            return spans
        if not (elements := self.split(Cursor(text))):  # It is JSON, or only omitted nulls.
            inside = json_spans(text).items()
            return {(*path, *at): (start + a, start + b) for at, (a, b) in inside} | spans
        at = 0
        for index, (name, inner) in enumerate(elements):
            opening, closing = f"<{name}>", f"{self._syntax.prefix}</{name}>"
            at = text.index(opening, at) + len(opening)
            step: Any = index if isinstance(value, list) else name
            spans |= self.spans(value[step], inner, start + at, (*path, step))
            at += len(inner) + len(closing)
        return spans

    def best_reading(self, text: str, shapes: Sequence[Shape]) -> Any:
        return next(value for shape in (*shapes, ANYTHING) for value in self._read(text, shape))

    def objects(self, elements: Sequence[Element], form: Form) -> Iterator[dict[str, Any]]:
        """Yield the readings of sibling elements as an object of this form."""
        keys = [key for key, _ in elements]
        omissible = form.required_nullable if self._syntax.omits_null else ()
        nulls = {key: None for key in omissible if key not in keys}
        if form.required <= {*keys, *nulls}:
            for values in product(*(self._read(text, form.value_at(k)) for k, text in elements)):
                yield dict(zip(keys, values, strict=True)) | nulls

    def _arrays(self, elements: Sequence[Element], form: Form) -> Iterator[list[Any]]:
        if all(name == self._syntax.item for name, _ in elements):
            items = (self._read(text, form.item_at(at)) for at, (_, text) in enumerate(elements))
            yield from map(list, product(*items))

    def _closing_tag(self, opening: re.Match[str]) -> re.Match[str] | None:
        """Find the tag that closes `opening`, past any nested elements of the same name."""
        pattern = re.compile(f"{re.escape(self._syntax.prefix)}<(/?){re.escape(opening[1])}>")
        is_nested = self._syntax.item and self._opening_tag.match(opening.string, opening.end())
        depth, first = 1, None
        for tag in pattern.finditer(opening.string, opening.end()):
            depth += -1 if tag[1] else 1
            first = first or (tag if tag[1] else None)
            if tag[1] and not (depth and is_nested):
                return tag
        return first

    def _read(self, text: str, shape: Shape) -> list[Any]:
        if (text, shape) not in self._readings:
            self._readings[text, shape] = _limited(self._each_reading(text, shape))
        return self._readings[text, shape]

    def _each_reading(self, text: str, shape: Shape) -> Iterator[Any]:
        """Return the values of this shape that `text` may stand for, the most likely first."""
        elements = self.split(cursor := Cursor(text)) if self._syntax.item else []
        is_nested = bool(self._syntax.item) and not text[cursor.position :].strip()
        arrays = [f for f in shape.of_type("array") if elements or not _is_meant_as_object(f)]
        nested = chain(
            *(self._arrays(elements, form) for form in arrays if is_nested),
            *(self.objects(elements, form) for form in shape.of_type("object") if is_nested),
        )
        plain: list[Any] = [text] if text else [text, None]
        with suppress(ValueError):
            value = json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity.
            # Where containers are nested elements, their JSON is more likely a string's text.
            is_likely_text = self._syntax.item and value and isinstance(value, list | dict)
            if not isinstance(value, str):
                plain.insert(int(bool(is_likely_text) or text != text.strip()), value)
        fitting = [value for value in plain if any(_fits(value, form) for form in shape.forms)]
        # An empty element is an empty string before it is an empty container, and null last.
        is_string = text in fitting and not text.strip() and not _describes_container(shape)
        first = [text] if is_string else []
        return chain(first, nested, fitting[len(first) :])


def _is_meant_as_object(form: Form) -> bool:
    """Whether a schema lists properties, and takes an array only for lack of a type."""
    return bool(form.values_of("properties")) and not form.values_of("type")


def _describes_container(shape: Shape) -> bool:
    """Whether a schema lists properties or items, and takes a string only for lack of a type."""
    strings = shape.of_type("string")
    has_members = any(form.values_of("properties") or form.values_of("items") for form in strings)
    return has_members and not any(form.values_of("type") or form.constants for form in strings)


def _fits(value: Any, form: Form) -> bool:
    """Whether a value has the form's type, and is one of its constants if it has any."""
    types = {json_type(value), form.type}
    has_type = len(types) == 1 or types == {"integer", "number"}
    return has_type and (not form.constants or value in form.constants)
