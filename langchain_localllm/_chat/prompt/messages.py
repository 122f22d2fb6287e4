"""LangChain's messages, in any of their content shapes, as plain turns."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from langchain_localllm._runtime.images import Image
from langchain_localllm._runtime.vocabulary import check_size

from ..call_writer import to_json
from ..turns import Call, Turn
from .escaping import Escaper, image_code
from .image_blocks import MOST_IMAGES, image_in, is_image

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("ai", "assistant"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_MEDIA = ("image", "audio", "video", "file", "document", "input_audio", "input_file")
# The first three repeat what a message's `tool_calls` hold. The last cannot be read.
_SKIPPED_BLOCKS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "redacted_thinking")


Content = list[str | Image]


def to_turns(
    messages: Iterable[BaseMessage], escaper: Escaper, blindness: str | None
) -> tuple[list[Turn], list[Image]]:
    """`blindness` is None for a model that can see, and otherwise any advice on how it could."""
    read: list[tuple[Turn, Content]] = []
    reader = _ImageReader(blindness)
    for reader.message, message in enumerate(messages):
        try:
            read += _turns_of(message, reader)
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise ModelInvalidRequestError(
                f"The content of message {reader.message} is not text or well-formed blocks: "
                f"{error!r:.200}"
            ) from error
    check_size(
        sum(len(turn.text) + len(turn.reasoning) + len(repr(turn.calls)) for turn, _ in read)
    )
    if not read:
        raise ModelInvalidRequestError("There are no messages. Give at least one.")
    return [_escaped(*pair, escaper, reader.images) for pair in read], reader.images


class _ImageReader:
    def __init__(self, blindness: str | None) -> None:
        self._blindness = blindness
        self.message = 0
        self.images: list[Image] = []

    def read(self, block: Mapping[str, Any], *, is_result: bool) -> Image | str:
        if len(self.images) == MOST_IMAGES:
            raise ModelInvalidRequestError(
                f"Message {self.message} makes over {MOST_IMAGES} images. Drop older ones."
            )
        if self._blindness is not None:
            if is_result:
                return _in_place_of({"type": "image"})
            raise ModelInvalidRequestError(
                f"Message {self.message} holds a block of type {block['type']!r}, and this model "
                f"cannot see: it reads text only. {self._blindness or 'Choose a vision model.'}"
            )
        try:
            self.images.append(image_in(block))
        except ValueError as error:
            problem = f"An image in message {self.message} cannot be read: {error}"
            if not is_result:
                raise ModelInvalidRequestError(problem) from None
            warnings.warn(problem, stacklevel=2)
            return "[image left out: it cannot be read]"
        return self.images[-1]


def _turns_of(message: BaseMessage, reader: _ImageReader) -> Iterator[tuple[Turn, Content]]:
    role = _role_of(message)
    texts: Content = []
    thoughts: list[str] = []
    calls = _calls_of(message)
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
            yield from _turns_of(result, reader)
        elif is_image(block):
            texts.append(reader.read(block, is_result=role == "tool"))
        elif role == "tool":  # The caller did not write it, and could not mend it.
            texts.append(_in_place_of(block))
        elif kind not in _SKIPPED_BLOCKS:
            raise ModelInvalidRequestError(
                f"A {message.type} message holds a block of type {kind!r}, and these models read "
                "text only, or text and images. Remove the block, or turn it into text."
            )
    if not texts and any(b.get("type") == "tool_result" for b in _blocks(message.content)):
        return
    # A streamed reply may come back in several blocks, split anywhere.
    content: Content = []
    for item in texts:
        if content and isinstance(item, str) and isinstance(content[-1], str):
            content.append("" if role == "assistant" else "\n")
        content.append(item)
    text = "".join(item for item in content if not isinstance(item, Image))
    if getattr(message, "status", None) == "error" and not text.lower().startswith("error"):
        content.insert(0, "Error: ")
    reasoning = "".join(thoughts) or message.additional_kwargs.get("reasoning_content") or ""
    if not isinstance(reasoning, str):
        raise TypeError("`reasoning_content` must be text")
    call_id = getattr(message, "tool_call_id", "")
    yield Turn(role, text, reasoning, tuple(calls), call_id, message.name or ""), content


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
    return f"[{kind} left out: this model cannot read it]"


def _escaped(turn: Turn, content: Content, escaper: Escaper, images: list[Image]) -> Turn:
    def escape(value: Any) -> Any:
        # Only the caller can mend the caller's own text, so there a broken character is refused.
        return escaper.escape(value, mends=turn.role in ("tool", "assistant"))

    texts: list[list[str]] = [[]]  # Escaped whole, since a marker may be split over blocks.
    codes = []
    for item in content:
        if isinstance(item, Image):
            texts.append([])
            codes.append(image_code(images.index(item)))
        else:
            texts[-1].append(item)
    pairs = zip(texts, [*codes, ""], strict=True)
    return replace(
        turn,
        text="".join(escape("".join(run)) + code for run, code in pairs),
        reasoning=escape(turn.reasoning),
        name=escape(turn.name),
        calls=tuple(Call(escape(c.name), escape(c.arguments), c.id) for c in turn.calls),
    )
