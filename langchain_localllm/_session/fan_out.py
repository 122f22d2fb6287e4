"""Runs the calls of a batch concurrently, and stops them all at the first error.

LangChain's own `batch` lets running calls finish, which can take minutes on a local model.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from langchain_core.runnables.config import ContextThreadPoolExecutor

from langchain_localllm._runtime.limits import POLL_SECONDS, CallLimits

T = TypeVar("T")


def as_completed(
    calls: Sequence[Callable[[], T]], concurrency: int
) -> Generator[tuple[int, T], None, None]:
    """Yield each call's index and result. An error, or closing the generator, cancels the rest."""
    if len(calls) == 1:
        yield 0, calls[0]()
        return
    limits = CallLimits()
    finished: SimpleQueue[int] = SimpleQueue()

    def run(index: int) -> tuple[int, T]:
        try:
            return index, limits.run(calls[index])
        finally:
            finished.put(index)

    executor, futures = ContextThreadPoolExecutor(concurrency), list[Future[tuple[int, T]]]()
    try:
        futures += (executor.submit(run, index) for index in range(len(calls)))
        for _ in calls:
            yield futures[_wait_for_item(finished)].result()
    finally:
        limits.is_cancelled = True
        executor.shutdown(cancel_futures=True)
        futures.clear()  # An error's traceback leads back here, and that cycle holds the model.


def _wait_for_item(queue: SimpleQueue[T]) -> T:
    while True:
        with suppress(Empty):
            return queue.get(timeout=POLL_SECONDS)


async def aas_completed(
    calls: Sequence[Callable[[], Awaitable[T]]], concurrency: int
) -> AsyncGenerator[tuple[int, T], None]:
    """The async form of `as_completed`."""
    limit, finished = asyncio.Semaphore(concurrency), asyncio.Queue[int]()

    async def run(index: int) -> tuple[int, T]:
        try:
            async with limit:
                return index, await calls[index]()
        finally:
            finished.put_nowait(index)

    tasks = [asyncio.create_task(run(index)) for index in range(len(calls))]
    try:
        for _ in calls:
            yield await tasks[await finished.get()]
    finally:
        for index in range(len(tasks)):
            tasks[index].cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        tasks.clear()


def in_order(results: Iterable[tuple[int, T]]) -> list[T]:
    """Return the results of `as_completed` in the order of their calls."""
    return [result for _, result in sorted(results, key=lambda pair: pair[0])]
