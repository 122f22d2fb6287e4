"""Tells a call that a model means from one that it makes only because tools are there."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, compress, count

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall

from .grounds import Grounds
from .schema.tools import ToolDefinition, Toolset, define_tool
from .syntax import ReplySyntax

_CLOSE, _EVEN, _CLEAR, _SURE = map(math.log, (0.25, 0.5, 0.75, 0.99))
_OPENING_TOKENS = 64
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
    grounds: Grounds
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
        grounds = self.grounds
        needed = [grounds.needed_values(call["name"], call["args"]) for call in calls]
        are_made_up = all(values and all(map(grounds.is_made_up, values)) for values in needed)
        if sum(logprob for _, logprob in written) >= _EVEN:  # Likelier than all other replies.
            return are_made_up
        guessed = all(any(self._is_guess(v, written) for v in values) for values in needed)
        opening = self._opening_logprob(written) or 0
        # A model that never learnt its marker spreads its bets over many ways to begin.
        preferred_prose = opening < _EVEN and not self.is_instructed
        return are_made_up + guessed + (opening < _SURE) + preferred_prose

    def opened_surely(self, written: Written) -> bool:
        opening = self._opening_logprob(written)
        return opening is not None and opening >= _SURE

    def doubt_about_calling(self, written: Written) -> list[tuple[bytes, float]]:
        """As a token without text, for another reply to begin with."""
        return [(b"", self._opening_logprob(written) or 0)]

    def rivals(self, calls: Sequence[ToolCall]) -> Toolset | None:
        """If each call has a placeholder, the other tools, with only a name to be written."""
        called = {call["name"] for call in calls}
        others = [name for name in self.tools.callable_names if name not in called]
        if others and all(self.grounds.has_placeholder(c["name"], c["args"]) for c in calls):
            return _by_name_only(self.tools.definitions, others)
        return None

    def runner_up(self, rivals: Toolset, naming: Written) -> Toolset | None:
        """The tool that came a close second. `naming` is scored among all tokens."""
        for name in rivals.callable_names:
            if _is_as_likely(name, naming, _CLOSE):
                return replace(self.tools, callable_names=[name], must_call=True)
        return None

    def second_opinion(self) -> tuple[list[BaseMessage], Toolset]:
        """The request again, with answering as one more tool, and only a name to be written.

        Models that are trained on calls choose well between tools, and badly between a call and
        prose. Only the last exchange is shown, so that a long history is not read twice.
        """
        tools, name = self.tools, self._answering
        definitions = [*tools.definitions, define_tool({"name": name, **_ANSWERING})]
        return self._last_exchange(), _by_name_only(definitions, [*tools.callable_names, name])

    def would_answer(self, opinion: Written) -> bool:
        """It must be clear, since a search that is not made costs more than an idle one."""
        return _is_as_likely(self._answering, opinion, _CLEAR)

    def would_call(self, opinion: Written) -> bool:
        return any(_is_as_likely(name, opinion, _CLEAR) for name in self.tools.callable_names)

    @property
    def _answering(self) -> str:
        names = (f"answer_general_question{n or ''}" for n in count())
        return next(name for name in names if name not in self.tools.schemas)

    def _last_exchange(self) -> list[BaseMessage]:
        *earlier, request = self.grounds.messages
        asked = [HumanMessage(m.text) for m in earlier if m.type == "human"][-1:]
        answered = [AIMessage(m.text) for m in earlier[-1:] if m.type == "ai" and m.text]
        system = [message for message in earlier if message.type == "system"]
        return [*system, *(asked + answered if asked and answered else ()), request]

    def _opening_logprob(self, written: Written) -> float | None:
        """None until the call is open."""
        text, total = b"", 0.0
        for piece, logprob in written[:_OPENING_TOKENS]:
            text, total = (text + piece).lstrip(), total + logprob
            if text.startswith(self._heads):
                return total
        return None

    def _is_guess(self, value: str, written: Written) -> bool:
        return not self.grounds.has_ground(value) and (_logprob_of(value, written) or 0) < _EVEN

    @cached_property
    def _heads(self) -> tuple[bytes, ...]:
        return tuple(call.head.encode() for call in self.syntax.calls if call.head)


def _by_name_only(definitions: Sequence[ToolDefinition], names: Sequence[str]) -> Toolset:
    [nothing] = Toolset.of([{"name": "any", "parameters": {}}]).schemas.values()
    schemas = {tool["function"]["name"]: nothing for tool in definitions}
    return Toolset(definitions, schemas, names, must_call=True, parallel=False)


def _is_as_likely(name: str, written: Written, least: float) -> bool:
    logprob = _logprob_of(name, written)
    return logprob is not None and logprob >= least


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
