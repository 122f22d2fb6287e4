"""Finds the syntax of a call's arguments in a template's rendering of known ones."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..syntax import (
    MARKER,
    ArgumentSyntax,
    BraceArguments,
    ElementArguments,
    JsonArguments,
    PythonArguments,
    Span,
    TaggedArguments,
)
from .samples import common_end, common_start

RenderCall = Callable[[Mapping[str, Any]], str]
"""Returns the template's rendering of one call with these arguments."""

_PLACEHOLDER = re.compile(r"toolq[ab]|keyq[abc]|valueq[ab]|4711")
_ELEMENTS = re.compile(r"<keyqa>valueqa(.*?)</keyqa>(\s*)\1<keyqb>")
_VALUE_OF_TYPE = {"number": 1.5, "boolean": True, "null": None, "array": [7], "object": {"a": 7}}


def candidate_syntaxes(text: str) -> Iterator[tuple[ArgumentSyntax, int]]:
    """Yield each syntax that `text` may be in, with the offset at which its arguments begin.

    `text` is a rendering of the probe's arguments, from the end of the tool's name on.
    """
    gaps = _PLACEHOLDER.split(text)
    if len(gaps) < 7:
        return
    before_key, before_string, after_string, _, _, before_number, after_number = gaps[:7]
    comma, colon = after_string.strip('"'), before_string.strip('"')
    multiline = "\n" in comma
    json = JsonArguments(", " if multiline else comma, colon, multiline)
    candidates: list[tuple[ArgumentSyntax, str]] = [(json, "{"), (PythonArguments(), "(")]
    if quote := before_string.removeprefix(":").strip():
        candidates.append((BraceArguments(quote), "{"))
    if match := _ELEMENTS.search(text):
        candidates.append((ElementArguments(match[1], suffix=match[2]), f"{match[1]}<"))
    key_open = _from_first_tag(common_end(before_key, after_string))
    rest = after_string.removesuffix(key_open)
    value_close = common_start(rest, after_number)
    if key_open and before_string and value_close.strip():
        separator = rest.removeprefix(value_close)
        tagged = TaggedArguments(key_open, before_string, before_number, value_close, separator)
        candidates.append((tagged, key_open))
    yield from ((syntax, before_key.rfind(s)) for syntax, s in candidates if s in before_key)


def with_value_rules(syntax: ArgumentSyntax, render: RenderCall) -> ArgumentSyntax:
    """Add the rules that show only with other values than plain strings and integers."""
    match syntax:
        case TaggedArguments():
            return replace(
                syntax,
                typed_opens=tuple(_typed_opens(syntax, render)),
                key_escapes=tuple(_key_escapes(render)),
                verbatim=_verbatim_markers(syntax, render),
            )
        case ElementArguments():
            start = re.escape(syntax.prefix + "<")
            item = re.search(rf"<keyqa>{start}([^<>]+)>valueqa", render({"keyqa": ["valueqa"]}))
            with_null = render({"keyqa": None, "keyqb": "valueqb"})
            omits_null = "keyqb" in with_null and "keyqa" not in with_null
            return replace(syntax, item=item[1] if item else "", omits_null=omits_null)
        case _:
            return syntax


def _from_first_tag(text: str) -> str:
    """Drop the end of the previous tag from the text before a key."""
    tag = re.search(f"{MARKER}|<", text)
    return text[tag.start() :] if tag else text.lstrip()


def _typed_opens(syntax: TaggedArguments, render: RenderCall) -> Iterator[tuple[str, str]]:
    if syntax.is_untyped:
        return
    head = common_start(syntax.string_open, syntax.json_open)
    tail = common_end(syntax.string_open.removeprefix(head), syntax.json_open.removeprefix(head))
    opener = re.compile(rf"keyqa({re.escape(head)}\w+{re.escape(tail)})")
    for kind, value in _VALUE_OF_TYPE.items():
        if (match := opener.search(render({"keyqa": value}))) and match[1] != syntax.json_open:
            yield kind, match[1]


def _key_escapes(render: RenderCall) -> Iterator[tuple[str, str]]:
    characters = "&\"'<>"  # The ampersand is first, since the other escapes contain it.
    match = re.search("keyqa(.*)keyqb", render({f"keyqa{'_'.join(characters)}keyqb": "valueqa"}))
    written = match[1].split("_") if match else ()
    yield from (pair for pair in zip(characters, written, strict=False) if len(pair[1]) > 1)


def _verbatim_markers(syntax: TaggedArguments, render: RenderCall) -> Span | None:
    value = "valueqa<&\nvalueqb"
    parts = (re.escape(part) for part in (f"keyqa{syntax.string_open}", value, syntax.value_close))
    match = re.search(r"(\S+?)".join(parts), render({"keyqa": value}))
    return Span(match[1], match[2]) if match else None
