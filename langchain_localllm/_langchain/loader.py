"""Picks the engine for a model."""

import os
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, TypeVar

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._common import public
from langchain_localllm._engines.registry import ENGINES, engine_for
from langchain_localllm._engines.spec import EngineSpec
from langchain_localllm._hub.sources import locate

from . import models
from .base import LocalModel
from .chat import LocalChatModel
from .encoders import LocalCrossEncoder, LocalEmbeddings

Model = TypeVar("Model", bound=LocalModel)


@public
def load_chat_model(
    model: str | Path, backend: str | None = None, **options: Any
) -> LocalChatModel:
    """Load a chat model on the engine that suits it.

    Args:
        model: A local path, a Hugging Face id, or "owner/repo:QUANT".
        backend: An engine, by the name of its extra, such as "llamacpp" or "mlx". By default
            GGUF runs on llama.cpp, GGML on ctransformers and an MLX checkpoint on MLX. A plain
            checkpoint runs on an installed engine that suits the hardware: vLLM or Aphrodite
            on a GPU, MLX on Apple silicon, and else transformers.
        options: Those of the engine's chat class.
    """
    name = backend or engine_for(locate(os.fspath(model))).name
    if name not in ENGINES:
        raise ModelInvalidRequestError(
            f"There is no backend {name!r}. Choose from: {', '.join(ENGINES)}."
        )
    return _class_for(LocalChatModel, ENGINES[name])(model=model, **options)


def load_embeddings(model: str | Path, **options: Any) -> LocalEmbeddings:
    engine = engine_for(locate(os.fspath(model)), lambda spec: bool(spec.embedding_loader))
    return _class_for(LocalEmbeddings, engine)(model=model, **options)


def load_cross_encoder(model: str | Path) -> LocalCrossEncoder:
    engine = engine_for(locate(os.fspath(model)), lambda spec: bool(spec.cross_encoder_loader))
    return _class_for(LocalCrossEncoder, engine)(model=model)


def _class_for(kind: type[Model], engine: EngineSpec) -> type[Model]:
    for module in iter_modules(models.__path__):  # A class is a subclass once it is imported.
        import_module(f"{models.__name__}.{module.name}")
    return next(cls for cls in kind.__subclasses__() if vars(cls).get("_engine") is engine)
