"""Refuses a multi-token head that llama.cpp cannot run, before it would abort the process."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from . import native


def check_loaded(path: Path, log: Iterable[str]) -> None:
    """Raise if a load has skipped the head. llama.cpp does so where it has no code to run one."""
    if any("unused tensor" in line and "nextn.eh_proj" in line for line in log):
        raise ModelInvalidRequestError(
            f"llama-cpp-python {native.RELEASE} cannot run the multi-token head of {path.name}. "
            "Upgrade it, or leave `draft_model` unset."
        )


def load_side_file(
    path: Path, fields: Mapping[str, Any], metadata: Mapping[str, Any], model: native.Weights
) -> native.Weights:
    """Load a head from its own file, and raise unless it suits the `model` of this `metadata`."""
    with native.recorded_log() as log:
        head = native.Weights(path, {**fields, "load_mtp": True})
    check_loaded(path, log)
    found, wanted = _shape(native.read_metadata(path), head), _shape(metadata, model)
    for what, value in found.items():
        if value != wanted[what]:
            raise ModelInvalidRequestError(
                f"{path.name} is the head of another model: its {what} is {value}, and this "
                f"model's is {wanted[what]}. Give the path of the right one as `draft_model`."
            )
    return head


def _shape(metadata: Mapping[str, Any], weights: native.Weights) -> dict[str, object]:
    architecture = metadata["general.architecture"]
    return {
        "architecture": architecture.removesuffix("-assistant"),
        "hidden size": weights.width,
        "vocabulary size": weights.n_vocab,
        # Gemma's heads read the model's KV cache.
        "key length": metadata.get(f"{architecture}.attention.key_length"),
        "windowed key length": metadata.get(f"{architecture}.attention.key_length_swa"),
    }
