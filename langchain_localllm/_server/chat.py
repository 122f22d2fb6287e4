"""Chat completions in OpenAI's shape."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, overload

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, convert_to_messages
from langchain_core.messages.tool import invalid_tool_call, tool_call
from langchain_core.outputs import ChatGenerationChunk, ChatResult, Generation

from langchain_localllm._common import public
from langchain_localllm._langchain.base import session_of
from langchain_localllm._langchain.chat import LocalChatModel
from langchain_localllm._session.language_models import ChatSession
from langchain_localllm._session.options import ChatCall

from .shapes import Completion, Json, finish_reason

_CHUNK = "chat.completion.chunk"
_KINDS = ("type", "source_type")


@overload
def create_chat_completion(
    chat: LocalChatModel, /, *, stream: Literal[True], **request: Any
) -> Iterator[Json]: ...
@overload
def create_chat_completion(
    chat: LocalChatModel, /, *, stream: Literal[False] | None = None, **request: Any
) -> Json: ...
@public
def create_chat_completion(chat: LocalChatModel, /, **request: Any) -> Json | Iterator[Json]:
    """Answer a request in the shape of OpenAI's `chat.completions.create`.

    Args:
        chat: Any chat model of this package. The request's `model` only labels the response.
        request: OpenAI's fields, and our own sampling options.

    Returns:
        A `chat.completion` dict, or with `stream=True` an iterator of `chat.completion.chunk`s.
    """
    return ChatCompletion(request.get("model") or str(chat.model), request).complete(chat)


class ChatCompletion(Completion):
    def __init__(self, model_name: str, request: Json) -> None:
        try:
            self._messages = _messages(request.pop("messages", None) or ())
            self._is_legacy = _convert_functions(request)
        except (KeyError, TypeError, ValueError, AttributeError, NotImplementedError) as error:
            raise ModelInvalidRequestError(
                f"`messages` or `functions` are not in OpenAI's shape: {error!r:.300}"
            ) from error
        super().__init__(model_name, request, ChatCall.model_fields)
        self._calls_sent: dict[int, list[int | None]] = {}

    def generate(self, model: LocalChatModel) -> Sequence[Generation]:
        return model.generate([self._messages], **self.options).generations[0]

    async def agenerate(self, session: ChatSession, manager: Any) -> Sequence[Generation]:
        result: ChatResult = await session.agenerate(self._messages, self.options, [manager])
        return result.generations

    def streams(self, model: LocalChatModel) -> list[Any]:
        each = self.options_per_choice(session_of(model).call_options(ChatCall, self.options))
        return [model.stream(self._messages, **options) for options in each]

    def astreams(self, session: ChatSession, manager: Any) -> list[Any]:
        each = self.options_per_choice(session.call_options(ChatCall, self.options))
        return [session.astream(self._messages, options, manager) for options in each]

    def response(self, generations: Sequence[Any]) -> Json:
        replies, is_legacy = [generation.message for generation in generations], self._is_legacy
        choices = [
            {"index": index, "message": _message(reply, is_legacy), **_finish(reply, is_legacy)}
            for index, reply in enumerate(replies)
        ]
        self._n, self._usages = len(replies), dict(enumerate(r.usage_metadata for r in replies))
        return self.shape("chat.completion", choices, usage=self.usage())

    def chunks_of(self, index: int, piece: Any) -> Iterator[Json]:
        def chunk(delta: Json, **ending: Any) -> Json:
            choice = {"index": index, "delta": delta, "finish_reason": None, "logprobs": None}
            return self.shape(_CHUNK, [{**choice, **ending}])

        if isinstance(piece, ChatGenerationChunk):  # A session's, where an object gives messages.
            piece = piece.message
        if index not in self._calls_sent:
            self._calls_sent[index] = []
            yield chunk({"role": "assistant", "content": ""})
        text = {"content": piece.text} if piece.text else {}
        calls = _call_deltas(piece, self._calls_sent[index], self._is_legacy)
        if delta := {**_reasoning(piece), **text, **calls}:
            yield chunk(delta)
        if "finish_reason" in piece.response_metadata:
            self._usages[index] = piece.usage_metadata
            yield chunk({}, **_finish(piece, self._is_legacy))

    def last_chunks(self) -> Iterator[Json]:
        if self.wants_usage:
            yield self.shape(_CHUNK, [], usage=self.usage())


def _convert_functions(request: dict[str, Any]) -> bool:
    """Rewrite the deprecated `functions` as `tools`, and return whether the request used them."""
    functions, choice = request.pop("functions", None), request.pop("function_call", None)
    if functions is None and choice is None:
        return False
    if request.get("tools"):
        raise ValueError("give either `tools` or `functions`")
    tools = [{"type": "function", "function": function} for function in functions or ()]
    request.update(tools=tools, tool_choice=choice, parallel_tool_calls=False)
    return True


def _messages(given: Sequence[Mapping[str, Any]]) -> list[BaseMessage]:
    messages: list[BaseMessage] = []
    for index, original in enumerate(given):
        message = {"content": "", **{k: v for k, v in original.items() if v is not None}}
        if function := message.pop("function_call", None):
            message["tool_calls"] = [
                {"id": f"call{index}", "type": "function", "function": function}
            ]
        if message["role"] == "function":
            message |= {"role": "tool", "tool_call_id": f"call{index - 1}"}
        for block in message["content"] if isinstance(message["content"], list) else ():
            kinds = [block.get(key, "") for key in _KINDS] if isinstance(block, dict) else []
            if not all(isinstance(kind, str) for kind in kinds):
                raise TypeError("a block's type must be text")
        is_reply = message["role"] == "assistant"
        messages += [_parse_reply(message)] if is_reply else convert_to_messages([message])
    return messages


def _parse_reply(message: Mapping[str, Any]) -> AIMessage:
    """Return an `AIMessage`. A call whose arguments are not a JSON object becomes invalid."""
    valid, invalid = [], []
    for call in message.get("tool_calls", ()):
        name, text = call["function"]["name"], call["function"].get("arguments") or "{}"
        arguments = text
        with suppress(ValueError, TypeError, RecursionError):
            arguments = json.loads(text, strict=False)
        if isinstance(arguments, dict):
            valid.append(tool_call(name=name, args=arguments, id=call.get("id")))
        else:
            invalid.append(invalid_tool_call(name=name, args=text, id=call.get("id")))
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return AIMessage(
        message["content"] or message.get("refusal", ""),
        name=message.get("name"),
        tool_calls=valid,
        invalid_tool_calls=invalid,
        additional_kwargs={"reasoning_content": reasoning} if reasoning else {},
    )


def _message(reply: AIMessage, is_legacy: bool) -> Json:
    calls = _calls(reply, is_legacy)
    content = reply.text or (None if calls else "")
    return {"role": "assistant", "content": content, **_reasoning(reply), **calls}


def _reasoning(reply: AIMessage) -> Json:
    text = reply.additional_kwargs.get("reasoning_content")
    return {"reasoning_content": text} if text else {}


def _calls(reply: AIMessage, is_legacy: bool) -> Json:
    """Return a reply's calls. An invalid one keeps its raw arguments, so that no client runs it."""
    found = [(call, json.dumps(call["args"], ensure_ascii=False)) for call in reply.tool_calls]
    invalid = [(call, call["args"]) for call in reply.invalid_tool_calls]
    calls: list[Json] = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"] or "", "arguments": text},
        }
        for call, text in [*found, *invalid]
    ]
    return _calls_field(calls, is_legacy)


def _call_deltas(piece: AIMessageChunk, indexes: list[int | None], is_legacy: bool) -> Json:
    """Return a chunk's call deltas. `indexes` holds LangChain's block index of each call so far."""
    calls = []
    for part in piece.tool_call_chunks:
        call: Json = {"function": {"arguments": part["args"]}}
        if part["index"] not in indexes:
            indexes.append(part["index"])
            call |= {"id": part["id"], "type": "function"}
            call["function"]["name"] = part["name"] or ""
        calls.append({"index": indexes.index(part["index"]), **call})
    return _calls_field(calls, is_legacy)


def _calls_field(calls: list[Json], is_legacy: bool) -> Json:
    if not calls:
        return {}
    return {"function_call": calls[0]["function"]} if is_legacy else {"tool_calls": calls}


def _finish(reply: AIMessage, is_legacy: bool) -> Json:
    metadata = reply.response_metadata
    reason = finish_reason(metadata["finish_reason"])
    return {
        "finish_reason": "function_call" if is_legacy and reason == "tool_calls" else reason,
        "logprobs": metadata.get("logprobs"),
        **{name: metadata[name] for name in ("interventions", "prompt") if metadata.get(name)},
    }
