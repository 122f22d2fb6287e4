"""Images through llama.cpp's mtmd library and a model's projector."""

import ctypes
import math
import os
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from llama_cpp import llama_pos
from llama_cpp import mtmd_cpp as mtmd
from PIL.Image import Image as Pixels

from langchain_localllm._hub.projector import ProjectorFile
from langchain_localllm._runtime.images import Image, ImageMemo
from langchain_localllm._runtime.prompt import Media, Part
from langchain_localllm._runtime.request import closed_error
from langchain_localllm._runtime.scheduling.runner import (
    BatchEntry,
    CacheFullError,
    DeviceFailedError,
)
from langchain_localllm._runtime.vision import PromptText, Vision
from langchain_localllm._runtime.vocabulary import Vocabulary

from . import devices, native
from .context import Context, check_decode
from .devices import Device
from .footprint import projector_compute

_LEAST_SHRINKING = 0.97


@dataclass(frozen=True)
class _Tile:
    tokens: int
    positions: int


class _Projector:
    def __init__(
        self, path: Path, weights: native.Weights, threads: int, gpu: Device | None
    ) -> None:
        mtmd.mtmd_helper_log_set(native.log_callback, None)
        place = {"use_gpu": bool(gpu), "device": gpu and gpu.handle}
        fields = {**place, "n_threads": threads, "warmup": False, "print_timings": False}
        parameters = native.with_fields(mtmd.mtmd_context_params_default(), fields)
        native.take_errors()
        self.handle = mtmd.mtmd_init_from_file(os.fsencode(path), weights.handle, parameters)
        if self.handle:
            native.free_with(self, mtmd.mtmd_free, self.handle)
        if not (self.handle and mtmd.mtmd_support_vision(self.handle)):
            raise ModelInvalidRequestError(
                f"{path} is no projector of images for this model ({native.take_errors()}). "
                "Name the one that was made with it as `mmproj`."
            )
        self._weights = weights


class _Chunks:
    """An image as mtmd preprocesses it: a list of tiles and of the text tokens around them."""

    def __init__(self, projector: _Projector, digest: str, pixels: Pixels) -> None:
        self.digest = digest
        data = bytearray(pixels.tobytes())
        bitmap = mtmd.mtmd_bitmap_init(*pixels.size, (ctypes.c_uint8 * len(data)).from_buffer(data))
        self._handle = mtmd.mtmd_input_chunks_init()
        native.free_with(self, mtmd.mtmd_input_chunks_free, self._handle)
        part = ctypes.pointer(mtmd.mtmd_input_part(None, bitmap))
        status = mtmd.mtmd_tokenize_from_parts(projector.handle, self._handle, part, 1, False)
        mtmd.mtmd_bitmap_free(bitmap)
        if status:
            raise ModelInvalidRequestError(
                f"This model cannot take an image: {native.take_errors()}"
            )

    def __getitem__(self, index: int) -> Any:
        return mtmd.mtmd_input_chunks_get(self._handle, index)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(mtmd.mtmd_input_chunks_size(self._handle)))


def _preprocess(projector: _Projector, image: Image, n_ubatch: int) -> _Chunks:
    """Preprocess an image, scaled down if need be until each non-causal tile fits one micro-batch.

    llama.cpp aborts the process on a larger tile.
    """
    whole = pixels = image.pixels()
    while True:
        chunks = _Chunks(projector, image.digest, pixels)
        tokens = max((_non_causal_tokens(projector, chunk) for chunk in chunks), default=0)
        if tokens <= n_ubatch:
            return chunks
        if max(pixels.size) == 1:  # Its tiles have a fixed size.
            raise ModelInvalidRequestError(
                f"This model reads an image's {tokens} tokens in one pass. Load it with "
                f'n_batch={tokens} and model_kwargs={{"n_ubatch": {tokens}}}.'
            )
        scale = min(math.sqrt(n_ubatch / tokens), _LEAST_SHRINKING)
        width, height = (max(1, int(side * scale)) for side in pixels.size)
        pixels = whole.resize((width, height))


def _non_causal_tokens(projector: _Projector, chunk: Any) -> int:
    is_tile = mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT
    is_non_causal = is_tile and mtmd.mtmd_decode_use_non_causal(projector.handle, chunk)
    return int(mtmd.mtmd_input_chunk_get_n_tokens(chunk)) if is_non_causal else 0


