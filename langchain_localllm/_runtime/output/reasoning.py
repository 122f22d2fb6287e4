"""Decides when to close a model's reasoning for it: near its budget, or in a loop."""

import math
import re
from collections.abc import Sequence

from ..request import ReasoningSpan
from .repetition import LoopDetector, RepetitionLimits

_SENTENCE_TOKENS = 32
_SENTENCE_END = re.compile(r"(?:\D[.!?]|\u3002)\s*$")  # After a digit it may be a decimal point.
_RECENT_BYTES = 128
_LONGEST_REPEAT = 512  # Reasoning may copy data that is repetitive.


class ReasoningLimit:
    """Tracks one reply's reasoning against its budget.

    It prefers the end of a sentence, since a model that is cut off in one continues the thought.
    """

    def __init__(self, span: ReasoningSpan, pieces: Sequence[bytes], *, ends_loops: bool) -> None:
        self._span = span
        self._recent = b""
        self._is_open = False
        self._latest = span.budget or math.inf
        self._soonest = self._latest - min(_SENTENCE_TOKENS, (span.budget or 0) // 2)
        limits = RepetitionLimits(structured_tokens=_LONGEST_REPEAT, same_token=_LONGEST_REPEAT)
        self._loops = LoopDetector(limits, pieces) if ends_loops else None
        self.count = 0
        self.is_over = False
        """Whether the model has closed its reasoning, or has begun without any."""

    @property
    def is_due(self) -> bool:
        """Whether the reasoning should be closed now."""
        if self.is_over or not self._is_open or self.count < self._soonest:
            return False
        return self.count >= self._latest or bool(_SENTENCE_END.search(self._text))

    def add(self, token: int, piece: bytes) -> None:
        self.count += 1
        self._recent += piece
        if not self._is_open:
            self._recent, opener = self._recent.lstrip(), self._span.opener.encode()
            self._is_open = self._recent.startswith(opener)
            self.is_over |= not (self._is_open or opener.startswith(self._recent))
        self.is_over |= self._is_open and self._span.first_of_closer in self._text
        self._recent = self._recent[-_RECENT_BYTES:]
        if self._loops and self._loops.loops_with(token):
            self._soonest = min(self._soonest, self.count)
            self._latest = min(self._latest, self.count + _SENTENCE_TOKENS)

    @property
    def _text(self) -> str:
        return self._recent.decode(errors="replace")
