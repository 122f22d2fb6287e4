"""Submits requests to a model's worker and reads their deltas. All generation goes through here."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import NamedTuple

from langchain_core.exceptions import ModelError

from langchain_localllm._hub.sources import digest
from langchain_localllm._runtime.limits import POLL_SECONDS, check_limits, current_limits
from langchain_localllm._runtime.loaded import ModelInfo
from langchain_localllm._runtime.pool import POOL, Lease
from langchain_localllm._runtime.request import Delta, Event, Request, timeout_error
from langchain_localllm._runtime.worker import Worker

from .options import GenerationOptions

_AN_HOUR = 3600


class LeasedModel(NamedTuple):
    """A language model that stays loaded for as long as this record exists."""

    worker: Worker
    info: ModelInfo
    lease: Lease


def call_start() -> float:
    """Return the `time.perf_counter` value at which the call that is being prepared began."""
    return limits.started if (limits := current_limits()) else time.perf_counter()


class DeltaStream:
    """Yields each delta with its request's index. Closing it aborts what is unfinished."""

    def __init__(
        self,
        model: LeasedModel,
        requests: Sequence[Request],
        options: GenerationOptions,
        since: float | None = None,
        *,
        is_follow_up: bool = False,
    ) -> None:
        """Apply a call's `prompt_cache_key`, `max_queue` and `timeout` to any of its requests.

        The timeout counts from `since`, or else from `call_start`. A follow-up is never refused.
        """
        if (key := options.prompt_cache_key) is not None:
            salt = digest(key)
            requests = [replace(request, cache_salt=salt) for request in requests]
        self._model, self._requests = model, requests
        self._timeout = options.timeout
        self._max_queue = None if is_follow_up else options.max_queue
        self._deadline = (since or call_start()) + (self._timeout or math.inf)
        self._unfinished = {request: index for index, request in enumerate(requests)}

    def read(self) -> Generator[tuple[int, Delta], None, None]:
        """Submit the requests, and block for each delta."""
        worker, events = self._model.worker, SimpleQueue[Event]()
        try:
            worker.submit(self._requests, events.put, self._max_queue, self._worker_deadline)
            while self._unfinished:
                check_limits()
                POOL.refuse_if_forked()
                try:
                    wait = min(self._time_left(), POLL_SECONDS) if events.empty() else 0
                    event = events.get(timeout=wait)
                except Empty:
                    continue
                yield self._record(*event)
        finally:
            if self._unfinished:
                worker.abort(self._requests)

    async def aread(self) -> AsyncGenerator[tuple[int, Delta], None]:
        """The async form of `read`. It occupies no thread while it waits."""
        worker, requests = self._model.worker, self._requests
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event | None]()

        def sink(event: Event) -> None:
            try:
                loop.call_soon_threadsafe(events.put_nowait, event)
            except RuntimeError:  # The loop has closed, so nobody is reading.
                worker.abort(requests)

        try:
            worker.submit(requests, sink, self._max_queue, self._worker_deadline)
            while self._unfinished:
                POOL.refuse_if_forked()
                wait = min(self._time_left(), _AN_HOUR) if events.empty() else _AN_HOUR
                alarm = loop.call_later(wait, events.put_nowait, None)
                try:
                    event = await events.get()
                finally:
                    alarm.cancel()
                if event:
                    yield self._record(*event)
        finally:
            if self._unfinished:
                worker.abort(requests)

    @property
    def _worker_deadline(self) -> tuple[float, float] | None:
        return (self._deadline, self._timeout) if self._timeout else None

    def _time_left(self, at: float | None = None) -> float:
        """Return the seconds from `at`, or now, to the deadline. Raise if it has passed."""
        if (left := self._deadline - (at or time.perf_counter())) <= 0:
            raise timeout_error(self._timeout or 0)
        return left

    def _record(self, request: Request, delta: Delta) -> tuple[int, Delta]:
        self._time_left(delta.made_at)  # A slow reader still gets what was made in time.
        if delta.error:
            raise delta.error
        if delta.finish == "abort":
            raise ModelError("The request was aborted.")
        return (self._unfinished.pop(request) if delta.finish else self._unfinished[request]), delta
