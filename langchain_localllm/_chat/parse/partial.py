"""A call's arguments as JSON, while the model is still writing them."""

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
_LONGEST_UNSURE = 256
_UNFINISHED_ESCAPE = r"(?:\\[uxU][0-9a-fA-F]{0,8}|\\)+"


def arguments_so_far(call: CallSyntax, text: str, schema: Schema) -> str:
    """A prefix of their final JSON, which always lacks the last brace."""
    match syntax := call.arguments:
        case JsonArguments():
            cursor = Cursor(text)
            with suppress(MalformedError):
                read_json_object(cursor)
                text = text[: cursor.position - 1]
            return text.lstrip()
        case PythonArguments():
            closers, unsure = ['")', "')"], _UNFINISHED_ESCAPE
        case BraceArguments():
            closers, unsure = [syntax.quote + "}"], re.escape(syntax.quote[:-1])
        case TaggedArguments():
            closers = [syntax.value_close + call.call_close]
            ends = (syntax.separator + syntax.key_open, call.call_close)
            unsure = "|".join(loose_pattern(syntax.value_close + end) for end in ends)
            if wrap := syntax.verbatim:
                closers.insert(0, wrap.close + closers[0])
                unsure = rf"(?:{re.escape(wrap.close)})?(?:{unsure})|{re.escape(wrap.open)}"
        case ElementArguments():
            start = re.escape(syntax.prefix + "<")
            open_keys = re.findall(f"{start}([^/<>][^<>]*)>", text)[-1:]
            closers = [f"{syntax.prefix}</{key}>" for key in open_keys]
            unsure = rf"(?:{start}/[^<>]*>\s*)*{start}[^<>]*"
    # What may be the start of an escape or of the string's end is held back.
    recent = max(0, len(text) - _LONGEST_UNSURE)
    held = regex.compile(rf"(?:{unsure})\Z").search(text, recent, partial=True)
    settled = text[: held.start()] if held else text
    # Inside a string, end it in two different ways. What both readings share is settled.
    for closer in closers:
        with suppress(MalformedError, ValueError, SyntaxError, RecursionError):
            cursors = [Cursor(settled + filler + closer) for filler in "xy"]
            readings = [read_arguments(call, cursor, schema) for cursor in cursors]
            key, value = next(reversed(readings[0].items()), ("", None))
            if isinstance(syntax, ElementArguments):
                changed = (item for item in readings[0].items() if item not in readings[1].items())
                key, value = next(changed, ("", None))  # Omitted nulls come after it.
            is_unquoted = isinstance(syntax, TaggedArguments | ElementArguments)
            if is_unquoted and not _is_surely_text(value, key, schema):
                return ""
            first, second = map(to_json, readings)
            shared = first[: common_length(first, second)].removesuffix("}")
            return re.sub(r"[\ud800-\udbff]$", "", shared)
    return ""


def _is_surely_text(value: Any, key: str, schema: Schema) -> bool:
    """Without quotes, half of a number, a list or a word such as `null` reads as text too."""
    if not isinstance(value, str) or not schema.accepts_property(key, value):
        return False
    samples = {"[": [], "{": {}, **dict.fromkeys("-0123456789", 1)}
    first = value.lstrip()[:1]
    is_other = first in samples and schema.accepts_property(key, samples[first])
    return len(value.strip()) > len("falsex") and not is_other


def spoiler(sent: str) -> str:
    """What to append to unfinished JSON so that nothing can repair it: a mismatched bracket."""
    brackets, closing = [], ""
    for found in _STRING_OR_BRACKET.finditer(sent):
        if found[1] is not None:
            closing = found[1] + '"'
        elif found[0] in "[{":
            brackets.append(found[0])
        elif found[0] in "]}" and brackets:
            brackets.pop()
    return closing + ("}" if brackets[-1:] == ["["] else "]")
