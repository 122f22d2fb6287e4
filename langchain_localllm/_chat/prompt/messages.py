"""Converts LangChain's messages, in any of their content shapes, to plain turns."""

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
from .document_blocks import document_in, text_in
from .escaping import Escaper, image_code
from .image_blocks import MOST_IMAGES, image_in, is_image

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("ai", "assistant"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_TEXTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video", "file", "document", "input_audio", "input_file")
_CALLS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "tool_use", "function_call")


Content = list[str | Image]


def to_turns(
    messages: Iterable[BaseMessage], escaper: Escaper, advice: str | None
) -> tuple[list[Turn], list[Image]]:
    """Return escaped turns and their images. If `advice` is given, images are refused with it."""
    reader = _ImageReader(advice)
    if not (read := _read(messages, reader)):
        raise ModelInvalidRequestError("There are no messages. Give at least one.")
    return [_escaped(*pair, escaper, reader.images) for pair in read], reader.images


def to_text_turns(message: BaseMessage, advice: str) -> list[Turn]:
    """Return a message's turns, unescaped. An image is refused with `advice`."""
    return [turn for turn, _ in _read([message], _ImageReader(advice))]


def quotable_texts(message: BaseMessage) -> Iterator[tuple[int, str, bool]]:
    """Yield the index and text of each block from a user or a tool, and whether `.text` has it."""
    if (role := _role_of(message)) not in ("user", "tool"):
        return
    for index, block in enumerate(_blocks(message.content)):
        kind = block.get("type")
        if kind in _TEXTS and "text" in block:
            yield index, block["text"], kind == "text"
        elif kind == "text-plain":
            with suppress(ValueError):  # The prompt leaves it out too.
                yield index, text_in(block), False
        elif kind == "tool_result":
            result = ToolMessage(block.get("content", ""), tool_call_id="")
            yield index, "\n".join(text for _, text, _ in quotable_texts(result)), False
        elif role == "tool" and not is_media(block):
            yield index, to_json(block), False


def is_media(block: Mapping[str, Any]) -> bool:
    return is_image(block) or str(block.get("type")).removesuffix("_url") in _MEDIA


def _read(messages: Iterable[BaseMessage], reader: "_ImageReader") -> list[tuple[Turn, Content]]:
    read: list[tuple[Turn, Content]] = []
    for reader.message, message in enumerate(messages):
        try:
            read += _turns_of(message, reader)
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise ModelInvalidRequestError(
                f"The content of message {reader.message} is not text or well-formed blocks: "
                f"{error!r:.200}"
            ) from error
    check_size(
        sum(len(t.text) + len(t.reasoning) + len(t.name) + len(repr(t.calls)) for t, _ in read)
    )
    return read


