"""Sessions of encoders: one embeds texts, and one scores (query, document) pairs."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError
from pydantic import Field

from langchain_localllm._common import progress
from langchain_localllm._engines.spec import LoadOptions
from langchain_localllm._runtime.pool import Lease
from langchain_localllm._runtime.request import nan_error
from langchain_localllm._runtime.shared_embedder import SharedEmbedder
from langchain_localllm._runtime.vocabulary import check_text

from .session import Session
from .windows import Input, NewReader, PairReader, Reader, TextReader

_CALLER_LEVEL = 8  # The frames from the warning up to the caller of a public method.


class EncoderSettings(LoadOptions):
    truncate: bool | None = None
    """Unset, a long text is read in windows. True cuts it with a warning, and False refuses it."""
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

    def _counter(
        self, lease: Lease, options: Mapping[str, Any]
    ) -> tuple[Callable[[Any], int], int]:
        """Return a function that counts an input's tokens, and how many the model reads."""

        def count(text: Any) -> int:
            with lease.model.locked() as embedder:
                return int(embedder.count(text, options))

        with lease.model.locked() as embedder:
            return count, embedder.limit

    def _encode(
        self, texts: Sequence[Any], new_reader: NewReader, options: dict[str, Any], label: str
    ) -> tuple[list[Any], int]:
        """Return a NumPy row for each text or pair, and the total of the tokens that were read."""
        lease, size = self._acquire(), options.pop("batch_size", self.settings.batch_size)
        groups = self._inputs_of(texts, reader := new_reader(*self._counter(lease, options)))
        inputs = [one for group in groups for one in group]
        counts = [min(one.tokens, reader.limit) for one in inputs]
        order = sorted(range(len(inputs)), key=counts.__getitem__)  # So that little is padding.
        found: dict[int, Any] = {}
        with progress.bar(label, len(inputs), self.settings.progress) as bar:
            for batch in (order[at : at + size] for at in range(0, len(order), size)):
                with lease.model.locked() as embedder:
                    rows = embedder.embed([inputs[index].value for index in batch], options)
                found.update(zip(batch, _finite_matrix(rows), strict=True))
                bar.update(len(batch))
        in_order = (found[index] for index in range(len(inputs)))
        rows = [reader.combine(group, [next(in_order) for _ in group]) for group in groups]
        with lease.model.locked() as embedder:
            return embedder.quantize(rows, options) if rows else [], sum(counts)

    def _inputs_of(self, texts: Sequence[Any], reader: Reader) -> list[list[Input]]:
        """Return the inputs of each text. `truncate` decides what becomes of a long one."""
        inputs, warning = [[reader.head(text)] for text in texts], ""
        long = [index for index, [head] in enumerate(inputs) if head.tokens > reader.limit]
        window = f"the {reader.limit} tokens that {self.name} reads"
        if self.settings.truncate is None:
            for index in long:
                inputs[index] = reader.windows(texts[index])
            if isinstance(reader, PairReader) and reader.has_cut_query:
                warning = f"A query takes too many of {window}. Its end is left out. Shorten it."
        elif long:
            problem = (
                f"{len(long)} of {len(texts)} texts are longer than {window}; the first is at "
                f"index {long[0]}."
            )
            if not self.settings.truncate:
                raise ContextOverflowError(f"{problem} Split them, or pass truncate=True.")
            warning = f"{problem} Their ends are left out. Split them first."
        if warning:
            warnings.warn(warning, stacklevel=_CALLER_LEVEL)
        return inputs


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
        inputs, reader = [checked_text(text) for text in texts], partial(TextReader, prefix)
        rows, tokens = self.run(partial(self._encode, inputs, reader, options, "Embedding"))
        dimensions = dimensions or self.settings.dimensions
        if rows and dimensions and dimensions > len(rows[0]):
            raise ModelInvalidRequestError(
                f"{self.name} has only {len(rows[0])} dimensions. Lower `dimensions`."
            )
        rows = [row[:dimensions] for row in rows]
        if self.settings.normalize:
            rows = [row / max(float(np.linalg.norm(row)), 1e-12) for row in rows]
        return [row.tolist() for row in rows], tokens

    def count_tokens(self, text: str) -> int:
        """Return a text's own tokens, without a prefix or the model's markers."""
        count, _ = self._counter(self._acquire(), {"prefix": ""})
        return count(checked_text(text)) - count("")

    def room_for_text(self) -> int:
        """Return how many tokens a document can have beside its prefix and the model's markers."""
        prefix, options = self.settings._prefix_and_engine_options(is_query=False)
        count, limit = self._counter(self._acquire(), options)
        return max(0, limit - count(prefix))


class CrossEncoderSession(_EncoderSession[EncoderSettings]):
    @property
    def _loader_name(self) -> str:
        return self.engine.cross_encoder_loader

    def score(
        self, pairs: Sequence[tuple[str, str]], *, as_probability: bool = False
    ) -> tuple[list[float], int]:
        """Return the score of each (query, document)'s best window, and the total of tokens."""
        inputs, options = [*map(_checked_pair, pairs)], {"as_probability": as_probability}
        rows, tokens = self.run(partial(self._encode, inputs, PairReader, options, "Scoring"))
        return [float(row[0]) for row in rows], tokens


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
