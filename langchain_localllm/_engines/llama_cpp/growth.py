"""Grows a KV cache in host memory on demand, since llama.cpp allocates a whole context at once."""

from collections.abc import Callable
from typing import TypeVar

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.scheduling.runner import CacheFullError

from .context import Context
from .planning import Layout

T = TypeVar("T")
_FIRST_KV_TOKENS, _FIRST_SLOTS = 2048, 8


class GrowingContext:
    """A context that is replaced by one with twice the cells or slots when full, up to `layout`."""

    def __init__(
        self,
        create: Callable[[Layout], Context],
        layout: Layout,
        *,
        grows: bool,
        slots_have_state: bool,
    ) -> None:
        self._create, self._max_layout = create, layout
        # Growing stalls a request, so slots that cost no memory all exist from the start.
        slots = _FIRST_SLOTS if slots_have_state else layout.slots
        self._layout = layout.capped_at(_FIRST_KV_TOKENS, slots) if grows else layout
        self.current = create(self._layout)
        if self._layout != layout and not self.current.is_unified:  # It could not be copied.
            self.current.close()
            self._layout, self.current = layout, create(layout)
        self._outgrown: Context | None = None

    def run(self, slot: int, action: Callable[[Context], T]) -> T:
        """Run `action` on the context, growing it until `slot` exists and the cells suffice."""
        if slot >= self._layout.slots:
            self._grow(self._max_layout.capped_at(self._layout.kv_tokens, 2 * slot))
        while True:
            try:
                return action(self.current)
            except CacheFullError:
                tokens = 2 * self._layout.kv_tokens
                self._grow(self._max_layout.capped_at(tokens, self._layout.slots))

    def has_slot(self, slot: int) -> bool:
        return slot < self._layout.slots

    def close_outgrown(self) -> None:
        """Close the context that was outgrown, which was kept because it held a step's logits."""
        if self._outgrown:
            self._outgrown.close()
            self._outgrown = None

    def close(self) -> None:
        self.close_outgrown()
        self.current.close()
        del self._create

    def _grow(self, layout: Layout) -> None:
        if layout == self._layout:
            raise CacheFullError
        try:
            larger = self._create(layout)
        except ModelInvalidRequestError:
            raise CacheFullError from None
        try:
            if not larger.copy_from(self.current):
                raise CacheFullError
        except BaseException:
            larger.close()
            raise
        if self._outgrown:
            self.current.close()
        else:
            self._outgrown = self.current
        self.current, self._layout = larger, layout
