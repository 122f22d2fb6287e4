"""What the scheduler needs from an engine that has no scheduler of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from ..prompt import Media, position_of
from ..request import Request
from ..sampling.sampler import Sampler

Logits = Any
"""One position's logits, as a NumPy array."""
Rows = Sequence[Logits]

LONGEST_DRAFT = 32
LONGEST_PAUSE = 0.5
"""Seconds for which a stream may stand still while another caller's prompt is read."""


@dataclass(frozen=True)
class SchedulerConfig:
    max_running: int
    slots: int
    """KV caches that can exist at once, for running and idle sequences together."""
    prefill_tokens: int
    """Prompt tokens to prefill in one step."""
    mixed_prefill_tokens: int
    """The same, while other sequences are decoding and so wait for each step."""
    prefix_cache_bytes: int = 0
    longest_pause: float = 0
    """If above 0, `mixed_prefill_tokens` is a first guess at how many take this many seconds."""
    max_speculating: int = 0
    """Speculative decoding is used while no more sequences than this are running."""
    longest_rollback: int = 0
    """If above 0, a cache that cannot go back can still take back a draft of this many tokens."""
    draft_barrier: int = 0
    """No draft takes a sequence past this length, where the logits of all its tokens change."""
    needs_snapshots: bool = False
    """Whether a cache that has moved on may be unable to go back."""
    mixes_lengths: bool = True
    """Whether entries of different lengths can share a forward pass."""


@dataclass(frozen=True)
class BatchEntry:
    """Tokens to append to a slot that holds `position` tokens."""

    slot: int
    position: int
    tokens: Sequence[int]
    rows: int
    """After how many of its last tokens logits are wanted."""
    request: Request
    unread: frozenset[int] = frozenset()
    """The rows that nobody will look at. A runner may give None for them."""

    @property
    def media(self) -> Media | None:
        """If it has any, it has nothing else."""
        return self.request.prompt.media_at(self.position)

    @property
    def rope_position(self) -> int:
        return position_of(self.position, self.request.prompt.shifts)


class CacheFullError(Exception):
    """Entries were refused for want of KV cache, and their slots are unchanged."""

    def __init__(self, logits: Sequence[Rows] = ()) -> None:
        self.logits = logits
        """The results of the entries before them, which did run."""


class Runner(Protocol):
    """Runs a model over numbered slots, each the KV cache of one sequence."""

    config: SchedulerConfig

    def prepare(self, request: Request) -> Sampler:
        """Load what the request needs, such as its LoRA, and return its sampler."""

    def forward(self, batch: Sequence[BatchEntry]) -> list[Rows]:
        """Run the entries together. The logits last one step."""

    def release(self, slot: int) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class RewindsCache(Protocol):
    """A runner that also has these gets a prefix cache and speculative decoding."""

    def can_resume(self, slot: int, length: int) -> bool:
        """Whether a slot can be rewound or forked at `length` tokens.

        Sliding-window and recurrent caches cannot go back far, if at all.
        """

    def rewind(self, slot: int, length: int) -> None:
        """A `RuntimeError` means that the slot is of no more use."""

    def size_of(self, slot: int) -> int:
        """The bytes that the slot holds, counting any that it shares."""


@runtime_checkable
class ForksCache(RewindsCache, Protocol):
    """With this as well, several sequences go on from one cached prefix."""

    def fork(self, source: int, target: int, length: int) -> None:
        """Give the empty `target` the first `length` tokens of `source`."""


@dataclass(frozen=True)
class SavedCache:
    facts: Any
    """What the runner needs beside the data, as JSON."""
    data: bytes | memoryview


@runtime_checkable
class SavesCache(RewindsCache, Protocol):
    """With these, the prefix cache can also live on disk."""

    def save(self, slot: int) -> SavedCache: ...

    def restore(self, slot: int, saved: SavedCache) -> None:
        """Into an empty slot."""

    def release(self, slot: int) -> None: ...
