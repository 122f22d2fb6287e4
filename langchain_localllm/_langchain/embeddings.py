"""Embeddings on any engine."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from langchain_core.embeddings import Embeddings
from langchain_core.exceptions import ModelInvalidRequestError
from pydantic import Field

from langchain_localllm._session.sharing import SharedEmbedder, share_embedder

from .encoder import LocalEncoder, checked_text


class LocalEmbeddings(LocalEncoder, Embeddings):
    query_prefix: str = ""
    """Put before each query, as E5's "query: " is. Even "" replaces the model's saved prompt."""
    document_prefix: str = ""
    """The same for each document."""
    normalize: bool = False
    """Scale each vector to length 1. Some models do so by themselves."""
    dimensions: int | None = Field(default=None, ge=1)
    """Keep only this many, for models trained to be shortened. `normalize` applies afterwards."""

    def _acquire(self) -> SharedEmbedder:
        return share_embedder(resolve_name(self._engine.embedding_loader)(self))

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        """One vector for each text."""
        if isinstance(texts, str):
            raise ModelInvalidRequestError("Give a list of texts. For one, use `embed_query`.")
        return self._embed(texts, self.document_prefix, self._engine_options(is_query=False))[0]

    def embed_query(self, text: str) -> list[float]:
        return self._embed([text], self.query_prefix, self._engine_options(is_query=True))[0][0]

    def _engine_options(self, *, is_query: bool) -> dict[str, Any]:
        return {}

    def _embed(
        self, texts: Sequence[str], prefix: str, options: dict[str, Any]
    ) -> tuple[list[list[float]], int]:
        rows, tokens = self._encode([prefix + checked_text(text) for text in texts], options)
        return [self._finished(row) for row in rows], tokens

    def _finished(self, row: Any) -> list[float]:
        import numpy as np

        if self.dimensions and self.dimensions > len(row):
            raise ModelInvalidRequestError(
                f"{self.model} has only {len(row)} dimensions. Lower `dimensions`."
            )
        row = row[: self.dimensions]
        return list(
            (row / max(float(np.linalg.norm(row)), 1e-12) if self.normalize else row).tolist()
        )
