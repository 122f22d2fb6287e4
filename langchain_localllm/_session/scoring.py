"""Finds the log-probability of each of several given replies."""

from collections.abc import Sequence
from contextlib import aclosing, closing

from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import BaseMessage
from langchain_core.messages.ai import UsageMetadata

from langchain_localllm._chat.formatter import Formatter
from langchain_localllm._chat.plan import ReplyPlan
from langchain_localllm._chat.schema.answers import LarkAnswer
from langchain_localllm._runtime.limits import check_limits
from langchain_localllm._runtime.request import Delta, Lora

from .options import ChatOptions, GenerationOptions
from .requests import build_request
from .streams import DeltaStream, LeasedModel

_SCORING_OPTIONS = GenerationOptions(temperature=0, logprobs=True)


class ScoringRun:
    """Forces each reply with a grammar. The prefix cache computes a shared prompt only once."""

    def __init__(
        self,
        lease: LeasedModel,
        formatter: Formatter,
        candidates: Sequence[tuple[Sequence[BaseMessage], str]],
        options: ChatOptions,
        lora: Lora | None,
    ) -> None:
        self._lease, self._requests = lease, []
        for messages, reply in candidates:
            check_limits()
            answer, variables = LarkAnswer.from_choices([reply]), options.chat_template_kwargs or {}
            plan = ReplyPlan(answer=answer, variables=variables, reasoning=False)
            chat = formatter.prepare(messages, plan, lease.info)
            self._requests.append(
                build_request(
                    chat.prompt, _SCORING_OPTIONS, lease.info, lora, chat.grammar, chat.stops
                )
            )
        self._stream = DeltaStream(lease, self._requests, options)
        self._logprobs = [0.0] * len(candidates)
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
