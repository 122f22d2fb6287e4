"""The one way to generate: submit requests and read their deltas, blocking or async.

Leaving a stream for any reason aborts what is unfinished.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from queue import Empty, SimpleQueue

from langchain_core.exceptions import ModelError

from langchain_localllm._runtime.forks import refuse_if_forked
from langchain_localllm._runtime.request import Delta, Event, Request, timeout_error
from langchain_localllm._runtime.worker import POLL_SECONDS, Worker

from .fan_out import raise_if_cancelled

_AN_HOUR = 3600


class _Progress:
    def __init__(
        self, requests: Sequence[Request], timeout: float | None, since: float | None
    ) -> None:
        self.unfinished = {request: index for index, request in enumerate(requests)}
        self._timeout = timeout
        self._deadline = (since or time.perf_counter()) + (math.inf if timeout is None else timeout)

    def time_left(self, at: float | None = None) -> float:
        left = self._deadline - (at or time.perf_counter())
        if left <= 0:
            raise timeout_error(self._timeout or 0)
        return left

    def record(self, request: Request, delta: Delta) -> tuple[int, Delta]:
        self.time_left(delta.made_at)  # A slow reader may take what was made in time.
        if delta.error:
            raise delta.error
        if delta.finish == "abort":
            raise ModelError("The request was aborted.")
        return (self.unfinished.pop(request) if delta.finish else self.unfinished[request]), delta


def read(
    worker: Worker,
    requests: Sequence[Request],
    timeout: float | None = None,
    max_queue: int | None = None,
    since: float | None = None,
) -> Generator[tuple[int, Delta], None, None]:
    """Yield each delta with the index of its request. `timeout` counts from `since`, or now."""
    progress = _Progress(requests, timeout, since)
    events: SimpleQueue[Event] = SimpleQueue()
    try:
        worker.submit(
            requests, lambda request, delta: events.put((request, delta)), max_queue, timeout
        )
        while progress.unfinished:
            raise_if_cancelled()
            refuse_if_forked()
            try:
                wait = min(progress.time_left(), POLL_SECONDS) if events.empty() else 0
                event = events.get(timeout=wait)
            except Empty:
                continue
            yield progress.record(*event)
    finally:
        if progress.unfinished:
            worker.abort(requests)


async def aread(
    worker: Worker,
    requests: Sequence[Request],
    timeout: float | None = None,
    max_queue: int | None = None,
    since: float | None = None,
) -> AsyncGenerator[tuple[int, Delta], None]:
    """The same as `read`, without taking a thread."""
    progress = _Progress(requests, timeout, since)
    events: asyncio.Queue[Event | None] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def sink(request: Request, delta: Delta) -> None:
        try:
            loop.call_soon_threadsafe(events.put_nowait, (request, delta))
        except RuntimeError:  # The loop has closed, so nobody is reading.
            worker.abort(requests)

    try:
        worker.submit(requests, sink, max_queue, timeout)
        while progress.unfinished:
            refuse_if_forked()
            wait = min(progress.time_left(), _AN_HOUR) if events.empty() else _AN_HOUR
            alarm = loop.call_later(wait, events.put_nowait, None)
            try:
                event = await events.get()
            finally:
                alarm.cancel()
            if event:
                yield progress.record(*event)
    finally:
        if progress.unfinished:
            worker.abort(requests)
