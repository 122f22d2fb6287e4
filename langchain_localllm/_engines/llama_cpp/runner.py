"""llama.cpp as a Runner: each slot is a sequence in one cache, and sequences share cells."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING

import numpy as np

from langchain_localllm._runtime.prompt import position_of
from langchain_localllm._runtime.request import Request
from langchain_localllm._runtime.sampling.sampler import Sampler
from langchain_localllm._runtime.scheduling.runner import (
    BatchEntry,
    CacheFullError,
    DraftHead,
    ForksCache,
    Rows,
    Runner,
    SavedCache,
    SavesCache,
    SchedulerConfig,
)

from .context import Context
from .head import Head
from .native import Weights
from .sampler import LlamaSampler
from .tiles import TilePadding

if TYPE_CHECKING:
    from .vision import MtmdVision

_MAX_MIXED_CELLS = 1024
_SHORT_ENTRY = 8


class LlamaRunner(Runner, ForksCache, SavesCache, DraftHead):
    def __init__(
        self,
        weights: Weights,
        context: Context,
        config: SchedulerConfig,
        *,
        on_gpu: bool,
        mixes_sequences: bool,
        vision: MtmdVision | None,
        head: Head | None = None,
        padding: TilePadding | None = None,
    ) -> None:
        self.config = config
        self._weights = weights
        self._context = context
        self.vision = vision
        self._head = head
        self._padding = padding
        self._shifts: dict[int, list[tuple[int, int]]] = {}
        self._lengths: dict[int, int] = {}
        self._on_cpu = not on_gpu
        self._mixes_sequences = mixes_sequences

    def forward(self, batch: Sequence[BatchEntry]) -> list[Rows]:
        *earlier, last = self._split_into_passes(batch)
        logits: list[Rows] = []
        try:
            for part in earlier:  # Each pass overwrites the logits of the one before.
                logits += _copied(self._decode(part))
            return [*logits, *self._decode(last)]
        except CacheFullError:
            raise CacheFullError(logits) from None

    def _decode(self, batch: Sequence[BatchEntry]) -> Sequence[Rows]:
        lora, media = batch[0].request.lora, batch[0].media
        self._shifts |= {entry.slot: entry.request.prompt.shifts for entry in batch}
        self._context.use_lora(lora and self._weights.lora(lora, lora.path))
        logits: Sequence[Rows] = [[]]
        if media and self.vision:
            self.vision.prefill(self._context, batch[0], media)
            if self._head:  # It does not read images, so it starts afresh after one.
                self._head.release(batch[0].slot)
        else:
            logits = self._decode_text(batch)
            if self._head:
                self._head.follow(batch, logits)
        self._lengths |= {entry.slot: entry.position + len(entry.tokens) for entry in batch}
        return logits

    def _decode_text(self, batch: Sequence[BatchEntry]) -> Sequence[Rows]:
        if self._padding and len(batch) == 1:
            padding = self._padding.length(batch[0].position, len(batch[0].tokens))
            with suppress(CacheFullError):  # The entry may fit without it.
                if padding:
                    return self._context.decode(batch, padding)
        return self._context.decode(batch)

    def _split_into_passes(self, batch: Sequence[BatchEntry]) -> list[list[BatchEntry]]:
        """Split a batch into forward passes: one for each LoRA, image or costly prefill.

        In a pass of unequal entries, each token attends over the cells of all their sequences.
        On a CPU that soon costs more than reading the weights again.
        """
        passes: list[list[BatchEntry]] = []
        cells = 0
        for entry in batch:
            cells += entry.position
            is_long = len(entry.tokens) > _SHORT_ENTRY
            is_costly = self._on_cpu and is_long and cells > _MAX_MIXED_CELLS
            has_media = entry.media or (passes and passes[-1][0].media)
            needs_own_pass = is_costly or has_media or not self._mixes_sequences
            if not passes or needs_own_pass or entry.request.lora != passes[-1][0].request.lora:
                passes.append([])
                cells = entry.position
            passes[-1].append(entry)
        return passes

    def propose(self, slot: int, tokens: list[int], limit: int) -> list[int]:
        """Draft with the model's head. It needs the hidden rows of all tokens but the last."""
        if self._head and self._lengths.get(slot) == len(tokens) - 1:
            return self._head.propose(slot, tokens[-1], limit)
        return []

    def can_resume(self, slot: int, length: int) -> bool:
        if self._weights.is_recurrent:
            return length == self._lengths[slot]
        needed = position_of(length, self._shifts[slot]) - self._weights.window + 1
        return self._context.first_position(slot) <= max(0, needed)

    def fork(self, source: int, target: int, length: int) -> None:
        weights, end = self._weights, position_of(length, self._shifts[source])
        self._shifts[target], self._lengths[target] = self._shifts[source], length
        if self._head:
            self._head.fork(source, target, end)
        context = self._context
        context.remove(target)
        if not context.is_unified:  # `share` would defer its copy, or abort the process.
            context.restore(target, context.state(source))
            return
        context.share(source, target, -1 if weights.is_recurrent else end)
        # A shared sliding-window cell is never reused, and a shared recurrent state loses its
        # rollback. So the target gets its own copy of those layers.
        if weights.window or self.config.max_rollback:
            state = context.state(source if weights.is_recurrent else target, partial=True)
            context.restore(target, state, partial=True)

    def rewind(self, slot: int, length: int) -> None:
        self._context.remove(slot, position := position_of(length, self._shifts[slot]))
        self._lengths[slot] = length
        if self._head:
            self._head.rewind(slot, position)

    def release(self, slot: int) -> None:
        self._context.remove(slot)
        if self._head:
            self._head.release(slot)

    def size_of(self, slot: int) -> int:
        is_budgeted = self.config.prefix_cache_bytes < sys.maxsize  # Measuring walks every cell.
        return self._context.state_size(slot) if is_budgeted else 0

    def save(self, slot: int) -> SavedCache:
        metadata = self._lengths[slot], self._shifts[slot]
        return SavedCache(metadata, self._context.state(slot).data)

    def restore(self, slot: int, saved: SavedCache) -> None:
        self._context.restore(slot, np.frombuffer(saved.data, np.uint8))
        self._lengths[slot], self._shifts[slot] = saved.metadata

    def prepare(self, request: Request) -> Sampler:
        if request.lora:
            self._weights.lora(request.lora, request.lora.path)
        return LlamaSampler(request)

    def close(self) -> None:
        if self.vision:
            self.vision.close()
        if self._head:
            self._head.close()
        self._context.close()
        del self._weights


def _copied(logits: Sequence[Rows]) -> list[Rows]:
    return [[copy(row) for row in rows] for rows in logits]
