"""Images through llama.cpp's mtmd library and a model's projector."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from llama_cpp import llama_pos
from llama_cpp import mtmd_cpp as mtmd

from langchain_localllm._runtime.images import Image, ImageMemo
from langchain_localllm._runtime.prompt import Media, Part
from langchain_localllm._runtime.request import closed_error
from langchain_localllm._runtime.scheduling.runner import BatchEntry, CacheFullError
from langchain_localllm._runtime.vision import PromptText, Vision
from langchain_localllm._runtime.vocabulary import Vocabulary

from . import native
from .context import Context, check_decode


@dataclass(frozen=True)
class _Tile:
    tokens: int
    positions: int


class _Projector:
    def __init__(self, path: Path, weights: native.Weights, threads: int, *, on_gpu: bool) -> None:
        mtmd.mtmd_helper_log_set(native.log_callback, None)
        fields = {"use_gpu": on_gpu, "n_threads": threads, "warmup": False, "print_timings": False}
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

    def __init__(self, projector: _Projector, image: Image) -> None:
        self.digest, pixels = image.digest, image.pixels()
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


class MtmdVision(Vision):
    """Encodes images with a projector, which is downloaded and loaded for the first image."""

    placeholder, is_templated = "<__media__>", False

    def __init__(
        self,
        fetch: Callable[[], Path],
        weights: native.Weights,
        threads: int,
        n_ubatch: int,
        *,
        on_gpu: bool,
    ) -> None:
        self._load: Callable[[], _Projector] | None
        self._load = lambda: _Projector(fetch(), weights, threads, on_gpu=on_gpu)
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
            if mtmd.mtmd_encode_chunk(projector.handle, chunks[media.chunk]):
                raise RuntimeError(f"llama.cpp cannot encode an image: {native.take_errors()}")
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

    def close(self) -> None:
        self._load = self._loaded = self._latest = None

    def _projector(self) -> _Projector:
        with self._loading:
            if (load := self._load) is None:
                raise closed_error()
            projector = self._loaded = self._loaded or load()
        return projector

    def _chunks(self, image: Image) -> _Chunks:
        chunks = self._latest
        if chunks is None or chunks.digest != image.digest:
            chunks = self._latest = _Chunks(self._projector(), image)
        return chunks

    def _parts(self, image: Image) -> list[Part]:
        def media(index: int, tile: _Tile) -> Media:
            digest, saved_positions = f"{image.digest}:{index}", tile.tokens - tile.positions
            return Media(digest, [0] * tile.tokens, image, index, saved_positions)

        layout = enumerate(self._layouts.get(image, self._layout))
        return [media(index, part) if isinstance(part, _Tile) else part for index, part in layout]

    def _layout(self, image: Image) -> list[list[int] | _Tile]:
        projector, chunks = self._projector(), self._chunks(image)
        layout: list[list[int] | _Tile] = []
        for chunk in chunks:
            count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.c_size_t())
                layout.append(tokens[:count])
                continue
            # llama.cpp aborts the process if a non-causal tile does not fit in one micro-batch.
            if count > self._n_ubatch and mtmd.mtmd_decode_use_non_causal(projector.handle, chunk):
                raise ModelInvalidRequestError(
                    f"This model reads an image's {count} tokens in one pass. Load it with "
                    f'n_batch={count} and model_kwargs={{"n_ubatch": {count}}}.'
                )
            layout.append(_Tile(count, mtmd.mtmd_input_chunk_get_n_pos(chunk)))
        return layout
