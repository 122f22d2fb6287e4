"""Pooled embeddings from a GGUF file."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._hub.gguf import find_gguf
from langchain_localllm._hub.sources import version_of
from langchain_localllm._runtime.loaded import Embedder, cut_before_closing

from .. import hardware
from ..spec import Loader, detach
from . import ggml, native
from .loading import as_asked, read_metadata
from .native import Row
from .spec import LlamaCppEmbeddingOptions

_SEQUENCES = 32
# A text is read in one pass, whose memory grows with the square of its length.
_LONGEST_DEFAULT = 2048
_POOLINGS = {1: "mean", 2: "cls", 3: "last"}
_RERANKER = 4


def loader(options: LlamaCppEmbeddingOptions) -> Loader[Embedder]:
    path, (own, key) = find_gguf(options._source), detach(options, LlamaCppEmbeddingOptions)
    return Loader((key, version_of(path)), as_asked(options, partial(LlamaEmbedder, path, own)))


class LlamaEmbedder:
    def __init__(self, path: Path, own: LlamaCppEmbeddingOptions) -> None:
        native.initialize()
        metadata = read_metadata(path)
        architecture = metadata["general.architecture"]
        trained = metadata.get(f"{architecture}.context_length") or _LONGEST_DEFAULT
        # Past its trained positions, an encoder aborts the process.
        self.limit = min(trained, own.n_ctx or _LONGEST_DEFAULT)
        own_pooling = metadata.get(f"{architecture}.pooling_type", 0)
        if own_pooling == _RERANKER:
            raise ModelInvalidRequestError(f"{path} reranks. Choose an embedding model.")
        layers = -1 if own.n_gpu_layers is None else own.n_gpu_layers
        mode = native.load_mode(use_mmap=None, use_mlock=own.use_mlock)
        self._weights = native.Weights(path, {"n_gpu_layers": layers, **mode}, own.progress)
        self._pass_tokens = own.n_batch or 512
        size = max(self.limit, self._pass_tokens, _SEQUENCES)
        pooling = own.pooling or _POOLINGS.get(own_pooling, "mean")
        threads = own.n_threads or hardware.performance_cores()
        self._context = native.Context(
            self._weights,
            {
                **dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), size),
                **dict.fromkeys(("type_k", "type_v"), ggml.cache_type(own.cache_type)),
                **dict.fromkeys(("n_threads", "n_threads_batch"), threads),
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
        closing = len(bare) - 1 if bare[:1] == [self._weights.bos] else len(bare)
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
