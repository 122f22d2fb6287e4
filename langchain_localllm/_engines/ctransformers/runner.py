"""ctransformers as a Runner with a single slot, which it rewinds by writing over it."""

from collections.abc import Sequence

from langchain_localllm._runtime.request import Request
from langchain_localllm._runtime.sampling.sampler import Sampler
from langchain_localllm._runtime.scheduling.runner import (
    BatchEntry,
    RewindsCache,
    Rows,
    Runner,
    SchedulerConfig,
)

from .native import Model


class CTransformersRunner(Runner, RewindsCache):
    def __init__(self, model: Model, config: SchedulerConfig) -> None:
        self.config = config
        self._model = model
        self._length = 0

    def prepare(self, request: Request) -> Sampler:
        # ctransformers' sampler reseeds for every token, and from the clock's seconds if unseeded.
        return Sampler(request)

    def forward(self, batch: Sequence[BatchEntry]) -> list[Rows]:
        [entry] = batch
        logits = self._model.evaluate(entry.tokens, self._length)
        self._length += len(entry.tokens)
        return [[logits] if entry.rows else []]

    def can_resume(self, slot: int, length: int) -> bool:
        return length <= self._length

    def rewind(self, slot: int, length: int) -> None:
        self._length = length

    def release(self, slot: int) -> None:
        self._length = 0

    def size_of(self, slot: int) -> int:
        return self._length  # The cache is preallocated, so tokens can stand in for bytes.

    def close(self) -> None:
        del self._model
