"""Finds the syntax of calls in a template's rendering of calls with known names and arguments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..parse.arguments import read_arguments
from ..parse.cursor import Cursor, MalformedError
from ..syntax import ID, INDEX, NAME, ArgumentSyntax, CallSyntax, ElementArguments, TaggedArguments
from ..turns import Call
from .probe_arguments import candidate_syntaxes
from .samples import ARGUMENTS, common_end, common_start

_CALL_NUMBER = re.compile(r"(?<![\w.])[012](?![\w.])")


@dataclass(frozen=True)
class _LocatedCall:
    """One call in the rendered text, from its name to the end of its arguments."""

    start: int
    name_close: str
    arguments: ArgumentSyntax
    end: int


def infer_call_syntax(written: str, calls: Sequence[Call]) -> CallSyntax | None:
    """Return the syntax of `written`, which is all that a model writes for these probe calls."""
    for call in calls:
        before, name, after = written.replace(call.id, ID).partition(call.name)
        written = before + name + after.replace(call.name, NAME)
    first_index = int(min(_CALL_NUMBER.findall(written), default=0))
    written = _CALL_NUMBER.sub(INDEX, written)
    found = [_locate_call(written, call.name) for call in calls]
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
            first_index=first_index,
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
        first_index=first_index,
    )


def _locate_call(written: str, name: str) -> _LocatedCall | None:
    if (start := written.find(name)) < 0:
        return None
    name_end = start + len(name)
    for syntax, offset in candidate_syntaxes(written[name_end:]):
        cursor = Cursor(written, name_end + offset)
        try:
            if read_arguments(CallSyntax(arguments=syntax), cursor, None) != ARGUMENTS:
                continue
        except (MalformedError, ValueError, SyntaxError):
            continue
        end = cursor.position
        if isinstance(syntax, TaggedArguments):
            end += len(syntax.value_close) - len(syntax.value_close.rstrip())
        elif isinstance(syntax, ElementArguments) and written.startswith(syntax.suffix, end):
            end += len(syntax.suffix)
        return _LocatedCall(start, written[name_end : name_end + offset], syntax, end)
    return None
