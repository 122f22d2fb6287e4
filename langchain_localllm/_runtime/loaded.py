"""What an engine hands over once it has loaded a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from .request import Engine
from .sampling.grammar import GrammarCompiler
from .vision import Vision
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class MemoryPlan:
    """The most memory that a model takes, as far as its engine can tell when it loads."""

    host_bytes: int = 0
    gpu_bytes: int = 0
    details: str = "left to the engine"


@dataclass(frozen=True)
class ModelInfo:
    """All that callers' threads may read of a loaded model."""

    vocabulary: Vocabulary
    grammars: GrammarCompiler
    context_length: int
    context_advice: str
    """How to get a longer context, for the message of an overflow."""
    max_running: int
    chat_templates: Mapping[str, str] | str | None
    """One, or several by name: `default`, and for some models `tool_use`."""
    sampling_defaults: Mapping[str, Any]
    memory: MemoryPlan = MemoryPlan()
    vision: Vision | None = None
    vision_advice: str = ""
    """Without `vision`: how to get it, if this model has any."""


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine | None
    """None where only the vocabulary was loaded."""
    info: ModelInfo


Input = TypeVar("Input", contravariant=True)


class Embedder(Protocol[Input]):
    """It takes texts, or as a cross-encoder pairs of them.

    `options` are the engine's own, for engines that have any.
    """

    limit: int
    size_bytes: int

    def count(self, text: Input, options: Mapping[str, Any]) -> int: ...

    def embed(self, texts: Sequence[Input], options: Mapping[str, Any]) -> Any:
        """A row for each text, of which at most `limit` tokens are read."""

    def close(self) -> None: ...


def cut_before_closing(tokens: list[int], limit: int, closing: int) -> list[int]:
    """The last `closing` tokens stay, since pooling may read them."""
    if len(tokens) <= limit:
        return tokens
    return tokens[: limit - closing] + tokens[len(tokens) - closing :]
