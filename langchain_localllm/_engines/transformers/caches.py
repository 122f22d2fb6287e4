"""Operations on transformers' KV caches. A "stack" is a batched cache with left-padded rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from operator import itemgetter
from typing import Any

import torch
from transformers import cache_utils

Cache = Any

_SPARE_TOKENS = 128


class _GrowingLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """A cache layer that appends into spare capacity. `DynamicLayer` copies it all at each step."""

    keys: torch.Tensor
    values: torch.Tensor
    buffers: Sequence[torch.Tensor] = ()
    shared_length = 0
    """How many leading tokens of the buffers other caches view. They must not be overwritten."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        start = self.get_seq_length()
        end = start + keys.shape[-2]
        if not self.buffers or self.buffers[0].shape[-2] < end or start < self.shared_length:
            self.buffers = [_allocate(t, len(t), end) for t in (keys, values)]
            self.shared_length = 0
            if start:
                self.buffers[0][..., :start, :] = self.keys
                self.buffers[1][..., :start, :] = self.values
        self.buffers[0][..., start:end, :] = keys
        self.buffers[1][..., start:end, :] = values
        self.keys, self.values = (buffer[..., :end, :] for buffer in self.buffers)
        return self.keys, self.values


def _allocate(like: torch.Tensor, rows: int, tokens: int) -> torch.Tensor:
    capacity = tokens + max(_SPARE_TOKENS, tokens // 8)
    return like.new_empty(rows, *like.shape[1:-2], capacity, like.shape[-1])


_ATTENTION = (_GrowingLayer, cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_STACKABLE = (
    *_ATTENTION,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)
_PER_TOKEN = ("keys", "values")
_PER_SEQUENCE = ("conv_states", "recurrent_states")


def new(config: Any) -> Cache:
    cache = cache_utils.DynamicCache(config=config)
    plain = cache_utils.DynamicLayer
    cache.layers = [_GrowingLayer() if type(layer) is plain else layer for layer in cache.layers]
    return cache


def always_rewinds(cache: Cache) -> bool:
    """Whether every layer has full attention, so the cache can be cut to any length."""
    return all(type(layer) in (_GrowingLayer, cache_utils.DummyLayer) for layer in cache.layers)


def is_only_attention(cache: Cache) -> bool:
    return all(type(layer) in (*_ATTENTION, cache_utils.DummyLayer) for layer in cache.layers)


def can_stack(cache: Cache) -> bool:
    return all(type(layer) in _STACKABLE for layer in cache.layers)


def has_attention(cache: Cache) -> bool:
    return any(isinstance(layer, _ATTENTION) for layer in cache.layers)


def recurrent_states(cache: Cache) -> list[torch.Tensor]:
    by_layer = (getattr(layer, "recurrent_states", {}) for layer in cache.layers)
    return [state for states in by_layer for state in states.values() if state is not None]


def size_of(cache: Cache) -> int:
    """Return the bytes that a cache has allocated, including spare capacity."""
    storages = (t.untyped_storage() for layer in cache.layers for t in _tensors(layer))
    return sum(storage.nbytes() for storage in storages)


def size_of_row(cache: Cache) -> int:
    """Return the bytes of one row of a cache or a stack, including its spare capacity."""
    tensors = (t for layer in cache.layers for t in _tensors(layer) if t.ndim)
    return sum(max(t.stride(0), t[0].numel()) * t.element_size() for t in tensors if len(t))


def stack(caches: Sequence[Cache], lengths: Sequence[int]) -> Cache:
    """Join single-sequence caches into one batched cache, padding each on the left."""

    def pad_and_join(tensors: list[torch.Tensor]) -> torch.Tensor:
        width = max(tensor.shape[-2] for tensor in tensors)
        buffer = _allocate(tensors[0], len(tensors), width)
        for row, tensor in zip(buffer, tensors, strict=True):
            padding = width - tensor.shape[-2]
            row[:, :padding], row[:, padding:width] = 0, tensor[0]
        joined = buffer[:, :, :width]
        buffers[joined] = buffer
        return joined

    buffers: dict[torch.Tensor, torch.Tensor] = {}
    stacked = _rebuild(caches, max(lengths), pad_and_join, torch.cat)
    for layer in _growing_layers(stacked):
        layer.buffers = [buffers[layer.keys], buffers[layer.values]]
    return stacked


def take_row(stacked: Cache, row: int, length: int) -> Cache:
    """Copy one sequence out of a stack."""
    return _rebuild(
        [stacked],
        length,
        lambda tensors: tensors[0][row : row + 1, :, -length:].clone(),
        lambda tensors: tensors[0][row : row + 1].clone(),
    )


def shrink(stacked: Cache, rows: Sequence[int], length: int) -> Cache:
    """Compact a stack in place to `rows`. A row may move only into the place of a dropped one."""

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        for place, row in enumerate(rows):
            if place != row:
                tensor[place] = tensor[row]
        return tensor[: len(rows)]

    shrunk = _rebuild(
        [stacked], length, lambda t: gather(t[0][:, :, -length:]), lambda t: gather(t[0])
    )
    for old, layer in zip(_growing_layers(stacked), _growing_layers(shrunk), strict=True):
        padding = old.get_seq_length() - length
        layer.buffers = [buffer[: len(rows), :, padding:] for buffer in old.buffers]
    return shrunk


def can_rewind(cache: Cache, length: int) -> bool:
    return all(_holds_every_token(layer, length) for layer in cache.layers)


def copy_prefix(cache: Cache, length: int) -> Cache:
    """Return a new cache with a copy of the first `length` tokens."""
    if not can_stack(cache):
        return deepcopy(cache)
    return _rebuild([cache], length, lambda t: t[0][:, :, :length].clone(), lambda t: t[0].clone())


def share_prefix(cache: Cache, length: int) -> Cache:
    """Return a copy-on-write view of the first `length` tokens of a cache that always rewinds."""
    for layer in _growing_layers(cache):
        layer.shared_length = max(layer.shared_length, length)
    return _rebuild([cache], length, lambda t: t[0][:, :, :length], lambda t: t[0].clone())


def rewind(cache: Cache, length: int) -> None:
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = length


@contextmanager
def recording_past(cache: Cache) -> Iterator[list[Any]]:
    """Record what a pass pushes out of sliding windows into the yielded list, for `roll_back`."""
    past: list[Any] = []
    for layer in _windows(cache):
        layer.activate_past_recording()
    try:
        yield past
    finally:
        for layer in _windows(cache):
            past.append(copy(layer))
            if layer.is_initialized:
                layer.crop(0)
            layer.record_past = False


def roll_back(cache: Cache, past: Sequence[Any], length: int) -> None:
    """Rewind to `length` tokens, restoring the sliding windows from `recording_past`."""
    rewind(cache, length)
    for layer, whole in zip(_windows(cache), past, strict=True):
        if whole.is_initialized:
            whole.crop(length - whole.cumulative_length)
            layer.keys, layer.values = whole.keys, whole.values


def _windows(cache: Cache) -> list[Any]:
    return [each for each in cache.layers if type(each) is cache_utils.DynamicSlidingWindowLayer]


def _growing_layers(cache: Cache) -> list[_GrowingLayer]:
    return [each for each in cache.layers if type(each) is _GrowingLayer and each.is_initialized]


def _holds_every_token(layer: Any, length: int) -> bool:
    if type(layer) is cache_utils.DummyLayer:
        return True
    return type(layer) in _ATTENTION and (layer.keys is None or layer.keys.shape[-2] >= length)


def _tensors(layer: Any) -> Iterator[torch.Tensor]:
    for value in vars(layer).values():
        for item in value.values() if isinstance(value, dict) else [value]:
            if isinstance(item, torch.Tensor):
                yield item


Combine = Callable[[list[torch.Tensor]], torch.Tensor]


def _rebuild(caches: Sequence[Cache], length: int, tokens: Combine, states: Combine) -> Cache:
    """Build a cache of `length` tokens, merging KV tensors by `tokens` and states by `states`."""
    result = copy(caches[0])
    result.layers = []
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        layer = copy(layers[0])
        fields = vars(layer)
        fields.pop("buffers", None)
        fields.pop("shared_length", None)
        fields.update({name: dict(v) for name, v in fields.items() if isinstance(v, dict)})
        for name in _PER_TOKEN:
            if fields.get(name) is not None:
                fields[name] = tokens([getattr(source, name) for source in layers])
        for name in _PER_SEQUENCE:
            for index, state in fields.get(name, {}).items():
                if state is not None:
                    fields[name][index] = states([getattr(s, name)[index] for s in layers])
        if "cumulative_length" in fields:
            layer.cumulative_length = length
        if "cumulative_length_linear" in fields:
            layer.cumulative_length_linear = layer.cumulative_length_linear.new_tensor(length)
        result.layers.append(layer)
    return result


def named_tensors(cache: Cache) -> dict[str, torch.Tensor]:
    """Return the keys, values and recurrent states of a stackable cache, by name."""
    return {name: place[key] for name, place, key in _tensor_locations(cache)}


def with_tensors(used: Cache, tensors: Mapping[str, torch.Tensor], length: int) -> Cache:
    """Rebuild a cache from `named_tensors`, overwriting `used`: any nonempty one of the model."""
    for name, place, key in _tensor_locations(used):
        place[key] = tensors[name].to(place[key].device)
    return _rebuild([used], length, itemgetter(0), itemgetter(0))


def _tensor_locations(cache: Cache) -> Iterator[tuple[str, Any, Any]]:
    for index, fields in enumerate(map(vars, cache.layers)):
        places = [(name, fields, name) for name in _PER_TOKEN if name in fields]
        places += [(n, fields[n], key) for n in _PER_SEQUENCE for key in fields.get(n, ())]
        yield from ((f"{index}.{n}.{key}", at, key) for n, at, key in places if at[key] is not None)
