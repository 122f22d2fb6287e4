"""Operations on mlx-lm's caches. A cache is a list with an entry for each layer."""

import sys
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from .library import cache as kinds
from .library import mx

Cache = list[Any]


def _leaves(cache: Cache) -> Iterator[Any]:
    for layer in cache:
        yield from _leaves(layer.caches) if type(layer) is kinds.CacheList else [layer]


@dataclass(frozen=True)
class Layout:
    """What a model's caches can do, and how they grow."""

    rewinds_below: int
    """A cache with fewer tokens than this still has them all, and can rewind to any of them."""
    drops_drafts: bool
    """Whether the tokens of the last pass can be taken back, however long the cache is."""
    can_save: bool
    growth: tuple[tuple[int, int], ...]
    """For each layer: the bytes of a token, and the most tokens that it keeps."""

    @classmethod
    def of(cls, used: Cache) -> "Layout":
        """Read the layout from a cache that has held a token."""
        leaves = list(_leaves(used))
        # `is_trimmable` is not to be trusted: a chunked cache says yes after it has dropped tokens.
        limits = [_tokens_kept(leaf) for leaf in leaves]
        return cls(
            rewinds_below=min(limits),
            drops_drafts=all(type(x) in (kinds.KVCache, kinds.RotatingKVCache) for x in leaves),
            can_save=all(type(leaf).__module__ == kinds.__name__ for leaf in leaves),
            growth=tuple(map(_growth, leaves)),
        )

    @property
    def always_rewinds(self) -> bool:
        return self.rewinds_below == sys.maxsize

    def bytes_for(self, tokens: int) -> int:
        return sum(size * min(tokens, most) for size, most in self.growth)


def _tokens_kept(leaf: Any) -> int:
    if type(leaf) is kinds.KVCache:
        return sys.maxsize
    if type(leaf) is kinds.RotatingKVCache:
        return int(leaf.max_size)
    return int(leaf.chunk_size) if type(leaf) is kinds.ChunkedKVCache else 0


def _growth(leaf: Any) -> tuple[int, int]:
    if (keys := getattr(leaf, "keys", None)) is None:
        return leaf.nbytes, 1
    return leaf.nbytes // keys.shape[2], _tokens_kept(leaf) or sys.maxsize


def evaluate(cache: Cache) -> None:
    mx.eval([layer.state for layer in cache])


def size_of(cache: Cache) -> int:
    return sum(layer.nbytes for layer in cache)


def copy(cache: Cache) -> Cache:
    """Return an independent cache. Its arrays are copied only when either side writes."""
    return deepcopy(cache)


def truncate(cache: Cache, count: int) -> None:
    """Drop the last `count` tokens, or raise `RuntimeError` if a layer cannot."""
    for leaf in _leaves(cache) if count else ():
        if getattr(leaf, "offset", 0) < _tokens_kept(leaf):
            leaf.trim(count)
        elif type(leaf) is kinds.RotatingKVCache and leaf._idx - count >= min(
            leaf.max_size, leaf.offset - count
        ):
            # A pass of several tokens leaves them in order, after a whole window of earlier ones.
            leaf.trim(count)
            leaf.keys, leaf.values = leaf.keys[:, :, : leaf._idx], leaf.values[:, :, : leaf._idx]
        else:
            raise RuntimeError(f"A {type(leaf).__name__} cannot take back {count} tokens.")


def compact(cache: Cache) -> Cache:
    """Give up spare capacity, and views that keep a whole batch's arrays alive. Return `cache`."""
    for leaf in _leaves(cache):
        if type(leaf) is kinds.KVCache and not leaf.empty():
            leaf.keys, leaf.values = map(mx.contiguous, leaf.keys_and_values())
        elif type(leaf) is kinds.ArraysCache:
            leaf.cache = [part if part is None else mx.contiguous(part) for part in leaf.cache]
    evaluate(cache)
    return cache


def to_bytes(cache: Cache) -> bytes:
    kinds.save_prompt_cache(file := BytesIO(), compact(copy(cache)))
    return file.getvalue()


def from_bytes(data: bytes | memoryview) -> Cache:
    file = BytesIO(data)
    file.name = "cache.safetensors"  # MLX tells the format by the name.
    return compact(kinds.load_prompt_cache(file))


class Stack:
    """The caches of several slots as the rows of one batched cache."""

    def __init__(self) -> None:
        self.slots: list[int | None] = []
        """The slot in each row, or None where one has left. Rows are dropped before a pass."""
        self.cache: Cache = []

    def add(self, caches: dict[int, Cache]) -> None:
        merged = [layers[0].merge(layers) for layers in zip(*caches.values(), strict=True)]
        if self.slots:
            for layer, new in zip(self.cache, merged, strict=True):
                layer.extend(new)
        else:
            self.cache = merged
        self.slots += caches

    def copy_of(self, slot: int) -> Cache:
        return [layer.extract(self.slots.index(slot)) for layer in self.cache]

    def vacate(self, slot: int) -> None:
        self.slots[self.slots.index(slot)] = None
        if all(other is None for other in self.slots):
            self.slots, self.cache = [], []

    def drop_vacant_rows(self) -> None:
        if None in self.slots:
            rows = [row for row, slot in enumerate(self.slots) if slot is not None]
            for layer in self.cache:
                layer.filter(rows)
            self.slots = [self.slots[row] for row in rows]
