"""Decides which prefixes go to the disk, and which come back from it."""

from contextlib import suppress

from ..prompt import CacheKey, Prompt
from ..request import Lora
from .disk_cache import DiskCache, Entry
from .prefix_cache import PrefixCache
from .runner import SavesCache

_WORTH_A_FILE = 64
# A file is written and read whole, so it must also gain this share of its tokens.
_LEAST_GAIN_TO_WRITE, _LEAST_GAIN_TO_READ = 1 / 8, 1 / 64


class Persistence:
    def __init__(self, disk: DiskCache, runner: SavesCache, cache: PrefixCache) -> None:
        self._disk, self._runner, self._cache = disk, runner, cache

    def restore(self, slot: int, prompt: Prompt, wanted: list[CacheKey], lora: Lora | None) -> None:
        """Fill a slot from the disk, if that holds more of `wanted` than the slot does."""
        for length, entry in self._usable(wanted, lora):
            length = prompt.unsplittable_at(length).start
            gain = length - len(self._cache.keys[slot])
            if gain < max(_WORTH_A_FILE, _LEAST_GAIN_TO_READ * len(entry.keys)):
                continue
            if saved := self._disk.read(entry, lora):
                self._cache.rewind(slot, 0)
                try:
                    self._runner.restore(slot, saved)
                except Exception:  # Out of memory, most likely. The tokens can still be prefilled.
                    self._runner.release(slot)
                    return
                self._cache.append(slot, entry.keys)
                self._cache.rewind(slot, length)
                return

    def save_next(self) -> bool:
        """Hand one idle slot to the writer, if it is free. Return whether any may be left."""
        if self._cache.unsaved and not self._disk.is_writing:
            slot, lora = self._cache.pop_unsaved()
            keys = self._cache.keys[slot]
            gain = len(keys) - max((length for length, _ in self._usable(keys, lora)), default=0)
            if gain >= max(_WORTH_A_FILE, _LEAST_GAIN_TO_WRITE * len(keys)):
                with suppress(Exception):  # As above.
                    self._disk.write(keys, lora, self._runner.save(slot))
        return bool(self._cache.unsaved)

    def close(self) -> None:
        while self.save_next():
            self._disk.wait()
        self._disk.close()

    def _usable(self, wanted: list[CacheKey], lora: Lora | None) -> list[tuple[int, Entry]]:
        """Longest overlap first."""
        found = [(self._cache.reusable(e.keys, wanted), e) for e in self._disk.entries(lora)]
        return sorted(found, key=lambda pair: (-pair[0], len(pair[1].keys)))
