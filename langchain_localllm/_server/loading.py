"""Loads models for the requests that wait for them, and evicts others to make room.

Models load in the order of their first waiting request, and a load serves all who wait for it. If
busy models hold the memory, some are *drained*: their running requests finish, and new ones wait
for a later turn. So no model starves, and no busy one is evicted.
"""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from langchain_localllm._engines.sizes import weights_size
from langchain_localllm._runtime.loaded import NoRoomError
from langchain_localllm._runtime.pool import POOL, Status

from .errors import load_error
from .memory import MemoryBudget
from .served import Leased, ServedModel, Sessions

T = TypeVar("T")
Loaded = dict[ServedModel, Status]

_POLL_SECONDS = 0.02
_COLLECT_SECONDS = 0.5


class LoadQueue:
    def __init__(
        self, models: Sequence[ServedModel], budget: MemoryBudget, on_load: Callable[[str], None]
    ) -> None:
        """`on_load` gets the name of each model that has been loaded."""
        self._models, self._budget, self._on_load = models, budget, on_load
        self._waiting: dict[ServedModel, list[asyncio.Future[Leased]]] = {}
        self._draining: set[ServedModel] = set()
        self._task: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "localllm-load")

    @asynccontextmanager
    async def leased(self, model: ServedModel) -> AsyncIterator[Sessions]:
        """Wait until `model` is loaded, and keep it loaded for the block."""
        found = None if model in self._draining else model.lease()
        found = found or await self._wait_for(model)
        try:
            yield found.sessions
        finally:
            found.leases.clear()  # An error's traceback may keep this frame for long.

    async def close(self) -> None:
        """Free every model, which saves its prefixes. A load that has begun ends first."""
        if self._task:
            self._task.cancel()
        for model in self._models:
            while model.unfinished:  # Only the prefixes of requests that have ended are saved.
                await asyncio.sleep(_POLL_SECONDS)
            await self._in_thread(model.close)
        self._thread.shutdown()

    async def _wait_for(self, model: ServedModel) -> Leased:
        waiters = self._waiting.setdefault(model, [])
        waiter: asyncio.Future[Leased] = asyncio.get_running_loop().create_future()
        waiters.append(waiter)
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._serve_waiting(), context=Context())
        try:
            return await waiter
        finally:
            waiters.remove(waiter)
            del waiter

    async def _serve_waiting(self) -> None:
        while self._waiting:
            model = next(iter(self._waiting))
            try:
                await self._load(model)
            except Exception as cause:
                error = load_error(model.name, cause)
                for waiter in self._take_waiters(model):
                    waiter.set_exception(type(error)(*error.args))
            # A first load can take more than its files suggested.
            await self._make_room(lambda loaded: self._budget.excess(loaded.values()), model)

    async def _load(self, model: ServedModel) -> None:
        """Load `model` and lease it to its waiters, unless they all leave first."""
        most_others = len(self._models)
        while self._waiting.get(model) and not self._hand_out(model):
            sessions = await self._in_thread(model.new_sessions)
            first = sessions[0]
            weights = await self._in_thread(weights_size, first.engine, first.settings)
            self._budget.check_limit(model.name, weights)
            await self._make_room(
                partial(self._shortage, model, first, weights, most_others), model
            )
            if not self._waiting.get(model):
                break
            try:
                leased = await self._in_thread(model.load, sessions)
            except NoRoomError:  # The estimate was too low, so try again with one model fewer.
                others = self._loaded().values()
                most_others = len(others) - 1
                if not others or not self._budget.could_fit(first, weights, others):
                    raise
            else:
                self._on_load(model.name)
                self._hand_out(model)
                leased.leases.clear()
                return
        if not self._waiting.get(model):
            self._waiting.pop(model, None)

    def _shortage(
        self, model: ServedModel, session: Any, weights: int, most_others: int, loaded: Loaded
    ) -> int:
        if not self._waiting.get(model):
            return 0
        short = self._budget.shortage(session, weights, model.last_size, loaded.values())
        return max(short, len(loaded) > most_others)

    async def _make_room(self, shortage: Callable[[Loaded], int], kept: ServedModel) -> None:
        """Evict models other than `kept` until `shortage` returns 0, or none is left."""
        collected_at = time.monotonic()
        try:
            while (missing := await self._in_thread(shortage, loaded := self._loaded())) > 0:
                own = loaded.get(kept)
                others = {m: s for m, s in loaded.items() if not own or s.model_id != own.model_id}
                if not others:
                    break
                if await self._in_thread(_evict, list(others), missing):
                    continue
                self._draining = _oldest(others, missing)
                is_unused = not any(map(self._running, self._draining))
                if is_unused and time.monotonic() - collected_at > _COLLECT_SECONDS:
                    gc.collect()  # A failed request may have left its lease in a cycle.
                    collected_at = time.monotonic()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            drained, self._draining = self._draining, set()
            for model in drained:  # Any that was spared goes on at once.
                self._hand_out(model)

    def _running(self, model: ServedModel) -> int:
        return model.open_requests - len(self._waiting.get(model, ()))

    def _loaded(self) -> Loaded:
        """Return the models whose eviction would free memory."""
        return {m: status for m in self._models if (status := m.status) and status.size_bytes}

    def _hand_out(self, model: ServedModel) -> bool:
        """Lease `model` to all who wait for it. Return False if it is not loaded."""
        if not (leased := model.lease()):
            return False
        for waiter in self._take_waiters(model):
            waiter.set_result(Leased(leased.sessions, list(leased.leases)))
        return True

    def _take_waiters(self, model: ServedModel) -> list[asyncio.Future[Leased]]:
        return [waiter for waiter in self._waiting.pop(model, ()) if not waiter.done()]

    async def _in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)


def _evict(models: list[ServedModel], needed_bytes: int) -> int:
    freed = POOL.evict(needed_bytes, [session for model in models for session in model.sessions])
    for model in models:
        if not model.status:
            model.close()
    return freed


def _oldest(loaded: Loaded, needed_bytes: int) -> set[ServedModel]:
    """Return the models that have been loaded longest, as many as hold `needed_bytes`."""
    sizes: dict[int, int] = {}
    for model in sorted(loaded, key=lambda model: model.loaded_at):
        if sum(sizes.values()) < needed_bytes:
            sizes[loaded[model].model_id] = loaded[model].size_bytes
    return {model for model, status in loaded.items() if status.model_id in sizes}
