"""Chooses the context length, the slots and the weights' placement that fit free memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

MIB = 1 << 20
GIB = 1 << 30
LONGEST_CONTEXT = 32768
_GOOD_CONTEXT = 16384
_SHORTEST_CONTEXT = 2048
GPU_MARGIN = GIB
"""As much as llama.cpp's own programs leave: CUDA aborts if its scratch memory cannot grow."""
_PREFIX_CACHE_BYTES = 512 * MIB
_MAX_SLOTS = 256  # llama.cpp's own limit
# Each draft token that a recurrent state can roll back costs one more copy of that state.
_ROLLBACK = 4
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"


@dataclass(frozen=True)
class Layout:
    n_ctx: int
    """The tokens that one request may use."""
    kv_tokens: int
    """The size of the KV cache, which all sequences share."""
    max_running: int
    slots: int
    rollback: int = 0


@dataclass(frozen=True)
class Buffers:
    """The bytes that a context allocates."""

    caches: Sequence[int]
    """The KV cache or the recurrent state of each layer."""
    compute: int


@dataclass(frozen=True)
class Footprint:
    """A model's sizes in bytes, as the engine reports them."""

    layers: int
    trained_context: int
    tensors: Mapping[str, int]
    buffers: Callable[[Layout], Buffers]
    extra_bytes: Callable[[Layout], int] = lambda _: 0
    """The bytes of a draft model and a projector, which go to the first local GPU."""
    is_recurrent: bool = False

    @property
    def token_bytes(self) -> int:
        """The KV cache's bytes for one token, in the layers that have no sliding window."""
        short, long = (self.buffers(Layout(n, n, 1, 1)) for n in (_GOOD_CONTEXT, LONGEST_CONTEXT))
        return (sum(long.caches) - sum(short.caches)) // (LONGEST_CONTEXT - _GOOD_CONTEXT)


@dataclass(frozen=True)
class Memory:
    """The free bytes on the host and on each GPU, in llama.cpp's order: RPC devices first."""

    host: int
    gpus: Sequence[int] = ()
    unified: bool = False
    """Whether the local GPU's memory is the host's, as on Apple silicon."""
    remote: int = 0
    """How many of the GPUs are RPC devices."""


@dataclass(frozen=True)
class Overrides:
    """What the user has set. The plan keeps these and chooses the rest."""

    n_ctx: int | None = None
    n_gpu_layers: int | None = None
    max_batch_size: int | None = None
    prefix_cache_bytes: int | None = None
    n_cpu_moe: int | None = None
    on_host: Sequence[str] = ()
    """Patterns of the tensors that stay in host memory."""
    cache_on_host: bool = False
    needs_rollback: bool = False
    is_mapped: bool = False
    """Whether weights that do not fit in host memory may stay on disk until they are needed."""
    layers_by_gpu: Sequence[int] = ()
    """The split of weights that are already loaded."""


@dataclass(frozen=True)
class Plan:
    layout: Layout
    n_gpu_layers: int
    n_cpu_moe: int
    layers_by_gpu: Sequence[int]
    gpu_bytes: int
    remote_bytes: int
    """The part of `gpu_bytes` that is on RPC devices."""
    host_weights: int
    host_buffers: int
    gpu_overflow: int
    """The bytes that do not fit on the GPUs. Above 0 only if the user has fixed the placement."""


def expert_patterns(layers: int) -> list[str]:
    """Return regular expressions for the expert tensors of the first `layers` layers."""
    return [rf"blk\.{layer}{_EXPERTS}" for layer in range(layers)]


def plan_for(footprint: Footprint, memory: Memory, overrides: Overrides) -> Plan:
    """Return the best plan. It prefers, in order: 16k tokens, full offload, slots, more context."""
    return _Planner(footprint, memory, overrides).plan()


def missing_host_bytes(plan: Plan, memory: Memory, *, is_mapped: bool = False) -> int:
    """Return how much host memory a plan lacks. Mapped weights can stay on disk until needed."""
    needed = plan.host_buffers + (0 if is_mapped else plan.host_weights)
    if memory.unified:
        needed += plan.gpu_bytes - plan.remote_bytes
    return max(0, needed - memory.host)


def _has_headroom(plan: Plan, memory: Memory, *, is_mapped: bool = False) -> bool:
    """Whether the host's buffers fit twice, which leaves room for other models and programs."""
    doubled = replace(plan, host_buffers=2 * plan.host_buffers)
    return not missing_host_bytes(doubled, memory, is_mapped=is_mapped)


