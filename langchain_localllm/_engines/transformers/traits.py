"""Where an architecture needs care that its interface does not show."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

# The sweep over all architectures finds these. Stepped, they give other logits than `generate`.
_RUN_BY_GENERATE = ("cpmant", "moshi", "prophetnet", "recurrent_gemma", "xlm", "xlnet")
# These do so beside a padded neighbour.
_NEVER_STACKED = ("git",)
# This keeps a sequence's state in its layers.
_ONE_AT_A_TIME = ("recurrent_gemma",)


@dataclass(frozen=True)
class Traits:
    steps: bool
    stacks: bool
    interleaves: bool
    rope_switch: int
    """A sequence longer than this has other RoPE factors, from its first token on."""
    padding_limit: int
    """From this length on, the model takes padding for tokens."""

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
    """LongRoPE goes by the largest position of a pass, so it is shown one past its switch."""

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
