"""Resolves `draft_model` to a file, and tells a smaller model from a multi-token head."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._hub.gguf import find_gguf
from langchain_localllm._hub.head import find_head
from langchain_localllm._hub.sources import Source, locate

from . import footprint, interface, native
from .spec import OWN_HEAD


@dataclass(frozen=True)
class DraftFile:
    path: Path
    """For a head that is inside the model's file, the model's own path."""
    is_head: bool


def find_draft(name: str | Path, source: Source, model: Path, named: Path) -> DraftFile:
    """Return what drafts for `model`, which came from `source`. Download it if needed.

    A head's own file is looked for beside `named`, which is `model` or a link to it.
    """
    native.initialize()
    if name != OWN_HEAD:
        path = find_gguf(Source(locate(str(name)), token=source.token))
        draft = DraftFile(path, _is_only_a_head(path, native.read_metadata(path)))
    elif _has_head(model, native.read_metadata(model)):
        draft = DraftFile(model, is_head=True)
    elif side := find_head(source, named):
        draft = DraftFile(side, is_head=True)
    else:
        raise ModelInvalidRequestError(
            f'draft_model="{OWN_HEAD}" needs a multi-token head, but {model.name} has none, and no '
            "mtp-*.gguf file for it is in its folder or repository. Choose a build that keeps the "
            "head, give the path of a head or a smaller model, or leave `draft_model` unset."
        )
    if draft.is_head:
        interface.check_head_interface()
    return draft


def _has_head(path: Path, metadata: Mapping[str, Any]) -> bool:
    # A file may declare a head whose tensors were left out.
    names = footprint.tensor_sizes(path, metadata, on_gpu=False)
    return bool(_head_layers(metadata)) and any("nextn." in name for name in names)


def _is_only_a_head(path: Path, metadata: Mapping[str, Any]) -> bool:
    names = footprint.tensor_sizes(path, metadata, on_gpu=False)
    all_layers = metadata.get(f"{metadata['general.architecture']}.block_count")
    has_trunk = _head_layers(metadata) != all_layers and any(n.startswith("blk.0.") for n in names)
    return _has_head(path, metadata) and not has_trunk


def _head_layers(metadata: Mapping[str, Any]) -> int:
    return int(metadata.get(f"{metadata['general.architecture']}.nextn_predict_layers", 0))
