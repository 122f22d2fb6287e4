"""Finds the files of a LoRA."""

from __future__ import annotations

import json
from functools import lru_cache
from pathlib import Path

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._backends.llama_cpp.files import find_gguf
from langchain_localllm._backends.sources import HubId, explain_hub_errors, locate, version_of
from langchain_localllm._runtime.request import Lora

_CONFIG = "adapter_config.json"


def gguf_lora(name: str, token: str | None) -> Lora:
    path = find_gguf(locate(name), None, token)
    return Lora(str(path), version_of(path))


def peft_lora(name: str, token: str | None) -> Lora:
    source = locate(name)
    folder = _download(source.repo, token) if isinstance(source, HubId) else source
    if not (folder / _CONFIG).is_file():
        raise ModelInvalidRequestError(
            f"lora={name!r} has no {_CONFIG}. Give the folder or the id of a PEFT adapter."
        )
    return Lora(str(folder), version_of(folder))


def rank_of(lora: Lora) -> int:
    config = json.loads(Path(lora.path, _CONFIG).read_bytes())
    return int(max([config.get("r", 8), *(config.get("rank_pattern") or {}).values()]))


@lru_cache(maxsize=256)  # It is asked for on every call.
def _download(repo: str, token: str | None) -> Path:
    from huggingface_hub import snapshot_download

    with explain_hub_errors(repo):
        return Path(snapshot_download(repo, token=token, allow_patterns="adapter_*"))
