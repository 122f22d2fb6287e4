"""Translates a schema's pattern into a regular expression over the string's escaped spelling.

The characters of each class are found with the engine that validates, so `\\w` means the same in
both. What a lexer cannot do, such as looking ahead, is left out, which only lets more through.
"""

import re
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import regex

from ..schema.patterns import compiled, portable

Ranges = Sequence[tuple[int, int]]
"""Inclusive ranges of code points."""
EVERY_CHARACTER: Ranges = ((0, sys.maxunicode),)

_LONGEST, _MOST_CLASSES = 4000, 32
_TOKEN = re.compile(
    r"(?P<look>\(\?<?[=!])"
    r"|(?P<open>\((?:\?:|\?P?<\w+>|(?![?*])))"
    r"|(?P<repeat>(?:[*+?]|\{(?:\d+(?:,\d*)?|,\d*)\})[?+]?)"
    r"|(?P<start>\^|\\A)|(?P<end>\$|\\[Zz])|(?P<boundary>\\[bB])|(?P<sign>[|)])"
    r"|(?P<set>\[\^?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])+\]|\\[pP](?:\{[^}]*\}|\w)|\\[dDsSwW]|\.)"
    r"|(?P<character>\\x\w\w|\\u\w{4}|\\U\w{8}|\\[fnrtv\W_]|[^\\(\[{])",
    re.DOTALL,
)
_BEYOND_ASCII = re.compile(r"\\[^\W]|[^ -~]|^\[\^|^\.|\[:")


class _Piece(NamedTuple):
    text: str
    at_start: bool = False
    """Whether it can only match at the start of the string."""
    at_end: bool = False


class _UnsupportedError(Exception):
    """The pattern has a flag, a back reference or another feature that is not translated."""


def translate(pattern: str, spell: Callable[[Ranges], str]) -> str | None:
    """Return a regex for a superset of the strings that contain `pattern`, or None if unsupported.

    `spell` returns the regex for one character out of the given ranges.
    """
    if len(pattern) > _LONGEST or not compiled(pattern):
        return None
    source = portable(pattern)
    tokens = [(found.lastgroup or "", found[0]) for found in _TOKEN.finditer(source)]
    is_whole = "".join(text for _, text in tokens) == source
    if not is_whole or len({text for kind, text in tokens if kind == "set"}) > _MOST_CLASSES:
        return None
    try:
        branches = _branches(tokens[::-1], spell)
    except (_UnsupportedError, RecursionError, regex.error):
        return None
    anything = f"{spell(EVERY_CHARACTER)}*"
    return "|".join(
        f"{'' if b.at_start else anything}{b.text}{'' if b.at_end else anything}" for b in branches
    )


def _branches(unread: list[tuple[str, str]], spell: Callable[[Ranges], str]) -> list[_Piece]:
    """Translate alternatives up to a closing bracket. `unread` is a stack of tokens."""
    branches: list[list[_Piece]] = [[]]
    while unread and (token := unread.pop())[1] != ")":
        (kind, text), pieces = token, branches[-1]
        if text == "|":
            branches.append([])
        elif kind == "open":
            inner = _branches(unread, spell)
            group = f"({'|'.join(piece.text for piece in inner)})"
            at_start, at_end = all(p.at_start for p in inner), all(p.at_end for p in inner)
            pieces.append(_Piece(group, at_start, at_end))
        elif kind == "look":
            _branches(unread, spell)
            pieces.append(_Piece("()"))
        elif kind == "repeat":
            if not pieces:
                raise _UnsupportedError
            count = re.sub(r"(?<=.)[?+]$", "", text).replace("{,", "{0,")
            pieces[-1] = _Piece(f"({pieces[-1].text}{count})")
        elif kind in ("set", "character"):
            pieces.append(_Piece(spell(_ranges_of(text, is_set=kind == "set"))))
        else:
            pieces.append(_Piece("()", kind == "start", kind == "end"))
    # All that stands before a start anchor matches nothing, and so does all after an end.
    return [
        _Piece(
            "".join(piece.text for piece in pieces),
            any(piece.at_start for piece in pieces),
            any(piece.at_end for piece in pieces),
        )
        for pieces in branches
    ]


@lru_cache(maxsize=1024)
def _ranges_of(atom: str, *, is_set: bool) -> Ranges:
    if not is_set:
        is_code = len(atom) > 2 or atom[1:].isalpha()
        code = ord(atom.encode().decode("unicode_escape") if is_code else atom[-1])
        return ((code, code),)
    characters = _characters(sys.maxunicode if _BEYOND_ASCII.search(atom) else 127)
    runs = regex.finditer(f"{atom}+", characters, concurrent=True)
    return tuple((run.start(), run.end() - 1) for run in runs)


@cache
def _characters(last: int) -> str:
    return "".join(map(chr, range(last + 1)))
