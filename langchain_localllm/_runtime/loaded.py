"""The records and the protocol that an engine's loader returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from langchain_core.exceptions import ModelInvalidRequestError

from .request import Engine
from .sampling.grammar import GrammarCompiler
from .vision import Vision
from .vocabulary import Vocabulary


class NoRoomError(ModelInvalidRequestError):
    """A load was refused, and may succeed once another model has been freed."""


@dataclass(frozen=True)
class MemoryPlan:
    """The most memory that a model takes, as far as its engine can tell when it loads."""

    host_bytes: int = 0
    gpu_bytes: int = 0
    details: str = "left to the engine"
    devices: tuple[str, ...] = ()
    """What the layers run on: "CPU", or an engine's name for a device, as in "CUDA0" or "mps"."""


@dataclass(frozen=True)
class ModelInfo:
    """The facts about a loaded language model, which any thread may read."""

    vocabulary: Vocabulary
    grammars: GrammarCompiler
    context_length: int
    context_advice: str
    """How to get a longer context. It completes the message of a `ContextOverflowError`."""
    max_running: int
    chat_templates: Mapping[str, str] | str | None
    """One template, or several by name: `default`, and for some models `tool_use`."""
    sampling_defaults: Mapping[str, Any]
    memory: MemoryPlan = MemoryPlan()
    vision: Vision | None = None
    vision_advice: str = ""
    """If `vision` is None: how to enable images, for the error that refuses one."""


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine | None
    """None if only the vocabulary was loaded."""
    info: ModelInfo


Input = TypeVar("Input", contravariant=True)


class Embedder(Protocol[Input]):
    """An embedding model, which takes texts, or a cross-encoder, which takes pairs of texts.

    `options` are the engine's own, for engines that have any. With `as_probability` among them, a
    cross-encoder's score is its probability that the document is relevant.
    """

    limit: int
    size_bytes: int

    def count(self, text: Input, options: Mapping[str, Any]) -> int: ...

    def embed(self, texts: Sequence[Input], options: Mapping[str, Any]) -> Any:
        """Return a row for each text. Only the first `limit` tokens of a text are read."""

    def quantize(self, rows: list[Any], options: Mapping[str, Any]) -> list[Any]:
        """Return finished vectors in the precision that `options` ask for."""
        return rows

    def close(self) -> None: ...


def cut_before_closing(tokens: list[int], limit: int, closing: int) -> list[int]:
    """Truncate to `limit` tokens, but keep the last `closing`, since pooling may read them."""
    if len(tokens) <= limit:
        return tokens
    return tokens[: limit - closing] + tokens[len(tokens) - closing :]
