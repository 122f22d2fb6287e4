"""Has a scripted model write a value under a schema, and returns what the user then gets."""

import json
from copy import deepcopy

from langchain_localllm._chat.schema.schema import Schema

REFUSED = object()


def in_answer_order(value, source):
    """Put each object's required keys in the schema's order, as a JSON answer must have them."""
    schema = Schema.of(source)

    def ordered(value, shape):
        kind = {dict: "object", list: "array"}.get(type(value))
        for form in shape.of_type(kind):
            if schema._validator.problem_with(value, {"allOf": [True, *form.parts]}):
                continue
            if kind == "array":
                return [ordered(item, form.item_at(at)) for at, item in enumerate(value)]
            required = (key for key in form.keys if key in form.required)
            keys = [next(required) if key in form.required else key for key in value]
            return {key: ordered(value[key], form.value_at(key)) for key in keys}
        return value

    return ordered(value, schema.shape)


def with_dropped_keys(value, message):
    """Put back what the message says was dropped, so that any other change shows."""
    value = deepcopy(value)
    for record in message.response_metadata["interventions"]:
        if record["kind"] == "dropped_key":
            *steps, key = (
                step.replace("~1", "/").replace("~0", "~") for step in record["path"].split("/")[1:]
            )
            parent = value
            for step in steps:
                parent = parent[int(step) if isinstance(parent, list) else step]
            parent[key] = record["value"]
    return value


def as_answer(chat, source, value):
    """Return the answer of a model that means to write `value`, or REFUSED."""
    text = json.dumps(in_answer_order(value, source), ensure_ascii=False)
    chat.script.replies[0] = text
    options = {"include_raw": True, "max_tokens": len(text.encode()) + 8}
    result = chat.with_structured_output(source, **options).invoke("Go.")
    if result["parsing_error"]:
        return REFUSED
    return with_dropped_keys(result["parsed"], result["raw"])


def as_call(chat, source, value):
    """Return the arguments of a model that means to call with `value`, or REFUSED."""
    call = json.dumps({"name": "act", "arguments": value}, ensure_ascii=False)
    chat.script.replies[0] = text = f"<tool_call>\n{call}\n</tool_call>"
    options = {"tool_choice": "act", "max_tokens": len(text.encode()) + 8}
    reply = chat.bind_tools([{"name": "act", "parameters": source}], **options).invoke("Go.")
    return with_dropped_keys(reply.tool_calls[0]["args"], reply) if reply.tool_calls else REFUSED
