"""A reply that is held back until the review has chosen between calling and answering."""

from collections.abc import Callable
from dataclasses import replace

from langchain_core.exceptions import ContextOverflowError
from langchain_core.outputs import ChatGenerationChunk

from langchain_localllm._chat.formatter import PreparedChat
from langchain_localllm._chat.review import CallReview
from langchain_localllm._runtime.loaded import ModelInfo
from langchain_localllm._runtime.request import Delta, Request, SampledToken

from .replies import Reply

Chunks = list[ChatGenerationChunk]
_OPENING_TOKENS = 128
# The choice between a call and prose is made here, after any white space.
_SCORED_TOKENS = 4


class ReviewedReply(Reply):
    """Holds deltas back, asks for a second opinion if needed, and keeps or replaces the reply.

    The choice never depends on parsed arguments, so it is the same streamed or not.
    """

    def __init__(
        self,
        request: Request,
        chat: PreparedChat,
        model: ModelInfo,
        names: dict[str, str],
        review: CallReview,
        opinion_request: Callable[[list[SampledToken]], Request],
        without_tools: Callable[[], tuple[Request, PreparedChat]],
    ) -> None:
        stopping = replace(request.stopping, openings=review.openings)
        first = replace(request, stopping=stopping, scored_choices=_SCORED_TOKENS)
        super().__init__(first, chat, model, names)
        self._review, self._unrestricted = review, request
        self._opinion_request, self._without_tools = opinion_request, without_tools
        self._held: list[Delta] | None = []
        self._opening: list[SampledToken] = []
        self._opinion: list[SampledToken] | None = None
        self._cached_tokens: int | None = None

    @property
    def may_ask_again(self) -> bool:
        return self._held is not None

    def add(self, delta: Delta) -> Chunks:
        if delta.finish:
            # Later requests find the prompt in the cache only because the first has read it.
            # The prompt without tools is shorter, and may have fewer cached tokens still.
            if self._cached_tokens is None:
                self._cached_tokens = delta.cached_tokens
            delta = replace(delta, cached_tokens=min(self._cached_tokens, delta.cached_tokens))
        if self._held is None:
            return list(super().add(delta))
        if self._opinion is not None:
            self._opinion += delta.choices
            if not delta.finish:
                return []
            answers = self._review.chooses_to_answer(self._opening, self._opinion)
            return self._withdraw_reply() if answers else self._keep_reply()
        self._held.append(delta)
        self._opening += delta.choices[: _OPENING_TOKENS - len(self._opening)]
        if self._review.needs_no_opinion(self._opening):
            return self._keep_reply()
        if delta.finish:
            try:
                self.next_request, self._opinion = self._opinion_request(self._opening), []
            except ContextOverflowError:  # One more tool does not fit.
                return self._keep_reply()
        return []

    def _keep_reply(self) -> Chunks:
        """Release the held reply, or request it again in full if it was stopped at its opening."""
        held, self._held = self._held or [], None
        if held[-1].missed_openings:
            self.next_request = self.request = self._unrestricted
            return []
        return [chunk for delta in held for chunk in self.add(delta)]

    def _withdraw_reply(self) -> Chunks:
        """Record the withdrawn calls, and request a reply to the prompt without its tools."""
        held, self._held = self._held or [], None
        if not held[-1].missed_openings:
            parser = self._chat.new_parser()
            parser.feed("".join(delta.text for delta in held))
            parser.finish(cut=held[-1].finish != "stop")
            message = parser.message()
            self._interventions += [
                {"kind": "withdrawn_call", "call": {"name": call["name"], "args": call["args"]}}
                for call in (*message.tool_calls, *message.invalid_tool_calls)
            ]
        self._interventions.append({"kind": "withheld_tools"})
        request, self._chat = self._without_tools()
        self.next_request = self.request = replace(request, sampling=self.request.sampling)
        self._parser = self._chat.new_parser()
        return []
