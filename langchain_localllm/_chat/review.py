"""Tells a call that a model means from one that it makes only because tools are there."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, compress, count
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall

from .schema.tools import Toolset, define_tool
from .syntax import ReplySyntax

_EVEN, _CLEAR, _SURE = math.log(0.5), math.log(0.75), math.log(0.99)
_SHORTEST_WORD, _OPENING_TOKENS = 3, 64
_WORD = re.compile(r"\w(?:\S*\w)?")
_IDENTIFIER = re.compile(r"\S{0,64}(@|\d{3})\S{0,64}")
# Years, dates, round numbers and coordinates follow from words such as "last year" or "Oslo".
_DERIVED = re.compile(r"(19|20)\d\d([-/T].*)?|-?\d+(00|\.\d+)")
_ANSWERING = {
    "description": "Answer a general knowledge question, give advice, or chat.",
    "parameters": {
        "type": "object",
        "properties": {"question": {"type": "string"}},
        "required": ["question"],
    },
}

Written = Sequence[tuple[bytes, float]]
"""A reply's tokens, each with its log-probability."""


@dataclass(frozen=True)
class CallReview:
    messages: Sequence[BaseMessage]
    tools: Toolset
    syntax: ReplySyntax
    is_instructed: bool
    """Whether the model knows the tools from our instructions, since its template has none."""

    def wavers(self, first_tokens: Written) -> bool:
        """Whether it would begin with prose, without being sure that it should not call."""
        opens = [piece.strip() and self.may_concern([(piece, 0)]) for piece, _ in first_tokens]
        chance = sum(math.exp(logprob) for _, logprob in compress(first_tokens, opens))
        return not opens[0] and 1 - chance < math.exp(_SURE)

    def may_concern(self, written: Written) -> bool:
        """Whether the reply opens with a call, or still may."""
        text = b"".join(piece for piece, _ in written[:_OPENING_TOKENS]).lstrip()
        return any(head.startswith(text) or text.startswith(head) for head in self._heads)

    def doubts(self, calls: Sequence[ToolCall], written: Written) -> int:
        """How many signs speak against the calls. Two withdraw them, and one asks for another."""
        needed = [self._needed_values(call) for call in calls]
        are_made_up = all(values and all(map(self._is_made_up, values)) for values in needed)
        if sum(logprob for _, logprob in written) >= _EVEN:  # Likelier than all other replies.
            return are_made_up
        guessed = all(any(self._is_guess(v, written) for v in values) for values in needed)
        return are_made_up + guessed + bool(self.hesitated(written))

    def hesitated(self, written: Written) -> bool | None:
        """None until the call is open."""
        text, total = b"", 0.0
        for piece, logprob in written[:_OPENING_TOKENS]:
            text, total = (text + piece).lstrip(), total + logprob
            if text.startswith(self._heads):
                return total < _SURE
        return None

    def second_opinion(self) -> tuple[list[BaseMessage], Toolset]:
        """The request again, with answering as one more tool, and only a name to be written.

        Models that are trained on calls choose well between tools, and badly between a call and
        prose. Only the last exchange is shown, so that a long history is not read twice.
        """
        tools, name = self.tools, self._answering
        [nothing] = Toolset.of([{"name": name, "parameters": {}}]).schemas.values()
        return self._last_exchange(), Toolset(
            [*tools.definitions, define_tool({"name": name, **_ANSWERING})],
            dict.fromkeys([*tools.schemas, name], nothing),
            [*tools.callable_names, name],
            must_call=True,
            parallel=False,
        )

    def would_answer(self, opinion: Written) -> bool:
        """It must be clear, since a search that is not made costs more than an idle one."""
        return _is_clear(self._answering, opinion)

    def would_call(self, opinion: Written) -> bool:
        return any(_is_clear(name, opinion) for name in self.tools.callable_names)

    @property
    def _answering(self) -> str:
        names = (f"answer_general_question{n or ''}" for n in count())
        return next(name for name in names if name not in self.tools.schemas)

    def _last_exchange(self) -> list[BaseMessage]:
        *earlier, request = self.messages
        asked = [HumanMessage(m.text) for m in earlier if m.type == "human"][-1:]
        answered = [AIMessage(m.text) for m in earlier[-1:] if m.type == "ai" and m.text]
        system = [message for message in earlier if message.type == "system"]
        return [*system, *(asked + answered if asked and answered else ()), request]

    def _needed_values(self, call: ToolCall) -> list[str]:
        """Those of the required parameters. A choice from a list is never invented."""
        schema = self.tools.schemas[call["name"]].enforced
        return [
            value
            for key in schema.get("required", ())
            if not _is_choice(schema.get("properties", {}).get(key))
            for value in _values_in(call["args"].get(key))
        ]

    def _is_made_up(self, value: str) -> bool:
        """Models fill in a missing number or address with a placeholder, and are sure of it."""
        is_identifier = _IDENTIFIER.fullmatch(value) and not _DERIVED.fullmatch(value)
        return bool(is_identifier) and not self._has_ground(value)

    def _is_guess(self, value: str, written: Written) -> bool:
        return not self._has_ground(value) and (_logprob_of(value, written) or 0) < _EVEN

    def _has_ground(self, value: str) -> bool:
        words = _WORD.findall(value.casefold())
        telling = [word for word in words if len(word) >= _SHORTEST_WORD]
        if telling:
            return any(word in self._conversation for word in telling)
        return all(re.search(rf"\b{re.escape(word)}\b", self._conversation) for word in words)

    @cached_property
    def _conversation(self) -> str:
        texts = (f"{m.text} {getattr(m, 'tool_calls', '')}" for m in self.messages)
        return re.sub(r"(?<=\d),(?=\d{3})", "", "\n".join(texts).casefold())

    @cached_property
    def _heads(self) -> tuple[bytes, ...]:
        return tuple(call.head.encode() for call in self.syntax.calls if call.head)


def _is_choice(node: Any) -> bool:
    return isinstance(node, dict) and "enum" in node


def _values_in(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _values_in(item)
    elif data is not None and not isinstance(data, bool):
        yield str(data).removesuffix(".0")


def _is_clear(name: str, opinion: Written) -> bool:
    logprob = _logprob_of(name, opinion)
    return logprob is not None and logprob >= _CLEAR


def _logprob_of(value: str, written: Written) -> float | None:
    """Of the tokens in which the value is written."""
    pieces = [piece for piece, _ in written]
    found = re.search(rb"(?<!\w)%b(?!\w)" % re.escape(value.encode()), b"".join(pieces))
    if not found:
        return None
    return sum(
        logprob
        for (piece, logprob), end in zip(written, accumulate(map(len, pieces)), strict=True)
        if end > found.start() and end - len(piece) < found.end()
    )
