"""Detects repetition loops in a reply's tokens."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from langchain_localllm._common import public

_NEVER = 2**40  # Longer than any reply, and within the range of NumPy.
_LETTER = re.compile(r"[^\W\d_]")
_STRUCTURE = re.compile(r'[|{}\[\]=;<>\t]|":|\w\(|\b(null|true|false|None|True|False)\b')

# Within one line of a string, a loop is this many copies that cover at least this many tokens.
_LINE_COPIES, _LINE_TOKENS = 64, 192
# Items, rows and lines can rightly repeat, as in a matrix of zeros, for up to this many tokens.
_DATA_TOKENS, _LONGEST_VALUE_RUN = 2048, 512
_SEPARATOR = re.compile(rb"[,<\n]|\\n")
_LAYOUT = re.compile(rb"\s|\\[nrt]|\\")


@public
class RepetitionLimits(BaseModel):
    """The thresholds at which `stop_on_repetition` ends a reply. Only back-to-back copies count."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, use_attribute_docstrings=True
    )

    repeats: int = Field(default=4, ge=2)
    """How often a run of tokens must come in a row."""
    min_tokens: int = Field(default=64, ge=2)
    """The tokens that those copies must cover together."""
    structured_tokens: int = Field(default=1024, ge=2)
    """Replaces `min_tokens` for numbers, tables, code and JSON, where repeats are normal."""
    longest_run: int = Field(default=256, ge=1, le=4096)
    """Longer runs are not looked for."""
    same_token: int = Field(default=100, ge=2)
    """How often a single token must come in a row."""


class _Periods:
    """Tracks, for each period, how many of the last tokens repeat with that period.

    Its arrays are replaced and never changed in place, so a shallow copy is independent.
    """

    def __init__(self, longest_run: int, pieces: Sequence[bytes]) -> None:
        import numpy as np

        self._pieces = pieces
        self._periods = np.arange(1, longest_run + 1)
        self._recent = np.full(longest_run, -1)  # latest first
        self._streaks = np.zeros(longest_run, int)
        self.repeated = ""
        """Once a loop is found, the text that it repeats."""

    def _spans_with(self, token: int) -> Any:
        """Add a token. Return, for each period, the length of the suffix with that period."""
        self._streaks = (self._streaks + 1) * (self._recent == token)
        self._recent = self._recent[self._periods - 2]  # Moves each back by one.
        self._recent[0] = token
        return self._streaks + self._periods

    def _record_run(self, period: int) -> bytes:
        run = b"".join(self._pieces[token] for token in self._recent[period - 1 :: -1])
        self.repeated = run.decode(errors="replace")
        return run


class LoopDetector(_Periods):
    """Finds the loops that `RepetitionLimits` describes."""

    def __init__(self, limits: RepetitionLimits, pieces: Sequence[bytes]) -> None:
        super().__init__(limits.longest_run, pieces)
        self._limits = limits
        repeats, min_tokens = min(limits.repeats, _NEVER), min(limits.min_tokens, _NEVER)
        self._needed = (self._periods * repeats).clip(min=min_tokens)

    def loops_with(self, token: int) -> bool:
        """Add a token, and return whether the reply is now in a loop."""
        spans = self._spans_with(token)
        if spans[0] >= self._limits.same_token:
            self._record_run(1)
            return True
        # A single repeated token has every period, so leave that to `same_token`.
        [found] = ((spans >= self._needed) & (spans > spans[0])).nonzero()
        if not len(found):
            return False
        self._record_run(found[0] + 1)
        text = self.repeated * 2  # The run may begin in mid-word.
        is_prose = _LETTER.search(text) and not _STRUCTURE.search(text)
        return bool(is_prose or spans[found[0]] >= self._limits.structured_tokens)


class ValueLoopDetector(_Periods):
    """Finds a loop in a call or a JSON answer. It is on by default, so its bounds are generous."""

    def __init__(
        self, openers: Sequence[str], prompt: Sequence[int], pieces: Sequence[bytes]
    ) -> None:
        """Ignore all tokens until one of `openers` has been written."""
        super().__init__(_LONGEST_VALUE_RUN, pieces)
        self._openers = [opener.encode() for opener in openers]
        self._before: bytes | None = b""  # The text's end, while no opener has come.
        self._prompt = prompt

    def loops_with(self, token: int) -> bool:
        if self._before is not None:
            text = self._before + self._pieces[token]
            is_open = any(opener in text for opener in self._openers)
            self._before = None if is_open else text[-max(map(len, self._openers)) :]
            return False
        spans = self._spans_with(token)
        needed = (self._periods * _LINE_COPIES).clip(_LINE_TOKENS, _DATA_TOKENS)
        [found] = (spans >= needed).nonzero()
        if not len(found):
            return False
        period, span = found[0] + 1, spans[found[0]]
        run = self._record_run(period)
        if span < _DATA_TOKENS and (period == 1 or _SEPARATOR.search(run * 2)):
            return False
        # Repeats that are also in the prompt are being copied, and are no loop.
        copies = _LAYOUT.sub(b"", run * (span // period - 1))
        return not copies or copies not in self._prompt_text

    @cached_property
    def _prompt_text(self) -> bytes:
        return _LAYOUT.sub(b"", b"".join(self._pieces[token] for token in self._prompt))
