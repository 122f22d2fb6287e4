"""Wraps ctransformers' native library. No other module calls it."""

import ctypes
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ctransformers import LLM, Config
from ctransformers.lib import find_library, load_cuda
from langchain_core.exceptions import ModelInvalidRequestError
from numpy.typing import NDArray

_TRIAL = """
import json, sys
from ctransformers import LLM, Config
path, model_type, lib, config = json.loads(sys.argv[1])
LLM(path, model_type, config=Config(**config), lib=lib).eval([0], threads=1)
"""
# Models of one type compute in the same static buffer.
_compute_lock = threading.Lock()


class Model:
    """A loaded ctransformers model, which is freed with its last reference."""

    def __init__(
        self, path: Path, model_type: str, lib: str | None, config: Mapping[str, Any]
    ) -> None:
        library = _open_library(lib, on_gpu=config["gpu_layers"] > 0)
        _trial_load(path, model_type, library, config)
        self._llm = llm = LLM(str(path), model_type, config=Config(**config), lib=library)
        self.size = int(llm.vocab_size)
        self.context_length = int(llm.context_length)
        self.bos, self.eos = int(llm.bos_token_id), int(llm.eos_token_id)
        self.is_llama = llm.model_type == "llama"

    def pieces(self) -> list[bytes]:
        return list(map(self._llm.ctransformers_llm_detokenize, range(self.size)))

    def end_tokens(self) -> frozenset[int]:
        return frozenset(filter(self._llm.ctransformers_llm_is_eos_token, range(self.size)))

    def tokenize(self, text: bytes) -> list[int]:
        # `LLM.tokenize` sizes this by characters, and overruns it on text that is not ASCII.
        ids = (ctypes.c_int * (3 * len(text) + 8))()
        return list(ids[: self._llm.ctransformers_llm_tokenize(text, False, ids)])

    def evaluate(self, tokens: Sequence[int], position: int) -> NDArray[np.float32]:
        """Run `tokens` from `position`, overwriting the cache there, and return the next logits."""
        llm, ids = self._llm, (ctypes.c_int * len(tokens))(*tokens)
        sizes = llm.config.batch_size, llm.config.threads
        with _compute_lock:
            if not llm.ctransformers_llm_batch_eval(ids, len(ids), position, *sizes):
                raise RuntimeError("ctransformers could not evaluate the tokens")
        shape = [llm.ctransformers_llm_logits_size()]
        rows = np.ctypeslib.as_array(llm.ctransformers_llm_logits_data(), shape)
        return np.asarray(rows[-self.size :], np.float32)

    def last_hidden_state(self) -> list[float]:
        """Return the last token's hidden state, which is empty except on Llama and Falcon."""
        return list(self._llm.embeddings)


def _open_library(lib: str | None, *, on_gpu: bool) -> str:
    path = str(find_library(lib, gpu=on_gpu))
    if "cuda" in path:
        load_cuda()
    try:
        # Without DEEPBIND, its ggml calls resolve to llama.cpp's ggml if that is loaded, and crash.
        ctypes.CDLL(path, mode=getattr(os, "RTLD_DEEPBIND", 0))
    except OSError as error:
        raise ValueError(
            f'lib={path!r} cannot be loaded ({error}). Give "avx2", "avx", "basic", or the path '
            "of a build of ctransformers' library. `gpu_layers` needs its CUDA or Metal build."
        ) from None
    return path


def _trial_load(path: Path, model_type: str, library: str, config: Mapping[str, Any]) -> None:
    """Try the load in a subprocess, since a file of the wrong type can abort the process."""
    arguments = json.dumps([str(path), model_type, library, config])
    trial = subprocess.run([sys.executable, "-c", _TRIAL, arguments], capture_output=True)
    if trial.returncode == 0:
        return
    stderr = trial.stderr.decode(errors="replace").split("Traceback")[0].strip()[-300:]
    advice = (
        "It reads only the GGUF files of 2023: open this one with LlamaCpp or ChatLlamaCpp."
        if model_type == "gguf"
        else f"Check that it is a whole GGML file, and that model_type={model_type!r} is right."
    )
    raise ModelInvalidRequestError(
        f"ctransformers cannot load {path} ({stderr or 'it gives no reason'}). {advice}"
    )
