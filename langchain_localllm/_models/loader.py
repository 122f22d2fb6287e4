"""Picks the engine for a model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._backends import hardware
from langchain_localllm._backends.sources import GGML_MAGICS, HubId, is_installed, locate, magic_of
from langchain_localllm._models.chat import LocalChatModel
from langchain_localllm._models.ctransformers import ChatCTransformers
from langchain_localllm._models.llama_cpp import ChatLlamaCpp
from langchain_localllm._models.transformers import ChatHuggingFace
from langchain_localllm._models.vllm import ChatAphrodite, ChatVLLM

_BACKENDS: dict[str, type[LocalChatModel]] = {
    "llamacpp": ChatLlamaCpp,
    "transformers": ChatHuggingFace,
    "vllm": ChatVLLM,
    "aphrodite": ChatAphrodite,
    "ctransformers": ChatCTransformers,
}


def load_chat_model(
    model: str | Path, backend: str | None = None, **options: Any
) -> LocalChatModel:
    """Load a chat model on the engine that suits it.

    Args:
        model: A local path, a Hugging Face id, or "owner/repo:QUANT".
        backend: "llamacpp", "transformers", "vllm", "aphrodite" or "ctransformers". By default
            GGUF runs on llama.cpp and GGML on ctransformers. A checkpoint runs on vLLM or
            Aphrodite if one is installed and there is a GPU for it, and else on transformers.
        options: Those of the engine's chat class.
    """
    name = backend or _suitable_backend(locate(os.fspath(model)))
    if name not in _BACKENDS:
        raise ModelInvalidRequestError(
            f"There is no backend {name!r}. Choose from: {', '.join(_BACKENDS)}."
        )
    return _BACKENDS[name](model=model, **options)


def _suitable_backend(location: Path | HubId) -> str:
    if isinstance(location, HubId):
        if "ggml" in location.repo.lower():
            return "ctransformers"
        is_gguf = bool(location.variant) or "gguf" in location.repo.lower()
    elif location.is_dir():
        has_weights = any(location.glob("*.safetensors")) or any(location.glob("*.bin"))
        is_checkpoint = (location / "config.json").exists() and has_weights
        is_gguf = any(location.rglob("*.gguf"))
        is_gguf = is_gguf and not (is_checkpoint and is_installed("transformers"))
    else:
        # llama.cpp explains any other file.
        return "ctransformers" if magic_of(location) in GGML_MAGICS else "llamacpp"
    return "llamacpp" if is_gguf else _checkpoint_backend()


def _checkpoint_backend() -> str:
    serving = [name for name in ("vllm", "aphrodite") if is_installed(name)]
    # They need transformers too, so it does not show what the user meant to install.
    has_own_extra = is_installed("accelerate")
    if serving and (not has_own_extra or hardware.find_gpu() in ("NVIDIA", "AMD")):
        return serving[0]
    return "transformers"
