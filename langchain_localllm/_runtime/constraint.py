"""Grammars, compiled by llguidance into a mask of the tokens that may come next."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.vocabulary import Vocabulary, check_text

if TYPE_CHECKING:
    import numpy as np
    from llguidance import LLMatcher, LLTokenizer
    from numpy.typing import NDArray

    Mask = NDArray[np.bool_]


class Constraint:
    """One reply's progress through a grammar."""

    def __init__(self, matcher: LLMatcher, stop_tokens: Collection[int]) -> None:
        self._matcher = matcher
        self._stop_tokens = list(stop_tokens)

    @property
    def is_exhausted(self) -> bool:
        """Whether nothing but the end of the reply can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> Mask:
        import numpy as np

        mask: Mask = np.frombuffer(self._matcher.compute_logit_bias(), dtype=np.uint8) != 0
        self._check()
        if self._matcher.is_accepting():
            mask[self._stop_tokens] = True
        return mask

    def forced(self) -> list[int]:
        """The tokens that must come next, as the tokenizer would split their text."""
        return [] if self._matcher.is_accepting() else self._matcher.compute_ff_tokens()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ModelInvalidRequestError(
                f"The grammar failed during the reply: {self._matcher.get_error()}. "
                "Simplify the schema, tools or grammar."
            )


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar, which any number of replies can follow."""

    source: str
    matcher: LLMatcher

    def start(self, stop_tokens: Collection[int]) -> Constraint:
        return Constraint(self.matcher.deep_copy(), stop_tokens)


class GrammarCompiler:
    """Compiles Lark for one vocabulary. Grammars name its control tokens as `<[id]>`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # An agent sends the same grammar on every turn.
        self.compile = lru_cache(maxsize=32)(self._compile)

    @property
    def controls(self) -> Mapping[str, int]:
        """The tokens that quoted text never matches."""
        return self._vocabulary.controls

    def _compile(self, source: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        check_text(source)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        if matcher.is_error():
            raise ModelInvalidRequestError(
                f"This grammar cannot be enforced: {matcher.get_error()}"
            )
        return Grammar(source, matcher)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        vocabulary = self._vocabulary
        end_ids = sorted(vocabulary.end_ids)
        wrapped = _CallableNamespace(
            tokens=list(vocabulary.pieces),
            special_token_ids=sorted(vocabulary.control_ids | vocabulary.end_ids),
            eos_token_id=end_ids[0],
            bos_token_id=None,
            encode=vocabulary.encode_literal,
        )
        return LLTokenizer(TokenizerWrapper(wrapped), eos_token=end_ids)


class _CallableNamespace(SimpleNamespace):
    """The shape that llguidance expects of a tokenizer."""

    def __call__(self, text: bytes) -> list[int]:
        return list(self.encode(text.decode()))
