"""MLX as a Runner. Sequences that are decoding stay stacked from step to step."""

import gc
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.request import Lora, Request
from langchain_localllm._runtime.sampling.sampler import Sampler
from langchain_localllm._runtime.scheduling.runner import (
    BatchEntry,
    CacheFullError,
    ForksCache,
    Rows,
    Runner,
    SavedCache,
    SavesCache,
    SchedulerConfig,
)

from . import caches
from .caches import Cache, Stack
from .library import mx
from .weights import Weights

# A pass computes logits for all of its tokens or none. Beyond this many unwanted rows, a second
# pass is cheaper.
_MAX_UNWANTED_ROWS = 32
# MLX keeps freed buffers for reuse, and those of a growing cache never fit again.
_PASSES_BETWEEN_CLEARS = 256


class MlxRunner(Runner, ForksCache, SavesCache):
    def __init__(self, weights: Weights, config: SchedulerConfig, cache_bytes: int) -> None:
        """`cache_bytes` is the most that the caches of all slots may take together."""
        self.config = config
        self._weights, self._layout, self._cache_bytes = weights, weights.layout, cache_bytes
        self._lengths: dict[int, int] = {}
        # A slot's cache is either in `_alone`, or is a row of its LoRA's stack.
        self._alone: dict[int, Cache] = {}
        self._stacks: defaultdict[Lora | None, Stack] = defaultdict(Stack)
        self._passes = 0

    def prepare(self, request: Request) -> Sampler:
        # MLX does not check an index, and would read past the end of the embeddings.
        if (highest := max(request.prompt.tokens, default=0)) >= self._weights.vocabulary_size:
            raise ModelInvalidRequestError(
                f"The prompt holds token {highest}, which the tokenizer has and the model lacks. "
                "Take it out of the prompt."
            )
        self._weights.model_for(request.lora)
        return Sampler(request)

    def forward(self, batch: Sequence[BatchEntry]) -> list[Rows]:
        groups = self._stackable(batch)
        self._check_memory(batch, groups)
        logits: dict[int, Any] = {}
        for group in groups:
            logits |= self._run_stacked(group)
        for entry in batch:
            if entry.slot not in logits:
                logits[entry.slot] = self._run_alone(entry)
            self._lengths[entry.slot] = entry.position + len(entry.tokens)
        self._passes += 1
        has_prefill = any(len(entry.tokens) > _MAX_UNWANTED_ROWS for entry in batch)
        if has_prefill or not self._passes % _PASSES_BETWEEN_CLEARS:
            mx.clear_cache()
        return [logits[entry.slot][: entry.rows] for entry in batch]

    def can_resume(self, slot: int, length: int) -> bool:
        held = self._lengths[slot]
        return length == held or held < self._layout.rewinds_below

    def rewind(self, slot: int, length: int) -> None:
        caches.truncate(self._unstack(slot), self._lengths[slot] - length)
        self._lengths[slot] = length

    def fork(self, source: int, target: int, length: int) -> None:
        cache = self._copy_of(source)
        caches.truncate(cache, self._lengths[source] - length)
        self._alone[target], self._lengths[target] = caches.compact(cache), length

    def size_of(self, slot: int) -> int:
        # This is called when a slot falls idle, so it leaves its stack and its spare capacity.
        size = caches.size_of(caches.compact(self._unstack(slot)))
        mx.clear_cache()
        return size

    def save(self, slot: int) -> SavedCache:
        return SavedCache(self._lengths[slot], caches.to_bytes(self._copy_of(slot)))

    def restore(self, slot: int, saved: SavedCache) -> None:
        self._alone[slot], self._lengths[slot] = caches.from_bytes(saved.data), saved.metadata

    def release(self, slot: int) -> None:
        self._lengths.pop(slot, None)
        self._alone.pop(slot, None)
        if stack := self._stack_of(slot):
            stack.vacate(slot)
        mx.clear_cache()

    def close(self) -> None:
        self._alone.clear()
        self._stacks.clear()
        del self._weights
        gc.collect()
        mx.clear_cache()
        mx.clear_streams()  # This thread's GPU stream would outlive it.

    def _stackable(self, batch: Sequence[BatchEntry]) -> list[list[BatchEntry]]:
        """Return the groups of entries that share a pass: single tokens under one LoRA."""
        groups = defaultdict(list)
        for entry in batch:
            if entry.position and len(entry.tokens) == 1 and self._weights.can_stack:
                groups[entry.request.lora].append(entry)
        return [group for group in groups.values() if len(group) > 1]

    def _check_memory(self, batch: Sequence[BatchEntry], groups: list[list[BatchEntry]]) -> None:
        """Raise if the caches would outgrow their budget. MLX itself would swap, or abort."""
        lengths = self._lengths | {e.slot: e.position + len(e.tokens) for e in batch}
        for group in groups:  # A stack's rows are padded to the longest.
            slots = [entry.slot for entry in group]
            lengths |= dict.fromkeys(slots, max(lengths[slot] for slot in slots))
        if sum(map(self._layout.bytes_for, lengths.values())) > self._cache_bytes:
            raise CacheFullError

    def _run_alone(self, entry: BatchEntry) -> Any:
        if entry.slot not in self._lengths:
            self._alone[entry.slot] = self._weights.new_cache()
        cache, tokens, lora = self._unstack(entry.slot), entry.tokens, entry.request.lora
        if not entry.rows or len(tokens) - entry.rows > _MAX_UNWANTED_ROWS:
            unwanted = len(tokens) - entry.rows
            self._weights.run([tokens[:unwanted]], cache, 0, lora)
            tokens = tokens[unwanted:]
        return self._weights.run([tokens], cache, entry.rows, lora)[0] if tokens else np.empty(0)

    def _run_stacked(self, group: list[BatchEntry]) -> dict[int, Any]:
        lora, tokens = group[0].request.lora, {entry.slot: entry.tokens for entry in group}
        stack = self._stacks[lora]
        for slot in [slot for slot in stack.slots if slot is not None and slot not in tokens]:
            self._unstack(slot)
        stack.drop_vacant_rows()
        if joining := [slot for slot in tokens if slot not in stack.slots]:
            stack.add({slot: self._alone.pop(slot) for slot in joining})
        slots = [slot for slot in stack.slots if slot is not None]
        logits = self._weights.run([tokens[slot] for slot in slots], stack.cache, 1, lora)
        return dict(zip(slots, logits, strict=True))

    def _stack_of(self, slot: int) -> Stack | None:
        return next((stack for stack in self._stacks.values() if slot in stack.slots), None)

    def _copy_of(self, slot: int) -> Cache:
        stack = self._stack_of(slot)
        return stack.copy_of(slot) if stack else caches.copy(self._alone[slot])

    def _unstack(self, slot: int) -> Cache:
        if stack := self._stack_of(slot):
            self._alone[slot] = caches.compact(stack.copy_of(slot))
            stack.vacate(slot)
        return self._alone[slot]
