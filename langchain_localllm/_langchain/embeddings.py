"""Embeddings on any engine."""

import warnings
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from langchain_core.embeddings import Embeddings
from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError
from pydantic import Field

from langchain_localllm._common import progress
from langchain_localllm._runtime.request import nan_error
from langchain_localllm._runtime.vocabulary import check_text
from langchain_localllm._session.sharing import SharedEmbedder, share_embedder

from .base import LocalModel


class LocalEmbeddings(LocalModel, Embeddings):
    query_prefix: str = ""
    """Put before each query, as E5's "query: " is."""
    document_prefix: str = ""
    """Put before each document."""
    normalize: bool = False
    """Scale each vector to length 1. Some models do so by themselves."""
    truncate: bool = True
    """A text that is too long is cut with a warning. False raises `ContextOverflowError`."""
    batch_size: int = Field(default=32, ge=1)
    """The texts that go to the engine at once. Other threads get their turn in between."""

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        self._open(self._engine.embedding_modules or self._engine.modules)

    def _acquire(self) -> SharedEmbedder:
        return share_embedder(resolve_name(self._engine.embedding_loader)(self))

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        """One vector for each text."""
        if isinstance(texts, str):
            raise ModelInvalidRequestError("Give a list of texts. For one, use `embed_query`.")
        return self._embed(texts, self.document_prefix, self._engine_options(is_query=False))

    def embed_query(self, text: str) -> list[float]:
        return self._embed([text], self.query_prefix, self._engine_options(is_query=True))[0]

    def _engine_options(self, *, is_query: bool) -> dict[str, Any]:
        return {}

    def _embed(
        self, given: Sequence[str], prefix: str, options: dict[str, Any]
    ) -> list[list[float]]:
        shared: SharedEmbedder = self._held()
        texts = [prefix + _checked(text) for text in given]
        size = options.pop("batch_size", self.batch_size)
        counts = self._counts(shared, texts, options)
        order = sorted(range(len(texts)), key=counts.__getitem__)  # So that little is padding.
        vectors: dict[int, list[float]] = {}
        with progress.bar("Embedding", len(texts), self.progress) as bar:
            for part in (order[at : at + size] for at in range(0, len(order), size)):
                with shared.alone() as embedder:
                    rows = embedder.embed([texts[index] for index in part], options)
                vectors.update(zip(part, self._finished(rows), strict=True))
                bar.update(len(part))
        return [vectors[index] for index in range(len(texts))]

    def _counts(
        self, shared: SharedEmbedder, texts: Sequence[str], options: Mapping[str, Any]
    ) -> list[int]:
        counts, limit = [], 0
        for text in texts:
            with shared.alone() as embedder:
                counts.append(embedder.count(text, options))
                limit = embedder.limit
        if long := [index for index, count in enumerate(counts) if count > limit]:
            problem = (
                f"{len(long)} of {len(texts)} texts are longer than the {limit} tokens that "
                f"{self.model} reads; the one at index {long[0]} has {counts[long[0]]}."
            )
            if not self.truncate:
                raise ContextOverflowError(f"{problem} Split them, or pass truncate=True.")
            warnings.warn(f"{problem} Their ends are left out. Split them first.", stacklevel=4)
        return counts

    def _finished(self, rows: Any) -> list[list[float]]:
        import numpy as np

        matrix = np.asarray(rows.tolist() if hasattr(rows, "tolist") else rows, np.float64)
        if not np.isfinite(matrix).all():
            raise nan_error()
        if self.normalize:
            matrix /= np.linalg.norm(matrix, axis=1, keepdims=True).clip(min=1e-12)
        return list(matrix.tolist())


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise ModelInvalidRequestError(f"Only text can be embedded, not {type(text).__name__}.")
    check_text(text)
    return text
