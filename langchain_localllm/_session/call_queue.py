"""Applies `max_queue` to calls from their start, before they have a request to submit."""

import threading
import weakref

from langchain_localllm._runtime.limits import CallLimits
from langchain_localllm._runtime.pool import Model
from langchain_localllm._runtime.request import busy_error
from langchain_localllm._runtime.worker import Worker


class CallQueue:
    """Counts a model's calls that are loading it, preparing a prompt or embedding."""

    def __init__(self) -> None:
        self.max_running: int | None = None
        """How many calls the model served at once when it was last loaded. None before that."""
        self._worker: weakref.ref[Worker] | None = None
        self._calls = weakref.WeakSet[CallLimits]()  # Weak, in case a call's thread never starts.
        self._lock = threading.Lock()

    def attach(self, model: Model) -> None:
        """Count a newly loaded model's unfinished requests too."""
        if isinstance(model, Worker):
            self._worker, self.max_running = weakref.ref(model), model.info.max_running

    def enter(self, call: CallLimits, max_queue: int | None) -> None:
        """Count one more call, or raise if `max_queue` are already waiting."""
        worker = self._worker and self._worker()
        with self._lock:
            unfinished = len(self._calls) + (worker.unfinished if worker else 0)
            waiting = unfinished - (self.max_running or 1)
            if max_queue is not None and waiting >= max_queue:
                raise busy_error(waiting, max_queue)
            self._calls.add(call)

    def leave(self, call: CallLimits) -> None:
        with self._lock:
            self._calls.discard(call)
