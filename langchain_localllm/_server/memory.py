"""Works out how much memory must be freed before a model can load."""

from collections.abc import Iterable
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._engines import hardware, sizes
from langchain_localllm._runtime.pool import Status
from langchain_localllm._session.session import Session

# A model needs its weights, and a fifth more for a first KV cache and the buffers.
_NEED_PER_WEIGHT = 1.2


class MemoryBudget:
    """The machine's memory, and `limit` if the owner has set one for all models together."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._free_when_empty = hardware.free_memory()

    def check_limit(self, name: str, weights: int) -> None:
        if self._limit is not None and weights > self._limit:
            raise ModelInvalidRequestError(
                f"The weights of {name} take {weights / 1e9:.2f} GB, and the server may use "
                f"{self._limit / 1e9:.2f} GB. Choose a smaller model, or raise --max-memory."
            )

    def excess(self, loaded: Iterable[Status], more: int = 0) -> int:
        """Return by how many bytes the `loaded` models, and `more`, are over the limit."""
        if self._limit is None:
            return 0
        return max(0, sum(one.size_bytes for one in _distinct(loaded)) + more - self._limit)

    def shortage(
        self, session: Session[Any], weights: int, last_size: int, loaded: Iterable[Status]
    ) -> int:
        """Return how many bytes of the `loaded` models must go, to load that of `session`.

        `last_size` is its size when it was last loaded, or 0. That does not count against free
        memory, since an engine plans a smaller cache where there is less.
        """
        models, need = _distinct(loaded), int(weights * _NEED_PER_WEIGHT)
        short, free_host = 0, self._free_host(models)
        free_gpu = sizes.free_gpu_memory(session.engine, session.settings)
        if free_gpu is not None and need <= free_gpu + sum(one.gpu_bytes for one in models):
            short = need - free_gpu
        elif self.could_fit(session, weights, models):  # What no GPU holds stays on the host.
            short = need - free_host - (free_gpu or 0)
        return max(short, self.excess(models, last_size or need))

    def could_fit(self, session: Session[Any], weights: int, loaded: Iterable[Status]) -> bool:
        """Whether the weights would fit if all `loaded` models went. If not, none has to."""
        models = _distinct(loaded)
        free_gpu = sizes.free_gpu_memory(session.engine, session.settings) or 0
        return weights <= self._free_host(models) + free_gpu + sum(m.size_bytes for m in models)

    def _free_host(self, models: list[Status]) -> int:
        """Return the host's free bytes, less what loaded models will take or have only mapped.

        The system counts mapped weights as free, as it does a KV cache that has yet to grow.
        """
        free = hardware.free_memory()
        if not models:
            self._free_when_empty = free
        is_unified = hardware.is_apple_silicon()
        planned = sum(one.size_bytes if is_unified else one.host_bytes for one in models)
        return min(free, self._free_when_empty - planned)


def _distinct(loaded: Iterable[Status]) -> list[Status]:
    """Count a model once, even if it is served under several names."""
    return list({one.model_id: one for one in loaded}.values())
