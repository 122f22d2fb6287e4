"""transformers as a Runner. Sequences that are decoding stay stacked from step to step."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch

from langchain_localllm._runtime.request import Request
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

from . import caches, generation_config, placement
from .caches import Cache
from .sampler import TorchSampler, to_host
from .weights import Weights

_MAX_STACKED_TOKENS = 32
# Reading the weights once more takes about as long as this many further tokens in a pass.
_TOKENS_PER_PASS = 16


class TransformersRunner(Runner, ForksCache, SavesCache):
    def __init__(self, weights: Weights, config: SchedulerConfig, running_bytes: int) -> None:
        self.config = config
        self._weights = weights
        self._running_bytes = running_bytes
        self._tokens: dict[int, list[int]] = {}
        # A slot's cache is either in `_alone`, or is a row of `_stack`, the batched cache.
        self._alone: dict[int, Cache] = {}
        self._rows: dict[int, int] = {}
        self._stack: Cache | None = None
        self._stack_height = 0
        self._long_rope: set[int] = set()  # The slots computed with LongRoPE's long factors.
        self._past: dict[int, list[Any]] = {}  # What the last step's drafts pushed out of windows.
        empty = weights.new_cache()
        self._can_stack = weights.can_stack
        self._rewinds = caches.always_rewinds(empty)
        self._needs_mask = caches.has_attention(empty) or not empty.layers

    def forward(self, batch: Sequence[BatchEntry]) -> list[Rows]:
        self._check_memory(batch)
        self._past.clear()
        logits = {e.slot: self._recompute(e) for e in batch if self._crosses_rope_switch(e)}
        # First the decodes, with any short prefills that fit them. Then the other short prefills.
        while len(together := self._stackable([e for e in batch if e.slot not in logits])) > 1:
            logits |= self._run_stacked(self._equalize_lengths(together))
        for entry in batch:
            if entry.slot not in logits:
                run = self._run_draft if entry.rows > 1 else self._run_alone
                logits[entry.slot] = run(entry)
        return to_host([logits[entry.slot][: entry.rows] for entry in batch])

    def can_resume(self, slot: int, length: int) -> bool:
        cache = self._stack if slot in self._rows else self._alone[slot]
        cached = len(self._tokens[slot])
        return length == cached or caches.can_rewind(cache, cached)

    def fork(self, source: int, target: int, length: int) -> None:
        tokens = self._tokens[source]
        # A view of a short prefix would keep the whole cache alive, and copying it is cheap.
        keeps_most = 4 * length > 3 * len(tokens)
        take = caches.share_prefix if self._rewinds and keeps_most else caches.copy_prefix
        self._alone[target] = take(self._cache_of(source), length)
        self._tokens[target] = tokens[:length]
        self._long_rope |= {target} if source in self._long_rope else set()

    def rewind(self, slot: int, length: int) -> None:
        if past := self._past.pop(slot, None):
            caches.roll_back(self._unstack(slot), past, length)
        else:
            caches.rewind(self._unstack(slot), length)
        del self._tokens[slot][length:]

    def release(self, slot: int) -> None:
        self._tokens.pop(slot, None)
        self._alone.pop(slot, None)
        self._past.pop(slot, None)
        self._long_rope.discard(slot)
        self._leave_stack(slot)

    def size_of(self, slot: int) -> int:
        # This is called when a slot falls idle. Unstack it, or it would keep the whole stack alive.
        return caches.size_of(self._unstack(slot))

    def save(self, slot: int) -> SavedCache:
        tensors = caches.named_tensors(self._cache_of(slot))
        data = safetensors.torch.save({name: t.contiguous() for name, t in tensors.items()})
        return SavedCache([list(self._tokens[slot]), slot in self._long_rope], data)

    def restore(self, slot: int, saved: SavedCache) -> None:
        (tokens, is_long), tensors = saved.metadata, safetensors.torch.load(saved.data)
        self._alone[slot] = caches.with_tensors(self._weights.used_cache(), tensors, len(tokens))
        self._tokens[slot] = tokens
        self._long_rope |= {slot} if is_long else set()

    def prepare(self, request: Request) -> Sampler:
        if request.lora:
            self._weights.load_lora(request.lora)
        weights, prompt_length = self._weights, len(request.prompt) - request.given_reply
        ends = sorted(weights.vocabulary.end_ids)
        hooks = generation_config.processors(weights.model.generation_config, prompt_length, ends)
        return TorchSampler(request, weights.device, hooks)

    def close(self) -> None:
        for slot in list(self._tokens):
            self.release(slot)
        del self._weights
        gc.collect()
        placement.return_cached_memory()

    def _check_memory(self, batch: Sequence[BatchEntry]) -> None:
        """Refuse a batch of several whose caches, padded to the longest, would not fit."""
        longest = max(batch, key=lambda entry: entry.position)
        if len(batch) == 1 or not longest.position:
            return
        cache = self._stack if longest.slot in self._rows else self._alone[longest.slot]
        if caches.size_of_row(cache) * len(batch) > self._running_bytes:
            raise CacheFullError

    def _batch_key(self, entry: BatchEntry) -> object:
        """Return a key that is equal for entries that can share a forward pass."""
        end = entry.position + len(entry.tokens)
        exact_span = (entry.position, end) if end >= self._weights.traits.padding_limit else None
        return entry.request.lora, entry.slot in self._long_rope, exact_span

    def _needs_long_rope(self, entry: BatchEntry) -> bool:
        length = max(len(entry.request.prompt), entry.position + len(entry.tokens))
        return length > self._weights.traits.rope_switch

    def _crosses_rope_switch(self, entry: BatchEntry) -> bool:
        return self._needs_long_rope(entry) != (entry.slot in self._long_rope)

    def _recompute(self, entry: BatchEntry) -> torch.Tensor:
        """Prefill a sequence again with LongRoPE's other factors, which apply to all its tokens."""
        tokens = [*self._tokens.get(entry.slot, ()), *entry.tokens]
        self._long_rope ^= {entry.slot}
        start = 0
        while start < len(tokens):
            end = start + self.config.prefill_tokens
            # The last pass must hold every row that is wanted.
            end = entry.request.prompt.chunk_end(
                start, len(tokens) if end + entry.rows > len(tokens) else end
            )
            logits = self._run_alone(replace(entry, position=start, tokens=tokens[start:end]))
            start = end
        return logits

    def _stackable(self, batch: Sequence[BatchEntry]) -> list[BatchEntry]:
        """Pick the entries to batch: decodes, and short prefills if that saves time."""
        begun = [e for e in batch if e.position and e.rows <= 1 and self._can_stack and not e.media]
        short = [e for e in begun if len(e.tokens) <= _MAX_STACKED_TOKENS]
        short = [e for e in short if self._batch_key(e) == self._batch_key(short[0])]
        single = [e for e in short if len(e.tokens) == 1]
        width = max((len(e.tokens) for e in short), default=0)
        if not self._rewinds or any(_text_tokens_before(e) + len(e.tokens) <= width for e in short):
            return single
        passes_saved = len(short) - max(1, len(single))
        repeated = sum(width - len(e.tokens) for e in short)
        return short if repeated <= passes_saved * _TOKENS_PER_PASS else single

    def _equalize_lengths(self, batch: Sequence[BatchEntry]) -> list[BatchEntry]:
        """Lengthen short entries by recomputing cached tokens, since padding would leave holes."""
        width, equalized = max(len(entry.tokens) for entry in batch), []
        for entry in batch:
            if (start := entry.position + len(entry.tokens) - width) == entry.position:
                equalized.append(entry)
                continue
            tokens = [*self._tokens[entry.slot][start:], *entry.tokens]
            self.rewind(entry.slot, start)
            equalized.append(replace(entry, position=start, tokens=tokens))
        return equalized

    def _run_draft(self, entry: BatchEntry) -> torch.Tensor:
        with caches.recording_past(self._cache_to_extend(entry)) as self._past[entry.slot]:
            return self._extend(entry)

    def _run_alone(self, entry: BatchEntry) -> torch.Tensor:
        self._cache_to_extend(entry)
        return self._extend(entry)

    def _cache_to_extend(self, entry: BatchEntry) -> Cache:
        if not entry.position:
            self._leave_stack(entry.slot)
            self._alone[entry.slot], self._tokens[entry.slot] = self._weights.new_cache(), []
        return self._unstack(entry.slot)

    def _extend(self, entry: BatchEntry) -> torch.Tensor:
        """Run an entry's tokens on its slot's unstacked cache, and return the last logits."""
        device = self._weights.device
        ids = torch.tensor([entry.tokens], device=device)
        positions = torch.arange(len(entry.tokens), device=device) + entry.rope_position
        image_inputs = None
        if (vision := self._weights.vision) and (media := entry.media):
            image_inputs = vision.inputs(media, entry.position, entry.rope_position)
        cache, rows = self._alone[entry.slot], max(1, entry.rows)
        lora, is_long = entry.request.lora, entry.slot in self._long_rope
        size = len(entry.tokens) if self._weights.resumes_in_chunks or not entry.position else 1
        for part, places in zip(ids.split(size, 1), positions[None].split(size, 1), strict=True):
            logits = self._weights.forward(
                part, places, None, cache, rows, lora, is_long, image_inputs
            )
        self._tokens[entry.slot] += entry.tokens
        return logits[0]

    def _run_stacked(self, batch: Sequence[BatchEntry]) -> list[tuple[int, torch.Tensor]]:
        self._arrange([entry.slot for entry in batch])
        batch = sorted(batch, key=lambda entry: self._rows[entry.slot])
        device = self._weights.device
        ids = torch.tensor([entry.tokens for entry in batch], device=device)
        starts = torch.tensor([[entry.position] for entry in batch], device=device)
        cached, new = max(entry.position for entry in batch), ids.shape[1]
        mask = (torch.arange(cached + new, device=device) >= cached - starts).long()
        ranges = [range(entry.rope_position, entry.rope_position + new) for entry in batch]
        positions = torch.tensor(ranges, device=device)
        lora, is_long = batch[0].request.lora, batch[0].slot in self._long_rope
        logits = self._weights.forward(
            ids, positions, mask if self._needs_mask else None, self._stack, 1, lora, is_long
        )
        for entry in batch:
            self._tokens[entry.slot] += entry.tokens
        return [(entry.slot, rows) for entry, rows in zip(batch, logits, strict=True)]

    def _arrange(self, slots: list[int]) -> None:
        """Make the stack hold these slots and no others."""
        if not self._rows.keys() >= set(slots):
            self._restack(slots)
        elif len(slots) < self._stack_height:
            self._shrink(slots)

    def _shrink(self, slots: list[int]) -> None:
        """Drop the other slots' rows and fill the gaps with the last rows, to avoid a full copy."""
        for slot in self._rows.keys() - set(slots):
            self._unstack(slot)
        kept, height = {row: slot for slot, row in self._rows.items()}, len(slots)
        last = [row for row in kept if row >= height]
        rows = [place if place in kept else last.pop() for place in range(height)]
        length = max(len(self._tokens[slot]) for slot in slots)
        self._stack = caches.shrink(self._stack, rows, length)
        self._rows = {kept[row]: place for place, row in enumerate(rows)}
        self._stack_height = height

    def _restack(self, slots: list[int]) -> None:
        for slot in list(self._rows):
            self._unstack(slot)
        lengths = [len(self._tokens[slot]) for slot in slots]
        self._stack = caches.stack([self._alone.pop(slot) for slot in slots], lengths)
        self._rows = {slot: row for row, slot in enumerate(slots)}
        self._stack_height = len(slots)

    def _cache_of(self, slot: int) -> Cache:
        if slot in self._rows:
            return caches.take_row(self._stack, self._rows[slot], len(self._tokens[slot]))
        return self._alone[slot]

    def _unstack(self, slot: int) -> Cache:
        self._alone[slot] = self._cache_of(slot)
        self._leave_stack(slot)
        return self._alone[slot]

    def _leave_stack(self, slot: int) -> None:
        self._rows.pop(slot, None)
        if not self._rows:
            self._stack = None


def _text_tokens_before(entry: BatchEntry) -> int:
    """Count the cached tokens after the last image, which are the ones that can be recomputed."""
    ends = (span.stop for span in entry.request.prompt.media if span.stop <= entry.position)
    return entry.position - max(ends, default=0)
