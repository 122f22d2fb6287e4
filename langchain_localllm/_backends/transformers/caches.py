"""Stacks, splits and copies transformers' caches. A stack pads its rows on the left."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from copy import copy, deepcopy
from typing import Any

import torch
from transformers import cache_utils

Cache = Any

_ATTENTION = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_UNDERSTOOD = (
    *_ATTENTION,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)
_PER_TOKEN = ("keys", "values")
_PER_SEQUENCE = ("conv_states", "recurrent_states")


def can_stack(cache: Cache) -> bool:
    return all(type(layer) in _UNDERSTOOD for layer in cache.layers)


def has_attention(cache: Cache) -> bool:
    return any(isinstance(layer, _ATTENTION) for layer in cache.layers)


def recurrent_states(cache: Cache) -> list[torch.Tensor]:
    by_layer = (getattr(layer, "recurrent_states", {}) for layer in cache.layers)
    return [state for states in by_layer for state in states.values() if state is not None]


def size_of(cache: Cache) -> int:
    return sum(tensor.nbytes for layer in cache.layers for tensor in _tensors(layer))


def stack(caches: Sequence[Cache], lengths: Sequence[int]) -> Cache:
    def pad_and_join(tensors: list[torch.Tensor]) -> torch.Tensor:
        first, width = tensors[0], max(tensor.shape[-2] for tensor in tensors)
        joined = first.new_zeros(len(tensors), first.shape[1], width, first.shape[-1])
        for row, tensor in zip(joined, tensors, strict=True):
            row[:, width - tensor.shape[-2] :] = tensor[0]
        return joined

    return _rebuild(caches, max(lengths), pad_and_join, torch.cat)


def take_row(stacked: Cache, row: int, length: int) -> Cache:
    """Copy one sequence out of a stack."""
    return _rebuild(
        [stacked],
        length,
        lambda tensors: tensors[0][row : row + 1, :, -length:].clone(),
        lambda tensors: tensors[0][row : row + 1].clone(),
    )


def prefix(cache: Cache, held: int, length: int) -> Cache | None:
    """A cache of the first `length` of its `held` tokens, or None if it cannot go back."""
    if not can_stack(cache):
        return deepcopy(cache) if length == held else None
    if length < held and not all(_holds_every_token(layer, held) for layer in cache.layers):
        return None
    # Keys and values are never written in place, so views are safe. States are.
    return _rebuild(
        [cache], length, lambda tensors: tensors[0][:, :, :length], lambda t: t[0].clone()
    )


def _holds_every_token(layer: Any, held: int) -> bool:
    if type(layer) is cache_utils.DummyLayer:
        return True
    return type(layer) in _ATTENTION and (layer.keys is None or layer.keys.shape[-2] == held)


def _tensors(layer: Any) -> Iterator[torch.Tensor]:
    for value in vars(layer).values():
        for item in value.values() if isinstance(value, dict) else [value]:
            if isinstance(item, torch.Tensor):
                yield item


Combine = Callable[[list[torch.Tensor]], torch.Tensor]


def _rebuild(caches: Sequence[Cache], length: int, tokens: Combine, states: Combine) -> Cache:
    """A new cache of `length` tokens, whose tensors are made from those of `caches`."""
    result = copy(caches[0])
    result.layers = []
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        layer = copy(layers[0])
        fields = vars(layer)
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
