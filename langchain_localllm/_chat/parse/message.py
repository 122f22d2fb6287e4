"""Turns a reply's text into LangChain's chunks and its message."""

import uuid
from collections.abc import Iterator
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.tool import invalid_tool_call, tool_call, tool_call_chunk

from ..call_writer import to_json
from ..grounds import Grounds
from ..schema.answers import Answer, JsonAnswer
from ..schema.tools import Toolset
from ..syntax import ReplyStart, ReplySyntax
from ..turns import Call
from .calls import InvalidCall
from .parser import CUT_OFF, CallSoFar, Part, Reasoning, ReplyParser, Text
from .partial import spoiler


class MessageParser:
    """Each chunk holds one kind of content, since LangChain's v3 events lose the rest."""

    def __init__(
        self,
        syntax: ReplySyntax,
        start: ReplyStart,
        tools: Toolset | None,
        answer: Answer | None = None,
        streams_calls: bool = False,
        grounds: Grounds | None = None,
    ) -> None:
        """With `grounds`, a call that must wait for an earlier one's result is withdrawn."""
        self.can_reason = syntax.reasoning is not None
        self.was_reasoning = False
        """Whether the text that was fed last belongs to the reasoning or its markers."""
        self._parser = ReplyParser(
            syntax, start, tools, is_prose=answer is None, streams_calls=streams_calls
        )
        self._answer, self._grounds = answer, grounds
        self._may_call = bool(tools and tools.callable_names)
        self._open: tuple[str, str] | None = None  # A call's id, and its arguments so far.
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[tuple[str, Call | InvalidCall]] = []

    @property
    def has_valid_calls(self) -> bool:
        return any(isinstance(call, Call) for _, call in self._calls)

    @property
    def has_cut_call(self) -> bool:
        return any(isinstance(c, InvalidCall) and c.reason == CUT_OFF for _, c in self._calls)

    @property
    def has_only_thought_of_tools(self) -> bool:
        return self._may_call and bool(self._thoughts) and not (self._texts or self._calls)

    def feed(self, text: str) -> list[AIMessageChunk]:
        began_reasoning = self._parser.is_reasoning
        parts = self._parser.feed(text)
        has_thought = any(isinstance(part, Reasoning) for part in parts)
        self.was_reasoning = began_reasoning or self._parser.is_reasoning or has_thought
        return [chunk for part in parts for chunk in self._add(part)]

    def finish(self, *, cut: bool = False) -> list[AIMessageChunk]:
        chunks = [chunk for part in self._parser.finish(cut=cut) for chunk in self._add(part)]
        answer, text = self._answer, "".join(self._texts)
        # A grammar cannot enforce every keyword of a schema.
        if cut or self._calls or not isinstance(answer, JsonAnswer) or answer.is_checked_by_caller:
            return chunks
        if problem := answer.problem_with(text):
            raise OutputParserException(
                f"The reply does not fit the schema: {problem}", llm_output=text
            )
        return chunks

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
                invalid_tool_call(name=call.name, args=_inert(call), id=call_id, error=call.reason)
                for call_id, call in self._calls
                if isinstance(call, InvalidCall)
            ],
            **fields,
        )

    def _add(self, part: Part) -> Iterator[AIMessageChunk]:
        if isinstance(part, Text):
            self._texts.append(part.text)
            yield AIMessageChunk(content=part.text)
        elif isinstance(part, Reasoning):
            self._thoughts.append(part.text)
            yield AIMessageChunk(content="", additional_kwargs={"reasoning_content": part.text})
        elif self._must_wait(part):
            return
        elif isinstance(part, CallSoFar):
            yield from self._grow(part.name, part.arguments)
        else:
            yield from self._end_call(part)

    def _must_wait(self, part: CallSoFar | Call | InvalidCall) -> bool:
        """A placeholder after a call to another tool stands for what that will return."""
        if not (self._grounds and self._calls and part.name != self._calls[0][1].name):
            return False
        if isinstance(part, Call):
            return self._grounds.has_placeholder(part.name, part.arguments)
        return isinstance(part, CallSoFar)  # What is sent cannot be taken back.

    def _grow(self, name: str | None, arguments: str) -> Iterator[AIMessageChunk]:
        if self._open is None:
            self._open = call_id, _ = f"call_{uuid.uuid4().hex[:24]}", arguments
            yield self._call_chunk(name, arguments, call_id)
        elif arguments.startswith(sent := self._open[1]) and arguments != sent:
            self._open = self._open[0], arguments
            yield self._call_chunk(None, arguments[len(sent) :], None)

    def _end_call(self, call: Call | InvalidCall) -> Iterator[AIMessageChunk]:
        sent = self._open[1] if self._open else ""
        arguments = _completed(sent, call) if isinstance(call, Call) else None
        if isinstance(call, Call) and arguments is None:
            # What was sent cannot be taken back, so it is spoilt and the call sent anew.
            yield from self._end_call(InvalidCall(call.name, sent, "sent again as the next call"))
            arguments = to_json(call.arguments)
        elif isinstance(call, InvalidCall):
            arguments = sent + spoiler(sent) if sent else _inert(call)
        yield from self._grow(call.name, arguments or "")
        assert self._open
        self._calls.append((self._open[0], call))
        self._open = None

    def _call_chunk(self, name: str | None, arguments: str, call_id: str | None) -> AIMessageChunk:
        # A call's index must come after those of the blocks before it, or it merges into them.
        index = len([*self._thoughts[:1], *self._texts[:1], *self._calls])
        chunk = tool_call_chunk(name=name, args=arguments, id=call_id, index=index)
        return AIMessageChunk(content="", tool_call_chunks=[chunk])


def _completed(sent: str, call: Call) -> str | None:
    """The arguments' whole JSON, if it can begin with what was sent."""
    return next(
        (text for text in (to_json(call.arguments), call.json) if text.startswith(sent)), None
    )


def _inert(call: InvalidCall) -> str:
    """LangChain repairs arguments that begin like JSON, and an agent would then run the call."""
    return f"invalid call ({call.reason}): {call.text}"
