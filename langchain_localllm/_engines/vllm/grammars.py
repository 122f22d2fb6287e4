"""Grammars for the engine's own llguidance, which sees a vocabulary differently from ours."""

import sys
from collections.abc import Collection, Mapping
from functools import cached_property
from importlib import import_module
from typing import Any

import llguidance
from llguidance import LLMatcher, LLTokenizer, hf

from langchain_localllm._runtime.sampling.grammar import GrammarCompiler, limits_for
from langchain_localllm._runtime.vocabulary import Vocabulary


class EngineGrammars(GrammarCompiler):
    def __init__(self, vocabulary: Vocabulary, tokenizer: Any) -> None:
        super().__init__(vocabulary)
        # Under llguidance's default limits, a Quote fails on a text of a few pages.
        for package in {"vllm", "aphrodite"} & sys.modules.keys():
            backend = import_module(f"{package}.v1.structured_output.backend_guidance")
            vars(backend)["llguidance"] = _WithOurLimits()
        self._engine_tokenizer = tokenizer

    @cached_property
    def controls(self) -> Mapping[str, int]:
        """The engine's control tokens, which include every added token shaped like `<...>`."""
        added, tokenizer = self._vocabulary.added, self._tokenizer
        return {text: token for text, token in added.items() if tokenizer.is_special_token(token)}

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        size = max(len(self._vocabulary.pieces), len(self._engine_tokenizer))
        return hf.from_tokenizer(self._engine_tokenizer, size)


class _WithOurLimits:
    """Stands in for llguidance and its `LLMatcher` in the engine, which sets no limits."""

    def __getattr__(self, name: str) -> Any:
        if name == "LLMatcher":
            return self
        return getattr(llguidance if hasattr(llguidance, name) else LLMatcher, name)

    def __call__(self, tokenizer: LLTokenizer, grammar: str, **options: Any) -> LLMatcher:
        return LLMatcher(tokenizer, grammar, **{"limits": limits_for(grammar), **options})


def with_stop_tokens(grammar: str, stop_tokens: Collection[int]) -> str:
    """Let a grammar end in any of `stop_tokens`. The engine's mask would allow only EOS there."""
    if not stop_tokens:
        return grammar
    ends = ",".join(map(str, sorted(stop_tokens)))
    return f"start: reply <[{ends}]>?\nreply: %lark {{\n{grammar}\n}}"
