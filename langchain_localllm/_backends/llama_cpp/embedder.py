"""Pooled embeddings from a GGUF file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._backends import hardware
from langchain_localllm._backends.llama_cpp import ggml, native
from langchain_localllm._backends.llama_cpp.loading import read_metadata
from langchain_localllm._backends.llama_cpp.native import Row
from langchain_localllm._runtime.embedder import cut_before_closing

_SEQUENCES = 32
# A text is read in one pass, whose memory grows with the square of its length.
_LONGEST_DEFAULT = 2048
_POOLINGS = {1: "mean", 2: "cls", 3: "last"}
_RERANKER = 4


@dataclass(frozen=True)
class Settings:
    path: Path
    n_ctx: int | None
    n_batch: int | None
    n_threads: int | None
    n_gpu_layers: int | None
    pooling: str | None
    cache_type: str
    use_mlock: bool


class LlamaEmbedder:
    def __init__(self, settings: Settings, shown: bool | None) -> None:
        native.initialize()
        metadata = read_metadata(settings.path)
        architecture = metadata["general.architecture"]
        trained = metadata.get(f"{architecture}.context_length") or _LONGEST_DEFAULT
        # Past its trained positions, an encoder aborts the process.
        self.limit = min(trained, settings.n_ctx or _LONGEST_DEFAULT)
        own_pooling = metadata.get(f"{architecture}.pooling_type", 0)
        if own_pooling == _RERANKER:
            raise ModelInvalidRequestError(f"{settings.path} reranks. Choose an embedding model.")
        layers = -1 if settings.n_gpu_layers is None else settings.n_gpu_layers
        mode = native.load_mode(use_mmap=None, use_mlock=settings.use_mlock)
        self._weights = native.Weights(settings.path, {"n_gpu_layers": layers, **mode}, shown)
        self._pass_tokens = settings.n_batch or 512
        size = max(self.limit, self._pass_tokens, _SEQUENCES)
        pooling = settings.pooling or _POOLINGS.get(own_pooling, "mean")
        self._context = native.Context(
            self._weights,
            {
                **dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), size),
                **dict.fromkeys(("type_k", "type_v"), ggml.cache_type(settings.cache_type)),
                **dict.fromkeys(
                    ("n_threads", "n_threads_batch"),
                    settings.n_threads or hardware.performance_cores(),
                ),
                "n_seq_max": _SEQUENCES,
                "kv_unified": True,
                "embeddings": True,
                "pooling_type": native.pooling_type(pooling),
            },
        )

    def count(self, text: str, options: Mapping[str, Any]) -> int:
        return len(self._tokens(text))

    def embed(self, texts: Sequence[str], options: Mapping[str, Any]) -> list[Row]:
        bare = self._weights.tokenize(b"", as_document=True)
        closing = len(bare) - (bare[:1] == [self._weights.bos])
        documents = [cut_before_closing(self._tokens(t), self.limit, closing) for t in texts]
        return [row for part in self._passes(documents) for row in self._context.embed(part)]

    def close(self) -> None:
        self._context.close()
        del self._weights

    def _tokens(self, text: str) -> list[int]:
        # Pooling needs a token, which an empty text lacks if the model adds none.
        return self._weights.tokenize(text.encode(), as_document=True) or [self._weights.eos]

    def _passes(self, documents: Sequence[list[int]]) -> Iterator[list[list[int]]]:
        part: list[list[int]] = []
        for tokens in documents:
            is_full = len(tokens) + sum(map(len, part)) > self._pass_tokens
            if part and (is_full or len(part) == _SEQUENCES):
                yield part
                part = []
            part.append(tokens)
        yield part
