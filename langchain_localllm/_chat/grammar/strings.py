"""The grammar of quoted strings. Each is one lexeme, with its quotes."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..call_writer import to_json
from ..schema.shapes import Form
from ..schema.string_formats import FIXED_FORMATS
from .lark import either, quoted
from .patterns import EVERY_CHARACTER, Ranges, translate

_LONGEST_COUNTED = 100_000
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
# A character as \uXXXX is either no surrogate, or a whole pair.
_UNICODE_ESCAPE = (
    r"\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})"
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
)
_PYTHON_ESCAPE = r"\\x(?i:[0-9a-f]{2})|\\U00(?i:(0[0-9a-f]|10)[0-9a-f]{4})"


@dataclass(frozen=True)
class Quoting:
    quote: str
    is_python: bool = False

    def spellings(self, text: str) -> list[str]:
        """Return the usual ways to write `text` as a string literal, with its quotes."""
        if self.quote == "'":
            return [written for written in (repr(text), ascii(text)) if written[0] == "'"]
        return [to_json(text), json.dumps(text)]

    def character(self, ranges: Ranges) -> str:
        """Return a pattern for one character out of `ranges`, written as itself or escaped."""
        mark = ord(self.quote)
        plain = ((0x20, mark - 1), (mark + 1, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
        spans = [(max(a, c), min(b, d)) for a, b in ranges for c, d in plain if a <= d and c <= b]
        inside = "".join(f"\\x{{{a:x}}}-\\x{{{b:x}}}" for a, b in spans)
        escapes = {**_SHORT_ESCAPES, **({"'": "'"} if self.is_python else {})}
        if self.quote == "'":
            del escapes["/"]
        short = "".join(
            f"\\x{{{ord(letter):x}}}"
            for meant, letter in escapes.items()
            if any(a <= ord(meant) <= b for a, b in ranges)
        )
        options = [inside and f"[{inside}]", short and rf"\\[{short}]"]
        # Which character such an escape means is left to validation.
        if any(a < 0x20 or b > 0x7E for a, b in ranges):
            options += [_UNICODE_ESCAPE, _PYTHON_ESCAPE if self.is_python else ""]
        return f"({'|'.join(filter(None, options))})"


JSON = (Quoting('"'),)
PYTHON = (Quoting('"', is_python=True), Quoting("'", is_python=True))


def known_strings(texts: Iterable[str], quotings: Sequence[Quoting]) -> str:
    """Return the body of a terminal that matches any of `texts`."""
    return either(quoted(s) for text in texts for q in quotings for s in q.spellings(text))


def any_string(quotings: tuple[Quoting, ...], pattern: str | None = None) -> str:
    """Return the body of a terminal for any string, or for at least those that have `pattern`."""
    return _lexeme(() if pattern is None else (pattern,), 0, None, quotings)


def string_lexeme(form: Form, quotings: tuple[Quoting, ...]) -> str:
    """Return the body of a terminal that matches at least the strings that `form` accepts."""
    if form.constants:
        return known_strings(form.constants, quotings)
    formats = [FIXED_FORMATS[name] for name in form.values_of("format") if name in FIXED_FORMATS]
    least, most = form.counts("Length")
    most = most if most is not None and most <= _LONGEST_COUNTED else None
    patterns = (*formats, *form.values_of("pattern"))
    return _lexeme(patterns, min(least, _LONGEST_COUNTED), most, quotings)


@lru_cache(maxsize=1024)
def _lexeme(
    patterns: tuple[str, ...], least: int, most: int | None, quotings: tuple[Quoting, ...]
) -> str:
    """Return a terminal's body with as many patterns and bounds as llguidance can intersect."""
    lexemes = []
    for quoting in quotings:
        mark, character = re.escape(quoting.quote), quoting.character(EVERY_CHARACTER)
        bodies = [body for p in patterns if (body := translate(p, quoting.character)) is not None]
        if least or most is not None:
            bodies.append(f"{character}{{{least},{'' if most is None else most}}}")
        rules: list[str] = []
        for rule in (f"/{mark}({body}){mark}/" for body in bodies):
            if _compiles(" & ".join([*rules, rule])):
                rules.append(rule)
        lexemes.append(" & ".join(rules) or f"/{mark}{character}*{mark}/")
    return either(lexemes)


def _compiles(lexeme: str) -> bool:
    from llguidance import LLMatcher, LLTokenizer

    # A lexeme that matches nothing compiles, but has no first byte.
    matcher = LLMatcher(LLTokenizer("byte"), f"start: TEXT\nTEXT: {lexeme}", log_level=0)
    return any(matcher.compute_logit_bias()) and not matcher.is_error()
