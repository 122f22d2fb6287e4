"""Runs calls side by side, so that they share a batch and end together."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from queue import Empty, SimpleQueue
from typing import TypeVar

from langchain_localllm._runtime.worker import POLL_SECONDS

T = TypeVar("T")

_cancellations: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancellations", default=())


def raise_if_cancelled() -> None:
    if any(event.is_set() for event in _cancellations.get()):
        raise CancelledError


def as_completed(
    calls: Sequence[Callable[[], T]], width: int
) -> Generator[tuple[int, T], None, None]:
    """An exception, here or in a call, ends the other calls. So does leaving."""
    if len(calls) == 1:
        yield 0, calls[0]()
        return
    cancelled = threading.Event()
    done: SimpleQueue[tuple[int, T] | None] = SimpleQueue()
    errors: list[BaseException] = []

    def run(index: int) -> None:
        _cancellations.set((*_cancellations.get(), cancelled))
        try:
            done.put((index, calls[index]()))
        except BaseException as error:
            errors.append(error)
            done.put(None)

    pool = ThreadPoolExecutor(width)
    try:
        for index in range(len(calls)):
            pool.submit(copy_context().run, run, index)
        left = len(calls)
        while left:
            try:
                result = done.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            if result is None:
                raise errors[0]
            left -= 1
            yield result
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
        errors.clear()  # Their tracebacks lead back here, and would keep the model alive.


async def aas_completed(
    calls: Sequence[Callable[[], Awaitable[T]]], width: int
) -> AsyncGenerator[tuple[int, T], None]:
    room = asyncio.Semaphore(width)
    done: asyncio.Queue[tuple[int, T] | None] = asyncio.Queue()
    errors: list[BaseException] = []

    async def run(index: int) -> None:
        try:
            async with room:
                done.put_nowait((index, await calls[index]()))
        except BaseException as error:
            errors.append(error)
            done.put_nowait(None)

    tasks = [asyncio.ensure_future(run(index)) for index in range(len(calls))]
    try:
        for _ in tasks:
            if (result := await done.get()) is None:
                raise errors[0]
            yield result
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        errors.clear()


def in_order(results: Iterable[tuple[int, T]]) -> list[T]:
    return [result for _, result in sorted(results, key=lambda pair: pair[0])]
