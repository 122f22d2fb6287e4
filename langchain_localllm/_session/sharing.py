"""One loaded model for all objects that ask for the same one."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from langchain_localllm._common.heap import return_freed_heap
from langchain_localllm._engines.spec import Loader
from langchain_localllm._runtime import forks
from langchain_localllm._runtime.loaded import Embedder, LoadedModel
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

    def __init__(self, loader: Loader[LoadedModel], n_ctx: int | None = None) -> None:
        """`n_ctx` narrows the context for this holder alone."""
        key = loader.key
        with _lock:
            shared = _models.get(key)
            if shared:
                shared.leases += 1  # First, since a collected lease may end at any moment.
            is_new = _models.get(key) is not shared or not (shared and shared.worker.is_usable)
            if is_new or not shared:
                shared = _models[key] = _Shared(Worker(loader.load), leases=1)
        self.worker = shared.worker
        self._end = weakref.finalize(self, _end_lease, key, shared)
        try:
            if is_new:  # Without the lock: `start` waits for a thread that may collect a lease.
                self.worker.start()
            self.info = self.worker.info()
        except BaseException:
            self._end()
            raise
        if n_ctx and n_ctx < self.info.context_length:
            self.info = replace(self.info, context_length=n_ctx)

    @property
    def is_usable(self) -> bool:
        return self.worker.is_usable

    @property
    def last_used_at(self) -> float:
        return self.worker.last_used_at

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


class SharedEmbedder:
    """Freed with its last reference, or at exit."""

    is_usable = True

    def __init__(self, embedder: Embedder[Any]) -> None:
        self._embedder = embedder
        self._lock = threading.Lock()
        self._released_at = 0.0
        weakref.finalize(self, _close, embedder, self._lock)
        forks.watch(self)

    @property
    def last_used_at(self) -> float:
        return time.monotonic() if self._lock.locked() else self._released_at

    @contextmanager
    def alone(self) -> Iterator[Embedder[Any]]:
        with self._lock:
            yield self._embedder
            self._released_at = time.monotonic()

    def release(self) -> None:
        """Dropping the reference does it, once calls in progress have ended."""


def _close(embedder: Embedder[Any], lock: threading.Lock) -> None:
    lock.acquire()  # For good: at exit, a daemon thread may be about to embed again.
    embedder.close()
    return_freed_heap()


_embedders: weakref.WeakValueDictionary[Hashable, SharedEmbedder] = weakref.WeakValueDictionary()

_loading_embedder = threading.Lock()


def share_embedder(loader: Loader[Embedder[Any]]) -> SharedEmbedder:
    with _loading_embedder:
        return _embedders.get(loader.key) or _embedders.setdefault(
            loader.key, SharedEmbedder(loader.load())
        )
