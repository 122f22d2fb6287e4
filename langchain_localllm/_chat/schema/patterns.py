"""Compiles a schema's regular expressions, which are in JavaScript's dialect and untrusted."""

from __future__ import annotations

import re
import warnings
from functools import lru_cache

import regex  # Unlike `re`, it knows Unicode classes, takes a timeout and releases the GIL.

_PIECE = re.compile(
    r"(?<!^)\[:\^?[a-z]{4,6}:\]|\[\^?\]|\\u\{[0-9a-fA-F]+\}|\\c[A-Za-z]|\\0(?![0-9])|\\.|\[|\]",
    re.DOTALL,
)
_EMPTY_CLASSES = {"[^]": r"[\s\S]", "[]": r"[^\s\S]"}
_STRUCTURE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\{(\d+)[,\d]*\}|.", re.DOTALL)
# `regex` expands counted repeats as it compiles, holding the GIL.
_MOST_UNROLLED = 100_000


def portable(pattern: str) -> str:
    """Return `pattern` with the forms that only JavaScript has rewritten for Python."""
    in_class = False

    def rewrite(match: re.Match[str]) -> str:
        nonlocal in_class
        piece = match[0]
        if piece in _EMPTY_CLASSES and not in_class:
            return _EMPTY_CLASSES[piece]
        if piece.startswith("[:"):  # A POSIX class, which Pydantic's patterns may have.
            return piece
        if piece[0] in "[]":
            was_in_class, in_class = in_class, piece == "["
            return f"\\{piece}" if was_in_class and piece[0] == "[" else piece
        if piece.startswith("\\u{"):
            return f"\\U{int(piece[3:-1], 16):08x}"
        if piece == "\\0" or (piece[1] == "c" and len(piece) == 3):
            return f"\\x{ord(piece[2]) % 32 if piece[1] == 'c' else 0:02x}"
        return piece

    return _PIECE.sub(rewrite, pattern)


@lru_cache(maxsize=1024)
def compiled(pattern: str) -> regex.Pattern[str] | None:
    """Return the compiled pattern, or warn and return None if it is invalid or too costly."""
    try:
        if _unrolled_length(source := portable(pattern)) <= _MOST_UNROLLED:
            return regex.compile(source)
        reason = "it repeats too much"
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        reason = str(error)
    warnings.warn(f"The schema's pattern {pattern!r:.200} is not checked: {reason}.", stacklevel=2)
    return None


def is_pattern(text: str) -> bool:
    """Whether a text is a regular expression. One that is too costly to compile counts as one."""
    try:
        if _unrolled_length(source := portable(text)) <= _MOST_UNROLLED:
            regex.compile(source, cache_pattern=False)
    except (regex.error, ValueError, OverflowError, RecursionError):
        return False
    return True


def _unrolled_length(pattern: str) -> int:
    """Estimate a pattern's length once its counted repeats are expanded."""
    groups, last = [0], 0
    for piece in _STRUCTURE.finditer(pattern):
        if piece[0] == "(":
            groups.append(0)
            continue
        if piece[1] or piece[0] == "+":
            added = last * int(piece[1] or 1)
            last += added
        else:
            last = added = groups.pop() if piece[0] == ")" and len(groups) > 1 else 1
        groups[-1] += added
        if groups[-1] > _MOST_UNROLLED:
            break
    return sum(groups)
