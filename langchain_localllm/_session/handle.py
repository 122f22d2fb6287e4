"""One LangChain object's hold on its loaded model."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_localllm._runtime.forks import refuse_if_forked
from langchain_localllm._runtime.request import closed_error

from .sharing import Lease, SharedEmbedder

Held = Lease | SharedEmbedder
# Even with keep_alive=0, the steps of one call do not each load the model.
_GRACE = 0.1
_LONGEST_SLEEP = 5.0  # So that the thread ends soon after its handle.


class Handle:
    """It copies as an empty handle, which takes a hold of its own when first used."""

    def __init__(self) -> None:
        self._held: Held | None = None
        self._closed = self._is_watched = False
        self._asked_at = 0.0
        self._lock = threading.Lock()
        self.substitute: Any = None
        """The object that serves the model last named in a call."""

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def hold(self, acquire: Callable[[], Held], keep_alive: float | None = None) -> Held:
        refuse_if_forked()
        with self._lock:
            if self._closed:
                raise closed_error()
            if self._held is None or not self._held.is_usable:
                self._held = acquire()
            self._asked_at = time.monotonic()
            if keep_alive is not None and not self._is_watched:
                self._is_watched = True
                watch = partial(_watch, weakref.ref(self), keep_alive)
                threading.Thread(target=watch, name="localllm-keep-alive", daemon=True).start()
            return self._held

    def drop_if_idle(self, keep_alive: float) -> float | None:
        """The seconds that are left, or None if nothing is held any more.

        Only this reference goes. A call that has just begun has its own, and keeps the model.
        """
        with self._lock:
            if self._held:
                left = max(self._asked_at, self._held.last_used_at) + keep_alive - time.monotonic()
                if left + _GRACE > 0:
                    return left + _GRACE
            self._held, self._is_watched = None, False
            return None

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


def _watch(reference: weakref.ref[Handle], keep_alive: float) -> None:
    while (handle := reference()) and (left := handle.drop_if_idle(keep_alive)):
        del handle
        time.sleep(min(left, _LONGEST_SLEEP))
