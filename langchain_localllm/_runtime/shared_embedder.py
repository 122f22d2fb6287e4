"""An embedder or a cross-encoder in the pool. It runs on its callers' threads, one at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_localllm._common.heap import return_freed_heap

from .limits import Turns
from .loaded import Embedder


class SharedEmbedder:
    """It has the same `load`, `stop` and `join` as a language model's `Worker`."""

    def __init__(self, load: Callable[[], Embedder[Any]]) -> None:
        self._load, self._turns = load, Turns()
        self.is_usable, self.is_loaded, self.is_open, self.size_bytes = True, False, False, 0

    def load(self) -> None:
        self._embedder = self._load()
        self.is_loaded = self.is_open = True
        self.size_bytes = self._embedder.size_bytes

    @contextmanager
    def locked(self) -> Iterator[Embedder[Any]]:
        """Give the engine's embedder to this thread alone. Raise if its call has ended."""
        with self._turns.take():
            yield self._embedder

    def stop(self) -> None:
        self.is_usable = False
        if self.is_loaded:
            self._turns.take_forever()  # At exit, a daemon thread may be about to embed.
            self._embedder.close()
            self.is_open = False
            return_freed_heap()

    def join(self) -> None:
        """Return at once, since `stop` has already freed the model."""
