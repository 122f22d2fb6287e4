"""Turns a reply's text into LangChain's chunks and its message."""

import uuid
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.tool import invalid_tool_call, tool_call, tool_call_chunk

from ..call_writer import to_json
from ..schema.answers import Answer, JsonAnswer
from ..syntax import ReplyStart, ReplySyntax
from ..turns import Call
from .calls import InvalidCall, Schemas
from .parser import Part, Reasoning, ReplyParser, Text


class MessageParser:
    """Each chunk holds one kind of content, since LangChain's v3 events lose the rest."""

    def __init__(
        self,
        syntax: ReplySyntax,
        start: ReplyStart,
        schemas: Schemas | None,
        answer: Answer | None = None,
    ) -> None:
        self.can_reason = syntax.reasoning is not None
        self.was_reasoning = False
        """Whether the text that was fed last belongs to the reasoning or its markers."""
        self._parser = ReplyParser(syntax, start, schemas, is_prose=answer is None)
        self._answer = answer
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[tuple[str, Call | InvalidCall]] = []

    @property
    def has_valid_calls(self) -> bool:
        return any(isinstance(call, Call) for _, call in self._calls)

    def feed(self, text: str) -> list[AIMessageChunk]:
        began_reasoning = self._parser.is_reasoning
        parts = self._parser.feed(text)
        has_thought = any(isinstance(part, Reasoning) for part in parts)
        self.was_reasoning = began_reasoning or self._parser.is_reasoning or has_thought
        return [self._add(part) for part in parts]

    def finish(self, *, cut: bool = False) -> list[AIMessageChunk]:
        chunks = [self._add(part) for part in self._parser.finish(cut=cut)]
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

    def _add(self, part: Part) -> AIMessageChunk:
        if isinstance(part, Text):
            self._texts.append(part.text)
            return AIMessageChunk(content=part.text)
        if isinstance(part, Reasoning):
            self._thoughts.append(part.text)
            return AIMessageChunk(content="", additional_kwargs={"reasoning_content": part.text})
        # A call's index must come after those of the blocks before it, or it merges into them.
        index = bool(self._thoughts) + bool(self._texts) + len(self._calls)
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        self._calls.append((call_id, part))
        args = to_json(part.arguments) if isinstance(part, Call) else _inert(part)
        chunk = tool_call_chunk(name=part.name, args=args, id=call_id, index=index)
        return AIMessageChunk(content="", tool_call_chunks=[chunk])


def _inert(call: InvalidCall) -> str:
    """LangChain repairs arguments that begin like JSON, and an agent would then run the call."""
    return f"invalid call ({call.reason}): {call.text}"
