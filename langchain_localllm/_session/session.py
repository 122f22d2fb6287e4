"""A model without LangChain: its settings, where its files are, and its hold in the pool."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, Self, TypeVar

from langchain_localllm._common.progress import download_bars
from langchain_localllm._engines.spec import EngineSpec, LoadOptions, require_engine
from langchain_localllm._hub.sources import Location, locate
from langchain_localllm._runtime.limits import (
    CallLimits,
    current_limits,
    start_thread,
    wait_within_limits,
)
from langchain_localllm._runtime.pool import POOL, Lease, Model
from langchain_localllm._runtime.request import closed_error

from .call_queue import CallQueue
from .paths import absolute_paths, with_absolute_paths

T = TypeVar("T")
Settings = TypeVar("Settings", bound=LoadOptions)
Translate = Callable[[Mapping[str, Any], Collection[str]], dict[str, Any]]
"""Renames other libraries' arguments to ours, given the names that we have."""

_admitted_by: ContextVar[object] = ContextVar("admitted_by", default=None)


class Session(ABC, Generic[Settings]):
    """Loads its model at `open` or at the first call, and again whenever the pool unloaded it."""

    model_class: ClassVar[type[Model]]

    def __init__(self, engine: EngineSpec, settings: Settings, translate: Translate) -> None:
        self.engine, self.settings, self.translate = engine, settings, translate
        self.location: Location | None = None
        """Where `open` found the model, so that a change of directory does not lose it."""
        self._paths = absolute_paths(settings)
        self._is_closed = False
        self._lock = threading.Lock()
        self._queue = CallQueue()
        self._starting_load = threading.Lock()
        self._loading: weakref.ref[Future[Lease]] | None = None  # Weak, as it ends with a lease.

    @property
    def name(self) -> str:
        """The model's path or id, as the user gave it."""
        return str(self.settings.model)

    @property
    def anchored_settings(self) -> Settings:
        """The settings, with each relative path as it was meant when the session was made."""
        return with_absolute_paths(self.settings, self._paths)

    @property
    @abstractmethod
    def _loader_name(self) -> str:
        """The "module:function" of the engine's loader for this kind of model."""

    def open(self, modules: Sequence[str] = ()) -> None:
        """Check that the engine's `modules` are installed, and then find and load the model."""
        require_engine(self.engine.name, *(modules or self.engine.modules))
        if not self.settings._is_preloaded:
            self.location = locate(self.name)
        elif self.settings.keep_alive is not None:
            raise ValueError(
                "`keep_alive` cannot free a model that you have loaded. Give a path or an id."
            )
        _lease = self._acquire()  # Whatever `keep_alive` is, the model stays for the check.
        try:
            self._check_loaded_model()
        except BaseException:
            self.close()
            raise

    def run(self, work: Callable[[], T], given: Mapping[str, Any] | None = None) -> T:
        """Do blocking `work` as one call, under `max_queue` and `timeout`.

        `given` are the call's options, which may set either. Calls that `work` makes to this
        session are part of the same call.
        """
        if _admitted_by.get() is self:
            return work()
        limits, admitted = self._admit(work, given or {})
        return limits.run(admitted)

    async def arun(self, work: Callable[[], T], given: Mapping[str, Any] | None = None) -> T:
        """The async form of `run`. Cancelling it ends `work` at its next step."""
        limits, admitted = self._admit(work, given or {})
        return await limits.arun(admitted)

    def share_model_of(self, other: Self) -> None:
        """Take a hold of our own on another session's model, if that is loaded."""
        self.location, self._paths, self._queue = other.location, other._paths, other._queue
        if _lease := POOL.lease(other):
            self._acquire()

    def close(self) -> None:
        """Release the model, and refuse all later calls."""
        with self._lock:
            self._is_closed = True
        POOL.release(self)

    def save(self) -> dict[str, Any]:
        """Return the plain values that a pickle needs beside the settings."""
        location = str(self.location) if isinstance(self.location, Path) else None
        return {"_location": location, "_paths": self._paths}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Take over what `save` returned. A path that this machine lacks is looked for anew."""
        if isinstance(path := saved["_location"], str | Path) and Path(path).exists():
            self.location = Path(path)
        self._paths |= {n: p for n, p in saved.get("_paths", {}).items() if Path(p).exists()}

    def _check_loaded_model(self) -> None:
        """Raise if the settings do not suit the model, so that the constructor fails."""

    @abstractmethod
    def _limits_of(self, given: Mapping[str, Any]) -> tuple[int | None, float | None]:
        """Return the `max_queue` and the `timeout` of a call with the `given` options."""

    def _admit(
        self, work: Callable[[], T], given: Mapping[str, Any]
    ) -> tuple[CallLimits, Callable[[], T]]:
        """Take a place in the queue. Return the call's limits, and `work` made to give it back."""
        POOL.refuse_if_forked()
        (max_queue, timeout), queue = self._limits_of(given), self._queue
        queue.enter(limits := CallLimits(timeout), max_queue)

        def admitted() -> T:
            before = _admitted_by.set(self)
            try:
                return work()
            finally:
                _admitted_by.reset(before)
                queue.leave(limits)

        return limits, admitted

    def _acquire(self) -> Lease:
        """Return a lease, and load the model if need be. A load outlasts a call that ends."""
        POOL.refuse_if_forked()
        if self._is_closed:
            raise closed_error()
        if lease := POOL.lease(self):
            return lease
        if current_limits() is None:
            return self._load()
        with self._starting_load:
            loading = self._loading() if self._loading else None
            if loading is None or loading.done():
                self._loading = weakref.ref(loading := start_thread(self._load))
        try:
            return wait_within_limits(loading)
        finally:
            del loading  # An error's traceback leads back here, and that cycle holds the session.

    def _load(self) -> Lease:
        with self._lock:
            if self._is_closed:
                raise closed_error()
            if lease := POOL.lease(self):
                return lease
            settings = self.anchored_settings
            settings._location = self.location
            with download_bars(settings.progress):
                loader = resolve_name(self._loader_name)(settings)
                key, new = (self._loader_name, loader.key), partial(self.model_class, loader.load)
                lease = POOL.acquire(self, key, new, settings.keep_alive)
            self._queue = lease.cache.setdefault(CallQueue, self._queue)  # Sharers have one queue.
            self._queue.attach(lease.model)
            return lease
