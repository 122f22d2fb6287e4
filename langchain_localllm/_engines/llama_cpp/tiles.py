"""Pads a short pass to a whole tile of the CPU's flash attention, where that saves time.

ggml attends for a tile of 64 tokens with matrix products, and for fewer tokens one at a time.
After a long prompt, 63 tokens therefore take about twice as long as 64. An agent's tool results and
its user's messages are mostly of that size.
"""

from dataclasses import dataclass

import llama_cpp as lib

from .native import Weights
from .spec import LlamaCppOptions

TILE = 64
# The time of a multiplication in attention, over that of one with a weight. For a lone token it
# measured 6, which is rounded down so that a pass near the limit is left alone.
_ALONE, _TILED = 4, 1


@dataclass(frozen=True)
class TilePadding:
    attention_share: float
    """A token's multiplications for each cached token, over those with the model's weights."""

    @classmethod
    def of(cls, weights: Weights, options: LlamaCppOptions, n_ubatch: int) -> "TilePadding | None":
        """Return the padding for a model on a CPU, or None if its context never uses tiles."""
        is_plain = options.type_k == options.type_v and options.type_k in ("f16", "f32")
        has_tiles = is_plain and options.flash_attn is not False and n_ubatch >= TILE
        # A recurrent state cannot drop the padding again, and a window keeps attention short.
        if not has_tiles or weights.is_recurrent or weights.window:
            return None
        return cls(2 * weights.n_layers * weights.width / lib.llama_model_n_params(weights.handle))

    def length(self, cached: int, new: int) -> int:
        """Return how many tokens to add to a pass of `new` tokens that follow `cached` ones."""
        attention = cached * self.attention_share
        pays = new * (1 + _ALONE * attention) > TILE * (1 + _TILED * attention)
        return TILE - new if pays and new < TILE else 0
