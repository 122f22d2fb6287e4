"""The prefix cache: which tokens each of a runner's slots holds, and which slots to keep."""

from __future__ import annotations

from collections.abc import Sequence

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
        self.tokens: dict[int, list[int]] = {}

    def acquire(self, wanted: list[int]) -> int:
        """Take a slot that already holds as much of `wanted` as any cache can give."""
        shared = {slot: common_length(held, wanted) for slot, held in self.tokens.items()}
        sources = sorted(filter(shared.__getitem__, shared), key=shared.__getitem__, reverse=True)
        best = sources[0] if sources else None
        if best is not None and best in self._idle_sizes:
            if self._take_over(best, shared[best]):
                return best
            self._idle_sizes[best] = self._idle_sizes.pop(best)
        if not self._free:
            self.evict()
        slot = self._free.pop()
        self.tokens[slot] = []
        for source in sources:
            if source != slot and source in self.tokens:
                reused = self._runner.fork(source, slot, shared[source])
                self.tokens[slot] = wanted[:reused]
                if reused:
                    break
        return slot

    def _take_over(self, idle: int, length: int) -> bool:
        """Go on in an idle slot itself, if that loses nothing or it would be evicted anyway."""
        is_last = not self._free and len(self._idle_sizes) == 1
        if length < len(self.tokens[idle]) and not (is_last and self._runner.rewind(idle, length)):
            return False
        del self._idle_sizes[idle], self.tokens[idle][length:]
        return True

    def keep(self, slot: int) -> None:
        """Make a slot idle, within the budget."""
        held = self.tokens[slot]
        size = self._runner.size_of(slot) if held else 0
        budget = self._runner.limits.idle_bytes
        if not held or size > budget or any(self.tokens[s] == held for s in self._idle_sizes):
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
        del self.tokens[slot]
        self._free.append(slot)
        self._runner.release(slot)
