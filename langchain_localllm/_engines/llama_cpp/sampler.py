"""Sampling with llama.cpp's own sampler chain."""

import ctypes

import llama_cpp as lib
import numpy as np
from numpy.typing import NDArray

from langchain_localllm._runtime.request import Request
from langchain_localllm._runtime.sampling.filters import candidates
from langchain_localllm._runtime.sampling.sampler import Sampler

from .native import free_with


class LlamaSampler(Sampler):
    _CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        sampling = request.sampling
        self._handle = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        free_with(self, lib.llama_sampler_free, self._handle)
        unseeded = lib.LLAMA_DEFAULT_SEED
        seed = unseeded if sampling.seed is None else sampling.seed % unseeded
        for stage in (
            lib.llama_sampler_init_temp(sampling.temperature),
            lib.llama_sampler_init_top_p(sampling.top_p, 1),
            lib.llama_sampler_init_min_p(sampling.min_p, 1),
            lib.llama_sampler_init_typical(sampling.typical_p, 1),
            lib.llama_sampler_init_dist(seed),
        ):
            lib.llama_sampler_chain_add(self._handle, stage)

    def _draw(self, logits: NDArray[np.float32]) -> int:
        ids = candidates(logits, self.sampling)
        records = np.zeros(len(ids), self._CANDIDATE)
        records["id"], records["logit"] = ids, logits[ids]
        data = records.ctypes.data_as(lib.llama_token_data_p)
        array = lib.llama_token_data_array(data, len(ids), -1, False)
        lib.llama_sampler_apply(self._handle, ctypes.byref(array))
        token = int(array.data[array.selected].id)
        lib.llama_sampler_accept(self._handle, token)
        return token
