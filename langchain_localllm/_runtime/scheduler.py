"""Continuous batching over a Runner. Each step admits, plans, runs and records."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from langchain_core.exceptions import ContextOverflowError, ModelError

from langchain_localllm._runtime.generation import Generation
from langchain_localllm._runtime.request import Delta, Event, Request
from langchain_localllm._runtime.runner import CacheFullError, Feed, Logits, Runner
from langchain_localllm._runtime.slots import Slots, common_length
from langchain_localllm._runtime.vocabulary import Vocabulary

# A request waits for another to read their common prefix when that saves this many tokens.
_WORTH_WAITING_FOR = 16


class Scheduler:
    def __init__(self, runner: Runner, vocabulary: Vocabulary) -> None:
        self._runner = runner
        self._limits = runner.limits
        self._vocabulary = vocabulary
        self._slots = Slots(runner)
        self._waiting: deque[Generation] = deque()
        self._running: dict[int, Generation] = {}  # by slot, oldest first
        self._memory_is_full = False

    def add(self, request: Request) -> None:
        self._waiting.append(Generation(request, self._runner.sampler(request), self._vocabulary))

    def abort(self, request: Request) -> None:
        for slot, generation in self._running.items():
            if generation.request is request:
                self._retire(slot, keep=True)
                return
        self._waiting = deque(g for g in self._waiting if g.request is not request)

    def step(self) -> list[Event]:
        self._admit()
        feeds = self._plan()
        try:
            logits = self._runner.forward(feeds)
        except CacheFullError as refusal:
            return self._record_all(feeds, refusal.logits) + self._make_room()
        except Exception as cause:
            return [self._fail(feed.slot, _engine_failure(cause)) for feed in feeds]
        return self._record_all(feeds, logits)

    def close(self) -> None:
        self._runner.close()

    def _admit(self) -> None:
        deferred: list[Generation] = []
        while self._waiting and self._has_room(reserved=len(deferred)):
            generation = self._waiting.popleft()
            if self._prefix_is_being_read(generation):
                deferred.append(generation)
                continue
            # The last token is always run, since its logits are needed.
            slot = self._slots.acquire(generation.tokens[:-1])
            if not generation.reply.tokens:
                generation.reply.cached_tokens = len(self._slots.tokens[slot])
            self._running[slot] = generation
        self._waiting.extendleft(reversed(deferred))

    def _has_room(self, reserved: int) -> bool:
        return not self._memory_is_full and len(self._running) + reserved < self._limits.max_running

    def _prefix_is_being_read(self, generation: Generation) -> bool:
        return any(
            common_length(other.tokens, generation.tokens) - len(self._slots.tokens[slot])
            >= _WORTH_WAITING_FOR
            for slot, other in self._running.items()
            if self._unread(slot) >= _WORTH_WAITING_FOR
        )

    def _unread(self, slot: int) -> int:
        return len(self._running[slot].tokens) - len(self._slots.tokens[slot])

    def _plan(self) -> list[Feed]:
        """One token for each sequence that is writing, and a bounded share of the prompts."""
        writing = [slot for slot in self._running if self._unread(slot) == 1]
        reading = [slot for slot in self._running if self._unread(slot) > 1]
        feeds = [self._feed(slot, 1) for slot in writing]
        budget = self._limits.shared_step_tokens if writing else self._limits.step_tokens
        for slot in reading:
            if budget:
                feeds.append(self._feed(slot, min(budget, self._unread(slot))))
                budget -= len(feeds[-1].tokens)
        return feeds

    def _feed(self, slot: int, count: int) -> Feed:
        position = len(self._slots.tokens[slot])
        tokens = self._running[slot].tokens[position : position + count]
        return Feed(slot, position, tokens, wants_logits=count == self._unread(slot))

    def _record_all(self, feeds: list[Feed], logits: Sequence[Logits | None]) -> list[Event]:
        events = [self._record(feed, row) for feed, row in zip(feeds, logits, strict=False)]
        return [event for event in events if event]

    def _record(self, feed: Feed, logits: Logits | None) -> Event | None:
        self._slots.tokens[feed.slot] += feed.tokens
        if logits is None:
            return None
        generation = self._running[feed.slot]
        try:
            delta = generation.advance(logits)
        except Exception as error:
            return self._fail(feed.slot, error)
        if delta.is_final:
            self._retire(feed.slot, keep=True)
        return generation.request, delta

    def _make_room(self) -> list[Event]:
        """Drop an idle cache, or else pause the youngest request, which is read again later."""
        if self._slots.evict():
            return []
        youngest = next(reversed(self._running))
        generation = self._running[youngest]
        if len(self._running) == 1:
            error = ContextOverflowError(
                f"Memory holds the cache for {len(self._slots.tokens[youngest])} tokens, and this "
                f"request needs {len(generation.tokens)}. Shorten it, or free some memory."
            )
            return [self._fail(youngest, error)]
        self._retire(youngest, keep=False)
        self._waiting.appendleft(generation)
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
            self._slots.keep(slot)
        else:
            self._slots.release(slot)


def _engine_failure(cause: Exception) -> ModelError:
    """Each caller gets an exception of its own, since raising one changes its traceback."""
    error = ModelError(f"The engine failed while running this request: {cause!r}")
    error.__cause__ = cause
    return error
