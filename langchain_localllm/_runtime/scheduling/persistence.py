"""Decides which cached prefixes are saved to disk, and which are restored from it."""

from contextlib import suppress

from ..prompt import CacheKey, Prompt
from ..request import Lora
from .disk_cache import MIN_TOKENS_GAINED, DiskCache, Entry
from .prefix_cache import PrefixCache
from .runner import CacheFullError, SavedCache, SavesCache

# A file is written and read whole, so the tokens gained must also be this share of its length.
_MIN_SHARE_TO_WRITE, _MIN_SHARE_TO_READ = 1 / 8, 1 / 64


class Persistence:
    def __init__(self, disk: DiskCache, runner: SavesCache, cache: PrefixCache) -> None:
        self._disk, self._runner, self._cache = disk, runner, cache

    def restore(self, slot: int, prompt: Prompt, wanted: list[CacheKey], lora: Lora | None) -> None:
        """Load a saved cache into `slot`, if it holds enough more of the tokens in `wanted`."""
        for length, entry in self._matches(wanted, lora):
            length = prompt.unsplittable_at(length).start
            gain = length - len(self._cache.keys[slot])
            if gain < max(MIN_TOKENS_GAINED, _MIN_SHARE_TO_READ * len(entry.keys)):
                continue
            if saved := self._disk.read(entry):
                self._cache.rewind(slot, 0)
                if self._load(slot, saved):
                    self._cache.append(slot, entry.keys)
                    self._cache.rewind(slot, length)
                return

    def save_next(self) -> bool:
        """Queue one idle slot for saving unless a write is under way. Return whether any remain."""
        if self._cache.unsaved and not self._disk.is_writing:
            slot, lora = self._cache.pop_unsaved()
            keys = self._cache.keys[slot]
            gain = len(keys) - max((length for length, _ in self._matches(keys, lora)), default=0)
            if gain >= max(MIN_TOKENS_GAINED, _MIN_SHARE_TO_WRITE * len(keys)):
                with suppress(Exception):  # Out of memory, most likely. Saving is optional.
                    self._disk.write(keys, lora, self._runner.save(slot))
        return bool(self._cache.unsaved)

    def close(self) -> None:
        while self.save_next():
            self._disk.wait()
        self._disk.close()

    def _load(self, slot: int, saved: SavedCache) -> bool:
        """Fill an empty slot, evicting idle ones as a prefill would. Return whether that worked."""
        while True:
            try:
                self._runner.restore(slot, saved)
            except Exception as error:  # Out of memory, most likely. A prefill can still be tried.
                self._runner.release(slot)
                if not (isinstance(error, CacheFullError) and self._cache.evict()):
                    return False
            else:
                return True

    def _matches(self, wanted: list[CacheKey], lora: Lora | None) -> list[tuple[int, Entry]]:
        """Return how many tokens of `wanted` each disk entry supplies, the most first."""
        found = [
            (self._cache.reusable(e.keys, wanted), e) for e in self._disk.entries(wanted, lora)
        ]
        return sorted(found, key=lambda pair: (-pair[0], len(pair[1].keys)))
