"""llama.cpp as a Runner: each slot is a sequence in one cache, and sequences share cells."""

from __future__ import annotations

from collections.abc import Sequence

from langchain_localllm._backends.llama_cpp.native import Context, Weights
from langchain_localllm._backends.llama_cpp.planning import Shape
from langchain_localllm._backends.llama_cpp.sampler import LlamaSampler
from langchain_localllm._runtime.request import Lora, Request
from langchain_localllm._runtime.runner import CacheFullError, Feed, Limits, Rows, Runner
from langchain_localllm._runtime.sampler import Sampler

_MOST_MIXED_CELLS = 1024
_SHORT_FEED = 8


class LlamaRunner(Runner):
    def __init__(
        self, weights: Weights, context: Context, shape: Shape, limits: Limits, *, on_gpu: bool
    ) -> None:
        self.limits = limits
        self._weights = weights
        self._context = context
        self._shape = shape
        self._on_cpu = not on_gpu
        self._has_recurrent_state = weights.has_recurrent_state
        self._window = weights.window

    def forward(self, feeds: Sequence[Feed]) -> list[Rows]:
        *earlier, last = self._passes(feeds)
        logits: list[Rows] = []
        try:
            for part in earlier:  # Each pass overwrites the logits of the one before.
                logits += [[row.copy() for row in rows] for rows in self._decode(part)]
            return [*logits, *self._decode(last)]
        except CacheFullError:
            raise CacheFullError(logits) from None

    def _decode(self, feeds: Sequence[Feed]) -> Sequence[Rows]:
        lora = feeds[0].request.lora
        return self._context.decode(feeds, lora and self._weights.lora(lora, lora.path))

    def _passes(self, feeds: Sequence[Feed]) -> list[list[Feed]]:
        """In a pass of unequal feeds, each token attends over the cells of all their sequences.

        On a CPU that soon costs more than reading the weights once again.
        """
        passes: list[list[Feed]] = []
        cells = 0
        for feed in feeds:
            cells += feed.position
            is_costly = (
                self._on_cpu and len(feed.tokens) > _SHORT_FEED and cells > _MOST_MIXED_CELLS
            )
            if not passes or is_costly or feed.request.lora != passes[-1][0].request.lora:
                passes.append([])
                cells = feed.position
            passes[-1].append(feed)
        return passes

    def can_resume(self, slot: int, length: int) -> bool:
        held = self._context.held(slot)
        if self._has_recurrent_state:
            return length == held.stop
        return held.start <= max(0, length - self._window + 1)

    def fork(self, source: int, target: int, length: int) -> None:
        self._context.share(source, target, length)

    def rewind(self, slot: int, length: int) -> None:
        self._context.remove(slot, length)

    def release(self, slot: int) -> None:
        self._context.remove(slot)

    def size_of(self, slot: int) -> int:
        return self._shape.sequence_bytes(self._context.held(slot).stop)

    def load_lora(self, lora: Lora) -> None:
        self._weights.lora(lora, lora.path)

    def sampler(self, request: Request) -> Sampler:
        return LlamaSampler(request)

    def close(self) -> None:
        self._context.close()
        del self._weights
