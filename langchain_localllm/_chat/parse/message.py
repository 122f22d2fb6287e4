"""Turns a reply's text into LangChain's chunks and its message."""

import json
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.tool import invalid_tool_call, tool_call, tool_call_chunk

from ..call_writer import to_json
from ..plan import ReplyPlan
from ..schema.shapes import ANYTHING, Shape, with_integers
from ..schema.unlisted import KeyFilter
from ..syntax import ReplyStart, ReplySyntax
from ..turns import Call
from .calls import InvalidCall
from .leaves import Leaf, json_spans, leaves_of
from .parser import CUT_OFF, CallSoFar, Part, Reasoning, ReplyParser, Text
from .partial import invalid_json_suffix


class MessageParser:
    """Parses one reply. A chunk has one kind of content, as LangChain's v3 events lose the rest."""

    def __init__(self, plan: ReplyPlan, syntax: ReplySyntax, start: ReplyStart) -> None:
        self.can_reason = syntax.reasoning is not None
        self.was_reasoning = False
        """Whether the text that was fed last belongs to the reasoning or its markers."""
        self._parser = ReplyParser(plan, syntax, start)
        self._plan, self._schemas = plan, plan.tools.schemas
        self._keys = KeyFilter(plan.json_answer.schema.shape) if plan.json_answer else None
        self._offsets: list[int] = []  # Of each character of the text, in the raw reply.
        self._call_records: list[dict[str, Any]] = []
        self._cut_reason = CUT_OFF
        self._open: tuple[str, str] | None = None  # The streaming call's id and arguments so far.
        self._raw: list[str] = []
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[tuple[str, Call | InvalidCall]] = []

    @property
    def has_valid_calls(self) -> bool:
        return any(isinstance(call, Call) for _, call in self._calls)

    @property
    def has_cut_call(self) -> bool:
        invalid = (call for _, call in self._calls if isinstance(call, InvalidCall))
        return any(call.reason == self._cut_reason for call in invalid)

    @property
    def has_reasoned_without_acting(self) -> bool:
        return self._plan.may_call and bool(self._thoughts) and not (self._texts or self._calls)

    @property
    def text_offsets(self) -> list[int]:
        """The offset in the raw reply of each character of the message's text."""
        return [self._offsets[at] for at in self._keys.kept] if self._keys else self._offsets

    @property
    def interventions(self) -> list[dict[str, Any]]:
        """The `recovered_call` and `dropped_key` records so far."""
        return self._call_records + (_dropped_keys(self._keys) if self._keys else [])

    def feed(self, text: str) -> list[AIMessageChunk]:
        """Take the reply's next text, and return the chunks that are now certain."""
        self._raw.append(text)
        began_reasoning = self._parser.is_reasoning
        parts = self._parser.feed(text)
        has_thought = any(isinstance(part, Reasoning) for part in parts)
        self.was_reasoning = began_reasoning or self._parser.is_reasoning or has_thought
        return [chunk for part in parts for chunk in self._add(part)]

    def finish(self, *, cut: bool = False, reason: str = CUT_OFF) -> list[AIMessageChunk]:
        """Return the last chunks. With `cut`, a half-written call is invalid for this `reason`."""
        self._cut_reason, parts = reason, self._parser.finish(cut=cut, reason=reason)
        chunks = [chunk for part in parts for chunk in self._add(part)]
        chunks += self._add_text(self._keys.flush() if self._keys else "")
        answer, text = self._plan.json_answer, "".join(self._texts)
        # A grammar cannot enforce every keyword of a schema.
        if cut or self._calls or not answer or answer.is_checked_by_caller:
            return chunks
        if problem := answer.problem_with(text):
            raise OutputParserException(
                f"The reply does not fit the schema: {problem}", llm_output=text
            )
        return chunks

    def leaves(self) -> list[Leaf]:
        """Return the leaves of a finished reply's constrained answer, or of its valid calls.

        A call's pointers begin with its index among the valid calls.
        """
        text, calls = "".join(self._texts), [c for _, c in self._calls if isinstance(c, Call)]
        if self._calls or not (text and self._plan.answer):
            return self._leaves_of_calls(calls)
        offsets = self.text_offsets
        if not (answer := self._plan.json_answer):
            return [Leaf("", text, (offsets[0], offsets[-1] + 1))]
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):  # It was cut off.
            return []
        return list(leaves_of(value, answer.schema.shape, json_spans(text), offsets))

    def _leaves_of_calls(self, calls: Sequence[Call]) -> list[Leaf]:
        raw, leaves = "".join(self._raw), list[Leaf]()
        end = len(raw)
        # From the end, since reasoning or prose may hold a draft of the same call.
        for index, call in reversed(list(enumerate(calls))):
            if call.arguments:
                end = raw.rindex(call.written, 0, end)
                spans = json_spans(call.written) if call.spans is None else call.spans
                shape, offsets = self._shape(call.name), range(end, len(raw))
                leaves[:0] = leaves_of(call.arguments, shape, spans, offsets, f"/{index}")
        return leaves

    def message(self, **fields: Any) -> AIMessage:
        reasoning = "".join(self._thoughts)
        return AIMessage(
            "".join(self._texts),
            additional_kwargs={"reasoning_content": reasoning} if reasoning else {},
            tool_calls=[
                tool_call(name=call.name, args=dict(call.arguments), id=call_id)
                for call_id, call in self._calls
                if isinstance(call, Call)
            ],
            invalid_tool_calls=[
                invalid_tool_call(name=c.name, args=_as_non_json(c), id=call_id, error=c.reason)
                for call_id, c in self._calls
                if isinstance(c, InvalidCall)
            ],
            **fields,
        )

    def _add(self, part: Part) -> Iterator[AIMessageChunk]:
        if isinstance(part, Text):
            self._offsets += range(part.start, part.start + len(part.text))
            yield from self._add_text(self._keys.feed(part.text) if self._keys else part.text)
        elif isinstance(part, Reasoning):
            self._thoughts.append(part.text)
            yield AIMessageChunk(content="", additional_kwargs={"reasoning_content": part.text})
        elif isinstance(part, CallSoFar):
            arguments = KeyFilter(self._shape(part.name)).feed(part.arguments)
            yield from self._stream_call(part.name, arguments)
        elif isinstance(part, InvalidCall):
            yield from self._end_call(part)
        else:
            yield from self._add_call(part)

    def _add_text(self, text: str) -> Iterator[AIMessageChunk]:
        if text:
            self._texts.append(text)
            yield AIMessageChunk(content=text)

    def _add_call(self, call: Call) -> Iterator[AIMessageChunk]:
        """Add a valid call without the keys that its tool does not list, and record the changes."""
        shape, whole = self._shape(call.name), to_json(call.arguments)
        listed = (keys := KeyFilter(shape)).feed(whole)
        arguments = with_integers(json.loads(listed) if keys.dropped else call.arguments, [shape])
        written = KeyFilter(shape).feed(call.json) if call.json else listed
        yield from self._end_call(replace(call, arguments=arguments, json=written))
        records = [{"kind": "recovered_call"}] if call.is_recovered else []
        call_id = self._calls[-1][0]
        self._call_records += [{**r, "call_id": call_id} for r in records + _dropped_keys(keys)]

    def _shape(self, name: str) -> Shape:
        return self._schemas[name].shape if name in self._schemas else ANYTHING

    def _stream_call(self, name: str | None, arguments: str) -> Iterator[AIMessageChunk]:
        """Yield a call's first chunk, or a chunk with the part of `arguments` not yet sent."""
        if self._open is None:
            self._open = call_id, _ = f"call_{uuid.uuid4().hex[:24]}", arguments
            yield self._call_chunk(name, arguments, call_id)
        elif arguments.startswith(sent := self._open[1]) and arguments != sent:
            self._open = self._open[0], arguments
            yield self._call_chunk(None, arguments[len(sent) :], None)

    def _end_call(self, call: Call | InvalidCall) -> Iterator[AIMessageChunk]:
        sent = self._open[1] if self._open else ""
        arguments = _json_continuing(sent, call) if isinstance(call, Call) else None
        if isinstance(call, Call) and arguments is None:
            # Streamed arguments cannot be retracted, so end them as invalid and resend the call.
            yield from self._end_call(InvalidCall(call.name, sent, "sent again as the next call"))
            arguments = to_json(call.arguments)
        elif isinstance(call, InvalidCall):
            arguments = sent + invalid_json_suffix(sent) if sent else _as_non_json(call)
        yield from self._stream_call(call.name, arguments or "")
        assert self._open
        self._calls.append((self._open[0], call))
        self._open = None

    def _call_chunk(self, name: str | None, arguments: str, call_id: str | None) -> AIMessageChunk:
        # A call's index must come after those of the blocks before it, or it merges into them.
        index = len([*self._thoughts[:1], *self._texts[:1], *self._calls])
        chunk = tool_call_chunk(name=name, args=arguments, id=call_id, index=index)
        return AIMessageChunk(content="", tool_call_chunks=[chunk])


def _dropped_keys(keys: KeyFilter) -> list[dict[str, Any]]:
    return [{"kind": "dropped_key", "path": key.path, "value": key.value} for key in keys.dropped]


def _json_continuing(sent: str, call: Call) -> str | None:
    """Return a spelling of the call's arguments that begins with `sent`, or None."""
    return next((t for t in (to_json(call.arguments), call.json) if t.startswith(sent)), None)


def _as_non_json(call: InvalidCall) -> str:
    """Return an invalid call as non-JSON text. LangChain would repair JSON, and run the call."""
    return f"invalid call ({call.reason}): {call.text}"
