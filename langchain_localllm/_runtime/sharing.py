"""One loaded model for all objects that ask for the same one."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from langchain_localllm._runtime.loaded import LoadedModel
from langchain_localllm._runtime.worker import Worker


@dataclass
class _Shared:
    worker: Worker
    leases: int = 0


_models: dict[Hashable, _Shared] = {}
# Reentrant, because the garbage collector can end a lease at any point.
_lock = threading.RLock()


class Lease:
    """A claim on a loaded model. It ends with `release`, or when it is collected."""

    def __init__(self, key: Hashable, load: Callable[[], LoadedModel]) -> None:
        with _lock:
            shared = _models.get(key)
            if shared:
                shared.leases += 1  # First, since a collected lease may end at any moment.
            if shared is None or _models.get(key) is not shared or not shared.worker.is_usable:
                shared = _models[key] = _Shared(Worker(load), leases=1)
        self.worker = shared.worker
        self._end = weakref.finalize(self, _end_lease, key, shared)
        try:
            self.facts = self.worker.facts()
        except BaseException:
            self._end()
            raise

    @property
    def is_usable(self) -> bool:
        return self.worker.is_usable

    def release(self) -> None:
        """If this was the last claim, wait until the model's memory is free."""
        if self._end():
            self.worker.join()


def _end_lease(key: Hashable, shared: _Shared) -> bool:
    with _lock:
        shared.leases -= 1
        if shared.leases:
            return False
        if _models.get(key) is shared:
            del _models[key]
    shared.worker.stop()
    return True
