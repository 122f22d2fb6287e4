"""Whether the values of a call come from the conversation, or from nowhere."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from langchain_core.messages import BaseMessage

from .schema.tools import Toolset

_SHORTEST_WORD = 3
_WORD = re.compile(r"\w(?:\S*\w)?")
_IDENTIFIER = re.compile(r"\S{0,64}(@|\d{3})\S{0,64}")
# Years, dates, round numbers and coordinates follow from words such as "last year" or "Oslo".
_DERIVED = re.compile(r"(19|20)\d\d([-/T].*)?|-?\d+(00|\.\d+)")
_PLACEHOLDER = re.compile(r"(?<!\d)0*1234?5?6?7?8?9?0?(?!\d)|@example\.")


@dataclass(frozen=True)
class Grounds:
    messages: Sequence[BaseMessage]
    tools: Toolset

    def needed_values(self, name: str, arguments: Mapping[str, Any]) -> list[str]:
        """Those of the required parameters. A choice from a list is never invented."""
        schema = self.tools.schemas[name].enforced
        return [
            value
            for key in schema.get("required", ())
            if not _is_choice(schema.get("properties", {}).get(key))
            for value in _values_in(arguments.get(key))
        ]

    def has_placeholder(self, name: str, arguments: Mapping[str, Any]) -> bool:
        """Such as 12345. Any other number may have been worked out."""
        values = self.needed_values(name, arguments)
        return any(self.is_made_up(value) and _PLACEHOLDER.search(value) for value in values)

    def is_made_up(self, value: str) -> bool:
        """Models fill in a missing number or address with a placeholder, and are sure of it."""
        is_identifier = _IDENTIFIER.fullmatch(value) and not _DERIVED.fullmatch(value)
        return bool(is_identifier) and not self.has_ground(value)

    def has_ground(self, value: str) -> bool:
        words = _WORD.findall(value.casefold())
        telling = [word for word in words if len(word) >= _SHORTEST_WORD]
        if telling:
            return any(word in self._conversation for word in telling)
        return all(re.search(rf"\b{re.escape(word)}\b", self._conversation) for word in words)

    @cached_property
    def _conversation(self) -> str:
        texts = (f"{m.text} {getattr(m, 'tool_calls', '')}" for m in self.messages)
        return re.sub(r"(?<=\d),(?=\d{3})", "", "\n".join(texts).casefold())


def _is_choice(node: Any) -> bool:
    return isinstance(node, dict) and "enum" in node


def _values_in(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _values_in(item)
    elif data is not None and not isinstance(data, bool):
        yield str(data).removesuffix(".0")
