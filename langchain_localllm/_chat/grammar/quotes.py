"""The grammar of a `Quote`: any run of characters in one of the source texts."""

import json
from collections.abc import Callable, Sequence

from ..schema.quotes import MOST_QUOTABLE, is_quote
from ..schema.shapes import Form
from .lark import Lark, either, quoted
from .strings import Quoting

Spelling = Callable[[str], str]


def bare_strings(lark: Lark, forms: Sequence[Form]) -> list[str]:
    """Return lexemes for the constants and quotations of string forms, without marks or escapes.

    The list is empty if one of the forms takes any text.
    """
    lexemes: list[str] = []
    for form in forms:
        if form.constants:
            lexemes += map(quoted, form.constants)
        elif is_quote(form) and lark.quotable:
            lexemes.append(lark.terminal(f"{_runs(lark, str)} & ~/ */"))
        else:
            return []
    return lexemes


def marked_quote(lark: Lark, quotings: Sequence[Quoting]) -> str:
    """Return the body of a terminal for a quotation in a string literal.

    Each way to escape the text is an automaton of its own, so the rarer ones are left out where
    they would make the grammar too large.
    """
    characters = sorted({character for text in lark.quotable for character in text})
    size = sum(map(len, lark.quotable))
    runs: dict[tuple[str, ...], str] = {}
    options = []
    for ascii_only in (False, True):
        for quoting in quotings:
            spelled = tuple(_escaped(character, quoting, ascii_only) for character in characters)
            if spelled not in runs and (len(runs) + 1) * size <= MOST_QUOTABLE:
                runs[spelled] = _runs(lark, dict(zip(characters, spelled, strict=True)).__getitem__)
            if spelled in runs:
                options.append(f"{quoted(quoting.quote)} {runs[spelled]} {quoted(quoting.quote)}")
    return f"({either(options)} & ~/. *./)"


def _escaped(character: str, quoting: Quoting, ascii_only: bool) -> str:
    if quoting.quote == '"':
        return json.dumps(character, ensure_ascii=ascii_only)[1:-1]
    return "\\'" if character == "'" else (ascii if ascii_only else repr)(character)[1:-1]


def _runs(lark: Lark, spell: Spelling) -> str:
    """Return a terminal for any run of a text. A chunk is a character, so no escape is split."""
    chunks = ({"substring_chunks": [*map(spell, text)]} for text in lark.quotable)
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    return lark.terminal(either(lark.terminal(f"%regex {encode(one)}") for one in chunks))
