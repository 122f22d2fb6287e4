"""The checks that send plain requests, which every engine takes."""

import time
from collections.abc import Sequence

import numpy as np

from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import (
    Delta,
    Request,
    SampledToken,
    SamplingParams,
    StopConditions,
)
from langchain_localllm._session.options import GenerationOptions
from langchain_localllm._session.streams import DeltaStream, LeasedModel

from .logits import DECODED_TOKENS, agreement, divergence
from .passages import PASSAGES, tokenize_passages
from .results import Result

_ALTERNATIVES = 20
_TIMED_TOKENS = 32
_SMALLEST_PROBABILITY = 1e-9


def measure_speed(model: LeasedModel, *, speculate: bool | None) -> Result:
    """Time one caller's prefill and decoding. The prompt opens unlike those of other checks."""
    tokens = model.info.vocabulary.encode_prompt("Notes\n\n" + "\n\n".join(PASSAGES))
    tokens = tokens[: model.info.context_length - _TIMED_TOKENS]
    stopping = StopConditions(max_tokens=_TIMED_TOKENS)
    request = Request(Prompt(tokens), SamplingParams(temperature=0), stopping, speculate=speculate)
    started = time.perf_counter()
    [(first, *later)] = _generate(model, [request])
    prefill = (len(tokens) - later[-1].cached_tokens) / (first.made_at - started)
    decoding = len(_choices(later)) / (later[-1].made_at - first.made_at)
    return Result("ok", f"{prefill:,.0f} prompt tokens and {decoding:,.1f} reply tokens a second")


class LogprobChecks:
    """Stands in for `LogitChecks` on an engine that schedules for itself, such as vLLM.

    Such an engine cannot be given a reply's tokens, and reports only the likeliest ones. So greedy
    replies are compared, up to the first token at which they part.
    """

    def __init__(self, model: LeasedModel) -> None:
        self._model = model
        vocabulary = model.info.vocabulary
        # These engines cache whole blocks, of up to 128 tokens.
        long = vocabulary.encode_prompt("\n\n".join(PASSAGES))
        long = long[: model.info.context_length - DECODED_TOKENS]
        self._prompts = [long, *tokenize_passages(vocabulary)[1:]]
        self._plain: list[list[Delta]] = []

    def batched(self) -> Result:
        if self._model.info.max_running == 1:
            return Result("skipped", "one request runs at a time")
        pairs = zip(self._plain_replies(), self._replies(self._prompts), strict=True)
        return agreement([_divergence_of_replies(*pair) for pair in pairs])

    def warm(self) -> Result:
        plain, [again] = self._plain_replies()[0], self._replies(self._prompts[:1])
        if not again[-1].cached_tokens:
            return Result("skipped", "the engine reused no prefix")
        return agreement([_divergence_of_replies(plain, again)])

    def restored(self) -> Result:
        return Result("skipped", "there is no prefix cache to save")

    def drafted(self) -> Result:
        return Result("skipped", "the engine decides on drafts itself")

    def _plain_replies(self) -> list[list[Delta]]:
        self._plain = self._plain or [self._replies([prompt])[0] for prompt in self._prompts]
        return self._plain

    def _replies(self, prompts: Sequence[list[int]]) -> list[list[Delta]]:
        sampling = SamplingParams(temperature=0, logprobs=_ALTERNATIVES)
        stopping = StopConditions(max_tokens=DECODED_TOKENS)
        return _generate(self._model, [Request(Prompt(p), sampling, stopping) for p in prompts])


def _generate(model: LeasedModel, requests: Sequence[Request]) -> list[list[Delta]]:
    replies: list[list[Delta]] = [[] for _ in requests]
    for index, delta in DeltaStream(model, requests, GenerationOptions()).read():
        replies[index].append(delta)
    return replies


def _choices(deltas: Sequence[Delta]) -> list[SampledToken]:
    return [choice for delta in deltas for choice in delta.choices]


def _divergence_of_replies(plain: Sequence[Delta], other: Sequence[Delta]) -> float:
    found = []
    for one, two in zip(_choices(plain), _choices(other), strict=True):
        first, second = dict(one.alternatives), dict(two.alternatives)
        # The tokens that either leaves unreported count together as one.
        shared = first.keys() & second.keys()
        shares = np.exp([[logprobs[token] for token in shared] for logprobs in (first, second)])
        rest = np.maximum(1 - shares.sum(-1, keepdims=True), _SMALLEST_PROBABILITY)
        logprobs = np.log(np.hstack([shares, rest]))
        # With no likely token in common, both would be all rest, and so equal.
        is_related = one.token in second and two.token in first
        found.append(divergence(logprobs[:1], logprobs[1:]) if is_related else np.inf)
        if one.token != two.token:
            break
    return float(np.mean(found))
