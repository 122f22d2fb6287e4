"""A cache in host memory starts small, since llama.cpp takes all of a context's memory at once."""

from collections.abc import Callable
from typing import TypeVar

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.scheduling.runner import CacheFullError

from .context import Context
from .planning import Layout

T = TypeVar("T")
_FIRST_POOL, _FIRST_SLOTS = 2048, 8


class GrowingContext:
    """It moves into a context of twice the cells or slots, until it has those of the layout."""

    def __init__(
        self,
        create: Callable[[Layout], Context],
        layout: Layout,
        *,
        grows: bool,
        slots_have_state: bool,
    ) -> None:
        self._create, self._most = create, layout
        # A move makes its caller wait, so slots that take no cache are all there from the start.
        slots = _FIRST_SLOTS if slots_have_state else layout.slots
        self._layout = layout.within(_FIRST_POOL, slots) if grows else layout
        self.current = create(self._layout)
        if self._layout != layout and not self.current.is_unified:  # Its state cannot move.
            self.current.close()
            self._layout, self.current = layout, create(layout)
        self._outgrown: Context | None = None

    def run(self, slot: int, action: Callable[[Context], T]) -> T:
        """Do something that needs cells, in slots up to this one."""
        if slot >= self._layout.slots:
            self._grow(self._most.within(self._layout.pool, 2 * slot))
        while True:
            try:
                return action(self.current)
            except CacheFullError:
                self._grow(self._most.within(2 * self._layout.pool, self._layout.slots))

    def has(self, slot: int) -> bool:
        return slot < self._layout.slots

    def forget_logits(self) -> None:
        """A step's logits lie in the context that computed them, which must outlast them."""
        if self._outgrown:
            self._outgrown.close()
            self._outgrown = None

    def close(self) -> None:
        self.forget_logits()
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
            if not larger.take_over(self.current):
                raise CacheFullError
        except BaseException:
            larger.close()
            raise
        if self._outgrown:
            self.current.close()
        else:
            self._outgrown = self.current
        self.current, self._layout = larger, layout
