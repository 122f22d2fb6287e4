"""The timeout and the cancellation of a call, for the work that it does outside an engine's batch.

Such work (loading, reading images, tokenizing, embedding) calls `check_limits` between its steps.
"""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TypeVar

from langchain_core.exceptions import ModelTimeoutError

T = TypeVar("T")

POLL_SECONDS = 0.1
"""On Windows, Ctrl-C cannot interrupt a wait that has no timeout."""

_current: ContextVar["CallLimits | None"] = ContextVar("call_limits", default=None)


class CallLimits:
    """One call's deadline and cancellation. A call made inside another also ends with that one."""

    def __init__(self, timeout: float | None = None) -> None:
        self.started = time.perf_counter()
        self.is_cancelled = False
        self._timeout, self._outer = timeout, _current.get()

    @property
    def seconds_left(self) -> float:
        return self.started + (self._timeout or math.inf) - time.perf_counter()

    def check(self) -> None:
        if self.is_cancelled:
            raise CancelledError
        if self.seconds_left <= 0:
            raise ModelTimeoutError(
                f"The call was not finished after {self._timeout:g} seconds. "
                "Raise `timeout`, or give less input."
            )
        if self._outer:
            self._outer.check()

    def run(self, work: Callable[[], T]) -> T:
        """Call `work` on this thread, with these limits in force."""
        before = _current.set(self)
        try:
            return work()
        finally:
            _current.reset(before)

    async def arun(self, work: Callable[[], T]) -> T:
        """Call `work` on a thread of its own, so that slow calls cannot fill a shared pool.

        A timeout or a cancellation raises at once, and ends `work` at its next `check_limits`.
        """
        result = asyncio.wrap_future(start_thread(partial(copy_context().run, self.run, work)))
        try:
            while not result.done():
                self.check()
                await asyncio.wait([result], timeout=self._timeout and self.seconds_left)
            return result.result()
        finally:
            self.is_cancelled = True
            if not result.cancel():
                result.exception()  # Else asyncio logs one that came just as the caller left.
            del result  # An error's traceback leads back here, and that cycle holds the model.


def current_limits() -> CallLimits | None:
    return _current.get()


def check_limits() -> None:
    """Raise if the call that this thread works for has timed out or has been cancelled."""
    if limits := _current.get():
        limits.check()


def start_thread(work: Callable[[], T]) -> Future[T]:
    """Call `work` on a new daemon thread. An executor's thread would hold up the exit."""

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            pending.pop().set_exception(error)  # Popped, to break the same cycle as in `arun`.
        else:
            pending.pop().set_result(result)

    pending = [future := Future[T]()]
    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="localllm-call", daemon=True).start()
    return future


def wait_within_limits(future: Future[T]) -> T:
    """Return a future's result. If the current call ends first, raise and leave it running."""
    try:
        while not wait([future], POLL_SECONDS).done:
            check_limits()
        return future.result()
    finally:
        del future  # As in `arun`.


def run_detached(work: Callable[[], T]) -> T:
    """Do `work` that has no steps, such as a download. It goes on if the current call ends."""
    return wait_within_limits(start_thread(work)) if _current.get() else work()


class Turns:
    """A semaphore that serves threads in order of arrival. A wait ends with its call's limits."""

    def __init__(self, at_once: int = 1) -> None:
        self._at_once = at_once
        self._tickets: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def take(self) -> Iterator[None]:
        ticket = object()
        try:
            self._wait(ticket, check_limits)
            check_limits()
            yield
        finally:
            with self._changed:
                self._tickets.remove(ticket)
                self._changed.notify_all()

    def take_forever(self) -> None:
        """Wait for a turn whatever the current call's limits are, and never give it back."""
        self._wait(object(), lambda: None)

    def _wait(self, ticket: object, check: Callable[[], None]) -> None:
        with self._changed:
            self._tickets.append(ticket)
            while self._tickets.index(ticket) >= self._at_once:
                check()
                self._changed.wait(POLL_SECONDS)
