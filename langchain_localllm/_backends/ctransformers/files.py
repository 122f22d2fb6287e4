"""Finds the GGML file that `model` and `model_file` mean, downloading it if need be."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelNotFoundError

from langchain_localllm._backends.sources import HubId, explain_hub_errors

_SUFFIXES = (".bin", ".gguf")


@dataclass(frozen=True)
class ModelFile:
    path: Path
    config: Mapping[str, Any]
    """The `config.json` that came with it, which names its type and sampling defaults."""


def find_ggml(
    source: Path | HubId, name: str | None, revision: str | None, token: str | None
) -> ModelFile:
    if isinstance(source, HubId):
        name = name or source.variant
        folder = _download(source.repo, name, revision, token)
    elif source.is_dir():
        folder = source
    elif name and name != source.name:
        raise ValueError(f"`model` is already the file {source}. Leave `model_file` unset.")
    else:
        return ModelFile(source, {})
    config = folder / "config.json"
    return ModelFile(
        folder / _choose(_sizes_in(folder), name, str(folder)),
        json.loads(config.read_bytes()) if config.exists() else {},
    )


def _choose(sizes: Mapping[str, int], name: str | None, where: str) -> str:
    """Without a name, the smallest file, as ctransformers chooses."""
    models = sorted((n for n in sizes if n.endswith(_SUFFIXES)), key=sizes.__getitem__)
    if name in sizes or (models and not name):
        return name or models[0]
    raise ModelNotFoundError(
        f"{where} has no {name or 'GGML file'}. "
        + (f"Set `model_file` to one of: {', '.join(models)}." if models else "Check `model`.")
    )


def _sizes_in(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def _download(repo: str, name: str | None, revision: str | None, token: str | None) -> Path:
    import huggingface_hub as hub

    try:
        folder = Path(hub.snapshot_download(repo, revision=revision, local_files_only=True))
        _choose(_sizes_in(folder), name, repo)
    except (hub.errors.LocalEntryNotFoundError, ModelNotFoundError):
        with explain_hub_errors(repo):
            info = hub.model_info(repo, revision=revision, token=token, files_metadata=True)
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
            wanted = [_choose(sizes, name, repo), "config.json"]
            return Path(
                hub.snapshot_download(repo, revision=revision, token=token, allow_patterns=wanted)
            )
    return folder
