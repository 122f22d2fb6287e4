"""The prefix cache: which tokens each of a runner's slots holds, and which slots to keep.

A recurrent or sliding-window cache cannot rewind, so it is reused from snapshots: idle copies of
a slot, taken in mid-prefill where later prompts are likely to diverge.
"""

from collections.abc import Sequence
from contextlib import suppress

from ..prompt import CacheKey, Prompt
from ..request import Lora
from .runner import ForksCache, RewindsCache, Runner

# Waiting for a shared prefix, or taking a snapshot of one, must save this many tokens.
MIN_SAVED_TOKENS = 16
# A template opens the reply within this many tokens, and may render them differently next turn.
_PROMPT_TAIL = 16
_COMPARED_AT_ONCE = 64


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Return the length of the longest common prefix of two lists."""
    limit = min(len(a), len(b))
    at = 0
    while (end := at + _COMPARED_AT_ONCE) <= limit and a[at:end] == b[at:end]:
        at = end
    while at < limit and a[at] == b[at]:
        at += 1
    return at


class PrefixCache:
    """Owns a runner's slots. Each is free, used by a running sequence, or idle: kept for reuse."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._rewinder = runner if isinstance(runner, RewindsCache) else None
        self._forker = runner if isinstance(runner, ForksCache) else None
        self._free = list(reversed(range(runner.config.slots)))
        self._idle_sizes: dict[int, int] = {}  # least recently used first
        self._loras: dict[int, Lora | None] = {}
        self._needs_snapshots = runner.config.needs_snapshots
        self._planned_snapshots: dict[int, dict[int, bool]] = {}  # slot -> length -> is shared
        self._shared: set[int] = set()  # Snapshots that several conversations continue from.
        self.keys: dict[int, list[CacheKey]] = {}
        self.unsaved: dict[int, Lora | None] = {}
        """The idle slots that have not been offered to the disk."""

    def overlaps(self, wanted: list[CacheKey], lora: Lora | None) -> dict[int, int]:
        """Return the prefix length that each slot shares with `wanted`, reusable or not."""
        alike = (slot for slot in self.keys if self._loras[slot] == lora)
        return {slot: common_length(self.keys[slot], wanted) for slot in alike}

    def acquire(self, overlaps: dict[int, int], lora: Lora | None) -> int:
        """Return a slot for a new sequence, filled with the longest reusable one of `overlaps`."""
        # On a tie prefer the shortest slot, which loses the fewest tokens if it is taken over.
        order = sorted(overlaps, key=lambda slot: (-overlaps[slot], len(self.keys[slot])))
        usable = (s for s in order if overlaps[s] and self._can_resume(s, overlaps[s]))
        source = next(usable, None)
        if source is None:
            return self._allocate(lora)
        length = overlaps[source]
        if source in self._idle_sizes:
            cannot_fork = not self._forker or (not self._free and len(self._idle_sizes) == 1)
            if cannot_fork or (length == len(self.keys[source]) and source not in self._shared):
                del self._idle_sizes[source]
                self._shared.discard(source)
                self.unsaved.pop(source, None)
                self.rewind(source, length)
                return source
            self._idle_sizes[source] = self._idle_sizes.pop(source)
        return self._copy(source, length)

    def begin_prefill(self, slot: int, prompt: Prompt, overlap: int) -> None:
        """Plan the snapshots of a new prompt that shares `overlap` tokens with an earlier one."""
        cached = len(self.keys[slot])
        for length in (overlap, prompt.preamble):
            if length - cached >= MIN_SAVED_TOKENS:
                self.expect_reuse(slot, prompt, length)
        if (tail := len(prompt) - _PROMPT_TAIL) >= max(cached, MIN_SAVED_TOKENS):
            self.expect_reuse(slot, prompt, tail, shared=False)
        self._take_due_snapshot(slot)

    def expect_reuse(self, slot: int, prompt: Prompt, length: int, *, shared: bool = True) -> None:
        """Plan a snapshot at `length` if the runner needs one. Close ones merge into the first."""
        if self._needs_snapshots:
            planned = self._planned_snapshots.setdefault(slot, {})
            length = prompt.unsplittable_at(length).stop
            near = {n: planned.pop(n) for n in [*planned] if abs(n - length) < MIN_SAVED_TOKENS}
            planned[min([length, *near])] = shared or any(near.values())

    def chunk_length(self, slot: int, limit: int) -> int:
        """How many tokens to prefill next: `limit`, or fewer if a snapshot is due before that."""
        cached, planned = len(self.keys[slot]), self._planned_snapshots.get(slot, ())
        return min([limit, *(length - cached for length in planned if length > cached)])

    def append(self, slot: int, keys: Sequence[CacheKey]) -> None:
        """Record tokens that the runner has added to a slot, and take a snapshot if one is due."""
        self.keys[slot] += keys
        self._take_due_snapshot(slot)

    def reusable(self, saved: list[CacheKey], wanted: list[CacheKey]) -> int:
        """How many tokens of `wanted` a saved cache supplies. A snapshot serves only whole."""
        length = common_length(saved, wanted)
        return 0 if self._needs_snapshots and length < len(saved) else length

    def pop_unsaved(self) -> tuple[int, Lora | None]:
        """Remove and return the unsaved slot that is most worth saving, with its LoRA."""
        # A snapshot is most useful where prompts diverge, which is early.
        pick = min if self._needs_snapshots else max
        slot = pick(self.unsaved, key=lambda slot: len(self.keys[slot]))
        return slot, self.unsaved.pop(slot)

    def rewind(self, slot: int, length: int, *, is_draft: bool = False) -> None:
        """Truncate a slot to `length` tokens, or empty it if its cache cannot rewind that far."""
        if length == len(self.keys[slot]):
            return
        rolls_back = is_draft and self._runner.config.max_rollback
        if self._rewinder and length and (rolls_back or self._can_resume(slot, length)):
            with suppress(RuntimeError):
                self._rewinder.rewind(slot, length)
                del self.keys[slot][length:]
                return
        self._runner.release(slot)
        self.keys[slot] = []

    def keep(self, slot: int) -> None:
        """Make a slot idle and evict others to fit the budget, or free it if it is of no use."""
        self._planned_snapshots.pop(slot, None)
        keys, lora = self.keys[slot], self._loras[slot]
        has_twin = any(self.keys[s] == keys and self._loras[s] == lora for s in self._idle_sizes)
        budget = self._runner.config.prefix_cache_bytes
        is_wanted = keys and budget and not has_twin
        size = budget + 1
        if is_wanted and self._rewinder:
            with suppress(Exception):  # `size_of` may copy the cache and run out of memory.
                size = self._rewinder.size_of(slot)
        if size > budget:
            self.release(slot)
            return
        self._idle_sizes[slot], self.unsaved[slot] = size, lora
        while sum(self._idle_sizes.values()) > budget:
            self.evict()

    def evict(self) -> bool:
        """Free the least recently used idle slot. Return False if there is none."""
        if not self._idle_sizes:
            return False
        self.release(next(iter(self._idle_sizes)))
        return True

    def release(self, slot: int) -> None:
        self._planned_snapshots.pop(slot, None)
        self._idle_sizes.pop(slot, None)
        self.unsaved.pop(slot, None)
        self._shared.discard(slot)
        del self.keys[slot], self._loras[slot]
        self._free.append(slot)
        self._runner.release(slot)

    def _take_due_snapshot(self, slot: int) -> None:
        shared = self._planned_snapshots.get(slot, {}).pop(len(self.keys[slot]), None)
        has_room = self._runner.config.prefix_cache_bytes and (self._free or self._idle_sizes)
        if shared is not None and has_room:
            copy = self._copy(slot, len(self.keys[slot]))
            if shared:
                self._shared.add(copy)
            self.keep(copy)

    def _can_resume(self, slot: int, length: int) -> bool:
        return self._rewinder is not None and self._rewinder.can_resume(slot, length)

    def _allocate(self, lora: Lora | None) -> int:
        if not self._free:
            self.evict()
        slot = self._free.pop()
        self.keys[slot], self._loras[slot] = [], lora
        return slot

    def _copy(self, source: int, length: int) -> int:
        slot = self._allocate(self._loras[source])
        try:
            if self._forker:
                self._forker.fork(source, slot, length)
                self.keys[slot] = self.keys[source][:length]
        except Exception:  # Out of memory, most likely. The tokens can still be prefilled.
            self._runner.release(slot)
        return slot
