"""Calls that a model has written without their markers, perhaps in a code fence.

A wrong call is worse than a lost one. So such text is a call only if it is the whole answer, names
tools that may be called, and fits their schemas.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import regex

from langchain_localllm._runtime.vocabulary import any_of

from ..plan import ReplyPlan
from ..syntax import MARKER, CallSyntax, ElementArguments, TaggedArguments
from ..turns import Call
from .calls import InvalidCall, as_recovered, read_section
from .cursor import loose_pattern

FENCE = r"(?:```\w*\s*)"
_FENCED = re.compile(rf"(?s){FENCE}(.*?)(?:```)?")
_LEADING_MARKERS = re.compile(rf"^(?:\s*(?:{MARKER}))+\s*")
_TRAILING_MARKERS = re.compile(rf"(?:\s*(?:{MARKER}))+\s*$")
_JSON_CALLS = [
    CallSyntax(
        section_open=before,
        call_open='{"name": "',
        name_close=f'", "{key}": ',
        call_close="}",
        separator=separator,
        section_close=after,
    )
    for key in ("arguments", "parameters")
    for before, separator, after in (("", "", ""), ("", ",", ""), ("[", ",", "]"))
]


class UnmarkedCalls:
    """Recognises an answer that consists of calls without their markers."""

    def __init__(self, plan: ReplyPlan, own: CallSyntax) -> None:
        self._tools = plan.tools
        self._syntaxes = [*_JSON_CALLS, _without_markers(own)]
        self._closers = own.call_close + own.section_close
        names = any_of(plan.tools.callable_names).pattern
        heads = [
            rf"{loose_pattern(s.opening)}\s*(?:{names}){loose_pattern(s.after_name[:1])}"
            for s in self._syntaxes
        ]
        heads.append(r'\s*\[?\s*\{\s*"(?:arguments|parameters)"')
        fence = f"{FENCE}?" if plan.fenced_calls else ""
        self.head = regex.compile(f"{fence}(?:{'|'.join(heads)})")
        """Matches the start of an answer that may turn out to be such calls."""

    def read(self, answer: str) -> Sequence[Call | InvalidCall]:
        """Return the calls of an answer that `head` matched, if all of it is valid calls."""
        fenced = _FENCED.fullmatch(answer := answer.strip())
        text = fenced[1] if fenced else answer
        section = read_section(text, self._syntaxes, self._tools)
        is_whole = all(word in self._closers for word in text[section.end :].split())
        is_whole = is_whole and not section.has_extra_keys  # Such keys report a finished call.
        is_allowed = self._tools.parallel or len(section.calls) == 1
        are_valid = section.is_closed and all(isinstance(call, Call) for call in section.calls)
        return as_recovered(section.calls) if is_whole and is_allowed and are_valid else ()


def _without_markers(call: CallSyntax) -> CallSyntax:
    if call.section_open:
        opener, closer = (
            _LEADING_MARKERS.sub("", call.section_open),
            _TRAILING_MARKERS.sub("", call.section_close),
        )
        return replace(call, section_open=opener, section_close=closer)
    # Tagged arguments end only where the call's closing marker follows.
    closer = (
        call.call_close
        if isinstance(call.arguments, TaggedArguments | ElementArguments)
        else _TRAILING_MARKERS.sub("", call.call_close)
    )
    return replace(call, call_open=_LEADING_MARKERS.sub("", call.call_open), call_close=closer)
