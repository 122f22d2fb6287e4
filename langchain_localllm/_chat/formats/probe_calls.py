"""Reads a call syntax off a template's rendering of calls with known names and arguments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from ..parse.arguments import read_arguments
from ..parse.cursor import Cursor, MalformedError
from ..syntax import (
    ATOM,
    ID,
    INDEX,
    ArgumentSyntax,
    BraceArguments,
    CallSyntax,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)
from ..turns import Call

_ARGUMENTS = {"keyqa": "valueqa", "keyqb": "valueqb", "keyqc": 4711}
PROBE_CALLS = (Call("toolqa", _ARGUMENTS, "idqaidqa7"), Call("toolqb", _ARGUMENTS, "idqbidqb8"))

_PLACEHOLDER = re.compile(r"(toolq[ab]|keyq[abc]|valueq[ab]|4711)")


def common_start(a: str, b: str) -> str:
    """Like a common prefix, but never half of a marker or a word."""
    return "".join(_shared(ATOM.findall(a), ATOM.findall(b)))


def common_end(a: str, b: str) -> str:
    return "".join(_shared(ATOM.findall(a)[::-1], ATOM.findall(b)[::-1])[::-1])


def _shared(a: list[str], b: list[str]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))]


@dataclass(frozen=True)
class _Found:
    """One call in the rendered text."""

    start: int
    name_close: str
    arguments: ArgumentSyntax
    end: int


def infer_call_syntax(written: str, calls: Sequence[Call]) -> CallSyntax | None:
    """`written` is all that the model would write for one or both of PROBE_CALLS."""
    for call in calls:
        written = written.replace(call.id, ID)
    written = re.sub(r"(?<![\w.])[012](?![\w.])", INDEX, written)
    found = [_find_call(written, call.name) for call in calls]
    first, last = found[0], found[-1]
    if first is None or last is None:
        return None
    head, tail = written[: first.start], written[last.end :].rstrip()
    if first is last:
        return CallSyntax(
            call_open=head.lstrip(),
            name_close=first.name_close,
            arguments=first.arguments,
            call_close=tail,
            parallel=False,
        )
    between = written[first.end : last.start]
    call_open = common_end(head, between).lstrip()
    between = between.removesuffix(call_open)
    call_close = common_start(tail, between).rstrip()
    return CallSyntax(
        section_open=head.removesuffix(call_open).lstrip(),
        call_open=call_open,
        name_close=first.name_close,
        arguments=first.arguments,
        call_close=call_close,
        separator=between.removeprefix(call_close),
        section_close=tail.removeprefix(call_close),
    )


def _find_call(written: str, name: str) -> _Found | None:
    start = written.find(name)
    gaps = _PLACEHOLDER.split(written[start:])[2::2]
    if start < 0 or len(gaps) < 7:
        return None
    name_end = start + len(name)
    for syntax, opener in _candidates(gaps):
        if (at := gaps[0].rfind(opener)) < 0:
            continue
        cursor = Cursor(written, name_end + at)
        try:
            if read_arguments(CallSyntax(arguments=syntax), cursor, None) != _ARGUMENTS:
                continue
        except (MalformedError, ValueError, SyntaxError):
            continue
        end = cursor.position
        if isinstance(syntax, TaggedArguments):
            end += len(syntax.value_close) - len(syntax.value_close.rstrip())
        return _Found(start, gaps[0][:at], syntax, end)
    return None


def _candidates(gaps: Sequence[str]) -> list[tuple[ArgumentSyntax, str]]:
    """Each syntax that the text around the arguments suggests, with what would open it."""
    before_key, before_string, after_string, _, _, before_number, after_number = gaps[:7]
    comma, colon = after_string.strip('"'), before_string.strip('"')
    multiline = "\n" in comma
    json = JsonArguments(", " if multiline else comma, colon, multiline)
    candidates: list[tuple[ArgumentSyntax, str]] = [(json, "{"), (PythonArguments(), "(")]
    if quote := before_string.removeprefix(":").strip():
        candidates.append((BraceArguments(quote), "{"))
    key_open = _shortest_tag(common_end(before_key, after_string))
    rest = after_string.removesuffix(key_open)
    value_close = common_start(rest, after_number)
    if key_open and before_string and value_close.strip():
        separator = rest.removeprefix(value_close)
        tagged = TaggedArguments(key_open, before_string, before_number, value_close, separator)
        candidates.append((tagged, key_open))
    return candidates


def _shortest_tag(text: str) -> str:
    """What opens a key, without the end of the tag before it."""
    return text[text.find("<") :] if "<" in text else text.lstrip()
