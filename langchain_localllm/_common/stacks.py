"""Runs deeply recursive native code on a stack that is large enough on every system."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

# A thread has 8 MB on Linux, but only 2 MB on Windows. An overflow kills the process.
_STACK_BYTES = 16 << 20
_resizing = threading.Lock()


def on_large_stack(function: Callable[[], T]) -> T:
    """Call `function` on a new thread with a large stack, and return its result."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="localllm-compile", daemon=True)
    with _resizing:  # The size is a setting of the whole process.
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    thread.join()
    return result.result()
