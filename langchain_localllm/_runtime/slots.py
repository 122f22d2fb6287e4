"""The prefix cache: which tokens each of a runner's slots holds, and which slots to keep."""

from __future__ import annotations

from collections.abc import Sequence

from langchain_localllm._runtime.request import Lora
from langchain_localllm._runtime.runner import Runner

_COMPARED_AT_ONCE = 64


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the prefix that two lists share."""
    limit = min(len(a), len(b))
    at = 0
    while (end := at + _COMPARED_AT_ONCE) <= limit and a[at:end] == b[at:end]:
        at = end
    while at < limit and a[at] == b[at]:
        at += 1
    return at


class Slots:
    """A slot is free, in use by a running request, or idle: kept in case its tokens come again."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._free = list(reversed(range(runner.limits.slots)))
        self._idle_sizes: dict[int, int] = {}  # least recently used first
        self._loras: dict[int, Lora | None] = {}
        self._common: set[int] = set()  # Snapshots that several conversations go on from.
        self.tokens: dict[int, list[int]] = {}

    def overlaps(self, wanted: list[int], lora: Lora | None) -> dict[int, int]:
        """How many tokens each slot shares with `wanted`, whether or not it can give them."""
        alike = (slot for slot in self.tokens if self._loras[slot] == lora)
        return {slot: common_length(self.tokens[slot], wanted) for slot in alike}

    def acquire(self, overlaps: dict[int, int], lora: Lora | None) -> int:
        """Take a slot that holds the longest of these prefixes that a cache can give."""
        # Among equals, an idle slot that loses nothing by going on.
        order = sorted(overlaps, key=lambda slot: (-overlaps[slot], len(self.tokens[slot])))
        usable = (s for s in order if overlaps[s] and self._runner.can_resume(s, overlaps[s]))
        source = next(usable, None)
        if source is None:
            return self._new(lora)
        length = overlaps[source]
        if source in self._idle_sizes:
            is_last = not self._free and len(self._idle_sizes) == 1
            if is_last or (length == len(self.tokens[source]) and source not in self._common):
                del self._idle_sizes[source]
                self._common.discard(source)
                self.rewind(source, length)
                return source
            self._idle_sizes[source] = self._idle_sizes.pop(source)
        return self._copy(source, length)

    def rewind(self, slot: int, length: int) -> None:
        """If its cache cannot go back that far, the slot is emptied."""
        if length == len(self.tokens[slot]):
            return
        if self._runner.can_resume(slot, length):
            self._runner.rewind(slot, length)
            del self.tokens[slot][length:]
        else:
            self._runner.release(slot)
            self.tokens[slot] = []

    def snapshot(self, slot: int, *, is_common: bool) -> None:
        """Keep what a running slot holds now."""
        if self._runner.limits.idle_bytes and (self._free or self._idle_sizes):
            copy = self._copy(slot, len(self.tokens[slot]))
            if is_common:
                self._common.add(copy)
            self.keep(copy)

    def keep(self, slot: int) -> None:
        """Make a slot idle, within the budget."""
        held, lora = self.tokens[slot], self._loras[slot]
        is_known = any(self.tokens[s] == held and self._loras[s] == lora for s in self._idle_sizes)
        budget = self._runner.limits.idle_bytes
        if not held or is_known or not budget or (size := self._runner.size_of(slot)) > budget:
            self.release(slot)
            return
        self._idle_sizes[slot] = size
        while sum(self._idle_sizes.values()) > budget:
            self.evict()

    def evict(self) -> bool:
        """Free the idle slot that was used longest ago, if there is one."""
        if not self._idle_sizes:
            return False
        self.release(next(iter(self._idle_sizes)))
        return True

    def release(self, slot: int) -> None:
        self._idle_sizes.pop(slot, None)
        self._common.discard(slot)
        del self.tokens[slot], self._loras[slot]
        self._free.append(slot)
        self._runner.release(slot)

    def _new(self, lora: Lora | None) -> int:
        if not self._free:
            self.evict()
        slot = self._free.pop()
        self.tokens[slot], self._loras[slot] = [], lora
        return slot

    def _copy(self, source: int, length: int) -> int:
        slot = self._new(self._loras[source])
        try:
            self._runner.fork(source, slot, length)
        except Exception:  # Out of memory, most likely. The tokens can still be read again.
            self._runner.release(slot)
        else:
            self.tokens[slot] = self.tokens[source][:length]
        return slot
