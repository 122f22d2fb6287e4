"""Drafts a call or a JSON answer from its outline, with the values copied from the prompt."""

import re
from functools import cached_property

from ..request import Outline, Request
from ..vocabulary import Vocabulary
from .prefix_cache import common_length
from .speculative import Drafter

_RECENT_TOKENS = 4096
# A longer value is a passage, which a lookup of its last tokens follows better.
_LONGEST_VALUE = 64
_REST_OF_NAME = re.compile(rb"(?:[-.@/:]?[\w\x80-\xff])*(?: [A-Z][a-z\x80-\xff]+)*")
_REST_OF_WORD = re.compile(rb"(?:[-.@/:]?[\w\x80-\xff])*")
_REST_OF_PHRASE = re.compile(rb"(?:[-.@/:' ]?[\w\x80-\xff])*")


class OutlineDrafter:
    def __init__(self, request: Request, vocabulary: Vocabulary, otherwise: Drafter) -> None:
        self._outlines, self._prompt = request.outlines, request.prompt.tokens
        self._opening = _common_start([outline[0] for outline in request.outlines])
        self._vocabulary = vocabulary
        self._otherwise = otherwise
        self._was_outlined = False
        self._reply, self._read = b"", len(self._prompt)

    def propose(self, tokens: list[int], most: int) -> list[int]:
        self._reply += self._text_of(tokens[self._read :])
        self._read = len(tokens)
        guesses = self._guesses()
        self._was_outlined = bool(guesses)
        if not guesses:
            return self._otherwise.propose(tokens, most)
        # By tokens, since the last text that the guesses share may join what follows it.
        first, last = (
            self._vocabulary.encode_inside(text.decode(errors="ignore"))
            for text in (min(guesses), max(guesses))
        )
        return first[: min(most, common_length(first, last))]

    def record(self, proposed: int, right: int) -> None:
        if not self._was_outlined:
            self._otherwise.record(proposed, right)

    def _guesses(self) -> list[bytes]:
        """Up to the next value, by the outlines that the reply has followed furthest."""
        start = self._reply.rfind(self._opening) if self._opening else 0
        written = self._reply[max(start, 0) :].lstrip()
        places = [place for outline in self._outlines if (place := _place_in(outline, written))]
        if not places:
            return []
        furthest = max(matched for matched, _ in places)
        rest = self._rest_of(written[furthest:])
        return [] if rest is None else [rest + then for at, then in places if at == furthest]

    def _rest_of(self, value: bytes) -> bytes | None:
        """How the prompt goes on where it last has this beginning of a value."""
        if not value:
            return b""
        source = self._recent_prompt if len(value) <= _LONGEST_VALUE else b""
        start = source.rfind(value)
        while start > 0 and source[start - 1 : start].isalnum():
            start = source.rfind(value, 0, start + len(value) - 1)
        if start < 0:
            return None
        is_phrase = b" " in value or source[start - 1 : start] in (b'"', b"'")
        word = _REST_OF_NAME if value[:1].isupper() else _REST_OF_WORD
        found = (_REST_OF_PHRASE if is_phrase else word).match(source, start + len(value))
        return found[0][:_LONGEST_VALUE] if found else b""

    @cached_property
    def _recent_prompt(self) -> bytes:
        return self._text_of(self._prompt[-_RECENT_TOKENS:])

    def _text_of(self, tokens: list[int]) -> bytes:
        return b"".join(self._vocabulary.pieces[token] for token in tokens)


def _common_start(texts: list[bytes]) -> bytes:
    return min(texts)[: common_length(min(texts), max(texts))]


def _place_in(outline: Outline, written: bytes) -> tuple[int, bytes] | None:
    """Where the last known text ends in `written`, and which comes next, if it fits."""
    first, *others = outline
    if not written.startswith(first):
        return (len(written), first[len(written) :]) if first.startswith(written) else None
    at = len(first)
    for known in others:
        if at == len(written):
            return at, b""  # A value's first token is the model's to give.
        if (found := written.find(known, at)) < 0:
            begun = (n for n in range(len(known) - 1, 0, -1) if written.endswith(known[:n], at))
            return (len(written), known[n:]) if (n := next(begun, 0)) else (at, known)
        at = found + len(known)
    return None
