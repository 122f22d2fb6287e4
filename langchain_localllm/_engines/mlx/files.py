"""Recognises, finds and downloads MLX's checkpoints and adapters. It needs no engine."""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._hub.content import content_digest
from langchain_localllm._hub.folders import TOKENIZER_FILES, find_folder
from langchain_localllm._hub.sources import (
    HubId,
    Location,
    Source,
    checkpoint_name,
    locate,
    read_json,
)
from langchain_localllm._runtime.request import Lora

from ..checkpoint_defaults import GENERATION_CONFIG

WEIGHTS = "model*.safetensors"


def is_mlx_checkpoint(location: Location) -> bool:
    """Whether MLX wrote this model. Its weights may then have MLX's own names and packing."""
    if isinstance(location, HubId):
        words = re.split(r"[-_.]", location.name)
        is_named = location.repo.lower().startswith("mlx-community/") or "mlx" in words
        return is_named and not location.variant and "gguf" not in words
    with suppress(OSError, StopIteration, TypeError, ModelInvalidRequestError):
        with next(location.glob(WEIGHTS)).open("rb") as file:
            # MLX writes the header's keys in sorted order, so the metadata comes first.
            is_stamped = b'"format":"mlx"' in file.read(4096)
        return is_stamped or "quantization" in read_json(location / "config.json")
    return False


def find_checkpoint(source: Source, *, with_code: bool = False) -> Path:
    """Return the folder of a checkpoint, which is downloaded if it is not in the cache."""
    checkpoint_name(source.location, "MLX", GENERATION_CONFIG)
    advice = "Give MLX a safetensors checkpoint, or try ChatHuggingFace or ChatLlamaCpp."
    optional = (*TOKENIZER_FILES, "*.py") if with_code else TOKENIZER_FILES
    return find_folder(source, ("config.json", WEIGHTS), optional, advice)


def find_lora(name: str, token: str | None) -> Lora:
    location = locate(name)
    find = _find_hub_adapter if isinstance(location, HubId) else _find_adapter
    folder = find(Source(location, token=token))
    return Lora(str(folder), content_digest(folder))


def _find_adapter(source: Source) -> Path:
    advice = "Give the folder or the id of an adapter from `mlx_lm.lora`. PEFT's is another format."
    return find_folder(source, ("adapter_config.json", "adapters.safetensors"), (), advice)


_find_hub_adapter = lru_cache(maxsize=256)(_find_adapter)  # Every request with a LoRA looks it up.
