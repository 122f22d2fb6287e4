"""Outlines of calls and JSON answers: their text with gaps for the values, used as drafts."""

import re
from collections.abc import Iterator
from typing import Any

from langchain_localllm._runtime.request import Outline

from .call_writer import to_json, write_calls
from .plan import ReplyPlan
from .schema.schema import Schema
from .schema.shapes import Shape
from .syntax import ReplySyntax
from .turns import Call

_ANY_TEXT, _ANY_VALUE = "\ufdd0", 9081726354
_STAND_IN = re.compile(f"{_ANY_TEXT}|{_ANY_VALUE}")


def outlines_of(plan: ReplyPlan, syntax: ReplySyntax) -> list[Outline]:
    """Return the likely outlines of a call to each tool, and of a JSON answer."""
    texts = [
        write_calls(call, [Call(name, arguments, _ANY_TEXT)])
        for call in syntax.calls[:1]
        for name in plan.tools.callable_names
        for arguments in _likely_objects(plan.tools.schemas[name])
    ]
    if answer := plan.json_answer:
        texts += map(to_json, _likely_objects(answer.schema))
    return [[part.encode() for part in _STAND_IN.split(text)] for text in dict.fromkeys(texts)]


def _likely_objects(schema: Schema) -> Iterator[dict[str, Any]]:
    """Yield an object with only the required keys, and then one with all keys."""
    for form in schema.shape.of_type("object")[:1]:
        every = {key: _stand_in(shape) for key, shape in form.keys.items()}
        yield {key: every[key] for key in every if key in form.required}
        yield every


def _stand_in(shape: Shape) -> Any:
    """Return a placeholder for a value. A string has its own, since it is written in quotes."""
    return _ANY_TEXT if shape.forms and shape.forms[0].type == "string" else _ANY_VALUE
