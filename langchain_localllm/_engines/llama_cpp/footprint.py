"""Measures a model's memory needs with a trial load in llama.cpp that allocates nothing."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._hub.gguf import parts_of

from . import ggml, native, parameters
from .context import Context
from .planning import LONGEST_CONTEXT, MIB, Buffers, Footprint, Layout
from .spec import LlamaCppOptions

# Sizes are parsed from the log, as llama.cpp's own breakdown is a C++ map that ctypes cannot read.
_LAYER = re.compile(r"layer +(\d+): dev = ")
_CACHE = re.compile(r"(?:^llama_(?:kv|memory)\w*:|layers = \d+,) size = +([\d.]+) MiB")
_COMPUTE = re.compile(r"(\S+) compute buffer size = +([\d.]+) MiB")


def trained_context(metadata: Mapping[str, Any]) -> int:
    return metadata.get(f"{metadata['general.architecture']}.context_length") or LONGEST_CONTEXT


def measure(
    path: Path, metadata: Mapping[str, Any], options: LlamaCppOptions, *, on_gpu: bool
) -> Footprint:
    """Return a model's tensor sizes, and a function that sizes its buffers for any layout."""
    trial = {"no_alloc": True, **native.load_mode(use_mmap=False, use_mlock=False)}
    given = {**parameters.from_user(options), **trial, "n_gpu_layers": -1 if on_gpu else 0}
    weights, architecture = native.Weights(path, given), metadata["general.architecture"]
    if not (weights.predicts_next_token and metadata.get(f"{architecture}.attention.causal", True)):
        raise ModelInvalidRequestError(
            f"{path} is an embedding, encoder-decoder or diffusion model ({architecture}). "
            "Choose one that predicts the next token, or for embeddings use LlamaCppEmbeddings."
        )
    layers = metadata.get(f"{architecture}.block_count", 1)

    @cache
    def buffers(layout: Layout) -> Buffers:
        context = Context(weights, parameters.for_context(options, layout, on_gpu=on_gpu))
        context.close()
        return _parse_buffers(context.log, layers)

    tensors = dict(metadata[ggml.TENSORS])
    for name in parts_of(path.name)[1:]:
        tensors |= (ggml.read_metadata(path.with_name(name)) or {}).get(ggml.TENSORS, {})
    if on_gpu:  # A tied output layer is copied to the GPU, as the embeddings stay on the host.
        tensors.setdefault("output.weight", tensors.get("token_embd.weight", 0))
    return Footprint(
        layers, trained_context(metadata), tensors, buffers, is_recurrent=weights.is_recurrent
    )


def _parse_buffers(lines: Iterable[str], layers: int) -> Buffers:
    """Parse buffer sizes from the log, where each cache lists its layers and then its size."""
    caches, compute = [0] * layers, {}
    named: list[int] = []
    for line in lines:
        if layer := _LAYER.search(line):
            named.append(min(int(layer[1]), layers - 1))
        elif size := _CACHE.search(line):
            for index in (own := named or range(layers)):
                caches[index] += round(float(size[1]) * MIB / len(own))
            named = []
        elif size := _COMPUTE.search(line):
            compute[size[1]] = round(float(size[2]) * MIB)
    return Buffers(caches, max(compute.values(), default=0))
