"""Reads a checkpoint's generation_config.json, for an engine that applies only our own samplers."""

import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from langchain_localllm._hub.sources import read_json

GENERATION_CONFIG = "generation_config.json"


def read_generation_config(folder: Path) -> dict[str, Any]:
    file = folder / GENERATION_CONFIG
    return dict(read_json(file)) if file.exists() else {}


def sampling_defaults(folder: Path, name: str) -> dict[str, Any]:
    """Return the checkpoint's sampling defaults, and warn of each field that is not applied."""
    from .transformers import generation_config as fields  # It imports transformers.

    config = read_generation_config(folder)
    off = {field: value for field, (value, _) in fields.REFUSED.items()}
    for field in (*fields.PROCESSORS, *off):
        if (value := config.get(field)) and value != off.get(field):
            warnings.warn(
                f"The generation config of {name} has {field}={value!r}, which this engine does "
                "not apply.",
                stacklevel=2,
            )
    return fields.sampling_defaults(SimpleNamespace(**{"do_sample": None, **config}))
