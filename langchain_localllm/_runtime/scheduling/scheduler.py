"""Continuous batching: each step admits requests, plans a batch, runs it and records the tokens."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from langchain_core.exceptions import ContextOverflowError, ModelError

from ..request import Delta, Event, Request
from ..vocabulary import Vocabulary
from .disk_cache import DiskCache
from .lookup_drafter import EarlierReplies, LookupDrafter
from .outline_drafter import OutlineDrafter
from .pace import PrefillPace
from .persistence import Persistence
from .prefix_cache import MIN_SAVED_TOKENS, PrefixCache, common_length
from .runner import (
    MAX_DRAFT_TOKENS,
    BatchEntry,
    CacheFullError,
    DeviceFailedError,
    DraftHead,
    Rows,
    Runner,
    SavesCache,
)
from .sequence import SequenceState
from .speculative import Drafter, DraftModel, Guess, ModelDrafter

# A prefill yields to later requests that are this many times shorter, for at most this many steps.
_YIELD_RATIO, _MAX_STEPS_YIELDED = 4, 32


class Scheduler:
    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        draft_runner: Runner | None = None,
        disk: DiskCache | None = None,
        draft_head: DraftHead | None = None,
    ) -> None:
        self._runner = runner
        self._config = runner.config
        self._vocabulary = vocabulary
        self._draft_model = draft_runner and DraftModel(draft_runner, len(vocabulary.pieces))
        self._draft_head = draft_head
        self._replies = EarlierReplies()
        self._cache = PrefixCache(runner)
        self._pace = PrefillPace(self._config)
        self._persistence = None
        if disk and isinstance(runner, SavesCache):
            self._persistence = Persistence(disk, runner, self._cache)
        # A request that has never run has no sequence yet, so a long queue costs little memory.
        self._waiting: OrderedDict[Request, SequenceState | None] = OrderedDict()
        self._running: dict[int, SequenceState] = {}  # by slot, oldest first
        self._memory_is_full = False

    def add(self, request: Request) -> None:
        self._waiting[request] = None

    def abort(self, request: Request) -> None:
        for slot, sequence in self._running.items():
            if sequence.request is request:
                self._retire(slot, keep=True)
                return
        self._waiting.pop(request, None)

    def step(self) -> list[Event]:
        """Admit waiting requests, run one batch, and return the deltas that it produced."""
        events = self._admit()
        batch: list[BatchEntry] = []
        try:
            batch, start = self._schedule(), time.perf_counter()
            logits = self._runner.forward(batch) if batch else []
        except CacheFullError as full:
            done = self._record_all(batch, full.logits)
            freed_a_slot = any(delta.is_final for _, delta in done)
            return events + done + ([] if freed_a_slot else self._preempt())
        except DeviceFailedError:
            raise
        except Exception as cause:
            failed = [entry.slot for entry in batch] or list(self._running)
            return events + [self._fail(slot, _engine_failure(cause)) for slot in failed]
        if any(not entry.rows and not entry.media for entry in batch):
            self._pace.record(sum(len(e.tokens) for e in batch), time.perf_counter() - start)
        return events + self._record_all(batch, logits)

    def run_idle_task(self) -> bool:
        return self._persistence is not None and self._persistence.save_next()

    def idle_runner(self) -> Runner:
        """Free every slot and return the runner. Release the slots again before the next step."""
        if self._running:
            raise RuntimeError("The runner cannot be borrowed while requests are running.")
        while self._cache.evict():
            pass
        return self._runner

    def close(self) -> None:
        if self._persistence:
            self._persistence.close()
        self._vocabulary.close()
        if self._draft_model:
            self._draft_model.runner.close()
        self._runner.close()

    def _admit(self) -> list[Event]:
        events: list[Event] = []
        deferred: list[tuple[Request, SequenceState]] = []
        while self._waiting and self._has_room(reserved=len(deferred)):
            request, sequence = self._waiting.popitem(last=False)
            try:
                sequence = sequence or self._new_sequence(request)
            except Exception as error:
                events.append((request, Delta(error=error)))
                continue
            if self._waits_for_prefix(sequence):
                deferred.append((request, sequence))
            else:
                self._start(sequence)
        for request, sequence in reversed(deferred):
            self._requeue(request, sequence)
        return events

    def _new_sequence(self, request: Request) -> SequenceState:
        cost = self._config.draft_cost
        drafter: Drafter = LookupDrafter(request, self._replies, cost)
        if guess := self._guesser(request):
            drafter = ModelDrafter(guess, drafter, cost)
        if request.outlines:
            drafter = OutlineDrafter(request, self._vocabulary, drafter)
        return SequenceState(request, self._runner.prepare(request), drafter, self._vocabulary)

    def _guesser(self, request: Request) -> Guess | None:
        """Return the function that drafts for a request with a draft model or head, if any."""
        if head := self._draft_head:
            return lambda tokens, limit: head.propose(self._slot_of(request), tokens, limit)
        return self._draft_model.guesser(request) if self._draft_model else None

    def _slot_of(self, request: Request) -> int:
        return next(slot for slot, own in self._running.items() if own.request is request)

    def _requeue(self, request: Request, sequence: SequenceState) -> None:
        self._waiting[request] = sequence
        self._waiting.move_to_end(request, last=False)

    def _has_room(self, reserved: int) -> bool:
        return not self._memory_is_full and len(self._running) + reserved < self._config.max_running

    def _waits_for_prefix(self, sequence: SequenceState) -> bool:
        """Whether to defer a sequence, because a running one is about to prefill its prefix."""
        lora = sequence.request.lora
        for slot, other in self._running.items():
            if self._uncomputed(slot) > MIN_SAVED_TOKENS and other.request.lora == lora:
                common = common_length(other.cache_keys, sequence.cache_keys)
                # The last token is always run, since its logits are needed.
                common = min(common, len(other.tokens) - 1, len(sequence.tokens) - 1)
                if common - len(self._cache.keys[slot]) >= MIN_SAVED_TOKENS:
                    self._cache.expect_reuse(slot, other.request.prompt, common)
                    return True
        return False

    def _start(self, sequence: SequenceState) -> None:
        prompt, lora = sequence.request.prompt, sequence.request.lora
        found = self._cache.overlaps(sequence.cache_keys[:-1], lora)
        overlaps = {slot: prompt.unsplittable_at(length).start for slot, length in found.items()}
        slot = self._cache.acquire(overlaps, lora)
        if self._persistence:
            self._persistence.restore(slot, prompt, sequence.cache_keys[:-1], lora)
        self._running[slot] = sequence
        sequence.prefill_length = self._uncomputed(slot)
        if not sequence.reply.tokens:  # Otherwise it was preempted, and is being recomputed.
            sequence.reply.cached_tokens = len(self._cache.keys[slot])
            self._cache.begin_prefill(slot, prompt, max(overlaps.values(), default=0))

    def _uncomputed(self, slot: int) -> int:
        """Count the tokens of a running sequence that are not yet in its KV cache."""
        return len(self._running[slot].tokens) - len(self._cache.keys[slot])

    def _schedule(self) -> list[BatchEntry]:
        """Plan a batch: a decode for each prefilled sequence, then prefills up to a budget."""
        config, running = self._config, self._running
        decoding = [s for s in running if self._uncomputed(s) <= running[s].num_new_tokens]
        prefilling = [slot for slot in running if slot not in decoding]
        yielding = [slot for slot in prefilling if self._should_yield(slot)]
        for slot in prefilling:
            running[slot].steps_yielded = running[slot].steps_yielded + 1 if slot in yielding else 0
        prefilling = [
            s for s in prefilling if not 0 < running[s].steps_yielded <= _MAX_STEPS_YIELDED
        ]
        budget = self._pace.tokens if decoding else config.prefill_tokens
        is_small_batch = len(decoding) + len(prefilling) <= config.max_speculating
        batch = []
        for slot in decoding:
            extra = budget if config.mixes_lengths or len(decoding) == 1 else 0
            # Half the budget is left for prefills, which forced tokens would otherwise starve.
            count = min(self._uncomputed(slot), 1 + (extra // 2 if prefilling else extra))
            budget -= count - 1
            batch.append(self._entry(slot, count, may_draft=is_small_batch and not prefilling))
        for slot in prefilling:
            # A prefill that has yielded long enough runs, but leaves half the budget to later ones.
            is_sharing = slot in yielding and slot != prefilling[-1]
            if budget > 0:
                share = min((budget + 1) // 2 if is_sharing else budget, self._uncomputed(slot))
                count = self._cache.chunk_length(slot, share)
                drafts_opening = running[slot].request.opens_as_outlined
                batch.append(self._entry(slot, count, may_draft=drafts_opening and is_small_batch))
                budget -= len(batch[-1].tokens)
        # Group the entries by LoRA, since a forward pass can apply only one.
        return sorted(batch, key=lambda entry: repr(entry.request.lora))

    def _should_yield(self, slot: int) -> bool:
        """Whether this is a long prefill, and a much shorter request has started after it."""
        left, running = self._uncomputed(slot), self._running
        later = takewhile(lambda other: other != slot, reversed(running))
        is_long = left > self._config.mixed_prefill_tokens
        return is_long and any(_YIELD_RATIO * running[s].prefill_length <= left for s in later)

    def _entry(self, slot: int, count: int, *, may_draft: bool) -> BatchEntry:
        """Build the entry for a slot's next `count` tokens, plus a draft if they are its last."""
        sequence, position = self._running[slot], len(self._cache.keys[slot])
        request = sequence.request
        tokens = sequence.tokens[position : request.prompt.chunk_end(position, position + count)]
        if len(tokens) < self._uncomputed(slot):
            return BatchEntry(slot, position, tokens, 0, request)
        max_draft = min(MAX_DRAFT_TOKENS, sequence.tokens_left - 1)
        if rollback := self._config.max_rollback:
            max_draft = min(max_draft, rollback + 1 - len(tokens))
        if (left := self._config.draft_barrier - len(sequence.tokens)) >= 0:
            max_draft = min(max_draft, left)
        may_draft = may_draft and max_draft > 0 and request.speculate is not False
        draft, unread = sequence.draft(max_draft) if may_draft else ([], frozenset())
        return BatchEntry(slot, position, tokens + draft, 1 + len(draft), request, unread)

    def _record_all(self, batch: list[BatchEntry], logits: Sequence[Rows]) -> list[Event]:
        pairs = zip(batch, logits, strict=False)
        return [event for entry, rows in pairs for event in self._record(entry, rows)]

    def _record(self, entry: BatchEntry, rows: Rows) -> list[Event]:
        """Report an entry's tokens to the cache, sample from its logits, and undo a bad draft."""
        slot, sequence = entry.slot, self._running[entry.slot]
        draft = entry.tokens[len(entry.tokens) + 1 - entry.rows :] if entry.rows else []
        end = entry.position + len(entry.tokens) - len(draft)
        self._cache.append(slot, [*sequence.cache_keys[entry.position : end], *draft])
        if not entry.rows:
            return []
        try:
            deltas, accepted = sequence.advance(rows, draft)
            if draft:
                sequence.drafter.record(len(draft), accepted)
                self._cache.rewind(slot, end + accepted, is_draft=True)
        except Exception as error:
            return [self._fail(slot, error)]
        if deltas[-1].is_final:
            self._replies.add(entry.request, sequence.reply.tokens)
            self._retire(slot, keep=True)
        return [(entry.request, delta) for delta in deltas]

    def _preempt(self) -> list[Event]:
        """Free memory: evict an idle prefix, or else requeue the youngest running sequence."""
        if self._cache.evict():
            return []
        youngest = next(reversed(self._running))
        sequence = self._running[youngest]
        if len(self._running) == 1:
            error = ContextOverflowError(
                f"Memory holds the cache for {len(self._cache.keys[youngest])} tokens, and this "
                f"request needs {len(sequence.tokens)}. Shorten it, or free some memory."
            )
            return [self._fail(youngest, error)]
        self._retire(youngest, keep=False)
        self._requeue(sequence.request, sequence)
        self._memory_is_full = True
        return []

    def _fail(self, slot: int, error: Exception) -> Event:
        request = self._running[slot].request
        self._retire(slot, keep=False)
        return request, Delta(error=error)

    def _retire(self, slot: int, *, keep: bool) -> None:
        del self._running[slot]
        self._memory_is_full = False
        if keep:
            self._cache.keep(slot)
        else:
            self._cache.release(slot)


def _engine_failure(cause: Exception) -> ModelError:
    """Wrap `cause` in a new error. Callers cannot share one, as raising changes its traceback."""
    error = ModelError(f"The engine failed while running this request: {cause!r}")
    error.__cause__ = cause
    return error
