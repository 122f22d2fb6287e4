"""OpenAI's Responses API, without stored state, over a chat completion."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from .chat import ChatCompletion
from .response_requests import to_chat_request
from .shapes import Json

# The fields of a request that its response repeats, with their defaults.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "reasoning")),
    "metadata": {},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
}
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


class ResponseCompletion(ChatCompletion):
    """Builds the response from chat deltas. A whole reply is one delta, whose events are unsent."""

    def __init__(self, model_name: str, request: Json) -> None:
        super().__init__(model_name, to_chat_request(request))
        given = {n: value for n in _REPEATED if (value := request.get(n)) is not None}
        if isinstance(given.get("reasoning"), bool):
            del given["reasoning"]
        self._repeated = _REPEATED | given
        # Clients that ask for a summary show only that, so they get the reasoning there.
        reasoning = given.get("reasoning", {})
        self._summarises = bool(reasoning.get("summary") or reasoning.get("generate_summary"))
        self._items: list[Json] = []
        self._is_item_open = False
        self._ending: Json = {}

    def response(self, generations: Sequence[Any]) -> Json:
        [choice] = super().response(generations)["choices"]
        for _event in self._events_of({**choice, "delta": choice["message"]}):
            pass
        return self._response()

    def chunks_of(self, index: int, piece: Any) -> Iterator[Json]:
        for chunk in super().chunks_of(index, piece):
            [choice] = chunk["choices"]
            if "role" in choice["delta"]:
                yield {"type": "response.created", "response": self._response()}
                yield {"type": "response.in_progress", "response": self._response()}
            yield from self._events_of(choice)

    def last_chunks(self) -> Iterator[Json]:
        response = self._response()
        yield {"type": f"response.{response['status']}", "response": response}

    @property
    def _status(self) -> str:
        if not self._ending:
            return "in_progress"
        return "incomplete" if self._ending["finish_reason"] == "length" else "completed"

    def _response(self) -> Json:
        is_cut = self._status == "incomplete"
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(self._items),
            "usage": _usage(self.usage()) if self._ending else None,
            "store": False,
            **self._repeated,
            **{n: self._ending[n] for n in ("interventions", "prompt") if n in self._ending},
        }

    def _events_of(self, choice: Mapping[str, Any]) -> Iterator[Json]:
        delta = choice["delta"]
        if thought := delta.get("reasoning_content"):
            yield from self._add_text("reasoning", thought)
        if text := delta.get("content"):
            yield from self._add_text("message", text)
        for call in delta.get("tool_calls", ()):
            yield from self._add_call(call)
        if choice["finish_reason"]:
            if not self._items:
                yield from self._add_text("message", "")
            self._ending = dict(choice)
            if choice["logprobs"]:  # They cover all of the text, and come only at the end.
                for item in [item for item in self._items if item["type"] == "message"][-1:]:
                    item["content"][0]["logprobs"] = choice["logprobs"]["content"]
            yield from self._close_item(self._status)

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        key, part_event, text_event, empty = self._text_form(kind)
        if not (self._is_item_open and self._items[-1]["type"] == kind):
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._open_item(kind, {**own, key: []})
            self._items[-1][key].append(deepcopy(empty))
            yield self._event(f"{part_event}.added", **{f"{key}_index": 0}, part=empty)
        self._items[-1][key][0]["text"] += text
        more: Json = {"logprobs": []} if kind == "message" else {}
        yield self._event(f"{text_event}.delta", **{f"{key}_index": 0}, delta=text, **more)

    def _add_call(self, call: Mapping[str, Any]) -> Iterator[Json]:
        if "id" in call:
            own = {"call_id": call["id"], "name": call["function"]["name"], "arguments": ""}
            yield from self._open_item("function_call", own)
        if arguments := call["function"]["arguments"]:
            self._items[-1]["arguments"] += arguments
            yield self._event("function_call_arguments.delta", delta=arguments)

    def _open_item(self, kind: str, fields: Json) -> Iterator[Json]:
        yield from self._close_item("completed")
        item_id = f"{_ID_PREFIXES[kind]}_{uuid.uuid4().hex}"
        self._items.append({"id": item_id, "type": kind, "status": "in_progress", **fields})
        self._is_item_open = True
        yield self._item_event("added")

    def _close_item(self, status: str) -> Iterator[Json]:
        if not self._is_item_open:
            return
        item, self._is_item_open = self._items[-1], False
        item["status"] = status
        if item["type"] == "function_call":
            own = {"name": item["name"], "arguments": item["arguments"]}
            yield self._event("function_call_arguments.done", **own)
        else:
            key, part_event, text_event, _ = self._text_form(item["type"])
            where, [part] = {f"{key}_index": 0}, item[key]
            content = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._event(f"{text_event}.done", **where, **content)
            yield self._event(f"{part_event}.done", **where, part=part)
        yield self._item_event("done")

    def _text_form(self, kind: str) -> tuple[str, str, str, Json]:
        """Return an item's list of parts, the events of a part and of its text, and a new part."""
        if kind == "message":
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            return "content", "content_part", "output_text", part
        if self._summarises:
            part = {"type": "summary_text", "text": ""}
            return "summary", "reasoning_summary_part", "reasoning_summary_text", part
        return "content", "content_part", "reasoning_text", {"type": "reasoning_text", "text": ""}

    def _event(self, name: str, /, **fields: Any) -> Json:
        where = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return {"type": f"response.{name}", **where, **fields}

    def _item_event(self, stage: str) -> Json:
        where = {"output_index": len(self._items) - 1, "item": deepcopy(self._items[-1])}
        return {"type": f"response.output_item.{stage}", **where}


def _usage(usage: Json) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"],
        # Writing to the cache costs nothing here, so it is not counted.
        "input_tokens_details": {**usage["prompt_tokens_details"], "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": usage["completion_tokens_details"],
        "total_tokens": usage["total_tokens"],
    }
