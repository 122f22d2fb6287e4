"""A model's tokens, in the same form for every engine."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextvars import Context
from functools import cached_property
from itertools import pairwise

from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError

from .limits import check_limits

# A dummy prefix that absorbs SentencePiece's leading space. No vocabulary merges it with more text.
_NEUTRAL_START = "\x02"
_SURROGATE = re.compile("[\ud800-\udfff]")
MOST_CHARACTERS = 10_000_000
_COUNTED_AT_ONCE = 16_384  # characters


def check_size(characters: int) -> None:
    """Refuse an oversized input. Call it before any work that grows with the text."""
    if characters > MOST_CHARACTERS:
        raise ContextOverflowError(
            f"The input has {characters:,} characters, and the limit is {MOST_CHARACTERS:,}. "
            "Shorten it, or split it over several calls."
        )


def check_text(text: str) -> None:
    check_size(len(text))
    if broken := _SURROGATE.search(text):
        raise ModelInvalidRequestError(
            f"The text holds a lone surrogate, {broken[0]!r}, which is not a character. "
            "It was probably decoded with the wrong encoding, or cut inside an emoji."
        )


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of `texts`, longest first. With none, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Vocabulary(ABC):
    """A model's tokenizer and token table. It is thread-safe."""

    pieces: Sequence[bytes]
    """The bytes of each token, with control tokens spelled out."""
    added: Mapping[str, int]
    """The tokens that `encode` matches whole, before it looks at the text around them."""
    control_ids: frozenset[int]
    """The special tokens: added tokens that the model declares to be markup and not text."""
    end_ids: frozenset[int]
    start_ids: Sequence[int]
    """The tokens that the tokenizer puts before a text: a BOS, or none."""
    closing_ids: Sequence[int] = ()
    """The tokens that end the prompt of an encoder-decoder model."""
    bos_token: str
    eos_token: str

    @abstractmethod
    def _tokenize(self, text: str) -> list[int]: ...

    def close(self) -> None:  # noqa: B027
        """Release the model, if this vocabulary holds a reference to it."""

    def encode(self, text: str) -> list[int]:
        """Tokenize a text. Control tokens in it are recognised, and no BOS is added."""
        check_text(text)
        return self._tokenize(text)

    def check_may_fit(self, text: str, context_length: int, advice: str) -> None:
        """Refuse a prompt that is far longer than the context, having tokenized only its start.

        So the work that a prompt causes is bounded by the context, and not by its own length.
        """
        check_limits()
        check_size(len(text))
        if len(text) <= 4 * max(context_length, 2 * _COUNTED_AT_ONCE):
            return
        count = 0
        for start in range(0, len(text), _COUNTED_AT_ONCE):
            check_limits()
            count += len(self.encode(text[start : start + _COUNTED_AT_ONCE]))
            if count > 2 * context_length:  # Cutting adds tokens, but never as many again.
                about = count * len(text) // min(start + _COUNTED_AT_ONCE, len(text))
                raise ContextOverflowError(
                    f"The prompt has about {about} tokens, but the context holds "
                    f"{context_length}. Shorten the prompt, or {advice}."
                )

    def encode_with_cuts(self, text: str, cuts: Sequence[int]) -> list[int]:
        """Tokenize like `encode`, but with a token boundary at each offset in `cuts`."""
        first, *rest = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        ids = self.encode(first)
        for part in rest:
            check_limits()
            ids += self.encode_inside(part)
        return ids

    def encode_prompt(self, text: str, cuts: Sequence[int] = ()) -> list[int]:
        """Tokenize a whole prompt, with exactly one BOS if the model has one."""
        ids = [*self.encode_with_cuts(text, cuts), *self.closing_ids]
        start = list(self.start_ids)
        return ids if ids[: len(start)] == start else start + ids

    def encode_literal(self, text: str) -> list[int]:
        """Tokenize a piece from the middle of a reply, in which nothing is a control token."""
        # llguidance calls this, and must not see the error of a call that has ended.
        run, encode = Context().run, self.encode_inside
        spans = pairwise([0, *self.cuts_in(text), len(text)])
        return [token for start, end in spans for token in run(encode, text[start:end])]

    def cuts_in(self, text: str) -> list[int]:
        """Return the offsets at which to cut a text so that no control token is read in it."""
        return [match.start() + 1 for match in self._control_pattern.finditer(text)]

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of `tokens`, with control tokens spelled out."""
        tokens = list(tokens)
        if wrong := [token for token in tokens if not 0 <= token < len(self.pieces)]:
            raise ModelInvalidRequestError(
                f"There is no token {wrong[0]}: this model's ids are 0 to {len(self.pieces) - 1}."
            )
        # SentencePiece puts a space before a text, which is no part of it.
        text = b"".join(self.pieces[token] for token in tokens).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    def spell(self, token: int) -> str:
        return self.pieces[token].decode(errors="replace")

    @cached_property
    def controls(self) -> Mapping[str, int]:
        return {text: token for text, token in self.added.items() if token in self.control_ids}

    def encode_inside(self, text: str) -> list[int]:
        """Tokenize a piece from the middle of a text, before which SentencePiece adds no space."""
        if not self._adds_space:
            # No dummy prefix: these tokenizers would read it and a "_" as one run of punctuation.
            return self.encode(text)
        return self.encode(_NEUTRAL_START + text)[self._neutral_length :]

    @cached_property
    def _adds_space(self) -> bool:
        return self.pieces[self.encode("a")[0]].startswith(b" ")

    @cached_property
    def _neutral_length(self) -> int:
        return len(self.encode(_NEUTRAL_START))

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return any_of(self.controls)
