"""Markdown's code fences and inline code, in which a call is only an example.

`grammar/prose.py` builds its lexemes from the same patterns, so they keep to the syntax that
Python's and llguidance's regular expressions share.
"""

import re
from dataclasses import dataclass

_LONGEST_FENCE = 5
INDENT = r"[ \t>]*"
OPEN_INLINE = r"`[^`\n]*"
"""Inline code that has not been closed yet. It ends with its line, unless it quotes a marker."""
INLINE = "|".join(rf"{'`' * count}[^`\n]+{'`' * count}" for count in (1, 2, 3))


@dataclass(frozen=True)
class Fence:
    """One kind of code fence, with the patterns that open and close it."""

    run: str
    """The backticks or tildes that open and close the fence."""

    @property
    def at_line_start(self) -> str:
        """The pattern of the opening line, after the indentation."""
        return rf"{self._whole_run}([^{self.run[0]}`\n][^`\n]*)?\n"

    @property
    def in_line(self) -> str:
        """The pattern of an opening at the end of a line of prose, where models also put it."""
        return rf"{self._whole_run}[a-zA-Z0-9]*\n" if self.run[0] == "`" else ""

    @property
    def closing(self) -> str:
        return rf"{self.run}[ \t\r]*\n"

    @property
    def _whole_run(self) -> str:
        return self.run + ("+" if len(self.run) == _LONGEST_FENCE else "")


FENCES = [Fence(mark * count) for mark in "`~" for count in range(3, _LONGEST_FENCE + 1)]

_OPENINGS = {
    f"fence{at}": rf"^{INDENT}{fence.at_line_start}|(?<!`){fence.in_line or '(?!)'}"
    for at, fence in enumerate(FENCES)
}
_CODE = re.compile(
    "|".join([*(f"(?P<{name}>{p})" for name, p in _OPENINGS.items()), f"(?<!`)(?:{INLINE})"]),
    re.MULTILINE,
)
# A call may follow a closing fence at once, since most templates put no line break between.
_CLOSINGS = {
    name: re.compile(rf"{fence.closing}|{fence.run}\Z")
    for name, fence in zip(_OPENINGS, FENCES, strict=True)
}
_OPEN_INLINE = re.compile(rf"{OPEN_INLINE}\Z")
_BACKTICKS = re.compile("`+")


class CodeSpans:
    """Tracks a reply's prose, and tells whether a marker stands inside Markdown code."""

    def __init__(self, prose: str = "") -> None:
        self._unread = [prose]
        self._closing: re.Pattern[str] | None = None

    def add(self, text: str) -> None:
        self._unread.append(text)

    def quotes_marker(self) -> bool:
        """Whether a marker that comes next is inside code."""
        text, self._unread = "".join(self._unread), []
        # Slices, since `^` and the look-behind must not see what has been read.
        while found := (self._closing or _CODE).search(text):
            self._closing = None if self._closing else _CLOSINGS.get(found.lastgroup or "")
            text = text[found.end() :]
        if self._closing is None and _OPEN_INLINE.search(text):
            self._closing = _BACKTICKS
        return self._closing is not None
