"""Splits a text that is too long for an encoder into windows, and combines their vectors.

Tokens are counted only on pieces of about a window's size, so the cost is linear in the text.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from langchain_core.exceptions import ContextOverflowError

Pair = tuple[str, str]
Count = Callable[[str], int]
"""Returns the tokens of the model's whole input for a text, with markers, prefix or query."""

_CHARACTERS_PER_TOKEN = 4
# A cut can add tokens. WordPiece spells up to 100 letters of a word that is one unknown token.
_MOST_ADDED_BY_CUT = 128
_FULL_ENOUGH = 0.9
_OVERLAP = 0.25
_DOCUMENT_SHARE = 0.25  # The least part of a window that a long query must leave.
_BOUNDARIES = (re.compile(r"[.!?]\s+|[\n\u3002\uff01\uff1f]\s*"), re.compile(r"\s+"))


class Window(NamedTuple):
    text: str
    tokens: int


class Input(NamedTuple):
    """A text or a pair for the engine, which reads at most its limit of the `tokens`."""

    value: str | Pair
    tokens: int
    weight: int = 1


def head_of(text: str, count: Count, limit: int) -> Window:
    """Return the text, or only a start of it that is already well over `limit` tokens."""
    size = _first_size(limit)
    while (tokens := count(text[:size])) <= limit + _MOST_ADDED_BY_CUT and size < len(text):
        size *= 2
    return Window(text[:size], tokens)


def _first_size(limit: int) -> int:
    return 2 * _CHARACTERS_PER_TOKEN * limit


def split(text: str, count: Count, limit: int, overlap: float = 0) -> Iterator[Window]:
    """Yield windows of at most `limit` tokens that cover the text.

    Each repeats about the share `overlap` of the one before it.
    """
    start, added = 0, count("")
    size = max(1, _CHARACTERS_PER_TOKEN * (limit - added))
    while True:
        window, size = _window_at(text, start, size, count, added, limit)
        yield window
        if (end := start + len(window.text)) == len(text):
            return
        repeated = int(overlap * len(window.text))
        start = _boundary(text, end - repeated, end - repeated // 2) if repeated else end


def _window_at(
    text: str, start: int, size: int, count: Count, added: int, limit: int
) -> tuple[Window, int]:
    """Return a nearly full window from `start`, and the size at which to try the next one.

    `size` is the first guess in characters, and `added` the tokens that any input has.
    """
    rest, room = len(text) - start, limit - added
    best, low, high = None, 0, rest + 1
    # A piece of `low` characters fits, and one of `high` does not, or is past the text's end.
    while low + 1 < high and (high > rest or low < _FULL_ENOUGH * high):
        size = min(max(size, low + 1), high - 1)
        end = start + size
        if end < len(text):
            end = _boundary(text, end - (size - low) // 8, end)
        window = Window(text[start:end], count(text[start:end]))
        if window.tokens > limit:
            high = end - start
        else:
            best, low = window, end - start
            if window.tokens - added >= _FULL_ENOUGH * room:
                break
        size = min(4 * size, len(window.text) * room // max(1, window.tokens - added))
        if high <= rest:  # Uneven text must not make the search creep.
            size = min(max(size, low + (high - low) // 8), high - (high - low) // 8)
        else:
            size = max(size, low + low // 16)
    if best is None:
        raise ContextOverflowError(
            f"The prefix and the template take {added} of the {limit} tokens that the model reads, "
            "and leave no room for the text. Shorten the prefix, or raise `n_ctx`."
        )
    return best, size


def _boundary(text: str, first: int, last: int) -> int:
    """Return the last end of a sentence in a range, or else of a word, or else the range's end."""
    for pattern in _BOUNDARIES:
        if ends := [match.end() for match in pattern.finditer(text, first, last)]:
            return ends[-1]
    return last


class TextReader:
    """Makes an embedder's inputs from texts."""

    def __init__(self, prefix: str, count: Count, limit: int) -> None:
        self._count: Count = lambda text: count(prefix + text)
        self.limit, self._prefix = limit, prefix

    def head(self, text: str) -> Input:
        """Return the text as one input. Of a long one, only as much as the engine could read."""
        head = head_of(text, self._count, self.limit)
        return Input(self._prefix + head.text, head.tokens)

    def windows(self, text: str) -> list[Input]:
        added = self._count("")
        return [
            Input(self._prefix + window.text, window.tokens, max(1, window.tokens - added))
            for window in split(text, self._count, self.limit)
        ]

    def combine(self, inputs: Sequence[Input], rows: Sequence[Any]) -> Any:
        """Return the windows' weighted mean, at their mean length, so unit vectors stay unit."""
        import numpy as np

        if len(rows) == 1:
            return rows[0]
        weights = [one.weight for one in inputs]
        mean = np.average(rows, axis=0, weights=weights)
        length = np.average(np.linalg.norm(rows, axis=1), weights=weights)
        return mean * (length / max(float(np.linalg.norm(mean)), 1e-12))


class PairReader:
    """Makes a cross-encoder's inputs from (query, document) pairs."""

    def __init__(self, count: Callable[[Pair], int], limit: int) -> None:
        self._count, self.limit = count, limit
        self.has_cut_query = False

    def head(self, pair: Pair) -> Input:
        """Return the pair as one input. Of a long text, only as much as the engine could read."""
        if sum(map(len, pair)) > _first_size(self.limit):
            query = head_of(pair[0], lambda text: self._count((text, "")), self.limit)
            pair = query.text, head_of(pair[1], lambda t: self._count(("", t)), self.limit).text
        return Input(pair, self._count(pair))

    def windows(self, pair: Pair) -> list[Input]:
        """Pair the query with overlapping windows, so that a fact on a border is whole in one."""
        query = self._fitting_query(*pair)
        self.has_cut_query |= query != pair[0]
        windows = split(pair[1], lambda text: self._count((query, text)), self.limit, _OVERLAP)
        return [Input((query, window.text), window.tokens) for window in windows]

    def combine(self, inputs: Sequence[Input], rows: Sequence[Any]) -> Any:
        """Return the best window's score."""
        return max(rows, key=lambda row: row[0])

    def _fitting_query(self, query: str, document: str) -> str:
        """Cut a query that leaves the document too little. Windows of both would be quadratic."""
        added = self._count(("", ""))
        needed = head_of(document, lambda text: self._count(("", text)), self.limit).tokens - added
        limit = self.limit - min(needed, int(_DOCUMENT_SHARE * max(0, self.limit - added)))

        def count(text: str) -> int:
            return self._count((text, ""))

        fits = head_of(query, count, limit).tokens <= limit
        return query if fits else next(split(query, count, limit)).text


Reader = TextReader | PairReader
NewReader = Callable[[Callable[[Any], int], int], Reader]
"""Makes a reader from a function that counts an input's tokens, and the model's limit."""
