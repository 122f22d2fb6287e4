"""What a backend hands over once it has loaded a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langchain_localllm._runtime.constraint import GrammarCompiler
from langchain_localllm._runtime.request import Engine
from langchain_localllm._runtime.vocabulary import Vocabulary


@dataclass(frozen=True)
class ModelFacts:
    """All that callers' threads may read of a loaded model."""

    vocabulary: Vocabulary
    grammars: GrammarCompiler
    context_length: int
    context_advice: str
    """How to get a longer context, for the message of an overflow."""
    max_running: int
    chat_templates: Mapping[str, str]
    """By name: `default`, and for some models `tool_use`."""
    sampling_defaults: Mapping[str, Any]


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    facts: ModelFacts
