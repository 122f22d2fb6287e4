"""One model that the server offers: its sessions, and the limits on its requests."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from langchain_core.exceptions import ModelRateLimitError
from pydantic import BaseModel, Field

from langchain_localllm._langchain.sessions import Kind
from langchain_localllm._runtime.pool import POOL, Lease, Status
from langchain_localllm._runtime.worker import Worker
from langchain_localllm._session.session import Session

Sessions = list[Session[Any]]


class Limits(BaseModel, frozen=True):
    """The server applies these itself, so that they also cover a request's wait for memory."""

    max_queue: int = Field(default=1024, ge=0)
    timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class Leased(NamedTuple):
    """Sessions whose model stays loaded until `leases` is cleared."""

    sessions: Sessions
    leases: list[Lease]


class ServedModel:
    """Only the thread that loads calls `load` and `close`, and only the event loop `admit`."""

    def __init__(
        self, name: str, kind: Kind, new_sessions: Callable[[], Sessions], limits: Limits
    ) -> None:
        self.name, self.kind, self.new_sessions, self.limits = name, kind, new_sessions, limits
        self.sessions: Sessions = []
        """Those that were last opened."""
        self.open_requests = self.last_size = 0
        self.loaded_at = 0.0
        self._generations, self._max_running = 0, 1

    @property
    def status(self) -> Status | None:
        return next(filter(None, map(POOL.status, self.sessions)), None)

    @property
    def queue_length(self) -> int:
        """How many generations, or requests to an encoder, are waiting."""
        return max(0, self._generations - (self._max_running if self.status else 0))

    @contextmanager
    def admit(self, generations: int) -> Iterator[None]:
        """Count a request from its arrival to its end, or raise if `max_queue` are waiting."""
        if (waiting := self._generations - self._max_running) >= self.limits.max_queue:
            raise ModelRateLimitError(
                f"{self.name} is busy, and {waiting} requests are waiting. Try again later, or "
                f"raise the server's `max_queue` from {self.limits.max_queue}."
            )
        self._generations += generations
        self.open_requests += 1
        try:
            yield
        finally:
            self._generations -= generations
            self.open_requests -= 1

    def lease(self) -> Leased | None:
        """Return the model if it is loaded. This never loads it."""
        sessions = self.sessions
        leases = [lease for lease in map(POOL.lease, sessions) if lease]
        return Leased(sessions, leases) if sessions and len(leases) == len(sessions) else None

    def load(self, sessions: Sessions) -> Leased:
        """Open unopened `sessions`, and serve from them."""
        self.close()
        leases = []
        try:
            for session in sessions:
                session.open()
                while not (lease := POOL.lease(session)):  # A short `keep_alive` has run out.
                    session.open()
                leases.append(lease)
        except BaseException:
            for session in sessions:
                session.close()
            raise
        model = leases[0].model
        self._max_running = model.info.max_running if isinstance(model, Worker) else 1
        self.last_size = model.size_bytes
        self.sessions, self.loaded_at = sessions, time.monotonic()
        return Leased(sessions, leases)

    @property
    def unfinished(self) -> int:
        """How many requests the engine has. It drops a cancelled one only after its step."""
        leased = self.lease()
        model = leased.leases[0].model if leased else None
        return model.unfinished if isinstance(model, Worker) else 0

    def close(self) -> None:
        """Close the sessions, so that no thread of a cancelled request loads the model again."""
        sessions, self.sessions = self.sessions, []
        for session in sessions:
            session.close()
