"""Measures a model's memory needs with a trial load in llama.cpp that allocates nothing."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._hub.gguf import parts_of
from langchain_localllm._hub.projector import ProjectorFile

from . import ggml, head_checks, native, parameters
from .context import Context
from .devices import Device
from .head import MAX_BACKLOG
from .head_context import HeadContext
from .planning import GIB, LONGEST_CONTEXT, MIB, Buffers, Footprint, Layout
from .spec import LlamaCppOptions

# Sizes are parsed from the log, as llama.cpp's own breakdown is a C++ map that ctypes cannot read.
_LAYER = re.compile(r"layer +(\d+): dev = ")
_CACHE = re.compile(r"(?:^llama_(?:kv|memory)\w*:|layers = \d+,) size = +([\d.]+) MiB")
_COMPUTE = re.compile(r"(\S+) compute buffer size = +([\d.]+) MiB")
# Projectors that cut every picture into tiles of one size.
_FIXED_TILES = ("gemma3", "idefics3", "internvl", "llama4", "mlp")
# The others read a photo whole, in up to 4,096 tokens of four patches each.
_MOST_PATCHES = 16384


def trained_context(metadata: Mapping[str, Any]) -> int:
    return metadata.get(f"{metadata['general.architecture']}.context_length") or LONGEST_CONTEXT


def measure(
    path: Path,
    metadata: Mapping[str, Any],
    options: LlamaCppOptions,
    gpus: Sequence[Device] = (),
    *,
    on_gpu: bool,
    head: Path | None = None,
) -> Footprint:
    """Return a model's tensor sizes, and a function that sizes its buffers for any layout.

    `head` is the file with its multi-token head, which may be `path` itself.
    """
    trial = _trial(gpus, on_gpu=on_gpu)
    with native.recorded_log() as log:
        weights = native.Weights(path, {**parameters.from_user(options), **trial})
    architecture = metadata["general.architecture"]
    if not (weights.predicts_next_token and metadata.get(f"{architecture}.attention.causal", True)):
        raise ModelInvalidRequestError(
            f"{path} is an embedding, encoder-decoder or diffusion model ({architecture}). "
            "Choose one that predicts the next token, or for embeddings use LlamaCppEmbeddings."
        )
    head_weights = None
    if head == path:
        head_checks.check_loaded(head, log)
        head_weights = weights
    elif head:
        head_weights = head_checks.load_side_file(head, trial, metadata, weights)
    layers = metadata.get(f"{architecture}.block_count", 1)

    @cache
    def sizes(layout: Layout) -> tuple[Buffers, int]:
        """Return the model's buffers, and the bytes of its head's."""
        context = Context(weights, parameters.for_context(options, layout, on_gpu=on_gpu))
        with closing(context):
            fields = parameters.for_head(options, layout, on_gpu=on_gpu)
            head_bytes = _head_bytes(head_weights, fields, context) if head_weights else 0
        return _parse_buffers(context.log, layers), head_bytes

    def buffers(layout: Layout) -> Buffers:
        own, head_bytes = sizes(layout)
        # A head in the model's file is its last layer, and goes to that layer's device.
        *earlier, last = own.caches
        return Buffers([*earlier, last + head_bytes], own.compute) if head == path else own

    tensors, trained = tensor_sizes(path, metadata, on_gpu=on_gpu), trained_context(metadata)
    measured = Footprint(layers, trained, tensors, buffers, is_recurrent=weights.is_recurrent)
    if head is None or head == path:
        return measured
    side = sum(tensor_sizes(head, native.read_metadata(head), on_gpu=on_gpu).values())
    return replace(measured, extra_bytes=lambda layout: side + sizes(layout)[1])


def _head_bytes(weights: native.Weights, fields: Mapping[str, Any], model: Context) -> int:
    with closing(HeadContext(weights, fields, model)) as context:
        buffers = _parse_buffers(context.log, 1)
    # The float32 hidden rows of a pass: in the model's output, in backlogs and in the head's input.
    rows = 3 * fields["n_batch"] + fields["n_seq_max"] * MAX_BACKLOG
    cache_bytes = sum(buffers.caches) if context.has_own_cache else 0
    return int(cache_bytes + buffers.compute + 4 * weights.width * rows)


def measure_encoder(
    path: Path, metadata: Mapping[str, Any], fields: Mapping[str, Any], gpus: Sequence[Device]
) -> Footprint:
    """Return the sizes of an embedder or a cross-encoder, whose one context has these `fields`."""
    layers = metadata.get(f"{metadata['general.architecture']}.block_count", 1)
    context = Context(native.Weights(path, _trial(gpus, on_gpu=True)), fields)
    context.close()
    buffers = _parse_buffers(context.log, layers)
    tensors = tensor_sizes(path, metadata, on_gpu=True)
    return Footprint(layers, fields["n_ctx"], tensors, lambda _: buffers)


def projector_compute(projector: ProjectorFile) -> int:
    """Estimate the buffer in which a projector encodes the largest picture that it takes.

    The engine tells a size only through C++, and only for a smaller picture.
    """
    metadata = (projector.path.exists() and ggml.read_metadata(projector.path)) or {}
    vision = {key.removeprefix("clip.").removeprefix("vision."): v for key, v in metadata.items()}
    if not vision.get("patch_size"):  # It has not been downloaded.
        return GIB
    patches = _MOST_PATCHES
    if vision.get("projector_type") in _FIXED_TILES:
        patches = (vision.get("image_size", 0) // vision["patch_size"]) ** 2
    # A layer holds a few float32 rows for each patch at once.
    inner = 2 if any("ffn_gate" in name for name in vision[ggml.TENSORS]) else 1
    row = 4 * vision.get("embedding_length", 0) + inner * vision.get("feed_forward_length", 0)
    # Qwen2.5-VL masks its attention windows with a full float16 matrix.
    return int(4 * patches * row + 2 * patches**2 * bool(vision.get("n_wa_pattern")))


def _trial(gpus: Sequence[Device], *, on_gpu: bool) -> dict[str, Any]:
    mode = native.load_mode(use_mmap=False, use_mlock=False)
    return {"no_alloc": True, **mode, "n_gpu_layers": -1 if on_gpu else 0, "devices": gpus}


def tensor_sizes(path: Path, metadata: Mapping[str, Any], *, on_gpu: bool) -> dict[str, int]:
    """Return the bytes of each tensor, from all parts of a file."""
    tensors = dict(metadata[ggml.TENSORS])
    for name in parts_of(path.name)[1:]:
        tensors |= (ggml.read_metadata(path.with_name(name)) or {}).get(ggml.TENSORS, {})
    if on_gpu:  # A tied output layer is copied to the GPU, as the embeddings stay on the host.
        tensors.setdefault("output.weight", tensors.get("token_embd.weight", 0))
    return tensors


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
