"""One LangChain object's hold on its loaded model."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from langchain_localllm._runtime.sharing import Lease
from langchain_localllm._runtime.worker import closed_error


class Handle:
    """It pickles and copies as an empty handle, which takes a lease of its own when first used."""

    def __init__(self) -> None:
        self._lease: Lease | None = None
        self._closed = False
        self._lock = threading.Lock()
        self.substitute: Any = None
        """The object that serves the model last named in a call."""

    @property
    def is_held(self) -> bool:
        return self._lease is not None

    def lease(self, acquire: Callable[[], Lease]) -> Lease:
        with self._lock:
            if self._closed:
                raise closed_error()
            if self._lease is None or not self._lease.worker.is_usable:
                self._lease = acquire()
            return self._lease

    def close(self) -> None:
        with self._lock:
            lease, self._lease, self._closed = self._lease, None, True
            substitute, self.substitute = self.substitute, None
        if substitute:
            substitute.close()
        if lease:
            lease.release()

    def __reduce__(self) -> tuple[type[Handle], tuple[()]]:
        return Handle, ()

    def __eq__(self, other: object) -> bool:
        """Models are equal if their options are."""
        return isinstance(other, Handle)
