"""LangChain's messages, in any of their content shapes, as plain turns."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from langchain_localllm._runtime.vocabulary import check_size

from ..call_writer import to_json
from ..turns import Call, Turn
from .escaping import Escaper

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("ai", "assistant"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_MEDIA = ("image", "audio", "video", "file", "document", "input_image", "input_audio", "input_file")
# The first three repeat what a message's `tool_calls` hold. The last cannot be read.
_SKIPPED_BLOCKS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "redacted_thinking")


def to_turns(messages: Iterable[BaseMessage], escaper: Escaper) -> list[Turn]:
    turns: list[Turn] = []
    for index, message in enumerate(messages):
        try:
            turns += _turns_of(message)
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise ModelInvalidRequestError(
                f"The content of message {index} is not text or well-formed blocks: {error!r:.200}"
            ) from error
    sizes = [len(turn.text) + len(turn.reasoning) + len(repr(turn.calls)) for turn in turns]
    check_size(sum(sizes))
    if not turns:
        raise ModelInvalidRequestError("There are no messages. Give at least one.")
    return [_escaped(turn, escaper) for turn in turns]


def _turns_of(message: BaseMessage) -> Iterator[Turn]:
    role = _role_of(message)
    texts, thoughts, calls = [], [], _calls_of(message)
    for block in _blocks(message.content):
        kind = block.get("type")
        if kind in ("text", "text-plain", "input_text", "output_text") and "text" in block:
            texts.append(block["text"])
        elif kind in ("reasoning", "thinking"):
            thoughts += [block.get(kind, ""), *(part["text"] for part in block.get("summary", ()))]
        elif kind == "refusal":
            texts.append(block.get(kind, ""))
        elif kind in ("tool_use", "function_call"):
            if (call := _call_in(block)).id not in (known.id for known in calls):
                calls.append(call)
        elif kind == "tool_result":
            result = ToolMessage(block.get("content", ""), tool_call_id=block["tool_use_id"])
            result.status = "error" if block.get("is_error") else "success"
            yield from _turns_of(result)
        elif role == "tool":  # The caller did not write it, and could not mend it.
            texts.append(_in_place_of(block))
        elif kind not in _SKIPPED_BLOCKS:
            raise ModelInvalidRequestError(
                f"A {message.type} message holds a block of type {kind!r}, and these models read "
                "text only. Remove the block, or turn it into text."
            )
    if not texts and any(b.get("type") == "tool_result" for b in _blocks(message.content)):
        return
    # A streamed reply may come back in several blocks, split anywhere.
    text = ("" if role == "assistant" else "\n").join(texts)
    if getattr(message, "status", None) == "error" and not text.lower().startswith("error"):
        text = f"Error: {text}"
    reasoning = "".join(thoughts) or message.additional_kwargs.get("reasoning_content") or ""
    if not isinstance(reasoning, str):
        raise TypeError("`reasoning_content` must be text")
    call_id = getattr(message, "tool_call_id", "")
    yield Turn(role, text, reasoning, tuple(calls), call_id, message.name or "")


def _role_of(message: BaseMessage) -> str:
    role = getattr(message, "role", message.type.removesuffix("MessageChunk").lower())
    if role not in _ROLES:
        raise ModelInvalidRequestError(
            f"The role {role!r} is not one of system, user, assistant and tool."
        )
    return _ROLES[role]


def _blocks(content: str | Sequence[Any]) -> list[Mapping[str, Any]]:
    items = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]


def _calls_of(message: BaseMessage) -> list[Call]:
    if not isinstance(message, AIMessage):
        return []
    valid = [Call(call["name"], call["args"], call["id"] or "") for call in message.tool_calls]
    return valid + [
        Call(call["name"] or "unknown", {"invalid_arguments": call["args"] or ""}, call["id"] or "")
        for call in message.invalid_tool_calls
    ]


def _call_in(block: Mapping[str, Any]) -> Call:
    """Anthropic's `tool_use`, or a `function_call` of OpenAI's Responses API."""
    call_id = block.get("call_id") or block["id"]
    if "input" in block:
        return Call(str(block["name"]), dict(block["input"]), call_id)
    with suppress(ValueError):
        if isinstance(arguments := json.loads(block["arguments"] or "{}"), dict):
            return Call(str(block["name"]), arguments, call_id)
    return Call(str(block["name"]), {"invalid_arguments": block["arguments"]}, call_id)


def _in_place_of(block: Mapping[str, Any]) -> str:
    kind = str(block.get("type")).removesuffix("_url")
    if kind not in _MEDIA:
        return to_json(block)
    warnings.warn(f"A tool's result holds {kind} data, which this model cannot read.", stacklevel=2)
    return f"[{kind} left out: this model reads only text]"


def _escaped(turn: Turn, escaper: Escaper) -> Turn:
    def escape(value: Any) -> Any:
        # Only the caller can mend the caller's own text, so there a broken character is refused.
        return escaper.escape(value, mends=turn.role in ("tool", "assistant"))

    return replace(
        turn,
        text=escape(turn.text),
        reasoning=escape(turn.reasoning),
        name=escape(turn.name),
        calls=tuple(Call(escape(c.name), escape(c.arguments), c.id) for c in turn.calls),
    )
