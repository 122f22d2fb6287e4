"""Turns the parser's parts into LangChain's chunks and messages."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.tool import invalid_tool_call, tool_call, tool_call_chunk

from langchain_localllm._chat.call_reader import InvalidCall
from langchain_localllm._chat.call_writer import to_json
from langchain_localllm._chat.parser import Part, Reasoning, Text
from langchain_localllm._chat.turns import Call


class ReplyBuilder:
    """Each chunk holds one kind of content, since LangChain's v3 events lose the rest."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[tuple[str, Call | InvalidCall]] = []

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    @property
    def has_valid_calls(self) -> bool:
        return any(isinstance(call, Call) for _, call in self._calls)

    def add(self, parts: Iterable[Part]) -> list[AIMessageChunk]:
        return [self._add(part) for part in parts]

    def message(self, **fields: Any) -> AIMessage:
        reasoning = "".join(self._thoughts)
        return AIMessage(
            self.text,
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
