"""Runs blocking calls side by side, so that they share a batch and Ctrl-C stops them all."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from typing import TypeVar

from langchain_localllm._runtime.worker import POLL_SECONDS

T = TypeVar("T")

_cancellations: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancellations", default=())


def raise_if_cancelled() -> None:
    if any(event.is_set() for event in _cancellations.get()):
        raise CancelledError


def fan_out(
    calls: Sequence[Callable[[], T]], width: int, on_done: Callable[[], object] = object
) -> list[T]:
    """Return the results in order. An exception, here or in a call, ends the other calls."""
    if len(calls) == 1:
        return [calls[0]()]
    cancelled = threading.Event()

    def run(call: Callable[[], T]) -> T:
        _cancellations.set((*_cancellations.get(), cancelled))
        result = call()
        on_done()
        return result

    pool = ThreadPoolExecutor(width)
    try:
        futures = [pool.submit(copy_context().run, run, call) for call in calls]
        results = []
        for future in futures:
            while not future.done():
                wait([future], POLL_SECONDS)
            results.append(future.result())
        return results
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
