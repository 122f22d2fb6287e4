"""Picks the engine for a model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._backends.sources import HubId, is_installed, locate
from langchain_localllm._models.chat import LocalChatModel
from langchain_localllm._models.llama_cpp import ChatLlamaCpp
from langchain_localllm._models.transformers import ChatHuggingFace

_BACKENDS: dict[str, type[LocalChatModel]] = {
    "llamacpp": ChatLlamaCpp,
    "transformers": ChatHuggingFace,
}


def load_chat_model(
    model: str | Path, backend: str | None = None, **options: Any
) -> LocalChatModel:
    """Load a chat model on the engine that suits it.

    Args:
        model: A local path, a Hugging Face id, or "owner/repo:QUANT".
        backend: "llamacpp" or "transformers". By default GGUF runs on the first, and
            other checkpoints on the second.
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
        is_gguf = bool(location.variant) or "gguf" in location.repo.lower()
    elif location.is_dir():
        is_checkpoint = (location / "config.json").exists() and is_installed("transformers")
        has_weights = any(location.glob("*.safetensors")) or any(location.glob("*.bin"))
        is_gguf = any(location.rglob("*.gguf")) and not (is_checkpoint and has_weights)
    else:
        is_gguf = True  # No other engine takes one file, and llama.cpp explains a wrong one.
    return "llamacpp" if is_gguf else "transformers"
