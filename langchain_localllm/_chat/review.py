"""Chooses between calling a tool and answering, from the model's own probabilities.

With tools in its prompt, a small model calls one for a greeting, or says that no tool can name a
capital. It chooses well between tools, though. So unless it is sure of a call, it is asked again
with answering as one more tool.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from langchain_localllm._runtime.request import SampledToken

from .plan import ReplyPlan
from .schema.tools import Toolset, define_tool
from .syntax import ReplySyntax

# A call this likely stands. Withdrawing another takes a second opinion that is as sure, since a
# missed call costs more than a needless one.
_SURE = 0.99
# Replacing prose loses no call, so it takes less.
_LIKELY = 0.75
# Replacing prose means a second prefill without the tools, which is too slow above this size.
_SHORT_CONVERSATION_BYTES = 2000
_ANSWER_TOOL = {
    "description": "Find the answer to any general knowledge question, in any language, or reply "
    "to small talk.",
    "parameters": {
        "type": "object",
        "properties": {"question": {"type": "string"}},
        "required": ["question"],
    },
}


@dataclass(frozen=True)
class CallReview:
    """Decides whether one reply to a user's message stands, or is rewritten without tools."""

    messages: Sequence[BaseMessage]
    plan: ReplyPlan
    syntax: ReplySyntax
    pieces: Sequence[bytes]
    """The vocabulary's bytes for each token."""

    @property
    def openings(self) -> tuple[bytes, ...]:
        """The prefixes without which the first request is stopped early. Empty allows any."""
        return self._call_openings + self._reasoning_openings if self._reviews_prose else ()

    def needs_no_opinion(self, written: Sequence[SampledToken]) -> bool:
        """Whether a reply that begins with these tokens is kept without a second opinion."""
        text = self._text(written)
        if text.startswith(self._reasoning_openings):
            return True
        if text.startswith(self._call_openings):
            return self._p_call(written) >= _SURE
        return not (self._reviews_prose or any(o.startswith(text) for o in self._call_openings))

    def opinion_inputs(
        self, written: Sequence[SampledToken]
    ) -> tuple[list[BaseMessage], ReplyPlan]:
        """Return the messages and plan of the second opinion: a forced choice of a tool's name."""
        # A small model favours the first tool, so answering is first if it leaned to that.
        return self._opinion_inputs(answering_first=self._p_call(written) < 0.5)

    def possible_inputs(self) -> list[tuple[Sequence[BaseMessage], ReplyPlan]]:
        """Return the messages and plan of every further request that the review may make."""
        opinions = [self._opinion_inputs(answering_first=first) for first in (False, True)]
        return [*opinions, (self.messages, self.plan.without_calls())]

    def _opinion_inputs(self, *, answering_first: bool) -> tuple[list[BaseMessage], ReplyPlan]:
        definitions = list(self.plan.tools.definitions)
        place = 0 if answering_first else len(definitions)
        definitions.insert(place, define_tool({"name": self._answer_tool_name, **_ANSWER_TOOL}))
        [nothing] = Toolset.of([{"name": "any", "parameters": {}}]).schemas.values()
        schemas = {tool["function"]["name"]: nothing for tool in definitions}
        names = [*self.plan.tools.callable_names, self._answer_tool_name]
        tools = Toolset(definitions, schemas, names, must_call=True, parallel=False)
        plan = ReplyPlan(tools, variables=self.plan.variables, reasoning=False)
        return self._last_exchange(), plan

    def chooses_to_answer(
        self, written: Sequence[SampledToken], opinion: Sequence[SampledToken]
    ) -> bool:
        """Whether the second opinion names answering surely enough to replace the reply."""
        pieces, name = [self.pieces[c.token] for c in opinion], self._answer_tool_name.encode()
        if (start := b"".join(pieces).find(name)) < 0:
            return False
        logprob, at = 0.0, 0
        for piece, choice in zip(pieces, opinion, strict=True):
            if at + len(piece) > start and at < start + len(name):
                logprob += choice.logprob or 0
            at += len(piece)
        is_call = self._text(written).startswith(self._call_openings)
        return math.exp(logprob) >= (_SURE if is_call else _LIKELY)

    def _text(self, written: Sequence[SampledToken]) -> bytes:
        return b"".join(self.pieces[choice.token] for choice in written).lstrip()

    def _p_call(self, written: Sequence[SampledToken]) -> float:
        """Return the probability of opening a call, at the first token that is not white space."""
        first = next((c.alternatives for c in written if self.pieces[c.token].strip()), ())
        others = [(self.pieces[token].lstrip(), math.exp(logprob)) for token, logprob in first]
        return sum(
            probability
            for text, probability in others
            if text and any(o.startswith(text) or text.startswith(o) for o in self._call_openings)
        )

    @cached_property
    def _call_openings(self) -> tuple[bytes, ...]:
        return tuple(map(str.encode, self.syntax.call_openings(self.plan.tools.callable_names)))

    @cached_property
    def _reasoning_openings(self) -> tuple[bytes, ...]:
        return (self.syntax.reasoning.open.strip().encode(),) if self.syntax.reasoning else ()

    @cached_property
    def _reviews_prose(self) -> bool:
        turns = [message for message in self.messages if message.type != "system"]
        texts = (f"{turn.content}{getattr(turn, 'tool_calls', '')}" for turn in turns)
        size = sum(len(text.encode(errors="replace")) for text in texts)
        return size <= _SHORT_CONVERSATION_BYTES

    @cached_property
    def _answer_tool_name(self) -> str:
        """The answering tool's name, chosen so that no bound tool's name contains it."""
        names = (f"ask_general_knowledge{n or ''}" for n in count())
        return next(n for n in names if not any(n in bound for bound in self.plan.tools.schemas))

    def _last_exchange(self) -> list[BaseMessage]:
        """Return the system prompt and the last turns, so that a long history is not read twice."""
        *earlier, request = self.messages
        asked = [HumanMessage(m.text) for m in earlier if m.type == "human"][-1:]
        answered = [AIMessage(m.text) for m in earlier[-1:] if m.type == "ai" and m.text]
        system = [message for message in earlier if message.type == "system"]
        return [*system, *(asked + answered if asked and answered else ()), request]
