"""Picks the engine for a model."""

import os
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._common import public
from langchain_localllm._engines.registry import ENGINES, engine_for
from langchain_localllm._hub.sources import locate

from .chat import LocalChatModel
from .models import ctransformers, llama_cpp, transformers, vllm  # noqa: F401


@public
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
    name = backend or engine_for(locate(os.fspath(model))).name
    if name not in ENGINES:
        raise ModelInvalidRequestError(
            f"There is no backend {name!r}. Choose from: {', '.join(ENGINES)}."
        )
    own = (
        cls for cls in LocalChatModel.__subclasses__() if vars(cls).get("_engine") is ENGINES[name]
    )
    return next(own)(model=model, **options)
