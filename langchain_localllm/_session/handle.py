"""One LangChain object's hold on its loaded model."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from langchain_localllm._runtime.forks import refuse_if_forked
from langchain_localllm._runtime.request import closed_error

from .sharing import Lease, SharedEmbedder

Held = Lease | SharedEmbedder


class Handle:
    """It copies as an empty handle, which takes a hold of its own when first used."""

    def __init__(self) -> None:
        self._held: Held | None = None
        self._closed = False
        self._lock = threading.Lock()
        self.substitute: Any = None
        """The object that serves the model last named in a call."""

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def hold(self, acquire: Callable[[], Held]) -> Held:
        refuse_if_forked()
        with self._lock:
            if self._closed:
                raise closed_error()
            if self._held is None or not self._held.is_usable:
                self._held = acquire()
            return self._held

    def close(self) -> None:
        with self._lock:
            held, self._held, self._closed = self._held, None, True
            substitute, self.substitute = self.substitute, None
        if substitute:
            substitute.close()
        if held:
            held.release()

    def __deepcopy__(self, memo: dict[int, Any]) -> Handle:
        return Handle()

    def __eq__(self, other: object) -> bool:
        """Models are equal if their options are."""
        return isinstance(other, Handle)
