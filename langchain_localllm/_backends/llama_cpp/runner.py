"""llama.cpp as a Runner: each slot is a sequence in one cache, and sequences share cells."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from langchain_localllm._backends.llama_cpp.native import Context, SamplerChain, Weights
from langchain_localllm._backends.llama_cpp.planning import Shape
from langchain_localllm._backends.llama_cpp.vocabulary import LlamaVocabulary
from langchain_localllm._runtime.request import Request
from langchain_localllm._runtime.runner import CacheFullError, Feed, Limits
from langchain_localllm._runtime.sampler import NumpySampler, Sampler

Row = NDArray[np.float32]

_MOST_MIXED_CELLS = 1024


class LlamaSampler(NumpySampler):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._chain = SamplerChain(request.sampling)

    def _draw(self, logits: Row) -> int:
        return self._chain.draw(logits)


class LlamaRunner:
    def __init__(
        self, weights: Weights, context: Context, shape: Shape, limits: Limits, *, on_gpu: bool
    ) -> None:
        self.limits = limits
        self.vocabulary = LlamaVocabulary(weights)
        self._context = context
        self._shape = shape
        self._on_cpu = not on_gpu
        self._has_recurrent_state = weights.has_recurrent_state
        self._window = weights.window

    def forward(self, feeds: Sequence[Feed]) -> list[Row | None]:
        *earlier, last = self._passes(feeds)
        logits: list[Row | None] = []
        try:
            for part in earlier:  # Each pass overwrites the logits of the one before.
                logits += [row if row is None else row.copy() for row in self._context.decode(part)]
            return logits + self._context.decode(last)
        except CacheFullError:
            raise CacheFullError(logits) from None

    def _passes(self, feeds: Sequence[Feed]) -> list[list[Feed]]:
        """In a pass of unequal feeds, each token attends over the cells of all their sequences.

        On a CPU that soon costs more than reading the weights once again.
        """
        passes: list[list[Feed]] = [[]]
        cells = 0
        for feed in feeds:
            cells += feed.position
            if passes[-1] and len(feed.tokens) > 1 and cells > _MOST_MIXED_CELLS and self._on_cpu:
                passes.append([])
                cells = feed.position
            passes[-1].append(feed)
        return passes

    def fork(self, source: int, target: int, length: int) -> int:
        if not self._can_resume(source, length):
            return 0
        self._context.share(source, target, length)
        return length

    def rewind(self, slot: int, length: int) -> bool:
        if possible := self._can_resume(slot, length):
            self._context.remove(slot, length)
        return possible

    def _can_resume(self, slot: int, length: int) -> bool:
        held = self._context.held(slot)
        if self._has_recurrent_state:
            return length == held.stop
        return held.start <= max(0, length - self._window + 1)

    def release(self, slot: int) -> None:
        self._context.remove(slot)

    def size_of(self, slot: int) -> int:
        return self._shape.sequence_bytes(self._context.held(slot).stop)

    def sampler(self, request: Request) -> Sampler:
        return LlamaSampler(request)

    def close(self) -> None:
        self._context.close()
        self.vocabulary.close()
