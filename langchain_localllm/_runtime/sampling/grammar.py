"""Grammars, compiled by llguidance into a mask of the tokens that may come next."""

from __future__ import annotations

import re
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._common.stacks import on_large_stack

from ..vocabulary import Vocabulary, check_text

if TYPE_CHECKING:
    import numpy as np
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer
    from numpy.typing import NDArray

    Mask = NDArray[np.bool_]


_PUNCTUATION = re.compile(rb"[!-/:-@\[-`{-~]*")
IF_SURE = " // if the model is sure: "
"""In a Lark rule, separates the usual body from a wider one. Other engines read it as a comment."""
_USUAL_BODY = re.compile(rf"^(r\d+: )r\d+{IF_SURE}", re.MULTILINE)
_QUOTES = "substring_chunks"


def limits_for(source: str) -> LLParserLimits:
    """Return the limits on llguidance's work for a grammar."""
    from llguidance import LLParserLimits

    if _QUOTES not in source:
        return LLParserLimits(verbose_errors=False)
    # A quotation's first mask builds a lexer state for each start of a token that the text holds.
    return LLParserLimits(
        verbose_errors=False, step_lexer_fuel=10_000_000, max_lexer_states=1_000_000
    )


class Spellings:
    """Finds the tokens with which a given byte string can begin."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = pieces

    def first_tokens(self, text: bytes) -> list[int]:
        return [
            token
            for token in self._by_first_byte[text[:1]]
            if self.pieces[token].startswith(text) or text.startswith(self.pieces[token])
        ]

    @cached_property
    def _by_first_byte(self) -> dict[bytes, list[int]]:
        tokens = defaultdict(list)
        for token, piece in enumerate(self.pieces):
            tokens[piece[:1]].append(token)
        return tokens


class GrammarMatcher:
    """Tracks one reply's position in a grammar, and says which tokens may or must come next."""

    def __init__(
        self, matcher: LLMatcher, spellings: Spellings, stop_tokens: Collection[int]
    ) -> None:
        self._matcher = matcher
        self._spellings = spellings
        self._stop_tokens = list(stop_tokens)
        self._next_run: tuple[list[int], bytes] | None = None

    @property
    def is_exhausted(self) -> bool:
        """Whether nothing but the end of the reply can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> Mask:
        """Return a mask of the tokens that may come next, with the stop tokens if it can end."""
        import numpy as np

        mask: Mask = np.frombuffer(self._matcher.compute_logit_bias(), dtype=np.uint8) != 0
        self._check()
        if self._matcher.is_accepting():
            mask[self._stop_tokens] = True
            return mask
        forced, run = self._forced_run()
        if run and not forced:
            tokens = self._spellings.first_tokens(run)
            mask[[token for token in tokens if self._matcher.validate_tokens([token])]] = True
        return mask

    def allows_if_sure(self, token: int) -> bool:
        """Whether a token outside the mask may come all the same, if the model is sure of it."""
        return False

    def note_forbidden(self, preferred: int) -> None:
        """Learn that the model's likeliest next token is one that the grammar forbids."""

    def forced(self) -> list[int]:
        """Return the tokens that must come next, split as the tokenizer would split their text."""
        return [] if self._matcher.is_accepting() else self._forced_run()[0]

    def _forced_run(self) -> tuple[list[int], bytes]:
        self._next_run = self._next_run or self._find_forced_run()
        return self._next_run

    def _find_forced_run(self) -> tuple[list[int], bytes]:
        """Return the forced tokens, and the forced punctuation after them that the model splits.

        `"}}` splits as `"` and `}}`, but `"}},` as `"}` and `},`. Forcing the `"` would tell the
        model that no further call is coming.
        """
        tokens, pieces = self._matcher.compute_ff_tokens(), self._spellings.pieces
        if not tokens:
            return [], b""
        text, covered = self._matcher.compute_ff_bytes(), b"".join(pieces[t] for t in tokens)
        run = text[len(covered) :]
        if not run or not text.startswith(covered):  # They differ if a control token is forced.
            return tokens, b""
        count = len(tokens)
        while tokens and _PUNCTUATION.fullmatch(pieces[tokens[-1]] + run):
            run = pieces[tokens.pop()] + run
        return tokens, run if len(tokens) < count else b""

    def constrain_draft(self, draft: list[int], limit: int) -> tuple[list[int], frozenset[int]]:
        """Cut a draft to its valid prefix and add forced tokens. Also return their indexes."""
        draft = draft[: self._matcher.validate_tokens(draft)]
        if not draft:
            return [], frozenset()
        ahead = GrammarMatcher(self._matcher.deep_copy(), self._spellings, self._stop_tokens)
        tokens: list[int] = []
        forced: set[int] = set()
        while len(tokens) < limit and not ahead.is_exhausted:
            run = ahead.forced()
            forced.update(range(len(tokens), len(tokens) + len(run)))
            if not run and tokens == draft[: len(tokens)]:
                run = draft[len(tokens) : len(tokens) + 1]
            if not run or not ahead._matcher.consume_tokens(run):
                break
            ahead._next_run = None
            tokens += run
        return tokens[:limit], frozenset(index for index in forced if 0 < index < limit)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._next_run = None
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ModelInvalidRequestError(
                f"The grammar failed during the reply: {self._matcher.get_error()}. "
                "Simplify the schema, tools or grammar."
            )


