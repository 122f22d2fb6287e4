"""What the scheduler needs from an engine that has no scheduler of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from langchain_localllm._runtime.request import Lora, Request
from langchain_localllm._runtime.sampler import Sampler

Logits = Any
"""One position's logits, in the engine's own array type and on its device."""
Rows = Sequence[Logits]

LONGEST_DRAFT = 32


@dataclass(frozen=True)
class Limits:
    max_running: int
    slots: int
    """Caches that can exist at once, for running and idle sequences together."""
    step_tokens: int
    """Prompt tokens to read in one step."""
    shared_step_tokens: int
    """The same, while other sequences are writing and so wait for each step."""
    idle_bytes: int
    drafting: int = 0
    """Drafts are tried while no more sequences than this are running."""
    needs_snapshots: bool = False
    """Whether a cache that has moved on may be unable to go back."""
    mixes_lengths: bool = True
    """Whether feeds of different lengths can share a forward pass."""


@dataclass(frozen=True)
class Feed:
    """Tokens to append to a slot that holds `position` tokens."""

    slot: int
    position: int
    tokens: Sequence[int]
    rows: int
    """After how many of its last tokens logits are wanted."""
    request: Request


class CacheFullError(Exception):
    """Feeds were refused for want of cache memory, and their slots are unchanged."""

    def __init__(self, logits: Sequence[Rows] = ()) -> None:
        self.logits = logits
        """The results of the feeds before them, which did run."""


class Runner(Protocol):
    """Runs a model over numbered slots, each the cache of one token sequence."""

    limits: Limits

    def forward(self, feeds: Sequence[Feed]) -> list[Rows]:
        """Run the feeds together. The logits last one step."""

    def can_resume(self, slot: int, length: int) -> bool:
        """Whether a slot can be forked or rewound at `length` tokens.

        Sliding-window and recurrent caches cannot go back far, if at all.
        """

    def fork(self, source: int, target: int, length: int) -> None:
        """Give the empty `target` the first `length` tokens of `source`."""

    def rewind(self, slot: int, length: int) -> None: ...

    def release(self, slot: int) -> None: ...

    def size_of(self, slot: int) -> int:
        """The bytes that the slot holds, counting any that it shares."""

    def load_lora(self, lora: Lora) -> None:
        """Make it ready for the feeds whose request names it."""

    def sampler(self, request: Request) -> Sampler: ...

    def rest(self) -> None:
        """Nothing is running or waiting, so tidying up holds nobody back."""
        return

    def close(self) -> None: ...
