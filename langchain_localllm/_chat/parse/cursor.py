"""Reads markup from left to right, whatever whitespace the model has put into it."""

from __future__ import annotations

import re
from functools import lru_cache

import regex

from ..syntax import ATOM, ID, INDEX, NAME
from ..turns import Extent, Path

_SLOTS = {ID: r"[\w.-]+", INDEX: r"[0-9]+", NAME: r'[^"<>\n]+?'}


class MalformedError(Exception):
    """The text does not follow the syntax."""


def loose_pattern(literal: str) -> str:
    """Return a pattern for `literal` that allows any whitespace between its atoms."""
    atoms = [atom for atom in ATOM.findall(literal) if not atom.isspace()]
    return "".join(r"\s*" + _SLOTS.get(atom, re.escape(atom)) for atom in atoms)


@lru_cache(maxsize=512)
def _compiled(literal: str) -> regex.Pattern[str]:
    return regex.compile(loose_pattern(literal))


class Cursor:
    """A position in a text. Literals match with any whitespace."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position
        self.spans: dict[Path, Extent] = {}
        """Where the values stand that were read, other than as JSON. An unquoted text's span has
        one more character, with which the model ended it."""

    def sees(self, literal: str) -> bool:
        """Whether `literal` comes next. The position does not change."""
        return _compiled(literal).match(self.text, self.position) is not None

    def ends_within(self, literal: str) -> bool:
        """Whether the remaining text is a prefix of `literal`."""
        return _compiled(literal).fullmatch(self.text, self.position, partial=True) is not None

    def take(self, literal: str) -> bool:
        """Move past `literal` if it comes next, and return whether it did."""
        if match := _compiled(literal).match(self.text, self.position):
            self.position = match.end()
        return match is not None

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise MalformedError(f"expected {literal.strip()!r}")

    def match(self, pattern: re.Pattern[str]) -> str | None:
        self.skip_space()
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return match[0] if match else None

    def skip_space(self) -> None:
        while self.text[self.position : self.position + 1].isspace():
            self.position += 1

    def until(self, closer: str) -> str:
        """Return the exact text up to `closer`, and move past the closer."""
        end = self.text.find(closer, self.position)
        if end < 0:
            raise MalformedError(f"expected {closer!r}")
        text, self.position = self.text[self.position : end], end + len(closer)
        return text