class _Planner:
    def __init__(self, footprint: Footprint, memory: Memory, overrides: Overrides) -> None:
        self._footprint, self._memory, self._overrides = footprint, memory, overrides
        self._gpus = memory.gpus if overrides.n_gpu_layers != 0 else ()
        self._token_bytes = footprint.token_bytes
        # The output layer counts as one more.
        self._dense, self._experts = [0] * (footprint.layers + 1), [0] * (footprint.layers + 1)
        for name, size in footprint.tensors.items():
            if "token_embd" not in name and not any(re.search(p, name) for p in overrides.on_host):
                block = re.match(r"blk\.(\d+)\.", name)
                layer = min(int(block[1]), footprint.layers) if block else footprint.layers
                (self._experts if re.search(_EXPERTS, name) else self._dense)[layer] += size

    def plan(self) -> Plan:
        overrides, trained = self._overrides, self._footprint.trained_context
        plan = self._longest_that(self._fits)
        # A token reads few experts, so those are worth leaving on disk for a longer context.
        if overrides.is_mapped and (any(self._experts) or not self._fits(plan)):
            plan = self._longest_that(self._fits_mapped)
        n_ctx = plan.layout.n_ctx
        longest = overrides.n_ctx or min(trained, LONGEST_CONTEXT)
        best = self._with_extras(self._layout(longest, 32))[-1]
        if (whole := self._upgrade(plan, best)) is not plan:
            return whole
        for running in (4, 8, 16):
            if running > plan.layout.max_running:
                plan = self._upgrade(plan, self._layout(n_ctx, running))
        plan = self._upgrade(plan, self._layout(longest, plan.layout.max_running))
        plan = self._upgrade(plan, self._layout(plan.layout.n_ctx, 32))
        for layout in self._with_extras(plan.layout):
            plan = self._upgrade(plan, layout)
        return plan

    def _longest_that(self, fits: Callable[[Plan], bool]) -> Plan:
        """Return the base plan for 16k tokens, or for the longest halving of them that fits."""
        fixed = self._overrides.n_ctx
        n_ctx = fixed or min(self._footprint.trained_context, _GOOD_CONTEXT)
        plan = self._base_plan(n_ctx)
        while not (fits(plan) or fixed) and n_ctx > _SHORTEST_CONTEXT:
            plan = self._base_plan(n_ctx := max(_SHORTEST_CONTEXT, n_ctx // 2))
        return plan

    def _layout(self, n_ctx: int, running: int) -> Layout:
        overrides = self._overrides
        running = overrides.max_batch_size or running
        kept = self._token_bytes and (overrides.prefix_cache_bytes or 0) // self._token_bytes
        slots = min(_MAX_SLOTS, running + max(2, running // 2))
        rollback = _ROLLBACK if overrides.needs_rollback and self._footprint.is_recurrent else 0
        return Layout(n_ctx, n_ctx + min(kept, slots * n_ctx), running, slots, rollback)

    def _with_extras(self, layout: Layout) -> list[Layout]:
        """Return the layout with room for a prefix cache, and also with rollback for drafts."""
        if self._overrides.prefix_cache_bytes is None and self._token_bytes:
            spare = min(_PREFIX_CACHE_BYTES // self._token_bytes, _GOOD_CONTEXT)
            layout = replace(layout, kv_tokens=layout.kv_tokens + spare)
        return [layout, replace(layout, rollback=_ROLLBACK * self._footprint.is_recurrent)]

    def _base_plan(self, n_ctx: int) -> Plan:
        """Return the plan to upgrade from: 16 running requests if slots are cheap, else 2."""
        few, many = (self._layout(n_ctx, running) for running in (2, 16))
        small, large = (sum(self._footprint.buffers(layout).caches) for layout in (few, many))
        # A slot costs nothing, unless it has a sliding window or a recurrent state of its own.
        return self._place(many if large - small <= 256 * MIB else few)

    def _fits(self, plan: Plan) -> bool:
        return not (plan.gpu_overflow or missing_host_bytes(plan, self._memory))

    def _fits_mapped(self, plan: Plan) -> bool:
        has_headroom = _has_headroom(plan, self._memory, is_mapped=True)
        return self._fits(plan) or (has_headroom and not plan.gpu_overflow)

    def _upgrade(self, plan: Plan, layout: Layout) -> Plan:
        """Return the plan for a larger layout if it fits and moves no weights, or else `plan`."""
        larger = self._place(layout)
        stays = (larger.n_gpu_layers, larger.n_cpu_moe) == (plan.n_gpu_layers, plan.n_cpu_moe)
        fits = self._fits(larger) and _has_headroom(larger, self._memory)
        return larger if stays and fits else plan

    def _place(self, layout: Layout) -> Plan:
        """Return the plan that puts the most on the GPUs without overflowing them."""
        buffers, extra_bytes = self._footprint.buffers(layout), self._footprint.extra_bytes(layout)
        # In unified memory, only the weights that the GPU does not get can stay on disk.
        may_page = self._memory.unified and self._overrides.is_mapped
        for layers, n_cpu_moe in self._placements():
            plan = self._measure(layout, buffers, extra_bytes, layers, n_cpu_moe)
            must_page = may_page and not _has_headroom(plan, self._memory, is_mapped=True)
            if not (plan.gpu_overflow or must_page):
                break
        return plan

    def _placements(self) -> Iterator[tuple[int, int]]:
        """Yield (n_gpu_layers, n_cpu_moe), best first. Experts move first: a token reads few."""
        layers, moe = self._overrides.n_gpu_layers, self._overrides.n_cpu_moe
        if not self._gpus:
            yield layers or 0, moe or 0
            return
        most = self._footprint.layers if any(self._experts) else 0
        for moved in range(most + 1) if moe is None else [moe]:
            yield -1 if layers is None else layers, moved
        if layers is None:
            yield from ((count, moved) for count in reversed(range(len(self._dense))))

    def _measure(
        self, layout: Layout, buffers: Buffers, extra_bytes: int, layers: int, n_cpu_moe: int
    ) -> Plan:
        first = 0 if layers < 0 else max(0, len(self._dense) - layers)
        first = first if self._gpus else len(self._dense)
        weights = [
            self._dense[layer] + (self._experts[layer] if layer >= n_cpu_moe else 0)
            for layer in range(first, len(self._dense))
        ]
        caches = [
            size * (not self._overrides.cache_on_host) for size in [*buffers.caches, 0][first:]
        ]
        sizes = [weight + cache for weight, cache in zip(weights, caches, strict=True)]
        compute = buffers.compute
        if sizes and (first or n_cpu_moe):  # A prefill copies host weights to the GPU.
            compute += max(map(sum, zip(self._dense[:-1], self._experts, strict=False)))
        remote = self._memory.remote
        rooms = [free - GPU_MARGIN - compute for free in self._gpus]
        extra_on_gpu = extra_bytes if sizes and remote < len(rooms) else 0
        if extra_on_gpu:
            rooms[remote] -= extra_on_gpu
        counts = self._overrides.layers_by_gpu or _spread(sizes, rooms, remote)
        loads = [
            sum(sizes[end - n : end]) for n, end in zip(counts, accumulate(counts), strict=True)
        ]
        taken = [load + compute * bool(n) for load, n in zip(loads, counts, strict=True)]
        beside_caches = extra_bytes - extra_on_gpu + (0 if sizes else compute)
        return Plan(
            layout,
            layers,
            n_cpu_moe,
            counts,
            gpu_bytes=sum(taken) + extra_on_gpu,
            remote_bytes=sum(taken[:remote]),
            host_weights=sum(self._footprint.tensors.values()) - sum(weights),
            host_buffers=sum(buffers.caches) - sum(caches) + beside_caches,
            gpu_overflow=sum(
                max(0, load - room) for load, room, n in zip(loads, rooms, counts, strict=True) if n
            ),
        )


def _spread(sizes: Sequence[int], rooms: Sequence[int], remote: int) -> list[int]:
    """Return how many consecutive layers each GPU gets. The first `remote` get as few as can be.

    GPUs fill in order, since CUDA numbers the fastest first.
    """
    local = rooms[remote:]
    cut = len(sizes) - sum(_fill(sizes[::-1], local[::-1])) if remote else 0
    counts = _fill(sizes[:cut], rooms[:remote]) + _fill(sizes[cut:], local)
    if counts:  # What fits nowhere overflows the last one to be filled.
        counts[remote - 1] += len(sizes) - sum(counts)
    return counts


def _fill(sizes: Sequence[int], rooms: Sequence[int]) -> list[int]:
    counts: list[int] = []
    for room in rooms:
        counts.append(sum(total <= room for total in accumulate(sizes[sum(counts) :])))
    return counts
