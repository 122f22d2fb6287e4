"""The context of a multi-token prediction (MTP) head, which reads a model's hidden rows."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import llama_cpp as lib
import numpy as np

from .context import Context, Row
from .native import Weights

_FLOATS = ctypes.POINTER(ctypes.c_float)


class HeadContext(Context):
    """It takes each token with the hidden row of the position before, and predicts the next token.

    Create it while `model` is empty, as sharing a cache resets it, and close it before `model`.
    """

    def __init__(self, weights: Weights, parameters: Mapping[str, Any], model: Context) -> None:
        own = {"ctx_type": lib.LLAMA_CONTEXT_TYPE_MTP, "ctx_other": model.handle}
        super().__init__(weights, {**parameters, **own})
        self.has_own_cache = not lib.llama_get_ctx_other(self.handle)
        """False for Gemma's heads, which attend to the model's KV cache and write nothing."""
        self._unknown_row = np.zeros(self._width, np.float32)
        self.keep_hidden_rows(of_every_token=False)
        model.keep_hidden_rows(of_every_token=self.has_own_cache)

    def read(
        self, slot: int, start: int, tokens: Sequence[int], hidden: Sequence[Row | None]
    ) -> None:
        """Add tokens to a slot's cache. Zeros stand in for a hidden row that is None."""
        self._fill_batch(slot, start, tokens, hidden)
        self._process()

    def predict(self, slot: int, position: int, token: int, hidden: Row) -> tuple[Row, Row]:
        """Read one token, and return the logits and the head's own hidden row after it.

        In a pass of several tokens, many architectures would report the first one's row.
        """
        self._fill_batch(slot, position, [token], [hidden])
        self._request_logits(0)
        self._process()
        return self._logits(0), self.hidden_row(0)

    def _fill_batch(
        self, slot: int, start: int, tokens: Sequence[int], hidden: Sequence[Row | None]
    ) -> None:
        lib.llama_batch_ext_clear(self._batch)
        for index, row in zip(self._append(slot, start, tokens), hidden, strict=True):
            values = self._unknown_row if row is None else row
            state = lib.llama_embd(values.ctypes.data_as(_FLOATS), 1, len(values))
            if not lib.llama_batch_ext_set_embd_state(self._batch, index, state):
                raise RuntimeError(f"llama.cpp refused a hidden row of {len(values)} values")
