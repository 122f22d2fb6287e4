"""Wraps `llama_context`: the KV cache of many sequences, and the forward pass over them."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping, Sequence
from typing import Any

import llama_cpp as lib
import numpy as np
from langchain_core.exceptions import ModelInvalidRequestError
from numpy.typing import NDArray

from langchain_localllm._runtime.scheduling.runner import (
    BatchEntry,
    CacheFullError,
    DeviceFailedError,
)

from .native import Weights, logs_error, pooling_type, recorded_log, take_errors, with_fields

Row = NDArray[np.float32]
State = NDArray[np.uint8]
_NO_FREE_CELLS, _DEVICE_FAILED = 1, -3
_BYTES = ctypes.POINTER(ctypes.c_uint8)


class Context:
    def __init__(self, weights: Weights, parameters: Mapping[str, Any]) -> None:
        self._weights = weights
        self._fields = with_fields(lib.llama_context_default_params(), parameters)
        self._open()

    def _open(self) -> None:
        weights, fields = self._weights, self._fields
        take_errors()
        with recorded_log() as self.log:
            self.handle = lib.llama_init_from_model(weights.handle, fields)
        if not self.handle:
            raise ModelInvalidRequestError(
                f"llama.cpp cannot create a cache of {fields.n_ctx} tokens ({take_errors()}). "
                "Lower `n_ctx` or `max_batch_size`, or check `type_k`, `type_v` and `flash_attn`."
            )
        self._n_vocab = weights.n_vocab
        ranks = fields.pooling_type == pooling_type("rank")
        width_of = lib.llama_model_n_cls_out if ranks else lib.llama_model_n_embd_out
        self._width = int(width_of(weights.handle))
        self._lora: Any = None
        self._memory = lib.llama_get_memory(self.handle)
        self._batch = lib.llama_batch_ext_init(self.handle)
        self.n_batch = int(lib.llama_n_batch(self.handle))
        # DeepSeek V4 ignores `kv_unified` and keeps a cache per sequence. Only the log shows it.
        self.is_unified = set(re.findall(r"/(\d+) seqs\)", "".join(self.log))) <= {"1"}
        self.n_ubatch = int(lib.llama_n_ubatch(self.handle))
        self.max_rollback = int(lib.llama_n_rs_seq(self.handle))

    def use_lora(self, lora: Any) -> None:
        if lora is not self._lora:
            adapters, scales = (lib.llama_adapter_lora_p_ctypes * 1)(lora), (ctypes.c_float * 1)(1)
            lib.llama_set_adapters_lora(self.handle, adapters, int(bool(lora)), scales)
            self._lora = lora

    def decode(self, batch: Sequence[BatchEntry], padding: int = 0) -> list[list[Row | None]]:
        """Run a batch. The returned logits are views of a buffer that the next pass overwrites.

        `padding` more tokens run after the last entry, which cannot see them, and are removed.
        """
        lib.llama_batch_ext_clear(self._batch)
        wanted: list[list[int | None]] = []
        for entry in batch:
            rows = self._append(entry.slot, entry.rope_position, entry.tokens)
            last = enumerate(rows[len(rows) - entry.rows :])
            wanted.append([None if i in entry.unread else self._request_logits(r) for i, r in last])
        end = entry.rope_position + len(entry.tokens)
        if padding:
            self._append(entry.slot, end, [entry.tokens[-1]] * padding)
        self._process()
        if padding:
            self.remove(entry.slot, end)
        return [[None if row is None else self._logits(row) for row in own] for own in wanted]

    def keep_hidden_rows(self, *, of_every_token: bool) -> None:
        """Make passes keep what a multi-token head reads, for every token or those with logits."""
        lib.llama_set_embeddings_nextn(self.handle, True, not of_every_token)

    def hidden_row(self, index: int) -> Row:
        """Return a copy of the hidden row of the token at `index` in the last pass."""
        return _view(lib.llama_get_embeddings_nextn_ith(self.handle, index), self._width).copy()

    def embed(self, documents: Sequence[Sequence[int]]) -> list[Row]:
        """Clear the cache, run the documents in one pass, and return a pooled vector for each."""
        if not self.handle:
            self._open()
        lib.llama_memory_clear(self._memory, False)
        lib.llama_batch_ext_clear(self._batch)
        for slot, tokens in enumerate(documents):
            for row in self._append(slot, 0, tokens):
                lib.llama_batch_ext_set_output_embd(self._batch, self._request_logits(row), True)
        try:
            self._process()
        except DeviceFailedError:
            self._free()  # The next call gets new back ends.
            raise
        pooled = (lib.llama_get_embeddings_seq(self.handle, s) for s in range(len(documents)))
        return [_view(vector, self._width).copy() for vector in pooled]

    def _append(self, slot: int, start: int, tokens: Sequence[int]) -> range:
        """Add a slot's tokens to the batch from position `start`, and return their row indexes."""
        batch, position = self._batch, lib.llama_pos()
        for position.value, token in enumerate(tokens, start):
            row = lib.llama_batch_ext_add_token(batch, slot, token)
            if row < 0:
                raise RuntimeError(f"llama.cpp refused token {token} with code {row}")
            lib.llama_batch_ext_set_pos(batch, row, position)
        return range(row + 1 - len(tokens), row + 1)

    def _request_logits(self, row: int) -> int:
        lib.llama_batch_ext_set_output_logits(self._batch, row, True)
        return row

    def _logits(self, row: int) -> Row:
        return _view(lib.llama_get_logits_ith(self.handle, row), self._n_vocab)

    def _process(self) -> None:
        check_decode(lib.llama_process(self.handle, lib.LLAMA_PROCESS_TYPE_DECODE, self._batch))
        self.synchronize()

    def synchronize(self) -> None:
        """Wait for the last pass. If Metal failed, its logits are stale and only the log tells."""
        if logs_error(lambda: lib.llama_synchronize(self.handle)):
            check_decode(_DEVICE_FAILED)

    def share(self, source: int, target: int, end: int = -1) -> None:
        """Let slot `target` use the cells of `source` before position `end`, or all of them."""
        lib.llama_memory_seq_cp(self._memory, source, target, -1, end)

    def remove(self, slot: int, start: int = -1) -> None:
        if not lib.llama_memory_seq_rm(self._memory, slot, start, -1):
            raise RuntimeError(f"llama.cpp cannot take a sequence back to position {start}")

    def state_size(self, slot: int) -> int:
        return int(lib.llama_state_seq_get_size_ext(self.handle, slot, 0))

    def state(self, slot: int, *, partial: bool = False) -> State:
        """Serialize a slot's cache. With `partial`, only its recurrent and windowed layers."""
        state = np.empty(lib.llama_state_seq_get_size_ext(self.handle, slot, partial), np.uint8)
        pointer = state.ctypes.data_as(_BYTES)
        size = lib.llama_state_seq_get_data_ext(self.handle, pointer, len(state), slot, partial)
        return state[:size]

    def restore(self, slot: int, state: State, *, partial: bool = False) -> None:
        pointer = state.ctypes.data_as(_BYTES)
        if not lib.llama_state_seq_set_data_ext(self.handle, pointer, len(state), slot, partial):
            raise CacheFullError

    def first_position(self, slot: int) -> int:
        """Return the earliest position of a slot that every layer still holds."""
        return int(lib.llama_memory_seq_pos_min(self._memory, slot))

    def close(self) -> None:
        self._free()
        del self._weights

    def _free(self) -> None:
        if self.handle:
            lib.llama_batch_ext_free(self._batch)
            lib.llama_free(self.handle)
            self.handle = None


def _view(pointer: Any, length: int) -> Row:
    values = (ctypes.c_float * length).from_address(ctypes.addressof(pointer.contents))
    return np.frombuffer(memoryview(values), np.float32)


def check_decode(status: int) -> None:
    if status == _NO_FREE_CELLS:
        raise CacheFullError
    if status == _DEVICE_FAILED:
        raise DeviceFailedError(
            f"llama.cpp's device failed ({take_errors()}). If it ran out of memory, lower "
            "`n_ctx` or `n_gpu_layers`, or close other programs."
        )
    if status:
        raise RuntimeError(f"llama.cpp's decode failed with code {status}: {take_errors()}")
