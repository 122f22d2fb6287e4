"""transformers as a Runner. Sequences that are writing stay stacked from step to step."""

from __future__ import annotations

import gc
from collections.abc import Sequence

import torch

from langchain_localllm._backends.transformers import caches, placement
from langchain_localllm._backends.transformers.caches import Cache
from langchain_localllm._backends.transformers.sampler import TorchSampler
from langchain_localllm._backends.transformers.weights import Weights
from langchain_localllm._runtime.request import Lora, Request
from langchain_localllm._runtime.runner import CacheFullError, Feed, Limits, Rows, Runner
from langchain_localllm._runtime.sampler import Sampler


class TransformersRunner(Runner):
    def __init__(self, weights: Weights, limits: Limits, running_bytes: int) -> None:
        self.limits = limits
        self._weights = weights
        self._running_bytes = running_bytes
        self._lengths: dict[int, int] = {}
        # A slot's cache is either by itself or a row of the stack.
        self._alone: dict[int, Cache] = {}
        self._rows: dict[int, int] = {}
        self._stack: Cache | None = None
        self._stack_height = 0
        self._has_stacked = False
        empty = weights.new_cache()
        self._can_stack = caches.can_stack(empty)
        self._needs_mask = caches.has_attention(empty) or not empty.layers

    def forward(self, feeds: Sequence[Feed]) -> list[Rows]:
        together = [f for f in feeds if len(f.tokens) == 1 and f.position and self._can_stack]
        together = [f for f in together if f.request.lora == together[0].request.lora]
        if len(together) < 2:
            together = []
        self._check_memory(feeds)
        logits = dict(self._run_stacked(together)) if together else {}
        for feed in feeds:
            if feed.slot not in logits:
                logits[feed.slot] = self._run_alone(feed)
            self._lengths[feed.slot] = feed.position + len(feed.tokens)
        return [list(logits[feed.slot])[: feed.rows] for feed in feeds]

    def can_resume(self, slot: int, length: int) -> bool:
        cache, held = self._stack if slot in self._rows else self._alone[slot], self._lengths[slot]
        return length == held or caches.can_rewind(cache, held)

    def fork(self, source: int, target: int, length: int) -> None:
        self._alone[target] = caches.prefix(self._cache_of(source), length)
        self._lengths[target] = length

    def rewind(self, slot: int, length: int) -> None:
        caches.rewind(self._unstacked(slot), length)
        self._lengths[slot] = length

    def release(self, slot: int) -> None:
        self._lengths.pop(slot, None)
        self._alone.pop(slot, None)
        self._leave_stack(slot)

    def size_of(self, slot: int) -> int:
        # Asked of a slot that falls idle, which must not hold on to the whole stack.
        return caches.size_of(self._unstacked(slot))

    def load_lora(self, lora: Lora) -> None:
        self._weights.load_lora(lora)

    def sampler(self, request: Request) -> Sampler:
        return TorchSampler(request)

    def rest(self) -> None:
        """Stacks of ever-changing sizes leave the heap as large as the busiest moment made it."""
        if self._has_stacked:
            self._has_stacked = False
            placement.return_freed_heap()

    def close(self) -> None:
        for slot in list(self._lengths):
            self.release(slot)
        del self._weights
        gc.collect()
        placement.return_cached_memory()

    def _check_memory(self, feeds: Sequence[Feed]) -> None:
        """Padded, every row costs what the longest does. One request alone is always tried."""
        longest = max(feeds, key=lambda feed: feed.position)
        if len(feeds) == 1 or not longest.position:
            return
        if longest.slot in self._rows:
            row_bytes = caches.size_of(self._stack) // self._stack_height
        else:
            row_bytes = caches.size_of(self._alone[longest.slot])
        if row_bytes * len(feeds) > self._running_bytes:
            raise CacheFullError

    def _run_alone(self, feed: Feed) -> torch.Tensor:
        if not feed.position:
            self._alone[feed.slot] = self._weights.new_cache()
        device = self._weights.device
        ids = torch.tensor([feed.tokens], device=device)
        positions = torch.arange(feed.position, feed.position + len(feed.tokens), device=device)
        cache = self._unstacked(feed.slot)
        size = len(feed.tokens) if self._weights.resumes_in_chunks or not feed.position else 1
        for part, places in zip(ids.split(size, 1), positions[None].split(size, 1), strict=True):
            logits = self._weights.forward(
                part, places, None, cache, max(1, feed.rows), feed.request.lora
            )
        return logits[0]

    def _run_stacked(self, feeds: Sequence[Feed]) -> list[tuple[int, torch.Tensor]]:
        slots = [feed.slot for feed in feeds]
        if slots != list(self._rows) or len(slots) != self._stack_height:
            self._restack(slots)
        device = self._weights.device
        ids = torch.tensor([feed.tokens for feed in feeds], device=device)
        positions = torch.tensor([[feed.position] for feed in feeds], device=device)
        width = max(feed.position for feed in feeds)
        mask = (torch.arange(width + 1, device=device) >= width - positions).long()
        logits = self._weights.forward(
            ids,
            positions,
            mask if self._needs_mask else None,
            self._stack,
            1,
            feeds[0].request.lora,
        )
        return list(zip(slots, logits, strict=True))

    def _restack(self, slots: list[int]) -> None:
        for slot in list(self._rows):
            self._unstacked(slot)
        lengths = [self._lengths[slot] for slot in slots]
        self._stack = caches.stack([self._alone.pop(slot) for slot in slots], lengths)
        self._rows = {slot: row for row, slot in enumerate(slots)}
        self._stack_height = len(slots)
        self._has_stacked = True

    def _cache_of(self, slot: int) -> Cache:
        if slot in self._rows:
            return caches.take_row(self._stack, self._rows[slot], self._lengths[slot])
        return self._alone[slot]

    def _unstacked(self, slot: int) -> Cache:
        self._alone[slot] = self._cache_of(slot)
        self._leave_stack(slot)
        return self._alone[slot]

    def _leave_stack(self, slot: int) -> None:
        self._rows.pop(slot, None)
        if not self._rows:
            self._stack = None
