"""Finds the log-probability of each of several given replies."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from typing import Any

from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import BaseMessage
from langchain_core.messages.ai import UsageMetadata

from langchain_localllm._chat.formatter import Formatter
from langchain_localllm._chat.grammar.reply import reply_grammar
from langchain_localllm._chat.plan import ReplyPlan
from langchain_localllm._chat.schema.answers import LarkAnswer
from langchain_localllm._runtime.limits import check_limits
from langchain_localllm._runtime.loaded import ModelInfo
from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import Delta, Lora, Request, SampledToken

from .options import ChatOptions, GenerationOptions
from .requests import build_request
from .streams import DeltaStream, LeasedModel, call_start

_SCORING_OPTIONS = GenerationOptions(temperature=0, logprobs=True)
_RESCORING_OPTIONS = GenerationOptions(temperature=0, max_tokens=1, prompt_logprobs=0)
Question = tuple[Sequence[BaseMessage], Sequence[str]]


def _requests(
    model: ModelInfo,
    formatter: Formatter,
    messages: Sequence[BaseMessage],
    replies: Sequence[str],
    variables: Mapping[str, Any],
    lora: Lora | None,
) -> Iterator[Request]:
    """Yield a request for each reply. Their prompt, which lists them all, is made only once."""
    answers = [LarkAnswer.from_choices([reply]) for reply in replies]
    plan = ReplyPlan(answer=answers[0], variables=variables, reasoning=False)
    chat = formatter.prepare(messages, plan, model)
    _, syntax, start = formatter.render(messages, plan)
    for answer in answers:
        check_limits()
        grammar = reply_grammar(
            replace(plan, answer=answer), syntax, start, model.grammars.controls
        )
        yield build_request(chat.prompt, _SCORING_OPTIONS, model, lora, grammar, chat.stops)


class ScoringRun:
    """Forces each reply with a grammar. The prefix cache computes a shared prompt only once."""

    def __init__(
        self,
        lease: LeasedModel,
        formatter: Formatter,
        questions: Sequence[Question],
        options: ChatOptions,
        lora: Lora | None,
        *,
        scores_after_mask: bool,
    ) -> None:
        """Each of `questions` is a conversation, and the replies to it that are to be scored.

        An engine that `scores_after_mask` finds every forced token certain. It is given each reply
        again as the end of a prompt, where no grammar applies.
        """
        self._lease, self._options, self._scores_after_mask = lease, options, scores_after_mask
        variables = options.chat_template_kwargs or {}
        self._requests = [
            request
            for messages, replies in questions
            for request in _requests(lease.info, formatter, messages, replies, variables, lora)
        ]
        self._started = call_start()
        self._stream = DeltaStream(lease, self._requests, options)
        self._replies: list[list[SampledToken]] = [[] for _ in self._requests]
        self._prefilled = 0

    def logprobs(self) -> list[float]:
        for stream in self._rounds():
            with closing(stream.read()) as deltas:
                for index, delta in deltas:
                    self._record(index, delta)
        return self._totals()

    async def alogprobs(self) -> list[float]:
        for stream in self._rounds():
            async with aclosing(stream.aread()) as deltas:
                async for index, delta in deltas:
                    self._record(index, delta)
        return self._totals()

    def usage(self) -> UsageMetadata:
        """Return token usage. Cached prompt tokens are not counted."""
        read, scored = self._prefilled, sum(map(len, self._replies))
        return UsageMetadata(input_tokens=read, output_tokens=scored, total_tokens=read + scored)

    def _rounds(self) -> Iterator[DeltaStream]:
        yield self._stream
        if self._scores_after_mask:
            self._requests = [*map(self._as_prompt, self._requests, self._replies)]
            yield DeltaStream(
                self._lease, self._requests, self._options, since=self._started, is_follow_up=True
            )

    def _as_prompt(self, request: Request, reply: Sequence[SampledToken]) -> Request:
        prompt = Prompt(*request.prompt.parts, [choice.token for choice in reply])
        return build_request(prompt, _RESCORING_OPTIONS, self._lease.info, request.lora, None)

    def _totals(self) -> list[float]:
        return [sum(choice.logprob or 0 for choice in reply) for reply in self._replies]

    def _record(self, index: int, delta: Delta) -> None:
        request, reply = self._requests[index], self._replies[index]
        if request.grammar is None:
            if delta.finish:
                reply[:] = delta.prompt_choices[-len(reply) :]
        elif delta.finish == "length":
            raise ContextOverflowError(
                "The text and a question leave no room for the answer. Shorten them, or "
                f"{self._lease.info.context_advice}."
            )
        else:
            reply += delta.choices
        if delta.finish:
            self._prefilled += len(request.prompt) - delta.cached_tokens
