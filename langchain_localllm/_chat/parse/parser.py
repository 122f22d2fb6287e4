"""Splits a reply into reasoning, text and calls as it streams, the same for any chunking."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import regex

from langchain_localllm._runtime.vocabulary import any_of

from ..code_spans import CodeSpans
from ..plan import ReplyPlan
from ..syntax import CallSyntax, ReplyStart, ReplySyntax, first_marker
from ..turns import Call
from .calls import ANY_NAME, InvalidCall, as_recovered, read_section
from .cursor import loose_pattern
from .partial import arguments_so_far
from .unmarked import FENCE, UnmarkedCalls

_MOST_TRIES = 16
CUT_OFF = "cut off before it was complete"


@dataclass(frozen=True)
class Text:
    text: str
    start: int = field(default=0, compare=False)
    """Where the text begins, in characters of all that the parser was fed."""


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallSoFar:
    """The next call, before it is known to be whole and valid."""

    name: str
    arguments: str


Part = Text | Reasoning | Call | InvalidCall | CallSoFar


class ReplyParser:
    """A state machine over a reply's text. It emits a `Call` only when that is whole and valid."""

    def __init__(self, plan: ReplyPlan, syntax: ReplySyntax, start: ReplyStart) -> None:
        self._plan, self._tools = plan, plan.tools
        self._syntax = syntax
        self._code = CodeSpans()
        self._is_fenced = False  # Whether the calls that are held stand inside code.
        self._buffer = ""  # The unread end of the text that was fed.
        self._fed = 0
        self._space = ""  # Whitespace that is held back, since markup may follow it.
        self._space_end = 0
        self._drops_space = start.needs_space or start.reasoning == "open"
        self._has_text = False
        self._held: list[str] = []  # Calls, or what may turn out to be calls.
        self._held_length = self._next_reading = self._calls_emitted = 0
        self._parts: list[Part] = []
        self._ended = self._is_cut = False
        self._triggers = triggers = {call.trigger for call in syntax.calls} - {""}
        self._is_prose = is_prose = not plan.answer  # No marker counts inside a constrained answer.
        self._prose_markers = [*triggers, *syntax.hidden]
        self._in_prose = regex.compile(any_of(self._prose_markers).pattern)
        self._holds_space = is_prose and bool(triggers or syntax.hidden)
        heads = "|".join(self._head_pattern(call) for call in syntax.calls) or "(?!)"
        fence = FENCE if plan.fenced_calls and is_prose and triggers else "(?!)"
        self._call_head = regex.compile(f"(?:({fence})(?={any_of(triggers).pattern}))?(?:{heads})")
        self._shadowed_calls = syntax.shadowed_calls(plan.tools.callable_names)
        self._unmarked = None
        if is_prose and plan.may_call and syntax.calls:
            self._unmarked = UnmarkedCalls(plan, syntax.calls[0])
        if syntax.reasoning:
            self._closer = syntax.reasoning.close.strip() or syntax.reasoning.close
            openings = [
                rf"(?={re.escape(c.trigger)}){loose_pattern(c.opening)}"
                for c in syntax.calls
                if c.trigger
            ]
            self._in_reasoning = regex.compile("|".join([re.escape(self._closer), *openings]))
        states = {"open": self._reasoning, "possible": self._opening, "over": self._answer}
        self._state: Callable[[], bool] = self._text if start.in_text else states[start.reasoning]

    @property
    def is_reasoning(self) -> bool:
        return self._state in (self._reasoning, self._call_in_reasoning)

    def feed(self, text: str) -> list[Part]:
        """Take the next text, and return the parts that are now certain."""
        self._buffer += text
        self._fed += len(text)
        while self._state():
            pass
        parts, self._parts = self._parts, []
        return parts

    def finish(self, *, cut: bool = False, reason: str = CUT_OFF) -> list[Part]:
        """Return the remaining parts.

        `cut` says that the model was stopped. A half-written call, or even half of its opening,
        then becomes an `InvalidCall` with this `reason`.
        """
        if cut and self._has_partial_opening():
            self._begin_calls()
        elif cut and self._has_partial_marker():
            self._pass_markup(len(self._buffer))
        self._ended, self._is_cut = True, cut
        parts = self.feed("")
        while self._state == self._calls:
            self._read_calls(reason if cut else None)
            parts += self.feed("")
        if self._space and not self._drops_space and not self.is_reasoning:
            parts.append(Text(self._space, self._space_end - len(self._space)))
        return parts

    # Each state reads what it can from the buffer, and returns whether a state should run again.

    def _opening(self) -> bool:
        assert self._syntax.reasoning
        if (is_call := self._take_shadowed_call()) is not False:
            return bool(is_call)
        found = self._take_marker(self._syntax.reasoning.open.strip())
        if found is not None:
            self._state = self._reasoning if found else self._answer
        return found is not None

    def _reasoning(self) -> bool:
        match = self._emit_until(self._in_reasoning, Reasoning)
        if match == self._closer:
            self._pass_markup(len(match))
            self._state = self._answer
        elif match and self._is_in_code():
            self._pass_text(len(match), Reasoning)
        elif match:
            self._state = self._call_in_reasoning
        return bool(match)

    def _call_in_reasoning(self) -> bool:
        """Hold a call inside reasoning. It counts only if the reply ends with it, uncut."""
        closed = self._buffer.find(self._closer)
        if closed < 0 and not self._ended:
            self._hold(max(0, len(self._buffer) - len(self._closer)))
            return False
        self._hold(len(self._buffer) if closed < 0 else closed)
        text = self._take_held()
        starts = (
            (m.start() for m in self._in_reasoning.finditer(text))
            if closed < 0 and not self._is_cut
            else ()
        )
        for start in islice(starts, _MOST_TRIES):
            section = read_section(text[start:], self._syntax.calls, self._tools)
            if section.is_closed and not text[start + section.end :].strip():
                self._emit(text[:start], Reasoning)
                self._parts += as_recovered(section.calls)
                break
        else:
            self._emit(text, Reasoning)
        self._state = self._reasoning
        return closed >= 0

    def _preamble(self) -> bool:
        assert self._syntax.preamble
        match = self._emit_until(regex.compile(re.escape(self._syntax.preamble.close)), Text)
        if match:
            self._pass_markup(len(match))
            self._state = self._answer
        return bool(match)

    def _answer(self) -> bool:
        syntax = self._syntax
        if (is_call := self._take_shadowed_call()) is not False:
            return bool(is_call)
        preamble = syntax.preamble.open if syntax.preamble else ""
        markers = [(syntax.text_open, self._text), (preamble, self._preamble)]
        if syntax.reasoning and syntax.preamble:  # Channels may come in any order.
            markers.append((syntax.reasoning.open.strip(), self._reasoning))
        if syntax.reasoning and (self._is_prose or syntax.closes_unopened) and not self._has_text:
            markers.append((self._closer, self._answer))  # A model may close its reasoning twice.
        for marker, state in markers:
            if (found := self._take_marker(marker.strip(), marker)) is not False:
                self._state = state if found else self._state
                return bool(found)
        head = self._call_head.match(self._buffer, partial=not self._ended)
        if head and not head.partial:
            self._begin_calls(len(head[1] or ""), is_fenced=bool(head[1]))
            return True
        pattern = self._unmarked.head if self._unmarked and not self._has_text else None
        unmarked = pattern and pattern.match(self._buffer, partial=not self._ended)
        if head or (unmarked and unmarked.partial):
            return False
        self._state = self._maybe_unmarked if unmarked else self._text
        return True

    def _text(self) -> bool:
        if not self._is_prose:
            return self._constrained()
        match = self._emit_until(self._in_prose, Text)
        if match and not self._ended and self._is_start_of(self._prose_markers):
            return False  # The match may still grow into a longer marker.
        if match in self._triggers and self._is_in_code():
            self._pass_text(len(match), Text)
        elif match in self._triggers:
            self._begin_calls(is_fenced=self._plan.fenced_calls and self._code.quotes_marker())
        elif match:
            self._pass_markup(len(match))
            self._state = self._answer
        return bool(match)

    def _constrained(self) -> bool:
        """Emit a constrained answer as text. Its closing marker is dropped only at the very end."""
        syntax = self._syntax
        if syntax.preamble and syntax.shares_text_channel and not self._has_text:
            is_empty = self._take_marker(syntax.preamble.close)  # Calls follow an empty text.
            if is_empty is not False:
                self._state = self._answer if is_empty else self._state
                return bool(is_empty)
        closers = [syntax.answer_closer + syntax.turn_close, *syntax.hidden]
        if not self._ended:
            closers = [closer[:length] for closer in closers for length in range(len(closer) + 1)]
        held = max((len(closer) for closer in closers if self._buffer.endswith(closer)), default=0)
        self._pass_text(len(self._buffer) - held, Text)
        self._buffer = "" if self._ended else self._buffer
        return False

    def _calls(self) -> bool:
        self._hold(len(self._buffer))
        # Parsing the held text again at each token would take quadratic time.
        if self._plan.stream_tool_calls and self._held_length > self._next_reading:
            self._next_reading = int(self._held_length * 1.02)
            self._report_progress()
        return False

    def _maybe_unmarked(self) -> bool:
        self._hold(len(self._buffer))
        if not self._ended or not self._unmarked:
            return False
        answer = self._take_held()
        if calls := () if self._is_cut else self._unmarked.read(answer):
            self._pass_markup(0)
            self._parts += calls
        else:
            self._buffer = answer
        self._state = self._text
        return True

    def _hold(self, length: int) -> None:
        """Move the start of the buffer to the held text, which may be calls."""
        self._held.append(self._buffer[:length])
        self._held_length, self._buffer = self._held_length + length, self._buffer[length:]

    def _take_held(self) -> str:
        text, self._held, self._held_length, self._next_reading = "".join(self._held), [], 0, 0
        return text

    def _report_progress(self) -> None:
        text, tools = "".join(self._held), self._tools
        section = read_section(text, self._syntax.calls, tools)
        name = section.open_arguments and section.calls[-1].name
        if not (section.open_arguments and name and name in tools.callable_names):
            return
        self._emit_calls(section.calls[self._calls_emitted : -1])
        self._calls_emitted = len(section.calls) - 1
        syntax, start = section.open_arguments
        self._parts.append(
            CallSoFar(name, arguments_so_far(syntax, text[start:], tools.schemas[name]))
        )

    def _head_pattern(self, call: CallSyntax) -> str:
        if call.trigger:
            return re.escape(call.trigger)
        names = self._tools.schemas
        name = any_of(names).pattern if call.is_known_by_name and names else ANY_NAME
        return rf"{loose_pattern(call.opening)}\s*(?:{name}){loose_pattern(call.after_name)}"

    def _take_marker(self, marker: str, full: str = "") -> bool | None:
        """Skip `marker` if the buffer begins with it. Return whether it did, or None if unknown."""
        stripped = self._buffer.lstrip()
        if space := self._buffer[: len(self._buffer) - len(stripped)]:
            self._space, self._space_end = self._space + space, self._fed - len(stripped)
        self._buffer = stripped
        # A bare word is only a marker together with the whitespace after it.
        marker = full.lstrip() if marker.isalpha() and full else marker
        if marker and stripped.startswith(marker):
            self._pass_markup(len(marker))
            return True
        return None if marker.startswith(stripped) and not self._ended else False

    def _take_shadowed_call(self) -> bool | None:
        """Begin a call whose marker starts like a channel's. Return None while that is unknown."""
        for head in self._shadowed_calls:
            if self._buffer.lstrip().startswith(head):
                self._begin_calls()
                return True
            if head.startswith(self._buffer.lstrip()) and not self._ended:
                return None
        return False

    def _emit_until(self, pattern: regex.Pattern[str], kind: type[Text | Reasoning]) -> str:
        """Emit the text before the next match, and return the match if it is complete."""
        match = pattern.search(self._buffer, partial=not self._ended)
        self._pass_text(match.start() if match else len(self._buffer), kind)
        return match[0] if match and not match.partial else ""

    def _pass_text(self, length: int, kind: type[Text | Reasoning]) -> None:
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        self._emit(text, kind)

    def _emit(self, text: str, kind: type[Text | Reasoning]) -> None:
        """Emit the text that stood just before the buffer, and hold back its trailing space."""
        self._code.add(text)
        self._space_end = self._fed - len(self._buffer) if text else self._space_end
        body = text.rstrip() if self._holds_space or kind is Reasoning else text
        if body.strip() or (body and not self._drops_space):
            shown = body.lstrip() if self._drops_space else self._space + body
            start = self._space_end - len(text) + len(body) - len(shown)
            self._parts.append(Text(shown, start) if kind is Text else Reasoning(shown))
            self._space, self._drops_space = "", False
            self._has_text |= kind is Text
        self._space += text[len(body) :]

    def _pass_markup(self, length: int) -> None:
        self._buffer = self._buffer[length:]
        self._space, self._drops_space = "", not self._has_text
        self._code = CodeSpans()

    def _is_in_code(self) -> bool:
        """Whether the marker that begins the buffer is only text, since it stands inside code."""
        return not self._plan.fenced_calls and self._code.quotes_marker()

    def _begin_calls(self, markup: int = 0, *, is_fenced: bool = False) -> None:
        self._pass_markup(markup)
        self._state, self._is_fenced = self._calls, is_fenced

    def _emit_calls(self, calls: list[Call | InvalidCall]) -> None:
        self._parts += as_recovered(calls) if self._is_fenced else calls

    def _has_partial_opening(self) -> bool:
        """Whether the buffer is an incomplete opening of a call."""
        if self._state == self._calls or self.is_reasoning or not self._buffer:
            return False
        if self._state == self._text:
            is_begun = any(trigger.startswith(self._buffer) for trigger in self._triggers)
            return len(self._buffer) > 1 and is_begun and not self._is_in_code()
        head = self._call_head.match(self._buffer, partial=True)
        return head is not None and self._state != self._maybe_unmarked and self._buffer[0] != "`"

    def _has_partial_marker(self) -> bool:
        """Whether the buffer is the first tokens of a marker that has several."""
        syntax = self._syntax
        spans = [span for span in (syntax.reasoning, syntax.preamble) if span]
        markers = [syntax.text_open, syntax.answer_closer + syntax.turn_close, *syntax.hidden]
        markers += [marker.strip() for span in spans for marker in (span.open, span.close)]
        is_in_header = syntax.text_open_is_required and self._state in (self._opening, self._answer)
        return bool(is_in_header or first_marker(self._buffer)) and self._is_start_of(markers)

    def _is_start_of(self, markers: Sequence[str]) -> bool:
        """Whether the buffer is a proper prefix of one of the markers."""
        return any(marker.startswith(self._buffer) and marker != self._buffer for marker in markers)

    def _read_calls(self, cut_reason: str | None) -> None:
        """Parse the held calls. `cut_reason` is the reason for a last one that is incomplete."""
        text = self._take_held()
        section = read_section(text, self._syntax.calls, self._tools)
        if section.is_broken and cut_reason and isinstance(last := section.calls[-1], InvalidCall):
            section.calls[-1] = replace(last, reason=cut_reason)
        self._emit_calls(section.calls[self._calls_emitted :])
        rest = "" if section.is_broken else text[section.end :]
        self._calls_emitted, self._state = 0, self._text
        closing_fence = "```" if self._plan.fenced_calls else ""
        self._buffer = "" if closing_fence.startswith(rest.strip()) else rest
        first = self._syntax.calls[0]
        another = loose_pattern(first.separator + first.call_open)
        if cut_reason and self._buffer and regex.fullmatch(another, self._buffer, partial=True):
            self._parts.append(InvalidCall(None, self._buffer.strip(), cut_reason))
            self._buffer = ""
