"""Sessions of encoders: one embeds texts, and one scores (query, document) pairs."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError
from pydantic import Field

from langchain_localllm._common import progress
from langchain_localllm._engines.spec import LoadOptions
from langchain_localllm._runtime.request import nan_error
from langchain_localllm._runtime.shared_embedder import SharedEmbedder
from langchain_localllm._runtime.vocabulary import check_text

from .session import Session

_CALLER_LEVEL = 8  # The frames from the warning up to the caller of a public method.


class EncoderSettings(LoadOptions):
    truncate: bool = True
    """A text that is too long is cut with a warning. False raises `ContextOverflowError`."""
    batch_size: int = Field(default=32, ge=1)
    """How many texts go to the engine at once. Other threads get their turn in between."""
    max_queue: int | None = Field(default=None, ge=0)
    """If this many calls are waiting, raise `ModelRateLimitError`. Unset, any number wait."""
    timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Seconds for the whole call, waiting included, after which `ModelTimeoutError` is raised."""


class EmbeddingSettings(EncoderSettings):
    query_prefix: str = ""
    """Text to put before each query, such as "query: ". Even "" replaces a saved prompt."""
    document_prefix: str = ""
    """Text to put before each document. Even "" replaces a saved prompt."""
    normalize: bool = False
    """Scale each vector to length 1. Some models do so by themselves."""
    dimensions: int | None = Field(default=None, ge=1)
    """Keep only this many dimensions, for models trained for that. `normalize` applies after it."""

    def _prefix_and_engine_options(self, *, is_query: bool) -> tuple[str, dict[str, Any]]:
        """Return the text to put before each input, and the options for the engine's embedder."""
        return self.query_prefix if is_query else self.document_prefix, {}


Settings = TypeVar("Settings", bound=EncoderSettings)


class _EncoderSession(Session[Settings]):
    model_class = SharedEmbedder

    def open(self, modules: Sequence[str] = ()) -> None:
        super().open(modules or self.engine.embedding_modules)

    def limit_and_size(self) -> tuple[int, int]:
        """Return the most tokens that the model reads at once, and the bytes of its weights."""
        lease = self._acquire()
        with lease.model.locked() as embedder:
            return embedder.limit, embedder.size_bytes

    def _limits_of(self, given: Mapping[str, Any]) -> tuple[int | None, float | None]:
        return self.settings.max_queue, self.settings.timeout

    def _encode(
        self, inputs: Sequence[Any], options: dict[str, Any], label: str
    ) -> tuple[list[Any], int]:
        """Return a NumPy row for each input, and the total of their tokens."""
        lease, size = self._acquire(), options.pop("batch_size", self.settings.batch_size)
        counts = self._count_tokens(lease.model, inputs, options)
        order = sorted(range(len(inputs)), key=counts.__getitem__)  # So that little is padding.
        found: dict[int, Any] = {}
        with progress.bar(label, len(inputs), self.settings.progress) as bar:
            for batch in (order[at : at + size] for at in range(0, len(order), size)):
                with lease.model.locked() as embedder:
                    rows = embedder.embed([inputs[index] for index in batch], options)
                found.update(zip(batch, _finite_matrix(rows), strict=True))
                bar.update(len(batch))
        return [found[index] for index in range(len(inputs))], sum(counts)

    def _count_tokens(
        self, model: SharedEmbedder, texts: Sequence[Any], options: Mapping[str, Any]
    ) -> list[int]:
        """Return each text's token count. Warn or raise if any is over the model's limit."""
        counts, limit = [], 0
        for text in texts:
            with model.locked() as embedder:
                counts.append(embedder.count(text, options))
                limit = embedder.limit
        if long := [index for index, count in enumerate(counts) if count > limit]:
            problem = (
                f"{len(long)} of {len(texts)} texts are longer than the {limit} tokens that "
                f"{self.name} reads; the one at index {long[0]} has {counts[long[0]]}."
            )
            if not self.settings.truncate:
                raise ContextOverflowError(f"{problem} Split them, or pass truncate=True.")
            warnings.warn(
                f"{problem} Their ends are left out. Split them first.", stacklevel=_CALLER_LEVEL
            )
        return counts


class EmbeddingSession(_EncoderSession[EmbeddingSettings]):
    @property
    def _loader_name(self) -> str:
        return self.engine.embedding_loader

    def embed(
        self, texts: Sequence[str], *, is_query: bool, dimensions: int | None = None
    ) -> tuple[list[list[float]], int]:
        """Return a vector for each text, and the total of their tokens."""
        import numpy as np

        prefix, options = self.settings._prefix_and_engine_options(is_query=is_query)
        inputs = [prefix + checked_text(text) for text in texts]
        rows, tokens = self.run(partial(self._encode, inputs, options, "Embedding"))
        dimensions = dimensions or self.settings.dimensions
        if rows and dimensions and dimensions > len(rows[0]):
            raise ModelInvalidRequestError(
                f"{self.name} has only {len(rows[0])} dimensions. Lower `dimensions`."
            )
        rows = [row[:dimensions] for row in rows]
        if self.settings.normalize:
            rows = [row / max(float(np.linalg.norm(row)), 1e-12) for row in rows]
        return [row.tolist() for row in rows], tokens

    async def aembed(
        self, texts: Sequence[str], *, is_query: bool, dimensions: int | None = None
    ) -> tuple[list[list[float]], int]:
        return await self.arun(partial(self.embed, texts, is_query=is_query, dimensions=dimensions))


class CrossEncoderSession(_EncoderSession[EncoderSettings]):
    @property
    def _loader_name(self) -> str:
        return self.engine.cross_encoder_loader

    def score(self, pairs: Sequence[tuple[str, str]]) -> tuple[list[float], int]:
        """Return a score for each (query, document), and the total of their tokens."""
        inputs = [_checked_pair(pair) for pair in pairs]
        rows, tokens = self.run(partial(self._encode, inputs, {}, "Scoring"))
        return [float(row[0]) for row in rows], tokens

    async def ascore(self, pairs: Sequence[tuple[str, str]]) -> tuple[list[float], int]:
        return await self.arun(partial(self.score, pairs))


def _finite_matrix(rows: Any) -> Any:
    import numpy as np

    matrix = np.asarray(rows.tolist() if hasattr(rows, "tolist") else rows, np.float64)
    if not np.isfinite(matrix).all():
        raise nan_error()
    return matrix


def _checked_pair(pair: object) -> tuple[str, str]:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ModelInvalidRequestError(f"Give a list of (query, document), not of {pair!r:.100}.")
    return checked_text(pair[0]), checked_text(pair[1])


def checked_text(text: object) -> str:
    """Return `text`, or raise if it is not a string that a tokenizer can take."""
    if not isinstance(text, str):
        raise ModelInvalidRequestError(
            f"Only text can be embedded or scored, not {type(text).__name__}."
        )
    check_text(text)
    return text
