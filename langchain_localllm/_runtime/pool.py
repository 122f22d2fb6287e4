"""The owner of every loaded model: it shares, loads, unloads and evicts them.

A *holder* is an object that wants a model to stay loaded, such as a session. A `Lease` marks one
call of a holder, and a model with a lease is *busy*. Only holders and leases keep a model's entry
alive, and collecting the entry stops the model. So no finalizer takes a lock of the pool.
"""

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from langchain_core.exceptions import ModelInvalidRequestError

from .shared_embedder import SharedEmbedder
from .worker import POLL_SECONDS, Worker

Model = Worker | SharedEmbedder

# Added to `keep_alive`, so that even with 0 the steps of one call do not each load the model.
_GRACE_SECONDS = 0.1
_MAX_TIMER_SLEEP = 5.0  # So that the timer's thread ends soon after its last holder.


class _Entry:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self.last_used_at = time.monotonic()
        self.cache: dict[Hashable, Any] = {}
        self.stop = weakref.finalize(self, model.stop)


class _Hold(NamedTuple):
    entry: _Entry
    keep_alive: float | None


class Status(NamedTuple):
    """What the pool knows of a holder's loaded model."""

    model_id: int
    """Equal for holders that share the model."""
    host_bytes: int
    gpu_bytes: int
    is_busy: bool
    idle_seconds: float

    @property
    def size_bytes(self) -> int:
        return self.host_bytes + self.gpu_bytes


class Lease:
    """Keeps a model busy, and so safe from unloading and eviction, until it is collected."""

    def __init__(self, holder: object, entry: _Entry) -> None:
        self._holder, self._entry = holder, entry  # A stream may outlive its holder's owner.
        self.model: Any = entry.model
        self.cache = entry.cache
        """For what is derived from the model and should go with it, such as probed templates."""
        entry.leases.add(self)

    def __del__(self) -> None:
        self._entry.last_used_at = time.monotonic()


