"""Continuous batching over a Runner. Each step admits, plans, runs and records."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from langchain_core.exceptions import ContextOverflowError, ModelError

from langchain_localllm._runtime.drafts import Drafter, DraftModel, LookupDrafter, ModelDrafter
from langchain_localllm._runtime.generation import Generation
from langchain_localllm._runtime.request import Delta, Event, Request
from langchain_localllm._runtime.runner import LONGEST_DRAFT, CacheFullError, Feed, Rows, Runner
from langchain_localllm._runtime.slots import Slots, common_length
from langchain_localllm._runtime.vocabulary import Vocabulary

# Waiting for a common prefix, or a snapshot of one, must save this many tokens.
_WORTH_KEEPING = 16
# A template opens the reply within this many tokens, and may write them otherwise next turn.
_PROMPT_TAIL = 16
# Beside running streams, a long prompt is read in at least this many steps.
_LONG_PROMPT, _STEPS_OF_LONG_PROMPT = 1024, 24


@dataclass(eq=False)
class _Job:
    generation: Generation
    drafter: Drafter
    snapshots: dict[int, bool] = field(default_factory=dict)
    """The lengths at which to keep a snapshot, and whether other conversations share each."""


class Scheduler:
    def __init__(
        self, runner: Runner, vocabulary: Vocabulary, draft_runner: Runner | None = None
    ) -> None:
        self._runner = runner
        self._limits = runner.limits
        self._vocabulary = vocabulary
        self._draft_model = draft_runner and DraftModel(draft_runner, len(vocabulary.pieces))
        self._slots = Slots(runner)
        # A request that has never run has no job yet, so a long queue costs little memory.
        self._waiting: OrderedDict[Request, _Job | None] = OrderedDict()
        self._running: dict[int, _Job] = {}  # by slot, oldest first
        self._memory_is_full = False

    def add(self, request: Request) -> None:
        if request.lora:
            self._runner.load_lora(request.lora)
        self._waiting[request] = None

    def abort(self, request: Request) -> None:
        for slot, job in self._running.items():
            if job.generation.request is request:
                self._retire(slot, keep=True)
                return
        self._waiting.pop(request, None)

    def step(self) -> list[Event]:
        events = self._admit()
        feeds: list[Feed] = []
        try:
            feeds = self._plan()
            logits = self._runner.forward(feeds) if feeds else []
        except CacheFullError as refusal:
            done = self._record_all(feeds, refusal.logits)
            has_freed = any(delta.is_final for _, delta in done)
            return events + done + ([] if has_freed else self._make_room())
        except Exception as cause:
            failed = [feed.slot for feed in feeds] or list(self._running)
            return events + [self._fail(slot, _engine_failure(cause)) for slot in failed]
        return events + self._record_all(feeds, logits)

    def close(self) -> None:
        self._vocabulary.close()
        if self._draft_model:
            self._draft_model.runner.close()
        self._runner.close()

    def _admit(self) -> list[Event]:
        events: list[Event] = []
        deferred: list[tuple[Request, _Job]] = []
        while self._waiting and self._has_room(reserved=len(deferred)):
            request, job = self._waiting.popitem(last=False)
            try:
                job = job or self._job_for(request)
            except Exception as error:
                events.append((request, Delta(error=error)))
                continue
            if self._waits_for_prefix(job.generation):
                deferred.append((request, job))
            else:
                self._start(job)
        for request, job in reversed(deferred):
            self._put_first(request, job)
        return events

    def _job_for(self, request: Request) -> _Job:
        generation = Generation(request, self._runner.sampler(request), self._vocabulary)
        model = self._draft_model
        return _Job(generation, ModelDrafter(model, request) if model else LookupDrafter())

    def _put_first(self, request: Request, job: _Job) -> None:
        self._waiting[request] = job
        self._waiting.move_to_end(request, last=False)

    def _has_room(self, reserved: int) -> bool:
        return not self._memory_is_full and len(self._running) + reserved < self._limits.max_running

    def _waits_for_prefix(self, generation: Generation) -> bool:
        """Whether a running request is about to read the same tokens."""
        for slot, job in self._running.items():
            other = job.generation
            if (
                self._unread(slot) > _WORTH_KEEPING
                and other.request.lora == generation.request.lora
            ):
                # The last token is always run, since its logits are needed.
                common = min(common_length(other.tokens, generation.tokens), len(other.tokens) - 1)
                common = min(common, len(generation.tokens) - 1)
                if common - len(self._slots.tokens[slot]) >= _WORTH_KEEPING:
                    self._plan_snapshot(job, common, is_common=True)
                    return True
        return False

    def _start(self, job: _Job) -> None:
        generation, lora = job.generation, job.generation.request.lora
        overlaps = self._slots.overlaps(generation.tokens[:-1], lora)
        slot = self._slots.acquire(overlaps, lora)
        self._running[slot] = job
        held = len(self._slots.tokens[slot])
        if generation.reply.tokens:
            return
        generation.reply.cached_tokens = held
        if (known := max(overlaps.values(), default=0)) - held >= _WORTH_KEEPING:
            self._plan_snapshot(job, known, is_common=True)
        if (tail := len(generation.tokens) - _PROMPT_TAIL) >= max(held, _WORTH_KEEPING):
            self._plan_snapshot(job, tail, is_common=False)
        self._take_snapshot(slot)

    def _plan_snapshot(self, job: _Job, length: int, *, is_common: bool) -> None:
        """Of two that lie close together, the earlier serves for both."""
        if self._limits.needs_snapshots:
            near = [other for other in job.snapshots if abs(other - length) < _WORTH_KEEPING]
            were_common = [job.snapshots.pop(other) for other in near]
            job.snapshots[min([length, *near])] = is_common or any(were_common)

    def _take_snapshot(self, slot: int) -> None:
        is_common = self._running[slot].snapshots.pop(len(self._slots.tokens[slot]), None)
        if is_common is not None:
            self._slots.snapshot(slot, is_common=is_common)

    def _unread(self, slot: int) -> int:
        return len(self._running[slot].generation.tokens) - len(self._slots.tokens[slot])

    def _plan(self) -> list[Feed]:
        """The new tokens of each sequence that is writing, and a bounded share of the prompts."""
        limits, running = self._limits, self._running
        writing = [slot for slot in running if self._unread(slot) <= running[slot].generation.fresh]
        reading = [slot for slot in running if slot not in writing]
        budget = limits.shared_step_tokens if writing else limits.step_tokens
        may_draft = not reading and len(writing) <= limits.drafting
        feeds = []
        for slot in writing:
            extra = budget if limits.mixes_lengths or len(writing) == 1 else 0
            # Half is left for the prompts, which forced tokens would otherwise starve.
            count = min(self._unread(slot), 1 + (extra // 2 if reading else extra))
            budget -= count - 1
            feeds.append(self._feed(slot, count, may_draft=may_draft))
        for slot in reading:
            if budget:
                feeds.append(self._feed(slot, self._share(slot, budget, bool(writing))))
                budget -= len(feeds[-1].tokens)
        # A forward pass has one LoRA.
        return sorted(feeds, key=lambda feed: repr(feed.request.lora))

    def _share(self, slot: int, budget: int, others_wait: bool) -> int:
        job, held = self._running[slot], len(self._slots.tokens[slot])
        bounds = [budget, self._unread(slot), *(at - held for at in job.snapshots if at > held)]
        if others_wait and (length := len(job.generation.tokens)) >= _LONG_PROMPT:
            bounds.append(length // _STEPS_OF_LONG_PROMPT)
        return min(bounds)

    def _feed(self, slot: int, count: int, *, may_draft: bool = False) -> Feed:
        job, position = self._running[slot], len(self._slots.tokens[slot])
        generation, request = job.generation, job.generation.request
        tokens = generation.tokens[position : position + count]
        if count < self._unread(slot):
            return Feed(slot, position, tokens, 0, request)
        most = min(LONGEST_DRAFT, generation.room - 1)
        may_draft = may_draft and most > 0 and request.speculate is not False
        draft = job.drafter.propose(generation.tokens, most) if may_draft else []
        if draft and (constraint := generation.reply.constraint):
            # An answer's keys also stand in the prompt's schema, whose next words are no guess.
            draft = constraint.allowed_start(draft)
        return Feed(slot, position, tokens + draft, 1 + len(draft), request)

    def _record_all(self, feeds: list[Feed], logits: Sequence[Rows]) -> list[Event]:
        pairs = zip(feeds, logits, strict=False)
        return [event for feed, rows in pairs for event in self._record(feed, rows)]

    def _record(self, feed: Feed, rows: Rows) -> list[Event]:
        slot, job = feed.slot, self._running[feed.slot]
        held = self._slots.tokens[slot]
        held += feed.tokens
        if not feed.rows:
            self._take_snapshot(slot)
            return []
        draft = feed.tokens[len(feed.tokens) + 1 - feed.rows :]
        try:
            deltas, right = job.generation.advance(rows, draft)
            if draft:
                job.drafter.record(len(draft), right)
                self._slots.rewind(slot, len(held) - len(draft) + right)
        except Exception as error:
            return [self._fail(slot, error)]
        if deltas[-1].is_final:
            self._retire(slot, keep=True)
        return [(feed.request, delta) for delta in deltas]

    def _make_room(self) -> list[Event]:
        """Drop an idle cache, or else pause the youngest request, which is read again later."""
        if self._slots.evict():
            return []
        youngest = next(reversed(self._running))
        job = self._running[youngest]
        if len(self._running) == 1:
            error = ContextOverflowError(
                f"Memory holds the cache for {len(self._slots.tokens[youngest])} tokens, and this "
                f"request needs {len(job.generation.tokens)}. Shorten it, or free some memory."
            )
            return [self._fail(youngest, error)]
        self._retire(youngest, keep=False)
        self._put_first(job.generation.request, job)
        self._memory_is_full = True
        return []

    def _fail(self, slot: int, error: Exception) -> Event:
        request = self._running[slot].generation.request
        self._retire(slot, keep=False)
        return request, Delta(error=error)

    def _retire(self, slot: int, *, keep: bool) -> None:
        del self._running[slot]
        self._memory_is_full = False
        if keep:
            self._slots.keep(slot)
        else:
            self._slots.release(slot)
        if not (self._running or self._waiting):
            self._runner.rest()


def _engine_failure(cause: Exception) -> ModelError:
    """Each caller gets an exception of its own, since raising one changes its traceback."""
    error = ModelError(f"The engine failed while running this request: {cause!r}")
    error.__cause__ = cause
    return error
