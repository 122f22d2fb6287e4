"""The interface between our scheduler and an engine that has no scheduler of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from langchain_core.exceptions import ModelError

from ..prompt import Media, position_of
from ..request import Request
from ..sampling.sampler import Sampler

Logits = Any
"""One position's logits, as a NumPy array."""
Rows = Sequence[Logits]

MAX_DRAFT_TOKENS = 32
MAX_STALL_SECONDS = 0.5
"""The seconds that a stream may stall while another caller's prompt is prefilled."""


@dataclass(frozen=True)
class DraftCost:
    """The time that a draft adds to a pass, as a share of a pass of one token."""

    per_token: float
    per_draft: float = 0
    """What any draft adds, where a lone token has a faster kernel than several."""


@dataclass(frozen=True)
class SchedulerConfig:
    max_running: int
    slots: int
    """KV caches that can exist at once, for running and idle sequences together."""
    prefill_tokens: int
    """Prompt tokens to prefill in one step."""
    mixed_prefill_tokens: int
    """Prompt tokens to prefill in a step that decoding sequences are waiting for."""
    prefix_cache_bytes: int = 0
    max_stall: float = 0
    """If above 0, chunks start at `mixed_prefill_tokens` and adapt to take this many seconds."""
    max_speculating: int = 0
    """Speculative decoding is used while no more sequences than this are running."""
    draft_cost: DraftCost = DraftCost(0.4)
    max_rollback: int = 0
    """How many draft tokens can be rolled back in a cache that cannot otherwise rewind."""
    draft_barrier: int = 0
    """A length that drafts must not cross, since all logits change there (LongRoPE's switch)."""
    needs_snapshots: bool = False
    """Whether the cache may be unable to rewind, as recurrent and sliding-window caches are."""
    mixes_lengths: bool = True
    """Whether entries of different lengths can share a forward pass."""


@dataclass(frozen=True)
class BatchEntry:
    """Tokens to append to a slot that holds `position` tokens."""

    slot: int
    position: int
    tokens: Sequence[int]
    rows: int
    """How many of the last tokens need logits. It is 0 for a chunk in mid-prefill."""
    request: Request
    unread: frozenset[int] = frozenset()
    """The indexes of rows whose logits are not used. A runner may return None for them."""

    @property
    def media(self) -> Media | None:
        """The image at this position, or None. An image entry contains no text."""
        return self.request.prompt.media_at(self.position)

    @property
    def rope_position(self) -> int:
        return position_of(self.position, self.request.prompt.shifts)


class CacheFullError(Exception):
    """The KV cache had no room for some entries of a batch. Their slots are unchanged."""

    def __init__(self, logits: Sequence[Rows] = ()) -> None:
        self.logits = logits
        """The logits of the batch's first entries, which ran before the cache filled."""


class DeviceFailedError(ModelError):
    """A device has failed for good. The worker stops, and the next call loads the model again."""


class Runner(Protocol):
    """Runs a model over numbered slots, each the KV cache of one sequence."""

    config: SchedulerConfig

    def prepare(self, request: Request) -> Sampler:
        """Load what the request needs, such as its LoRA, and return its sampler."""

    def forward(self, batch: Sequence[BatchEntry]) -> list[Rows]:
        """Run a batch and return each entry's logits, which are valid until the next call."""

    def release(self, slot: int) -> None: ...

    def close(self) -> None: ...


class DraftHead(Protocol):
    """A model's own multi-token head. It follows the slots of the runner that it belongs to."""

    def propose(self, slot: int, tokens: list[int], limit: int) -> list[int]:
        """Return up to `limit` tokens to follow `tokens`, or none if the head is unsure.

        The slot holds a prefix of `tokens`. While decoding, that is usually all but the last.
        """


@runtime_checkable
class RewindsCache(Protocol):
    """A runner that can truncate a slot, which enables the prefix cache and draft tokens."""

    def can_resume(self, slot: int, length: int) -> bool:
        """Whether a slot can be rewound or forked at `length`. A recurrent one often cannot."""

    def rewind(self, slot: int, length: int) -> None:
        """Truncate a slot to `length` tokens. After a `RuntimeError` it must be released."""

    def size_of(self, slot: int) -> int:
        """Return the bytes that a slot holds, including those that it shares with others."""


@runtime_checkable
class ForksCache(RewindsCache, Protocol):
    """A runner that can copy a slot, so that several sequences continue from one prefix."""

    def fork(self, source: int, target: int, length: int) -> None:
        """Copy the first `length` tokens of slot `source` into the empty slot `target`."""


@dataclass(frozen=True)
class SavedCache:
    metadata: Any
    """JSON values that the runner needs in order to restore `data`."""
    data: bytes | memoryview


@runtime_checkable
class SavesCache(RewindsCache, Protocol):
    """A runner that can serialize a slot, which enables the prefix cache on disk."""

    def save(self, slot: int) -> SavedCache: ...

    def restore(self, slot: int, saved: SavedCache) -> None:
        """Load the result of `save` into an empty slot."""

    def release(self, slot: int) -> None: ...