class _ImageReader:
    def __init__(self, advice: str | None) -> None:
        self._advice = advice  # None if the model takes images.
        self.message = 0
        self.images: list[Image] = []

    def read(self, block: Mapping[str, Any], *, is_result: bool) -> Image | str:
        """Return a block's image. In a tool's result, an unreadable one becomes a note."""
        if len(self.images) == MOST_IMAGES:
            raise ModelInvalidRequestError(
                f"Message {self.message} makes over {MOST_IMAGES} images. Drop older ones."
            )
        if self._advice is not None:
            if is_result:
                return _as_text({"type": "image"})
            raise ModelInvalidRequestError(
                f"Message {self.message} holds a block of type {block['type']!r}, and this model "
                f"cannot see: it reads text only. {self._advice or 'Choose a vision model.'}"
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
    """Yield a message's turn with its texts and images, after any tool results inside it."""
    role = _role_of(message)
    texts: Content = []
    thoughts: list[str] = []
    calls = _calls_of(message)
    unmatched = list(calls)  # A block often repeats what `tool_calls` hold.
    blocks = _blocks(message.content)
    for block in [*blocks, *_blocks_in_kwargs(message, blocks)]:
        kind = block.get("type")
        if kind in _TEXTS and "text" in block:
            texts.append(block["text"])
        elif kind == "text-plain":
            texts.append(_document(block, reader.message, is_result=role == "tool"))
        elif kind in ("reasoning", "thinking"):
            # Templates show reasoning only in the assistant's turns.
            (thoughts if role == "assistant" else texts).append(_reasoning_in(block))
        elif kind == "refusal":
            texts.append(block.get(kind, ""))
        elif kind in _CALLS and role == "assistant":
            call = _call_in(block)
            if same := next((known for known in unmatched if _is_same(call, known)), None):
                unmatched.remove(same)
            elif not (call.id and call.id in (known.id for known in calls)):
                calls.append(call)
        elif kind == "tool_result":
            result = ToolMessage(block.get("content", ""), tool_call_id=block["tool_use_id"])
            result.status = "error" if block.get("is_error") else "success"
            yield from _turns_of(result, reader)
        elif is_image(block):
            texts.append(reader.read(block, is_result=role == "tool"))
        elif role == "tool":  # Not an error, since the caller cannot fix a tool's result.
            texts.append(_as_text(block))
        elif kind != "redacted_thinking":  # It is encrypted for another provider's model.
            raise ModelInvalidRequestError(
                f"A {message.type} message holds a block of type {kind!r}, and these models read "
                "text only, or text and images. Remove the block, or turn it into text."
            )
    if not (texts or calls) and any(block.get("type") == "tool_result" for block in blocks):
        return
    # A streamed reply may come back in several blocks, split anywhere.
    content: Content = []
    for item in texts:
        if content and isinstance(item, str) and isinstance(content[-1], str):
            content.append("" if role == "assistant" else "\n")
        content.append(item)
    text = "".join(item for item in content if not isinstance(item, Image))
    if getattr(message, "status", None) == "error" and not text.lower().startswith("error"):
        content, text = ["Error: ", *content], f"Error: {text}"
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


def _blocks_in_kwargs(
    message: BaseMessage, content: Sequence[Mapping[str, Any]]
) -> Iterator[Mapping[str, Any]]:
    """Yield, as blocks, the parts of a reply that OpenAI's shapes keep in `additional_kwargs`."""
    extras, kinds = message.additional_kwargs, [block.get("type") for block in content]
    if extras.get("refusal") and "refusal" not in kinds:
        yield {"type": "refusal", "refusal": extras["refusal"]}
    has_reasoning = "reasoning" in kinds or "thinking" in kinds or extras.get("reasoning_content")
    if (thought := extras.get("reasoning")) and not has_reasoning:
        fields = thought if isinstance(thought, Mapping) else {"reasoning": thought}
        yield {**fields, "type": "reasoning"}
    if extras.get("audio"):
        yield {"type": "audio"}
    if not _calls_of(message):
        for call in extras.get("tool_calls") or ():
            yield {**call["function"], "type": "function_call", "id": call.get("id")}
        if extras.get("function_call"):
            yield {**extras["function_call"], "type": "function_call"}


def _document(block: Mapping[str, Any], index: int, *, is_result: bool) -> str:
    try:
        return document_in(block)
    except ValueError as error:
        problem = f"A 'text-plain' block in message {index} cannot be read: {error}"
    if not is_result:
        raise ModelInvalidRequestError(problem)
    warnings.warn(problem, stacklevel=2)
    return document_in({**block, "text": "[document left out: it cannot be read]"})


def _reasoning_in(block: Mapping[str, Any]) -> str:
    parts = block.get("content") or block.get("summary") or ()
    return "".join([block.get(block["type"], ""), *(part["text"] for part in _blocks(parts))])


def _calls_of(message: BaseMessage) -> list[Call]:
    if not isinstance(message, AIMessage):
        return []
    valid = [Call(call["name"], call["args"], call["id"] or "") for call in message.tool_calls]
    return valid + [
        Call(call["name"] or "unknown", {"invalid_arguments": call["args"] or ""}, call["id"] or "")
        for call in message.invalid_tool_calls
    ]


def _call_in(block: Mapping[str, Any]) -> Call:
    """Read one of LangChain's call blocks, Anthropic's `tool_use` or OpenAI's `function_call`."""
    name = str(block.get("name") or "unknown")
    call_id = block.get("call_id") or block.get("id") or ""
    given = next((block[key] for key in ("args", "input", "arguments") if key in block), None)
    if isinstance(given, Mapping):
        return Call(name, dict(given), call_id)
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(given or "{}"), dict):
            return Call(name, arguments, call_id)
    return Call(name, {"invalid_arguments": given}, call_id)


def _is_same(block: Call, listed: Call) -> bool:
    return block.id == listed.id if block.id else block.name == listed.name


def _as_text(block: Mapping[str, Any]) -> str:
    """Return text for a tool result's block: its JSON, or a note that media was left out."""
    if not is_media(block):
        return to_json(block)
    kind = str(block.get("type")).removesuffix("_url")
    warnings.warn(f"A tool's result holds {kind} data, which this model cannot read.", stacklevel=2)
    return f"[{kind} left out: this model cannot read it]"


def _escaped(turn: Turn, content: Content, escaper: Escaper, images: list[Image]) -> Turn:
    def escape(value: Any) -> Any:
        # A broken character is refused in the caller's own text, and repaired in any other.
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
