"""Removes the keys that a schema allows but does not list, from JSON as it streams.

A grammar that forbade such a key would make the model write its value under a listed one.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .shapes import Form, Shape


@dataclass
class DroppedKey:
    path: str
    """A JSON Pointer."""
    text: str = ""
    """The dropped text, from the colon to the end of the value."""

    @property
    def value(self) -> Any:
        written = self.text.strip().removeprefix(":").lstrip()
        with suppress(ValueError, RecursionError):
            return json.loads(written, strict=False)
        return written


@dataclass
class _Container:
    """An object or array that is still open."""

    forms: list[Form]
    """The forms that it may have. Empty if nothing in or below it is dropped."""
    is_object: bool
    step: str | int = 0  # The key or index of the current member.
    has_members: bool = False

    def shapes(self) -> list[Shape]:
        step = self.step
        return [f.value_at(step) if isinstance(step, str) else f.item_at(step) for f in self.forms]


class KeyFilter:
    """Copies JSON text piece by piece, and leaves out and records the unlisted keys."""

    def __init__(self, shape: Shape) -> None:
        self.dropped: list[DroppedKey] = []
        self.kept: list[int] = []
        """For each character of the output, its offset in the input."""
        self._root = shape
        self._open: list[_Container] = []
        self._text: list[str] = []
        self._in_string = self._is_escaped = False
        self._member_at: int | None = None  # The start of a member whose key is still incomplete.
        self._dropping_at = 0  # The depth of the object whose member is being dropped.

    def feed(self, text: str) -> str:
        sent = len(self.kept)
        for character in text:
            self._text.append(character)
            self._read(character, len(self._text) - 1)
        return "".join(self._text[at] for at in self.kept[sent:])

    def flush(self) -> str:
        """Return the unfinished key that a cut text ends in, if there is one."""
        sent = len(self.kept)
        self._release_member()
        return "".join(self._text[at] for at in self.kept[sent:])

    def _read(self, character: str, at: int) -> None:
        was_in_string = self._in_string
        self._in_string ^= character == '"' and not self._is_escaped
        self._is_escaped = self._in_string and character == "\\" and not self._is_escaped
        sign = "" if was_in_string else character
        if self._dropping_at == len(self._open) and sign in (",", "}"):
            self._dropping_at = 0
        if self._member_at is not None and sign != "}":
            if was_in_string and not self._in_string:
                self._keep_or_drop_member(self._member_at)
            return
        self._release_member(at)
        inner = self._open[-1] if self._open else None
        if sign == "," and inner and inner.is_object and inner.forms:
            self._member_at = at
            return
        if self._dropping_at:
            self.dropped[-1].text += character
        else:
            self.kept.append(at)
        if sign in ("{", "["):
            self._enter(sign == "{", at)
        elif inner and sign in ("}", "]"):
            self._open.pop()
        elif inner and sign == "," and isinstance(inner.step, int):
            inner.step += 1

    def _enter(self, is_object: bool, at: int) -> None:
        shapes = self._open[-1].shapes() if self._open else [self._root]
        kind = "object" if is_object else "array"
        forms = [form for shape in dict.fromkeys(shapes) for form in shape.of_type(kind)]
        # A form without parts takes any value, so every key below it is kept.
        is_filtered = not self._dropping_at and all(f.parts and f.is_whole for f in forms)
        self._open.append(_Container(forms if is_filtered else [], is_object))
        if is_object and self._open[-1].forms:
            self._member_at = at + 1

    def _keep_or_drop_member(self, start: int) -> None:
        inner, member = self._open[-1], "".join(self._text[start:])
        inner.step = key = member[(quote := member.index('"')) :]
        with suppress(ValueError):
            inner.step = key = json.loads(key, strict=False)
        if all(form.lists_its_keys and key not in form.keys for form in inner.forms):
            steps = (str(c.step).replace("~", "~0").replace("/", "~1") for c in self._open)
            self.dropped.append(DroppedKey("".join(f"/{step}" for step in steps)))
            self._member_at, self._dropping_at = None, len(self._open)
            return
        if "," in member[:quote] and not inner.has_members:
            self._member_at = start + quote
        inner.has_members = True
        self._release_member()

    def _release_member(self, end: int | None = None) -> None:
        if self._member_at is not None:
            self.kept += range(self._member_at, len(self._text) if end is None else end)
        self._member_at = None