class WideningMatcher(GrammarMatcher):
    """Holds a reply to a narrow grammar, until the model is sure of a token of the wide one.

    A model that is free to wander does, and one that is overruled when sure puts its value in the
    wrong place. Only the wide grammar forces tokens, since the choice needs their logits.
    Once a model has wanted other text than it could write, it stays narrow: it has lost the
    schema, and is sure only of what it copies.
    """

    def __init__(self, wide: LLMatcher, narrow: GrammarMatcher) -> None:
        super().__init__(wide, narrow._spellings, narrow._stop_tokens)
        self._narrow: GrammarMatcher | None = narrow
        self._may_widen = True
        self._preferred = b""  # Forbidden text, until more than white space is written instead.

    def allowed(self) -> Mask:
        return self._narrow.allowed() if self._narrow else super().allowed()

    def allows_if_sure(self, token: int) -> bool:
        return bool(self._may_widen and self._narrow and self._matcher.validate_tokens([token]))

    def note_forbidden(self, preferred: int) -> None:
        self._preferred = self._preferred or self._without_space(preferred)

    def constrain_draft(self, draft: list[int], limit: int) -> tuple[list[int], frozenset[int]]:
        draft = self._narrow.constrain_draft(draft, limit)[0] if self._narrow else draft
        return super().constrain_draft(draft, limit)

    def accept(self, token: int) -> None:
        super().accept(token)
        if self._narrow and self._narrow._matcher.validate_tokens([token]):
            self._narrow.accept(token)
        else:
            self._narrow = None
        if (wanted := self._preferred) and (got := self._without_space(token)):
            self._may_widen &= wanted.startswith(got) or got.startswith(wanted)
            self._preferred = b""

    def _without_space(self, token: int) -> bytes:
        return b"".join(self._spellings.pieces[token].split())


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar, which any number of replies can follow."""

    source: str
    matcher: LLMatcher
    spellings: Spellings
    wide: LLMatcher | None
    """The same with each rule's wider body, if any has one."""

    def start(self, stop_tokens: Collection[int]) -> GrammarMatcher:
        matcher = GrammarMatcher(self.matcher.deep_copy(), self.spellings, stop_tokens)
        return WideningMatcher(self.wide.deep_copy(), matcher) if self.wide else matcher


class GrammarCompiler:
    """Compiles Lark for one vocabulary. Grammars name its control tokens as `<[id]>`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._spellings = Spellings(vocabulary.pieces)
        # Cached, as an agent sends the same grammar every turn. The proxy avoids a reference cycle.
        compile_source = partial(type(self)._compile, weakref.proxy(self))
        self._compile_small = lru_cache(maxsize=32)(compile_source)
        self._compile_large = lru_cache(maxsize=2)(compile_source)

    @property
    def controls(self) -> Mapping[str, int]:
        """The control tokens, which a grammar can match only by id and never as quoted text."""
        return self._vocabulary.controls

    def compile(self, source: str) -> Grammar:
        # A grammar that quotes takes a kilobyte for each character of its text, and seldom repeats.
        return (self._compile_large if _QUOTES in source else self._compile_small)(source)

    def _compile(self, source: str) -> Grammar:
        check_text(source)
        widened, count = _USUAL_BODY.subn(r"\1", source)
        wide = self._matcher_of(widened) if count else None
        return Grammar(source, self._matcher_of(source), self._spellings, wide)

    def _matcher_of(self, source: str) -> LLMatcher:
        from llguidance import LLMatcher

        build = partial(LLMatcher, self._tokenizer, source, log_level=0, limits=limits_for(source))
        matcher = on_large_stack(build)  # It recurses once for each rule in a chain.
        if matcher.is_error():
            raise ModelInvalidRequestError(
                f"This grammar cannot be enforced: {matcher.get_error()}"
            )
        return matcher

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
    """A tokenizer as llguidance expects it: an object with attributes that encodes when called."""

    def __call__(self, text: bytes) -> list[int]:
        return list(self.encode(text.decode()))
