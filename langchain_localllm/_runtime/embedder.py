"""One loaded embedding model, for all objects and threads that ask for the same one."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from langchain_localllm._runtime import forks


class Embedder(Protocol):
    """`options` are the engine's own, for engines that have any."""

    limit: int

    def count(self, text: str, options: Mapping[str, Any]) -> int: ...

    def embed(self, texts: Sequence[str], options: Mapping[str, Any]) -> Any:
        """A row for each text, of which at most `limit` tokens are read."""

    def close(self) -> None: ...


def cut_before_closing(tokens: list[int], limit: int, closing: int) -> list[int]:
    """The last `closing` tokens stay, since pooling may read them."""
    if len(tokens) <= limit:
        return tokens
    return tokens[: limit - closing] + tokens[len(tokens) - closing :]


class SharedEmbedder:
    """Freed with its last reference, or at exit."""

    is_usable = True

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._lock = threading.Lock()
        weakref.finalize(self, _close, embedder, self._lock)
        forks.watch(self)

    @contextmanager
    def alone(self) -> Iterator[Embedder]:
        with self._lock:
            yield self._embedder

    def release(self) -> None:
        """Dropping the reference does it, once calls in progress have ended."""


def _close(embedder: Embedder, lock: threading.Lock) -> None:
    lock.acquire()  # For good: at exit, a daemon thread may be about to embed again.
    embedder.close()


_shared: weakref.WeakValueDictionary[Hashable, SharedEmbedder] = weakref.WeakValueDictionary()
_loading = threading.Lock()


def share(key: Hashable, load: Callable[[], Embedder]) -> SharedEmbedder:
    with _loading:
        return _shared.get(key) or _shared.setdefault(key, SharedEmbedder(load()))
