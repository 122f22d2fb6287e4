"""A reply that is held back while it may be a call to withdraw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from langchain_core.exceptions import ContextOverflowError
from langchain_core.outputs import ChatGenerationChunk

from langchain_localllm._chat.formatter import PreparedChat
from langchain_localllm._chat.review import CallReview, Written
from langchain_localllm._chat.schema.tools import Toolset
from langchain_localllm._runtime.loaded import ModelInfo
from langchain_localllm._runtime.request import Delta, Request, SampledToken

from .replies import Reply

Chunks = list[ChatGenerationChunk]


@dataclass(frozen=True)
class Recourse:
    """The other requests that a review may need. Most are never made."""

    first_token: Callable[[], Request]
    second_opinion: Callable[[], Request]
    answer: Callable[[], tuple[Request, PreparedChat]]
    naming: Callable[[Toolset], Request]
    calling: Callable[[Toolset], Request]


class ReviewedReply(Reply):
    def __init__(
        self,
        request: Request,
        chat: PreparedChat,
        model: ModelInfo,
        names: dict[str, str],
        review: CallReview,
        recourse: Recourse,
    ) -> None:
        super().__init__(replace(request, scores_choices=True), chat.new_parser(), model, names)
        self._review, self._recourse, self._chat = review, recourse, chat
        self._written: list[tuple[bytes, float]] = []
        self._held: Chunks | None = []
        self._may_switch_tools = True
        self._cached_tokens: int | None = None
        self._aside: list[SampledToken] = []
        self._after_aside: Callable[[], Chunks] | None = None
        if review.is_instructed:
            self._ask(recourse.first_token(), self._after_first_token)

    @property
    def may_ask_again(self) -> bool:
        return self._held is not None

    def add(self, delta: Delta) -> Chunks:
        if delta.finish:
            # Later requests find the prompt in the cache only because the first has read it.
            if self._cached_tokens is None:
                self._cached_tokens = delta.cached_tokens
            delta = replace(delta, cached_tokens=self._cached_tokens)
        if then := self._after_aside:
            self._aside += delta.choices
            if not delta.finish:
                return []
            self._after_aside = None
            return then()
        chunks = list(super().add(delta))
        if self._held is None:
            return chunks
        self._held += chunks
        self._written += self._spelled(delta.choices)
        if self._stands(chunks):
            return self._release()
        return self._judge() if delta.finish else []

    def _after_first_token(self) -> Chunks:
        likeliest = [SampledToken(*other) for other in self._aside[0].alternatives]
        if not self._review.wavers(self._spelled(likeliest)):
            return self._begin()
        # With a tool in mind, it needs to see the tools, as to ask for a missing value.
        return self._consult(self._review.would_call, self._begin)

    def _begin(self) -> Chunks:
        self.next_request = self.request
        return []

    def _stands(self, chunks: Chunks) -> bool:
        """Whether the reply may go on by itself, though it is not finished."""
        review, written = self._review, self._written
        if not review.may_concern(written):
            return True
        if self._chat.streams_calls:  # Its reader cannot wait for the last argument.
            return review.opened_surely(written)
        calls = self._parser.message().tool_calls if chunks else []
        return bool(calls) and not review.doubts(calls, written)

    def _judge(self) -> Chunks:
        calls = self._parser.message().tool_calls
        if calls and self._may_switch_tools and (rivals := self._review.rivals(calls)):
            self._may_switch_tools = False
            return self._ask(self._recourse.naming(rivals), partial(self._after_naming, rivals))
        doubts = self._review.doubts(calls, self._written) if calls else 0
        if doubts == 1:
            return self._consult(lambda said: not self._review.would_answer(said), self._release)
        return self._answer() if doubts else self._release()

    def _after_naming(self, rivals: Toolset) -> Chunks:
        if not (tools := self._review.runner_up(rivals, self._spelled(self._aside))):
            return self._judge()
        request = replace(self._recourse.calling(tools), scores_choices=True)
        self._restart(request, self._chat)
        # The model's doubt about calling at all still counts, though now it must call.
        self._held, self._written = [], self._review.doubt_about_calling(self._written)
        return []

    def _consult(self, confirms: Callable[[Written], bool], go_on: Callable[[], Chunks]) -> Chunks:
        def decide() -> Chunks:
            return go_on() if confirms(self._spelled(self._aside)) else self._answer()

        try:
            return self._ask(self._recourse.second_opinion(), decide)
        except ContextOverflowError:  # One more tool does not fit.
            return go_on()

    def _ask(self, request: Request, then: Callable[[], Chunks]) -> Chunks:
        self.next_request, self._aside, self._after_aside = request, [], then
        return []

    def _release(self) -> Chunks:
        chunks, self._held = self._held or [], None
        self._warn_of_a_cut()
        return chunks

    def _answer(self) -> Chunks:
        self._restart(*self._recourse.answer())
        self._held = None
        return []

    def _restart(self, request: Request, chat: PreparedChat) -> None:
        self.next_request = replace(request, sampling=self.request.sampling)  # With its own seed.
        self.choices, self._parser = [], chat.new_parser()

    def _warn_of_a_cut(self) -> None:
        if self._held is None:
            super()._warn_of_a_cut()

    def _spelled(self, choices: Sequence[SampledToken]) -> Written:
        """A forced token has no log-probability, and counts as certain."""
        return [(self._vocabulary.pieces[choice.token], choice.logprob or 0) for choice in choices]
