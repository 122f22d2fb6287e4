"""Grammars for the engine's own llguidance, which sees a vocabulary differently from ours."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer, hf

from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from langchain_localllm._runtime.vocabulary import Vocabulary


class EngineGrammars(GrammarCompiler):
    def __init__(self, vocabulary: Vocabulary, tokenizer: Any) -> None:
        super().__init__(vocabulary)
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


def with_stop_tokens(grammar: str, stop_tokens: Collection[int]) -> str:
    """Let a grammar end in any of `stop_tokens`. The engine's mask would allow only EOS there."""
    if not stop_tokens:
        return grammar
    ends = ",".join(map(str, sorted(stop_tokens)))
    return f"start: reply <[{ends}]>?\nreply: %lark {{\n{grammar}\n}}"
