"""Puts retrieved documents in order with a cross-encoder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from langchain_core.callbacks import Callbacks
from langchain_core.cross_encoders import BaseCrossEncoder
from langchain_core.documents import BaseDocumentCompressor, Document
from langchain_core.exceptions import ModelInvalidRequestError
from pydantic import ConfigDict, Field, PrivateAttr

from langchain_localllm._common import public
from langchain_localllm._runtime.limits import CallLimits

from .base import session_of
from .encoders import LocalCrossEncoder
from .loader import load_cross_encoder


@public
class Reranker(BaseDocumentCompressor):
    """Keeps the documents that best fit a query, as a cross-encoder scores them.

    Install:
        In a clone of the project: `pip install ".[transformers]"`, or `".[llamacpp]"` for GGUF.

    Construct:
        ```python
        from langchain_localllm import Reranker

        reranker = Reranker(model="cross-encoder/ms-marco-MiniLM-L6-v2", top_n=3)
        ```

    Rerank:
        ```python
        best = reranker.compress_documents(retriever.invoke(question), question)
        best[0].metadata["relevance_score"]
        ```

    `close()`, or the end of a `with` block, frees a model that it has loaded itself.
    """

    model_config = ConfigDict(
        arbitrary_types_allowed=True, extra="forbid", use_attribute_docstrings=True
    )

    model: BaseCrossEncoder | str | Path = Field(frozen=True)
    """A cross-encoder, or the path or the Hugging Face id of one."""
    top_n: int | None = Field(default=3, ge=1)
    """How many documents to keep. None keeps all."""
    min_score: float | None = Field(default=None, ge=0, le=1)
    """Leave out documents of a lower relevance. `relevance_score` then runs from 0 to 1 too."""

    _loaded: LocalCrossEncoder | None = PrivateAttr(default=None)

    def model_post_init(self, context: Any, /) -> None:
        self._cross_encoder()

    def _cross_encoder(self) -> BaseCrossEncoder:
        if isinstance(self.model, BaseCrossEncoder):
            return self.model
        if self._loaded is None:
            self._loaded = load_cross_encoder(self.model)
        return self._loaded

    async def acompress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> list[Document]:
        """The async form of `compress_documents`. Cancelling stops it after the current batch."""
        return await CallLimits().arun(partial(self.compress_documents, documents, query))

    def compress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> list[Document]:
        """Return copies of the best `top_n`, best first, with `relevance_score` in the metadata."""
        scores = self._score([(query, one.page_content) for one in documents])
        ranked = sorted(zip(scores, documents, strict=True), key=lambda pair: -pair[0])
        return [
            one.model_copy(update={"metadata": {**one.metadata, "relevance_score": float(score)}})
            for score, one in ranked[: self.top_n]
            if self.min_score is None or score >= self.min_score
        ]

    def _score(self, pairs: list[tuple[str, str]]) -> list[float]:
        """Return the model's own scores, or with `min_score` its probabilities of relevance."""
        model = self._cross_encoder()
        if self.min_score is None:
            return model.score(pairs)
        if isinstance(model, LocalCrossEncoder):
            return list(session_of(model).score(pairs, as_probability=True)[0])
        scores = model.score(pairs)
        if outside := [score for score in scores if not 0 <= score <= 1]:
            raise ModelInvalidRequestError(
                f"`min_score` needs scores from 0 to 1, and {type(model).__name__} gave "
                f"{outside[0]:g}. Have it apply a sigmoid, or give Reranker the model's path or id."
            )
        return scores

    def close(self) -> None:
        """Release the model, unless it was given as an object."""
        if self._loaded:
            self._loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "__dict__": {"min_score": None, **state["__dict__"]}})

    def __copy__(self) -> Self:
        """Return a copy that opens its own cross-encoder on first use."""
        copy = super().__copy__()
        copy._loaded = None
        return copy
