"""Quirks of transformers architectures that cannot be detected from their interface."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

# Run step by step, these give other logits than `generate`. The architecture sweep finds them.
_RUN_BY_GENERATE = ("cpmant", "moshi", "prophetnet", "recurrent_gemma", "xlm", "xlnet")
# These give wrong logits in a padded batch.
_NEVER_STACKED = ("git",)
# These keep a sequence's state inside their layers, so sequences cannot take turns.
_ONE_AT_A_TIME = ("recurrent_gemma",)


@dataclass(frozen=True)
class Traits:
    steps: bool
    stacks: bool
    interleaves: bool
    rope_switch: int
    """The length above which LongRoPE uses its long factors, for all tokens of a sequence."""
    padding_limit: int
    """The length from which padding changes the logits, because the model counts it as tokens."""

    @classmethod
    def of(cls, config: Any) -> Traits:
        rope = getattr(config, "rope_parameters", None) or {}
        switch = rope.get("rope_type") == "longrope" and rope["original_max_position_embeddings"]
        # Llama 4 scales its queries by the length of the cache.
        limit = getattr(config, "attn_temperature_tuning", False) and config.floor_scale
        return cls(
            steps=config.model_type not in _RUN_BY_GENERATE,
            stacks=config.model_type not in _NEVER_STACKED,
            interleaves=config.model_type not in _ONE_AT_A_TIME,
            rope_switch=switch or sys.maxsize,
            padding_limit=limit or sys.maxsize,
        )


@contextmanager
def long_rope(model: Any, switch: int) -> Iterator[None]:
    """Force LongRoPE's long factors, by showing it one extra position just past `switch`."""

    def widen(_module: Any, args: Any, kwargs: Any) -> Any:
        positions = kwargs.get("position_ids", args[-1])
        wider = torch.nn.functional.pad(positions, (0, 1), value=switch)
        return args[:1], {**kwargs, "position_ids": wider}

    def narrow(_module: Any, _args: Any, output: Any) -> Any:
        return tuple(part[:, :-1] for part in output)

    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("RotaryEmbedding"):
                hooks.enter_context(module.register_forward_pre_hook(widen, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(narrow))
        yield
