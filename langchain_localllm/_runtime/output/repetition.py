"""Notices that a reply has begun to loop."""

import re
from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field

from langchain_localllm._common import public

_NEVER = 2**40  # Longer than any reply, and within the range of NumPy.
_LETTER = re.compile(r"[^\W\d_]")
_STRUCTURE = re.compile(r'[|{}\[\]=;<>\t]|":|\w\(|\b(null|true|false|None|True|False)\b')


@public
class RepetitionLimits(BaseModel):
    """When `stop_on_repetition` takes a reply to be stuck. Only back-to-back copies count."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, use_attribute_docstrings=True
    )

    repeats: int = Field(default=4, ge=2)
    """How often a run of tokens must come in a row."""
    min_tokens: int = Field(default=64, ge=2)
    """The tokens that those copies must cover together."""
    structured_tokens: int = Field(default=1024, ge=2)
    """The same for a run that looks like numbers, a table, code or JSON, which repeat by right."""
    longest_run: int = Field(default=256, ge=1, le=4096)
    """Longer runs are not looked for."""
    same_token: int = Field(default=100, ge=2)
    """How often a single token must come in a row."""


class LoopDetector:
    """Its arrays are replaced and never changed, so a shallow copy can go on by itself."""

    def __init__(self, limits: RepetitionLimits, pieces: Sequence[bytes]) -> None:
        import numpy as np

        self._limits = limits
        self._pieces = pieces
        self._periods = np.arange(1, limits.longest_run + 1)
        repeats, min_tokens = min(limits.repeats, _NEVER), min(limits.min_tokens, _NEVER)
        self._needed = np.maximum(self._periods * repeats, min_tokens)
        self._recent = np.full(limits.longest_run, -1)  # latest first
        self._streaks = np.zeros(limits.longest_run, int)

    def loops_with(self, token: int) -> bool:
        # For each period: how many of the last tokens equal the one that far before them.
        self._streaks = (self._streaks + 1) * (self._recent == token)
        self._recent = self._recent[self._periods - 2]  # Moves each back by one.
        self._recent[0] = token
        spans = self._streaks + self._periods
        if spans[0] >= self._limits.same_token:
            return True
        # One token by itself would also pass for a run of any length.
        [found] = ((spans >= self._needed) & (spans > spans[0])).nonzero()
        if not len(found):
            return False
        run = b"".join(self._pieces[t] for t in self._recent[found[0] :: -1])
        text = run.decode(errors="replace") * 2  # The run may begin in mid-word.
        is_prose = _LETTER.search(text) and not _STRUCTURE.search(text)
        return bool(is_prose or spans[found[0]] >= self._limits.structured_tokens)
