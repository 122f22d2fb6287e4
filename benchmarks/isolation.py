"""A side in a process of its own. Two OpenMP teams in one process would slow each other."""

import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context

from langchain_core.messages import HumanMessage
from ollama import ResponseError
from openai import InternalServerError, LengthFinishReasonError

_open = ExitStack()
_side = None


class IsolatedSide:
    """Calls functions in the side's process, with the side as their first argument."""

    def __init__(self, process):
        self._process = process

    def run(self, function, *arguments):
        """Return what the function returns."""
        return self._process.submit(_with_side, function, arguments).result()

    def __call__(self, workload, *arguments):
        """Return a workload's seconds and texts, or None and the error of a failing server."""
        return self.run(_timed, workload, arguments)


@contextmanager
def isolated(side, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            process.submit(_enter, side, arguments).result()
            yield IsolatedSide(process)
        finally:
            process.submit(_leave).result()


def text_of(reply):
    """Return a reply's text and calls, written the same way for every side."""
    calls = (*reply.tool_calls, *reply.invalid_tool_calls)
    return reply.text + "".join(f"{call['name']}{call['args']}" for call in calls)


def _enter(side, arguments):
    global _side
    _side = _open.enter_context(side(*arguments))
    _side.ask([HumanMessage("Hello")], 4)


def _with_side(function, arguments):
    return function(_side, *arguments)


def _timed(side, workload, arguments):
    start = time.perf_counter()
    try:
        replies = workload(side, *arguments)
    except (InternalServerError, LengthFinishReasonError, ResponseError) as error:
        # Such as a full cache, JSON that never ends, or a crash.
        return None, [str(error)]
    return time.perf_counter() - start, [*map(text_of, replies)]


def _leave():
    _open.close()
