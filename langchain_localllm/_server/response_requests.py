"""Rewrites a request of OpenAI's Responses API as one for a chat completion."""

from collections.abc import Mapping
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from .shapes import Json

_NO_STATE = "This server stores nothing. Send the whole conversation as `input`."
_REFUSED = {
    "previous_response_id": _NO_STATE,
    "conversation": _NO_STATE,
    "prompt": "This server stores no prompts. Send its text as `instructions`.",
    "background": "This server stores nothing. Wait for the response, or stream it.",
    "context_management": "This server never shortens a conversation. Trim `input` yourself.",
    "n": "A response has one reply. For several, use /v1/chat/completions.",
    "messages": "This route takes them as `input`.",
    "functions": "This route takes them as `tools`.",
}
_LOGPROBS = "message.output_text.logprobs"


def to_chat_request(request: Json) -> Json:
    """Return the chat request that means the same. Fields that both have are passed on."""
    chat = {name: value for name, value in request.items() if value is not None}
    for name, advice in _REFUSED.items():
        if chat.pop(name, None):
            raise ModelInvalidRequestError(f"`{name}` is not supported. {advice}")
    if chat.pop("truncation", "disabled") != "disabled":
        raise ModelInvalidRequestError(
            '`truncation` can only be "disabled", since a prompt is never cut. Trim `input`.'
        )
    chat.pop("max_tool_calls", None)  # It limits hosted tools, which are refused.
    chat.pop("stream_options", None)
    if "max_output_tokens" in chat:
        chat["max_tokens"] = chat.pop("max_output_tokens")
    field = "input"
    try:
        chat["messages"] = _messages(chat.pop("instructions", None), chat.pop("input", ()))
        for field, convert in _CONVERTERS.items():
            if field in chat:
                chat |= convert(chat.pop(field))
    except (KeyError, TypeError, AttributeError) as error:
        raise ModelInvalidRequestError(
            f"`{field}` is not in the shape of OpenAI's Responses API: {error!r:.300}"
        ) from error
    return chat


def _messages(instructions: object, items: Any) -> list[Json]:
    """Return chat messages. The reasoning, text and calls of one reply become one message."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            result = {"tool_call_id": item["call_id"], "content": item["output"]}
            messages.append({"role": "tool", **result})
        elif kind == "message" and item["role"] != "assistant":
            messages.append({"role": item["role"], "content": item["content"]})
        elif kind in ("message", "reasoning", "function_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            _add_to_reply(messages[-1], kind, item)
        else:
            advice = _NO_STATE if kind == "item_reference" else "Leave it out."
            raise ModelInvalidRequestError(
                f"`input` has an item of the type {kind!r:.100}, which is not supported. {advice}"
            )
    return messages


def _add_to_reply(reply: Json, kind: str, item: Mapping[str, Any]) -> None:
    if kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        reply["tool_calls"].append({"id": item["call_id"], "function": function})
    elif kind == "reasoning":
        parts = item.get("content") or item.get("summary") or ()
        thought = "".join(part["text"] for part in parts)
        reply["reasoning_content"] = reply.get("reasoning_content", "") + thought
    else:
        content = item["content"]
        reply["content"] += [content] if isinstance(content, str) else content


def _tools(tools: Any) -> Json:
    for kind in (tool["type"] for tool in tools):
        if kind != "function":
            raise ModelInvalidRequestError(
                f"`tools` has one of the type {kind!r:.100}. This server runs no tools itself, "
                'so give only those of the type "function".'
            )
    functions = [{k: v for k, v in tool.items() if k != "type" and v is not None} for tool in tools]
    return {"tools": [{"type": "function", "function": function} for function in functions]}


def _tool_choice(choice: Any) -> Json:
    if isinstance(choice, str):
        return {"tool_choice": choice}
    if choice["type"] != "allowed_tools":
        return {"tool_choice": {"type": choice["type"], "function": {"name": choice["name"]}}}
    allowed = {"mode": choice["mode"], **_tools(choice["tools"])}
    return {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}


def _text(text: Any) -> Json:
    _refuse_others("text", text, "format", "verbosity")
    shape = text.get("format") or {"type": "text"}
    if shape["type"] == "json_schema":
        return {"response_format": {"type": "json_schema", "json_schema": shape}}
    if shape["type"] not in ("text", "json_object"):
        raise ModelInvalidRequestError(
            '`text.format` takes the type "text", "json_object" or "json_schema".'
        )
    return {} if shape["type"] == "text" else {"response_format": shape}


def _reasoning(reasoning: Any) -> Json:
    if isinstance(reasoning, bool):  # Our own switch.
        return {"reasoning": reasoning}
    _refuse_others("reasoning", reasoning, "effort", "summary", "generate_summary")
    return {"reasoning_effort": effort} if (effort := reasoning.get("effort")) else {}


def _include(names: Any) -> Json:
    """The other names ask for parts of hosted tools' results, or for hidden reasoning."""
    return {"logprobs": True} if _LOGPROBS in names else {}


def _refuse_others(field: str, given: Mapping[str, Any], *known: str) -> None:
    if others := [name for name, value in given.items() if name not in known and value is not None]:
        raise ModelInvalidRequestError(
            f"`{field}` has no option {others[0]!r:.100}. It has: {', '.join(known)}."
        )


_CONVERTERS = {
    "tools": _tools,
    "tool_choice": _tool_choice,
    "text": _text,
    "reasoning": _reasoning,
    "include": _include,
}