class ModelPool:
    """Holds language models, embedders and cross-encoders alike. Any thread may call it."""

    def __init__(self) -> None:
        self.resources = weakref.WeakValueDictionary[Hashable, Any]()
        """Where a load finds what other loaded models use, such as weights that it can share."""
        self._entries = weakref.WeakValueDictionary[Hashable, _Entry]()
        self._holds = weakref.WeakKeyDictionary[object, _Hold]()
        self._models = weakref.WeakSet[Model]()  # Also those that are still being freed.
        self._lock = threading.RLock()
        self._loading = threading.RLock()
        self._timer_wakeups = SimpleQueue[None]()
        self._has_timer = self._was_open_at_fork = self._is_forked = False

    def acquire(
        self,
        holder: object,
        key: Hashable,
        new_model: Callable[[], Model],
        keep_alive: float | None = None,
    ) -> Lease:
        """Make `holder` hold the model with this key, and load it unless it is loaded.

        Loads take turns, so that each plans with the memory that the one before left free.
        """
        if not (lease := self._hold(holder, key, keep_alive)):
            while not self._loading.acquire(timeout=POLL_SECONDS):
                pass
            try:
                lease = self._hold(holder, key, keep_alive)  # The load before may have been of it.
                lease = lease or self._load(holder, key, new_model(), keep_alive)
            finally:
                self._loading.release()
        if keep_alive is not None:
            self._wake_timer()
        return lease

    def lease(self, holder: object) -> Lease | None:
        """Return a lease on the holder's model, or None if that was unloaded or has failed."""
        with self._lock:
            hold = self._holds.get(holder)
            return Lease(holder, hold.entry) if hold and hold.entry.model.is_usable else None

    def status(self, holder: object) -> Status | None:
        """Describe the holder's model, if it is loaded. Unlike a lease, this is no use of it."""
        with self._lock:
            entry, _ = self._holds.get(holder, (None, None))
            if not (entry and entry.model.is_usable):
                return None
            model, is_busy = entry.model, bool(entry.leases)
            on_gpu = model.info.memory.gpu_bytes if isinstance(model, Worker) else 0
            idle = 0 if is_busy else time.monotonic() - entry.last_used_at
            return Status(id(entry), model.size_bytes - on_gpu, on_gpu, is_busy, idle)

    def release(self, holder: object) -> None:
        """End a holder's hold. If it was the last, free the model and wait for that.

        A language model's running requests then fail. An embedder first finishes its calls.
        """
        with self._lock:
            entry, _ = self._holds.pop(holder, (None, None))
            if not entry or self._holders_of(entry):
                return
            if isinstance(entry.model, Worker) or not entry.leases:
                entry.stop()
        entry.model.join()

    def unload_idle(self, now: float) -> float | None:
        """End each hold whose `keep_alive` has run out. Return the seconds until the next may."""
        waits = []
        with self._lock:
            for holder, (entry, keep_alive) in list(self._holds.items()):
                if keep_alive is not None:
                    idle = 0 if entry.leases else now - entry.last_used_at
                    if (left := keep_alive + _GRACE_SECONDS - idle) > 0:
                        waits.append(left)
                    else:
                        del self._holds[holder]
        return min(waits, default=None)

    def evict(self, needed_bytes: int, holders: Iterable[object] | None = None) -> int:
        """Free idle models, least recently used first, until their sizes reach `needed_bytes`.

        If `holders` are given, only their models may go. Return the bytes freed, which may be too
        few. Holders load again at their next call.
        """
        freed = 0
        with self._lock:
            entries = set(self._entries.values())
            if holders is not None:
                entries &= {hold.entry for hold in map(self._holds.get, holders) if hold}
            for entry in sorted(entries, key=lambda entry: entry.last_used_at):
                size = entry.model.size_bytes  # 0 for weights that the user has loaded.
                if freed < needed_bytes and size and entry.model.is_usable and not entry.leases:
                    freed += size
                    entry.stop()
                    for holder in self._holders_of(entry):
                        del self._holds[holder]
        self.wait_for_closing_models()
        return freed

    def close_all(self) -> None:
        """Free every model at exit. Metal aborts the process if any buffer remains."""
        self._loading.acquire(blocking=False)  # Never released: daemon threads load no more.
        with self._lock:
            for entry in list(self._entries.values()):
                entry.stop()
        self.wait_for_closing_models()

    def wait_for_closing_models(self, *, even_if_loading: bool = False) -> None:
        """Wait until stopped models are freed. A load goes on after Ctrl-C, and can be long."""
        with self._lock:
            models = list(self._models)
        for model in models:
            if not model.is_usable and (model.is_loaded or even_if_loading):
                model.join()

    def refuse_if_forked(self) -> None:
        """Raise in the child of a `fork` that left a model's threads and GPU context behind."""
        if self._is_forked:
            raise ModelInvalidRequestError(
                "This process was forked while a model was open, and the engine's threads did not "
                'come along. Load models after the fork, or use the "spawn" start method.'
            )

    def _holders_of(self, entry: _Entry) -> list[object]:
        return [holder for holder, hold in list(self._holds.items()) if hold.entry is entry]

    def _hold(self, holder: object, key: Hashable, keep_alive: float | None) -> Lease | None:
        with self._lock:
            entry = self._entries.get(key)
            if not (entry and entry.model.is_loaded and entry.model.is_usable):
                return None
            self._holds[holder] = _Hold(entry, keep_alive)
            return Lease(holder, entry)

    def _load(self, holder: object, key: Hashable, model: Model, keep_alive: float | None) -> Lease:
        self.wait_for_closing_models(even_if_loading=True)
        with self._lock:
            entry = self._entries[key] = _Entry(model)
            lease = Lease(holder, entry)
            self._models.add(model)
        try:
            model.load()
        except BaseException:
            entry.stop()
            raise
        with self._lock:
            self._holds[holder] = _Hold(entry, keep_alive)
        return lease

    def _wake_timer(self) -> None:
        with self._lock:
            self._timer_wakeups.put(None)
            had_timer, self._has_timer = self._has_timer, True
        if not had_timer:
            threading.Thread(target=self._run_timer, name="localllm-idle", daemon=True).start()

    def _run_timer(self) -> None:
        while True:
            wait = self.unload_idle(time.monotonic())
            with self._lock:
                if wait is None and self._timer_wakeups.empty():
                    self._has_timer = False
                    return
            with suppress(Empty):
                self._timer_wakeups.get(timeout=min(wait or 0, _MAX_TIMER_SLEEP))

    def _before_fork(self) -> None:
        self.wait_for_closing_models()  # A model that was just dropped does not count as open.
        self._was_open_at_fork = any(model.is_open for model in list(self._models))

    def _after_fork_in_child(self) -> None:
        self._is_forked |= self._was_open_at_fork
        self._has_timer, self._lock, self._loading = False, threading.RLock(), threading.RLock()


POOL = ModelPool()

# Engines free native memory in finalizers, which `weakref`'s own exit hook switches off. The first
# finalizer registers that hook, and exit hooks run in reverse, so ours must be registered later.
weakref.finalize(POOL, lambda: None)
atexit.register(POOL.close_all)
if sys.platform != "win32":
    os.register_at_fork(before=POOL._before_fork, after_in_child=POOL._after_fork_in_child)
