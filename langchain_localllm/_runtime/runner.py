"""What the scheduler needs from an engine that has no scheduler of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from langchain_localllm._runtime.request import Request
from langchain_localllm._runtime.sampler import Sampler

Logits = Any
"""One position's logits, in the engine's own array type and on its device."""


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


@dataclass(frozen=True)
class Feed:
    """Tokens to append to a slot that holds `position` tokens."""

    slot: int
    position: int
    tokens: Sequence[int]
    wants_logits: bool


class CacheFullError(Exception):
    """Feeds were refused for want of cache memory, and their slots are unchanged."""

    def __init__(self, logits: Sequence[Logits | None] = ()) -> None:
        self.logits = logits
        """The results of the feeds before them, which did run."""


class Runner(Protocol):
    """Runs a model over numbered slots, each the cache of one token sequence."""

    limits: Limits

    def forward(self, feeds: Sequence[Feed]) -> list[Logits | None]:
        """Run the feeds together. The logits, after each feed's last token, last one step."""

    def fork(self, source: int, target: int, length: int) -> int:
        """Give the empty `target` up to `length` tokens of `source`, and return how many.

        Sliding-window and recurrent caches cannot go back, and then give none.
        """

    def rewind(self, slot: int, length: int) -> bool:
        """Cut a slot down to `length` tokens, if its cache can go back that far."""

    def release(self, slot: int) -> None: ...

    def size_of(self, slot: int) -> int:
        """The bytes that the slot holds, counting any that it shares."""

    def sampler(self, request: Request) -> Sampler: ...

    def close(self) -> None: ...
