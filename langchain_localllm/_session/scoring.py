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
from langchain_localllm._runtime.request import Delta, Lora, Request

from .options import ChatOptions, GenerationOptions
from .requests import build_request
from .streams import DeltaStream, LeasedModel

_SCORING_OPTIONS = GenerationOptions(temperature=0, logprobs=True)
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
    ) -> None:
        """Each of `questions` is a conversation, and the replies to it that are to be scored."""
        self._lease = lease
        variables = options.chat_template_kwargs or {}
        self._requests = [
            request
            for messages, replies in questions
            for request in _requests(lease.info, formatter, messages, replies, variables, lora)
        ]
        self._stream = DeltaStream(lease, self._requests, options)
        self._logprobs = [0.0] * len(self._requests)
        self._prefilled = self._scored = 0

    def logprobs(self) -> list[float]:
        with closing(self._stream.read()) as deltas:
            for index, delta in deltas:
                self._record(index, delta)
        return self._logprobs

    async def alogprobs(self) -> list[float]:
        async with aclosing(self._stream.aread()) as deltas:
            async for index, delta in deltas:
                self._record(index, delta)
        return self._logprobs

    def usage(self) -> UsageMetadata:
        """Return token usage. Cached prompt tokens are not counted."""
        read, scored = self._prefilled, self._scored
        return UsageMetadata(input_tokens=read, output_tokens=scored, total_tokens=read + scored)

    def _record(self, index: int, delta: Delta) -> None:
        if delta.finish == "length":
            raise ContextOverflowError(
                "The text and a question leave no room for the answer. Shorten them, or "
                f"{self._lease.info.context_advice}."
            )
        self._logprobs[index] += sum(choice.logprob or 0 for choice in delta.choices)
        self._scored += len(delta.choices)
        if delta.finish:
            self._prefilled += len(self._requests[index].prompt) - delta.cached_tokens
