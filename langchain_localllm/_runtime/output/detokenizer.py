"""Turns one reply's tokens into text, a whole character at a time."""

import codecs

from ..request import Request
from ..vocabulary import Vocabulary


class Detokenizer:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._previous: int | None = None
        self._incomplete = b""

    @property
    def is_inside_character(self) -> bool:
        return bool(self._incomplete)

    def add(self, token: int) -> str:
        """Take the next token, and return the characters that it completes."""
        data = self._incomplete + self.advance(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._incomplete = data[used:]
        return text

    def advance(self, token: int) -> bytes:
        """Take the next token, and return the bytes that it adds to the text."""
        previous, self._previous = self._previous, token
        if previous is None and self._vocabulary.closing_ids:
            return self.piece(token).removeprefix(b" ")  # An encoder's prompt is not continued.
        spaced = self._request.spaced_controls
        return (b" " if token in spaced and previous in spaced else b"") + self.piece(token)

    def flush(self) -> str:
        return self._incomplete.decode(errors="replace")

    def piece(self, token: int) -> bytes:
        """Return a token's bytes, or none for a control token that the request does not spell."""
        is_hidden = token in self._vocabulary.control_ids
        is_hidden = is_hidden and token not in self._request.spelled_controls
        return b"" if is_hidden else self._vocabulary.pieces[token]