class MtmdVision(Vision):
    """Encodes images with a projector, which is downloaded and loaded for the first image."""

    placeholder, is_templated = "<__media__>", False

    def __init__(
        self,
        file: ProjectorFile,
        weights: native.Weights,
        threads: int,
        n_ubatch: int,
        gpu: Device | None,
    ) -> None:
        self._file, self._threads, self._gpu = file, threads, gpu
        self._weights: native.Weights | None = weights
        devices.reserve(self, gpu, file.size + projector_compute(file))
        self._loaded: _Projector | None = None
        self._loading = threading.Lock()
        self._n_ubatch = n_ubatch
        self._layouts = ImageMemo[list[list[int] | _Tile]]()
        self._latest: _Chunks | None = None
        self._encoded = ""

    def encode(self, prompt: PromptText, vocabulary: Vocabulary) -> list[Part]:
        return self._interleaved(prompt, vocabulary, self._parts)

    def prefill(self, context: Context, entry: BatchEntry, media: Media) -> None:
        """Encode a tile and add it to the KV cache, on the worker. A retry reuses the encoding."""
        projector, chunks = self._projector(), self._chunks(media.image)
        if self._encoded != media.digest:
            self._encoded = ""
            self._encode_tile(projector, chunks[media.chunk])
            self._encoded = media.digest
        embeddings, start = mtmd.mtmd_get_output_embd(projector.handle), entry.rope_position
        status = mtmd.mtmd_helper_decode_image_chunk(
            *(projector.handle, context.handle, chunks[media.chunk], embeddings),
            *(start, entry.slot, context.n_batch, llama_pos()),
            *(mtmd.mtmd_helper_post_decode_callback(), None),
        )
        try:
            check_decode(status)
        except CacheFullError:
            context.remove(entry.slot, start)
            raise
        context.synchronize()

    def close(self) -> None:
        self._weights = self._loaded = self._latest = None
        devices.reserve(self, None, 0)

    def _encode_tile(self, projector: _Projector, chunk: Any) -> None:
        def encode() -> None:
            if mtmd.mtmd_encode_chunk(projector.handle, chunk):
                raise RuntimeError(f"llama.cpp cannot encode an image: {native.take_errors()}")

        if native.logs_error(encode):  # As in a pass, only the log tells that Metal has failed.
            raise DeviceFailedError(f"The projector's device failed: {native.take_errors()}")

    def _projector(self) -> _Projector:
        with self._loading:
            if (weights := self._weights) is None:
                raise closed_error()
            projector = self._loaded = self._loaded or self._load(weights)
        return projector

    def _load(self, weights: native.Weights) -> _Projector:
        """Load the projector on its GPU, or on the CPU if the room for it has been taken."""
        path, gpu = self._file.fetch(), self._gpu
        compute = projector_compute(replace(self._file, path=path))
        devices.reserve(self, None, 0)
        if gpu and gpu.free_bytes() < self._file.size + compute:
            warnings.warn(
                f"{gpu.name} has no room for the projector, so images are encoded on the CPU, "
                "which is slow. Load the model again, or with fewer `n_gpu_layers`.",
                stacklevel=2,
            )
            gpu = None
        devices.reserve(self, gpu, compute)  # That buffer grows with the pictures.
        return _Projector(path, weights, self._threads, gpu)

    def _chunks(self, image: Image) -> _Chunks:
        chunks = self._latest
        if chunks is None or chunks.digest != image.digest:
            chunks = self._latest = _preprocess(self._projector(), image, self._n_ubatch)
        return chunks

    def _parts(self, image: Image) -> list[Part]:
        def media(index: int, tile: _Tile) -> Media:
            digest, saved_positions = f"{image.digest}:{index}", tile.tokens - tile.positions
            return Media(digest, [0] * tile.tokens, image, index, saved_positions)

        layout = enumerate(self._layouts.get(image, self._layout))
        return [media(index, part) if isinstance(part, _Tile) else part for index, part in layout]

    def _layout(self, image: Image) -> list[list[int] | _Tile]:
        chunks = self._chunks(image)  # The local reference keeps each chunk alive.
        layout: list[list[int] | _Tile] = []
        for chunk in chunks:
            count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.c_size_t())
                layout.append(tokens[:count])
                continue
            layout.append(_Tile(count, mtmd.mtmd_input_chunk_get_n_pos(chunk)))
        return layout
