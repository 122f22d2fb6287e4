"""Turns the arguments of an unfinished call into a prefix of their JSON, for streaming."""

import re
from contextlib import suppress
from typing import Any

import regex

from langchain_localllm._runtime.scheduling.prefix_cache import common_length

from ..call_writer import to_json
from ..schema.schema import Schema
from ..syntax import (
    BraceArguments,
    CallSyntax,
    ElementArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)
from .arguments import read_arguments, read_json_object
from .cursor import Cursor, MalformedError, loose_pattern

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*(?:"|(\\?)\Z)|[][{}]', re.DOTALL)
_LONGEST_HELD = 256
_UNFINISHED_ESCAPE = r"(?:\\[uxU][0-9a-fA-F]{0,8}|\\)+"


def arguments_so_far(call: CallSyntax, text: str, schema: Schema) -> str:
    """Return a prefix of the arguments' final JSON. It never includes the last brace."""
    match syntax := call.arguments:
        case JsonArguments():
            cursor = Cursor(text)
            with suppress(MalformedError):
                read_json_object(cursor)
                text = text[: cursor.position - 1]
            return text.lstrip()
        case PythonArguments():
            closers, ambiguous_end = ['")', "')"], _UNFINISHED_ESCAPE
        case BraceArguments():
            closers, ambiguous_end = [syntax.quote + "}"], re.escape(syntax.quote[:-1])
        case TaggedArguments():
            closers = [syntax.value_close + call.call_close]
            ends = (syntax.separator + syntax.key_open, call.call_close)
            ambiguous_end = "|".join(loose_pattern(syntax.value_close + end) for end in ends)
            if wrap := syntax.verbatim:
                closers.insert(0, wrap.close + closers[0])
                ambiguous_end = (
                    rf"(?:{re.escape(wrap.close)})?(?:{ambiguous_end})|{re.escape(wrap.open)}"
                )
        case ElementArguments():
            start = re.escape(syntax.prefix + "<")
            open_keys = re.findall(f"{start}([^/<>][^<>]*)>", text)[-1:]
            closers = [f"{syntax.prefix}</{key}>" for key in open_keys]
            ambiguous_end = rf"(?:{start}/[^<>]*>\s*)*{start}[^<>]*"
    # Hold back text that may be the start of an escape or of the string's closer.
    recent = max(0, len(text) - _LONGEST_HELD)
    held = regex.compile(rf"(?:{ambiguous_end})\Z").search(text, recent, partial=True)
    settled = text[: held.start()] if held else text
    # End the open string with two different fillers. The prefix that both readings share is final.
    for closer in closers:
        with suppress(MalformedError, ValueError, SyntaxError, RecursionError):
            cursors = [Cursor(settled + filler + closer) for filler in "xy"]
            readings = [read_arguments(call, cursor, schema) for cursor in cursors]
            key, value = next(reversed(readings[0].items()), ("", None))
            if isinstance(syntax, ElementArguments):
                changed = (item for item in readings[0].items() if item not in readings[1].items())
                key, value = next(changed, ("", None))  # Omitted nulls come after it.
            is_unquoted = isinstance(syntax, TaggedArguments | ElementArguments)
            if is_unquoted and not _is_certainly_string(value, key, schema):
                return ""
            first, second = map(to_json, readings)
            shared = first[: common_length(first, second)].removesuffix("}")
            return re.sub(r"[\ud800-\udbff]$", "", shared)
    return ""


def _is_certainly_string(value: Any, key: str, schema: Schema) -> bool:
    """Whether an unquoted, unfinished value is a string, and not the start of another value."""
    if not isinstance(value, str) or not schema.accepts_property(key, value):
        return False
    samples = {"[": [], "{": {}, **dict.fromkeys("-0123456789", 1)}
    first = value.lstrip()[:1]
    is_other = first in samples and schema.accepts_property(key, samples[first])
    return len(value.strip()) > len("falsex") and not is_other


def invalid_json_suffix(sent: str) -> str:
    """Return a mismatched bracket that keeps any parser from repairing the unfinished JSON."""
    brackets, closing = [], ""
    for found in _STRING_OR_BRACKET.finditer(sent):
        if found[1] is not None:
            closing = found[1] + '"'
        elif found[0] in "[{":
            brackets.append(found[0])
        elif found[0] in "]}" and brackets:
            brackets.pop()
    return closing + ("}" if brackets[-1:] == ["["] else "]")
