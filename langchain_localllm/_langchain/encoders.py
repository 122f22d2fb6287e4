"""The base classes of embedding models and cross-encoders, on any engine."""

from functools import partial
from typing import TYPE_CHECKING

from langchain_core.cross_encoders import BaseCrossEncoder
from langchain_core.embeddings import Embeddings
from langchain_core.exceptions import ModelInvalidRequestError
from pydantic import PrivateAttr

from langchain_localllm._session.encoders import (
    CrossEncoderSession,
    EmbeddingSession,
    EmbeddingSettings,
    EncoderSettings,
)

from .base import LocalModel
from .fields import fields_only


@fields_only
class _EmbeddingFields(EmbeddingSettings): ...


class LocalEmbeddings(LocalModel, _EmbeddingFields, Embeddings):
    """An embedding model on any engine.

    Embed:
        ```python
        embeddings.embed_query("Where is Oslo?")
        embeddings.embed_documents(["Oslo is in Norway.", "Lima is in Peru."])
        ```

    Main options of every engine:
        query_prefix, document_prefix: Put before each text, for models trained with them.
        dimensions: Shorten each vector, for models trained to be shortened.
        normalize: Scale each vector to length 1.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """

    _session_class = EmbeddingSession
    if TYPE_CHECKING:
        _session: EmbeddingSession = PrivateAttr()

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        """Return one vector for each text."""
        if isinstance(texts, str):
            raise ModelInvalidRequestError("Give a list of texts. For one, use `embed_query`.")
        return self._session.embed(texts, is_query=False)[0]

    def embed_query(self, text: str) -> list[float]:
        """Return the vector of a search query."""
        return self._session.embed([text], is_query=True)[0][0]

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        """The async form of `embed_documents`. Cancelling it stops it after the current batch."""
        return await self._session.arun(partial(self.embed_documents, texts))

    async def aembed_query(self, text: str) -> list[float]:
        """The async form of `embed_query`."""
        return await self._session.arun(partial(self.embed_query, text))

    @property
    def max_input_tokens(self) -> int:
        """The most tokens, as `get_num_tokens` counts them, of a document that fits one window."""
        return self._session.room_for_text()

    def get_num_tokens(self, text: str) -> int:
        """Return a text's length in the model's tokens, for a splitter's `length_function`."""
        return self._session.count_tokens(text)


@fields_only
class _CrossEncoderFields(EncoderSettings): ...


class LocalCrossEncoder(LocalModel, _CrossEncoderFields, BaseCrossEncoder):
    """A cross-encoder on any engine.

    Score:
        ```python
        scorer.score([("Where is Oslo?", "Oslo is in Norway."), ("Where is Oslo?", "Ice is cold.")])
        ```

    `Reranker` puts documents in order with it. `close()`, or the end of a `with` block, frees it.
    """

    _session_class = CrossEncoderSession
    if TYPE_CHECKING:
        _session: CrossEncoderSession = PrivateAttr()

    def score(self, text_pairs: list[tuple[str, str]]) -> list[float]:
        """Return how well each (query, document) fits. Higher is better, on the model's scale."""
        return self._session.score(text_pairs)[0]
