"""What embeddings and cross-encoders share: limits, batches and turns."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError
from pydantic import Field

from langchain_localllm._common import progress
from langchain_localllm._runtime.request import nan_error
from langchain_localllm._runtime.vocabulary import check_text
from langchain_localllm._session.sharing import SharedEmbedder

from .base import LocalModel


class LocalEncoder(LocalModel):
    _activity: ClassVar[str] = "Embedding"

    truncate: bool = True
    """A text that is too long is cut with a warning. False raises `ContextOverflowError`."""
    batch_size: int = Field(default=32, ge=1)
    """The texts that go to the engine at once. Other threads get their turn in between."""

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        self._open(self._engine.embedding_modules or self._engine.modules)

    def _encode(self, inputs: Sequence[Any], options: dict[str, Any]) -> tuple[list[Any], int]:
        """A NumPy row for each input, and the tokens of all."""
        shared: SharedEmbedder = self._held()
        size = options.pop("batch_size", self.batch_size)
        counts = self._counts(shared, inputs, options)
        order = sorted(range(len(inputs)), key=counts.__getitem__)  # So that little is padding.
        found: dict[int, Any] = {}
        with progress.bar(self._activity, len(inputs), self.progress) as bar:
            for part in (order[at : at + size] for at in range(0, len(order), size)):
                with shared.alone() as embedder:
                    rows = embedder.embed([inputs[index] for index in part], options)
                found.update(zip(part, _finite(rows), strict=True))
                bar.update(len(part))
        return [found[index] for index in range(len(inputs))], sum(counts)

    def _counts(
        self, shared: SharedEmbedder, texts: Sequence[Any], options: Mapping[str, Any]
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
            warnings.warn(f"{problem} Their ends are left out. Split them first.", stacklevel=5)
        return counts


def _finite(rows: Any) -> Any:
    import numpy as np

    matrix = np.asarray(rows.tolist() if hasattr(rows, "tolist") else rows, np.float64)
    if not np.isfinite(matrix).all():
        raise nan_error()
    return matrix


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise ModelInvalidRequestError(
            f"Only text can be embedded or scored, not {type(text).__name__}."
        )
    check_text(text)
    return text
