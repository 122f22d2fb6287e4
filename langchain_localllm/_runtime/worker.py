"""The thread that loads, runs and frees a language model."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextvars import ContextVar
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from langchain_core.exceptions import ModelError, ModelInvalidRequestError

from langchain_localllm._common.heap import return_freed_heap

from .limits import POLL_SECONDS as POLL_SECONDS
from .loaded import LoadedModel, ModelInfo
from .request import Delta, Engine, Event, Request, busy_error, closed_error, timeout_error
from .sampling.searches import Searches

T = TypeVar("T")
Sink = Callable[[Event], None]
"""Receives a request's deltas on the worker thread, so it must never block."""

THREAD_NAME = "langchain-localllm"

# Detects a logits processor that calls its own model, even from another thread or task.
_current_worker: ContextVar["Worker | None"] = ContextVar("current_worker", default=None)


class Worker:
    """Runs an engine. Each request gets exactly one final delta, even on abort or failure."""

    def __init__(self, load: Callable[[], LoadedModel]) -> None:
        # SimpleQueue.put is safe in finalizers, which abort dropped streams and stop models.
        self._commands: SimpleQueue[Callable[[Engine], None] | None] = SimpleQueue()
        self._sinks: dict[Request, Sink] = {}
        self._deadlines: dict[Request, tuple[float, float]] = {}  # (deadline, timeout)
        self._info: Future[ModelInfo] = Future()
        self._submitting = threading.Lock()
        self.is_usable = self._can_generate = True
        self._submitted = self._ended = 0
        self._thread = threading.Thread(
            target=self._run, args=[load], name=THREAD_NAME, daemon=True
        )

    @property
    def info(self) -> ModelInfo:
        return self._info.result()

    @property
    def is_loaded(self) -> bool:
        return self._info.done() and self._info.exception() is None

    @property
    def is_open(self) -> bool:
        return self._thread.is_alive()

    @property
    def size_bytes(self) -> int:
        return self.info.memory.host_bytes + self.info.memory.gpu_bytes if self.is_loaded else 0

    @property
    def unfinished(self) -> int:
        """The number of requests that are running or waiting."""
        return self._submitted - self._ended

    def load(self) -> None:
        """Start the thread and wait until it has loaded the model. Raise what the load raised."""
        self._thread.start()
        while not wait([self._info], POLL_SECONDS).done:
            pass
        self._info.result()

    def submit(
        self,
        requests: Sequence[Request],
        sink: Sink,
        max_queue: int | None = None,
        deadline: tuple[float, float] | None = None,
    ) -> None:
        """Queue requests to start in the same step. Raise if `max_queue` are already waiting.

        `deadline` is a `time.perf_counter` value, and the timeout to name once it has passed.
        """
        if _current_worker.get() is self:
            raise ModelInvalidRequestError(
                "A logits processor or stopping criterion has called its own model, which is "
                "waiting for it. Call the model from a callback instead."
            )
        if not self._can_generate:
            raise ModelInvalidRequestError("With vocab_only=True a model can only tokenize.")
        with self._submitting:
            if not self.is_usable:
                raise closed_error()
            waiting = self.unfinished - self.info.max_running
            if max_queue is not None and waiting >= max_queue:
                raise busy_error(waiting, max_queue)
            self._submitted += len(requests)
            self._commands.put(partial(self._add, requests, sink, deadline))

    def abort(self, requests: Sequence[Request]) -> None:
        self._commands.put(partial(self._abort, requests))

    def call(self, function: Callable[[Engine], T]) -> T:
        """Run `function` on the worker thread with the loader's engine, and return its result."""
        result: Future[T] = Future()

        def run(searches: Any) -> None:
            try:
                result.set_result(function(searches.engine))
            except Exception as error:
                result.set_exception(error)

        with self._submitting:
            if not (self.is_usable and self._can_generate):
                raise closed_error()
            self._commands.put(run)
        while not wait([result], POLL_SECONDS).done:
            pass
        return result.result()

    def stop(self) -> None:
        """Fail all requests and free the model, without waiting. Safe in a finalizer."""
        self.is_usable = False
        self._commands.put(None)

    def join(self) -> None:
        """Wait until a stopped worker has freed its model."""
        while self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(POLL_SECONDS)
        if not self._can_generate:  # No engine has closed it.
            self.info.vocabulary.close()

    def _run(self, load: Callable[[], LoadedModel]) -> None:
        _current_worker.set(self)
        engine = self._load(load)
        if engine is None:
            return
        make_error: Callable[[], Exception] = closed_error
        try:
            while self._process_commands(engine) and self.is_usable:
                self._fail_timed_out(engine)
                for request, delta in engine.step() if self._sinks else ():
                    self._deliver(request, delta)
        except BaseException as cause:
            make_error = partial(ModelError, f"The engine has stopped working: {cause!r}")
        self._shut_down(engine, make_error)
        del engine
        return_freed_heap()

    def _load(self, load: Callable[[], LoadedModel]) -> Engine | None:
        try:
            model = load()
        except BaseException as error:
            self._info.set_exception(error)
            return None
        self._can_generate = model.engine is not None
        self._info.set_result(model.info)
        return model.engine and Searches(model.engine, model.info.vocabulary)

    def _process_commands(self, engine: Engine) -> bool:
        """Run the queued commands, and wait for one while idle. Return False to stop the worker."""
        has_idle_tasks = True
        while not self._sinks or not self._commands.empty():
            try:
                command = self._commands.get(timeout=POLL_SECONDS if has_idle_tasks else None)
            except Empty:
                if not (has_idle_tasks := engine.run_idle_task()):
                    return_freed_heap()
                continue
            if command is None:
                return False
            command(engine)
            has_idle_tasks = True
            del command  # An idle worker must not keep its last caller alive.
        return True

    def _add(
        self,
        requests: Sequence[Request],
        sink: Sink,
        deadline: tuple[float, float] | None,
        engine: Engine,
    ) -> None:
        for request in requests:
            self._sinks[request] = sink
            if deadline:
                self._deadlines[request] = deadline
            if not self.is_usable:
                continue
            try:
                engine.add(request)
            except Exception as error:
                self._deliver(request, Delta(error=error))

    def _abort(self, requests: Sequence[Request], engine: Engine) -> None:
        for request in requests:
            if request in self._sinks and self.is_usable:
                engine.abort(request)
                self._deliver(request, Delta(finish="abort"))

    def _fail_timed_out(self, engine: Engine) -> None:
        """Abort requests past their deadline. An unread stream would otherwise keep its slot."""
        now = time.perf_counter()
        for request in [one for one, (deadline, _) in self._deadlines.items() if deadline < now]:
            engine.abort(request)
            self._deliver(request, Delta(error=timeout_error(self._deadlines[request][1])))

    def _deliver(self, request: Request, delta: Delta) -> None:
        sink = self._sinks.pop(request) if delta.is_final else self._sinks[request]
        if delta.is_final:
            self._ended += 1
            self._deadlines.pop(request, None)
        sink((request, delta))

    def _shut_down(self, engine: Engine, make_error: Callable[[], Exception]) -> None:
        """Give every running and queued request an error, and close the engine."""
        with self._submitting:
            self.is_usable = False
        while not self._commands.empty():
            if command := self._commands.get():
                command(engine)
        for request in list(self._sinks):
            self._deliver(request, Delta(error=make_error()))
        engine.close()
