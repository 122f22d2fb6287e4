"""The leaves of an answer or of a call's arguments, and where the model wrote each one."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..schema.quotes import is_quote
from ..schema.shapes import Shape
from ..turns import Extent, Path

_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{},:]|[^][{},:\s]+', re.DOTALL)


@dataclass(frozen=True)
class Leaf:
    """A scalar, or an empty array or object."""

    pointer: str
    value: Any
    span: Extent
    """Its characters in the raw reply."""
    is_quote: bool = False


def json_spans(text: str) -> dict[Path, Extent]:
    """Return where each value stands in valid JSON."""
    spans: dict[Path, Extent] = {}
    path: list[str | int] = []
    starts: list[int] = []
    expects_key = False
    for token in _JSON_TOKEN.finditer(text):
        word, is_key, expects_key = token[0], expects_key, False
        if word in ("{", "["):
            starts.append(token.start())
            path.append("" if (expects_key := word == "{") else 0)
        elif word in ("}", "]"):
            path.pop()
            spans[tuple(path)] = starts.pop(), token.end()
        elif word == "," and isinstance(path[-1], int):
            path[-1] += 1
        elif word == ",":
            expects_key = True
        elif is_key:
            path[-1] = json.loads(word, strict=False)
        elif word != ":":
            spans[tuple(path)] = token.span()
    return spans


def leaves_of(
    value: Any, shape: Shape, spans: Mapping[Path, Extent], offsets: Sequence[int], root: str = ""
) -> Iterator[Leaf]:
    """Yield a value's leaves in order. `offsets` turns the spans into those of the raw reply."""
    unseen: list[tuple[Path, Any, list[Shape]]] = [((), value, [shape])]
    while unseen:
        path, value, shapes = unseen.pop()
        forms = [form for one in dict.fromkeys(shapes) for form in one.forms]
        if isinstance(value, dict) and value:
            objects = [form for form in forms if form.type == "object"]
            for key, item in reversed(value.items()):
                unseen.append(((*path, key), item, [form.value_at(key) for form in objects]))
        elif isinstance(value, list) and value:
            arrays = [form for form in forms if form.type == "array"]
            for at in reversed(range(len(value))):
                unseen.append(((*path, at), value[at], [form.item_at(at) for form in arrays]))
        elif path in spans:  # A null that its syntax omits was never written.
            steps = (str(step).replace("~", "~0").replace("/", "~1") for step in path)
            start, end = spans[path]
            span = offsets[start], offsets[min(end, len(offsets)) - 1] + 1
            may_quote = isinstance(value, str) and any(map(is_quote, forms))
            yield Leaf("/".join([root, *steps]), value, span, may_quote)
