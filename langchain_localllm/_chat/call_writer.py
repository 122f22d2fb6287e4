"""Writes tool calls in a given syntax, for templates that cannot render them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .syntax import (
    ID,
    INDEX,
    NAME,
    ArgumentSyntax,
    BraceArguments,
    CallSyntax,
    ElementArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
    json_type,
)
from .turns import Call


def to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, **options)


def write_calls(syntax: CallSyntax, calls: Sequence[Call], first_index: int = 0) -> str:
    """Return a section of calls. `first_index` counts the calls that came before them."""
    written = []
    for index, call in enumerate(calls, syntax.first_index + first_index):
        slots = {ord(ID): call.id, ord(INDEX): str(index), ord(NAME): call.name}
        written.append(
            syntax.call_open.translate(slots)
            + call.name
            + syntax.name_close.translate(slots)
            + _write_arguments(syntax.arguments, call.arguments)
            + syntax.call_close.translate(slots)
        )
    return (syntax.section_open + syntax.separator.join(written) + syntax.section_close).strip()


def _write_arguments(syntax: ArgumentSyntax, arguments: Mapping[str, Any]) -> str:
    match syntax:
        case JsonArguments():
            return to_json(arguments, separators=(syntax.comma, syntax.colon))
        case PythonArguments():
            return f"({', '.join(f'{key}={_python(v)}' for key, v in arguments.items())})"
        case BraceArguments():
            return _braces(arguments, syntax.quote)
        case TaggedArguments():
            return syntax.separator.join(_tagged(syntax, *item) for item in arguments.items())
        case ElementArguments():
            return _elements(syntax, arguments.items())


def _container(
    value: Any, write: Callable[[Any], str], key: Callable[[str], str], comma: str
) -> str:
    if isinstance(value, Mapping):
        return "{" + comma.join(key(name) + write(item) for name, item in value.items()) + "}"
    return "[" + comma.join(map(write, value)) + "]"


def _python(value: Any) -> str:
    if isinstance(value, Mapping | list):
        return _container(value, _python, lambda name: f"{to_json(name)}: ", ", ")
    return repr(value) if value is None or isinstance(value, bool) else to_json(value)


def _braces(value: Any, quote: str) -> str:
    if isinstance(value, Mapping | list):
        return _container(value, lambda item: _braces(item, quote), lambda name: f"{name}:", ",")
    return quote + value + quote if isinstance(value, str) else to_json(value)


def _tagged(syntax: TaggedArguments, key: str, value: Any) -> str:
    written = syntax.open_for(json_type(value)) + _unquoted(value)
    return syntax.key_open + syntax.escape_key(key) + written + syntax.value_close


def _elements(syntax: ElementArguments, members: Iterable[tuple[str, Any]]) -> str:
    def content(value: Any) -> str:
        if not (syntax.item and value and isinstance(value, Mapping | list)):
            return _unquoted(value)
        if isinstance(value, Mapping):
            return _elements(syntax, value.items())
        return _elements(syntax, ((syntax.item, item) for item in value))

    return "".join(syntax.element(key, content(value)) for key, value in members)


def _unquoted(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)
