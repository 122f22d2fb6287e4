"""Finds a LoRA adapter's files, and reads its rank and width."""

import re
from functools import lru_cache
from pathlib import Path

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.request import Lora

from .content import content_digest
from .errors import explain_hub_errors
from .gguf import find_gguf
from .sources import HubId, Source, locate, read_json

_CONFIG = "adapter_config.json"
_READS_HIDDEN_STATE = re.compile(r"\.(q|k|v|qkv|gate|up|gate_up)_proj\.lora_A")


def gguf_lora(name: str, token: str | None) -> Lora:
    path = find_gguf(Source(locate(name), token=token))
    return Lora(str(path), content_digest(path))


def peft_lora(name: str, token: str | None) -> Lora:
    source = locate(name)
    folder = _download(source.repo, token) if isinstance(source, HubId) else source
    if not (folder / _CONFIG).is_file():
        raise ModelInvalidRequestError(
            f"lora={name!r} has no {_CONFIG}. Give the folder or the id of a PEFT adapter."
        )
    return Lora(str(folder), content_digest(folder))


def rank_of(lora: Lora) -> int:
    config = read_json(Path(lora.path, _CONFIG))
    return int(max([config.get("r", 8), *(config.get("rank_pattern") or {}).values()]))


def check_width(lora: Lora, hidden_size: int) -> None:
    """Refuse an adapter for another hidden size. vLLM would pad a narrow one and write nonsense."""
    from safetensors import safe_open

    if not (weights := Path(lora.path, "adapter_model.safetensors")).is_file():
        return
    with safe_open(weights, "numpy") as file:
        names = filter(_READS_HIDDEN_STATE.search, file.keys())
        widths = {file.get_slice(name).get_shape()[-1] for name in names}
    # A vision tower beside the text model has a width of its own.
    if widths and hidden_size not in widths:
        raise ValueError(f"it is for a width of {max(widths)}, and this model's is {hidden_size}")


@lru_cache(maxsize=256)  # Every request with a LoRA looks it up.
def _download(repo: str, token: str | None) -> Path:
    from huggingface_hub import snapshot_download

    with explain_hub_errors(repo):
        return Path(snapshot_download(repo, token=token, allow_patterns="adapter_*"))
