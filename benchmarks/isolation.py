"""A side in a process of its own. Two OpenMP teams in one process would slow each other."""

import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context

from langchain_core.messages import HumanMessage
from openai import InternalServerError

from benchmarks.workloads import UNTIMED_START

_open = ExitStack()
_side = None


@contextmanager
def isolated(side, *arguments):
    """Yield a function that runs a workload there, and gives its seconds and its texts."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            process.submit(_enter, side, arguments).result()
            yield lambda workload, fresh: process.submit(_run, workload, fresh).result()
        finally:
            process.submit(_leave).result()


def _enter(side, arguments):
    global _side
    _side = _open.enter_context(side(*arguments))
    _side.ask([HumanMessage("Hello")], 4)


def _run(workload, fresh):
    if workload in UNTIMED_START:
        UNTIMED_START[workload](_side, fresh)
    start = time.perf_counter()
    try:
        replies = workload(_side, fresh)
    except InternalServerError as error:  # 16 long prompts overflow the server's one cache.
        return None, [str(error)]
    return time.perf_counter() - start, [*map(_text_of, replies)]


def _text_of(reply):
    return reply.text + "".join(f"{call['name']}{call['args']}" for call in reply.tool_calls)


def _leave():
    _open.close()
