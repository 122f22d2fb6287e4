"""Drafts a tool call or a JSON answer from its outline: the fixed texts between its values."""

import re
from functools import cached_property

from ..request import Outline, Request
from ..vocabulary import Vocabulary
from .prefix_cache import common_length
from .speculative import Drafter

_RECENT_TOKENS = 4096
# Values are completed from the prompt. Longer ones are passages, where n-gram lookup does better.
_MAX_VALUE_BYTES = 64
_REST_OF_NAME = re.compile(rb"(?:[-.@/:]?[\w\x80-\xff])*(?: [A-Z][a-z\x80-\xff]+)*")
_REST_OF_WORD = re.compile(rb"(?:[-.@/:]?[\w\x80-\xff])*")
_REST_OF_PHRASE = re.compile(rb"(?:[-.@/:' ]?[\w\x80-\xff])*")


class OutlineDrafter:
    def __init__(self, request: Request, vocabulary: Vocabulary, fallback: Drafter) -> None:
        self._outlines, self._prompt = request.outlines, request.prompt.tokens
        self._opening = _common_prefix([outline[0] for outline in request.outlines])
        self._vocabulary = vocabulary
        self._fallback = fallback
        self._used_outline = False
        self._reply, self._tokens_seen = b"", len(self._prompt)

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        self._reply += self._text_of(tokens[self._tokens_seen :])
        self._tokens_seen = len(tokens)
        continuations = self._continuations()
        self._used_outline = bool(continuations)
        if not continuations:
            return self._fallback.propose(tokens, limit)
        # Compare tokens, not text: the end of the shared text may merge with what follows it.
        first, last = (
            self._vocabulary.encode_inside(text.decode(errors="ignore"))
            for text in (min(continuations), max(continuations))
        )
        return first[: min(limit, common_length(first, last))]

    def record(self, proposed: int, accepted: int) -> None:
        if not self._used_outline:
            self._fallback.record(proposed, accepted)

    def _continuations(self) -> list[bytes]:
        """Return the text up to the next value, for each outline that matches the reply best."""
        start = self._reply.rfind(self._opening) if self._opening else 0
        written = self._reply[max(start, 0) :].lstrip()
        places = [at for outline in self._outlines if (at := _match_outline(outline, written))]
        if not places:
            return []
        furthest = max(matched for matched, _ in places)
        rest = self._complete_value(written[furthest:])
        return [] if rest is None else [rest + then for at, then in places if at == furthest]

    def _complete_value(self, value: bytes) -> bytes | None:
        """Return the rest of a partial value from its last occurrence in the prompt, or None."""
        if not value:
            return b""
        source = self._recent_prompt if len(value) <= _MAX_VALUE_BYTES else b""
        start = source.rfind(value)
        while start > 0 and source[start - 1 : start].isalnum():
            start = source.rfind(value, 0, start + len(value) - 1)
        if start < 0:
            return None
        is_phrase = b" " in value or source[start - 1 : start] in (b'"', b"'")
        word = _REST_OF_NAME if value[:1].isupper() else _REST_OF_WORD
        found = (_REST_OF_PHRASE if is_phrase else word).match(source, start + len(value))
        return found[0][:_MAX_VALUE_BYTES] if found else b""

    @cached_property
    def _recent_prompt(self) -> bytes:
        return self._text_of(self._prompt[-_RECENT_TOKENS:])

    def _text_of(self, tokens: list[int]) -> bytes:
        return b"".join(self._vocabulary.pieces[token] for token in tokens)


def _common_prefix(texts: list[bytes]) -> bytes:
    return min(texts)[: common_length(min(texts), max(texts))]


def _match_outline(outline: Outline, written: bytes) -> tuple[int, bytes] | None:
    """Return where the last fixed text ends in `written` and the next one. None on a mismatch."""
    first, *others = outline
    if not written.startswith(first):
        return (len(written), first[len(written) :]) if first.startswith(written) else None
    at = len(first)
    for known in others:
        if at == len(written):
            return at, b""  # Nothing predicts a value's first token.
        if (found := written.find(known, at)) < 0:
            begun = (n for n in range(len(known) - 1, 0, -1) if written.endswith(known[:n], at))
            return (len(written), known[n:]) if (n := next(begun, 0)) else (at, known)
        at = found + len(known)
    return None
