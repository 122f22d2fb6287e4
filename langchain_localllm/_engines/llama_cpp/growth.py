"""Grows a KV cache in host memory on demand, since llama.cpp allocates a whole context at once."""

from collections.abc import Callable
from typing import TypeVar

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.scheduling.runner import CacheFullError

from .context import Context
from .planning import Footprint, Layout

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
        self._layout = _first_layout(layout, slots_have_state=slots_have_state) if grows else layout
        self.current = create(self._layout)
        if self._layout != layout and not self.current.is_unified:  # It could not be copied.
            self.current.close()
            self._layout, self.current = layout, create(layout)

    @property
    def can_grow(self) -> bool:
        return self._layout != self._max_layout

    def run(self, slot: int, action: Callable[[Context], T]) -> T:
        """Run `action` on the context, growing it until `slot` exists and the cells suffice."""
        if slot >= self._layout.slots:
            self._grow(_step(self._max_layout, self._layout.kv_tokens, 2 * slot))
        while True:
            try:
                return action(self.current)
            except CacheFullError:
                self._grow(_step(self._max_layout, 2 * self._layout.kv_tokens, self._layout.slots))

    def has_slot(self, slot: int) -> bool:
        return slot < self._layout.slots

    def close(self) -> None:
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
        self.current.close()
        self.current, self._layout = larger, layout


def growth_bytes(footprint: Footprint, layout: Layout, *, slots_have_state: bool) -> int:
    """Return the most that growing takes beside `layout`: the old context, and its cache's copy."""
    first = _first_layout(layout, slots_have_state=slots_have_state)
    before_last_step = []
    if first.kv_tokens < layout.kv_tokens:
        before_last_step.append(layout.capped_at(layout.kv_tokens // 2, layout.slots))
    if first.slots < layout.slots:
        before_last_step.append(layout.capped_at(layout.kv_tokens, layout.slots // 2))
    buffers = map(footprint.buffers, before_last_step)
    return max((2 * sum(old.caches) + old.compute for old in buffers), default=0)


def _first_layout(layout: Layout, *, slots_have_state: bool) -> Layout:
    # Growing stalls a request, so slots that cost no memory all exist from the start.
    return _step(layout, _FIRST_KV_TOKENS, _FIRST_SLOTS if slots_have_state else layout.slots)


def _step(full: Layout, kv_tokens: int, slots: int) -> Layout:
    """Return a layout of these sizes, or of the full ones past half, which bounds the last copy."""
    return full.capped_at(
        kv_tokens if 2 * kv_tokens <= full.kv_tokens else full.kv_tokens,
        slots if 2 * slots <= full.slots else full.slots,
    )
