"""Finds the GGML file that `model` and `model_file` name, and downloads it if needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelNotFoundError

from .download import download, sizes_in, snapshot_of
from .sources import HubId, Source, read_json

_SUFFIXES = (".bin", ".gguf")


@dataclass(frozen=True)
class ModelFile:
    path: Path
    config: Mapping[str, Any]
    """The `config.json` beside the file, which gives the model's type and sampling defaults."""


def find_ggml(source: Source, name: str | None = None) -> ModelFile:
    location = source.location
    if isinstance(location, HubId):
        choose = partial(_choose, name or location.variant, location.repo)
        path = download(source, location.repo, choose)
        folder = snapshot_of(path)
    elif location.is_dir():
        folder, path = location, location / _choose(name, str(location), sizes_in(location))[0]
    elif name and name != location.name:
        raise ValueError(f"`model` is already the file {location}. Leave `model_file` unset.")
    else:
        return ModelFile(location, {})
    config = folder / "config.json"
    return ModelFile(path, read_json(config) if config.exists() else {})


def _choose(name: str | None, where: str, sizes: Mapping[str, int]) -> list[str]:
    """Pick the named file, or like ctransformers the smallest, plus any `config.json`."""
    models = sorted((n for n in sizes if n.endswith(_SUFFIXES)), key=sizes.__getitem__)
    if name in sizes or (models and not name):
        return [name or models[0], *sizes.keys() & {"config.json"}]
    raise ModelNotFoundError(
        f"{where} has no {name or 'GGML file'}. "
        + (f"Set `model_file` to one of: {', '.join(models)}." if models else "Check `model`.")
    )
