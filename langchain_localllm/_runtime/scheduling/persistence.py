"""Decides which prefixes go to the disk, and which come back from it."""

from contextlib import suppress

from ..prompt import CacheKey, Prompt
from ..request import Lora
from .disk_cache import DiskCache, Entry
from .prefix_cache import PrefixCache, common_length
from .runner import SavesCache

_WORTH_A_FILE = 64
# A file is written and read whole, so it must also gain this share of its tokens.
_LEAST_GAIN_TO_WRITE, _LEAST_GAIN_TO_READ = 1 / 8, 1 / 64


class Persistence:
    def __init__(
        self, disk: DiskCache, runner: SavesCache, cache: PrefixCache, *, rewinds: bool
    ) -> None:
        self._disk, self._runner, self._cache, self._rewinds = disk, runner, cache, rewinds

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
                self._cache.keys[slot] = list(entry.keys)
                self._cache.rewind(slot, length)
                return

    def save_next(self) -> bool:
        """Hand one idle slot to the writer, if it is free. Return whether any may be left."""
        unsaved = self._cache.unsaved
        if unsaved and not self._disk.is_writing:
            # A cache that cannot go back is of most use where prompts part, which is early.
            pick = max if self._rewinds else min
            slot = pick(unsaved, key=lambda slot: len(self._cache.keys[slot]))
            keys, lora = self._cache.keys[slot], unsaved.pop(slot)
            gain = len(keys) - max((length for length, _ in self._usable(keys, lora)), default=0)
            if gain >= max(_WORTH_A_FILE, _LEAST_GAIN_TO_WRITE * len(keys)):
                with suppress(Exception):  # As above.
                    self._disk.write(keys, lora, self._runner.save(slot))
        return bool(unsaved)

    def close(self) -> None:
        while self.save_next():
            self._disk.wait()
        self._disk.close()

    def _usable(self, wanted: list[CacheKey], lora: Lora | None) -> list[tuple[int, Entry]]:
        """Longest overlap first."""
        found = [(common_length(entry.keys, wanted), entry) for entry in self._disk.entries(lora)]
        usable = (pair for pair in found if self._rewinds or pair[0] == len(pair[1].keys))
        return sorted(usable, key=lambda pair: (-pair[0], len(pair[1].keys)))
