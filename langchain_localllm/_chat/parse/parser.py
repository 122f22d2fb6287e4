"""Splits a reply into reasoning, text and calls as it streams, the same for any chunking."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import regex

from langchain_localllm._runtime.vocabulary import any_of

from ..syntax import CallSyntax, ReplyStart, ReplySyntax
from ..turns import Call
from .calls import ANY_NAME, InvalidCall, Schemas, read_section
from .cursor import loose_pattern

CUT_OFF = "cut off before it was complete"


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


Part = Text | Reasoning | Call | InvalidCall


class ReplyParser:
    """A call is only ever given out whole, so all are read when the reply ends."""

    def __init__(
        self,
        syntax: ReplySyntax,
        start: ReplyStart,
        schemas: Schemas | None,
        *,
        is_prose: bool = True,
    ) -> None:
        """Unless the answer `is_prose`, it is taken as it stands once it has begun."""
        self._syntax = syntax
        self._schemas = schemas
        self._buffer = ""
        self._space = ""  # Held back, since markup may follow it.
        self._drops_space = start.needs_space or start.reasoning == "open"
        self._has_text = False
        self._section: list[str] = []
        self._parts: list[Part] = []
        self._ended = False
        triggers = {call.trigger for call in syntax.calls} - {""}
        self._triggers = triggers
        self._in_prose = regex.compile(
            any_of([*triggers, *syntax.hidden] if is_prose else ()).pattern
        )
        self._holds_space = is_prose and bool(triggers or syntax.hidden)
        heads = [self._head_pattern(call) for call in syntax.calls]
        self._call_head = regex.compile("|".join(heads) or "(?!)")
        states = {"open": self._reasoning, "possible": self._opening, "over": self._answer}
        self._state: Callable[[], bool] = self._text if start.in_text else states[start.reasoning]

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    def feed(self, text: str) -> list[Part]:
        self._buffer += text
        while self._state():
            pass
        parts, self._parts = self._parts, []
        return parts

    def finish(self, *, cut: bool = False) -> list[Part]:
        """`cut` says that the model was stopped, so a half-written opening is not prose."""
        if cut and self._has_half_an_opening():
            self._begin_calls()
        self._ended = True
        parts = self.feed("")
        while self._state == self._calls:
            self._read_calls(cut)
            parts += self.feed("")
        if self._space and not self._drops_space and not self.is_reasoning:
            parts.append(Text(self._space))
        return parts

    # Each state reads what it can from the buffer, and returns whether to go on in another.

    def _opening(self) -> bool:
        assert self._syntax.reasoning
        found = self._take_marker(self._syntax.reasoning.open.strip())
        if found is not None:
            self._state = self._reasoning if found else self._answer
        return found is not None

    def _reasoning(self) -> bool:
        assert self._syntax.reasoning
        closer = self._syntax.reasoning.close
        match = self._emit_until(regex.compile(re.escape(closer.strip() or closer)), Reasoning)
        if match:
            self._pass_markup(len(match))
            self._state = self._answer
        return bool(match)

    def _answer(self) -> bool:
        found = self._take_marker(self._syntax.text_open.strip(), self._syntax.text_open)
        if found is None:
            return False
        if not found:
            head = self._call_head.match(self._buffer, partial=not self._ended)
            if head and head.partial:
                return False
            if head:
                self._begin_calls()
                return True
        self._state = self._text
        return True

    def _text(self) -> bool:
        match = self._emit_until(self._in_prose, Text)
        if match in self._triggers:
            self._begin_calls()
        elif match:
            self._pass_markup(len(match))
            self._state = self._answer
        return bool(match)

    def _calls(self) -> bool:
        self._section.append(self._buffer)
        self._buffer = ""
        return False

    def _head_pattern(self, call: CallSyntax) -> str:
        if call.trigger:
            return re.escape(call.trigger)
        is_bound = call.is_known_by_name and self._schemas is not None
        name = any_of(self._schemas or ()).pattern if is_bound else ANY_NAME
        return rf"{loose_pattern(call.opening)}\s*(?:{name}){loose_pattern(call.after_name)}"

    def _take_marker(self, marker: str, full: str = "") -> bool | None:
        """Whether the buffer begins with `marker`, after whitespace. None until that is known."""
        stripped = self._buffer.lstrip()
        self._space += self._buffer[: len(self._buffer) - len(stripped)]
        self._buffer = stripped
        # A bare word is only a marker together with the whitespace after it.
        marker = full.lstrip() if marker.isalpha() and full else marker
        if marker and stripped.startswith(marker):
            self._pass_markup(len(marker))
            return True
        return None if marker.startswith(stripped) and not self._ended else False

    def _emit_until(self, pattern: regex.Pattern[str], kind: type[Text | Reasoning]) -> str:
        """Give out the text before the next match, and return the match if it is complete."""
        match = pattern.search(self._buffer, partial=not self._ended)
        end = match.start() if match else len(self._buffer)
        text, self._buffer = self._buffer[:end], self._buffer[end:]
        body = text.rstrip() if self._holds_space or kind is Reasoning else text
        if body.strip() or (body and not self._drops_space):
            self._parts.append(kind(body.lstrip() if self._drops_space else self._space + body))
            self._space, self._drops_space = "", False
            self._has_text |= kind is Text
        self._space += text[len(body) :]
        return match[0] if match and not match.partial else ""

    def _pass_markup(self, length: int) -> None:
        self._buffer = self._buffer[length:]
        self._space, self._drops_space = "", not self._has_text

    def _begin_calls(self) -> None:
        self._pass_markup(0)
        self._state = self._calls

    def _has_half_an_opening(self) -> bool:
        if self._state == self._calls or self.is_reasoning or not self._buffer:
            return False
        if self._state == self._text:
            return len(self._buffer) > 1 and any(t.startswith(self._buffer) for t in self._triggers)
        return self._call_head.match(self._buffer, partial=True) is not None

    def _read_calls(self, cut: bool) -> None:
        text = "".join(self._section)
        section = read_section(text, self._syntax.calls, self._schemas)
        if section.is_broken and cut and isinstance(last := section.calls[-1], InvalidCall):
            section.calls[-1] = replace(last, reason=CUT_OFF)
        self._parts += section.calls
        rest = "" if section.is_broken else text[section.end :]
        self._section, self._state = [], self._text
        self._buffer = rest if rest.strip() else ""
        first = self._syntax.calls[0]
        another = loose_pattern(first.separator + first.call_open)
        if cut and self._buffer and regex.fullmatch(another, self._buffer, partial=True):
            self._parts.append(InvalidCall(None, self._buffer.strip(), CUT_OFF))
            self._buffer = ""
