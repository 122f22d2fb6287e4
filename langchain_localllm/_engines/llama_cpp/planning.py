"""Fits the context, the slots and the GPU offload to free memory. Pure arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

MIB = 1 << 20
GIB = 1 << 30

CACHE_TYPE_BYTES = {
    "f32": 4.0,
    "f16": 2.0,
    "bf16": 2.0,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
}

_LONGEST_CONTEXT = 32768
_GOOD_CONTEXT = 16384
_SHORTEST_CONTEXT = 2048
_COMPUTE_BYTES = 768 * MIB
_SPARE_POOL_BYTES = 512 * MIB
_MAX_SLOTS = 256  # llama.cpp's own limit
_UBATCH = 512
# One layer in so many attends to everything, where the file does not say. For other
# architectures all layers are taken to, which errs on the safe side.
_FULL_LAYER_PERIOD = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "cohere2": 4, "gpt-oss": 2}


@dataclass(frozen=True)
class Shape:
    """What a model costs in memory."""

    weight_bytes: int
    layers: int
    trained_context: int
    token_bytes: int
    """Cache for one token in the layers that attend to everything."""
    window: int = 0
    window_token_bytes: int = 0
    """Cache for one token in the sliding-window layers."""
    state_bytes: int = 0
    """Recurrent state, for one sequence."""

    def sequence_bytes(self, tokens: int) -> int:
        windowed = min(tokens, self.window) * self.window_token_bytes
        return tokens * self.token_bytes + windowed + self.state_bytes


@dataclass(frozen=True)
class Memory:
    host: int
    gpu: int = 0
    unified: bool = False
    """Whether the GPU's memory is the host's, as on Apple silicon."""


@dataclass(frozen=True)
class Overrides:
    """What the user has set. The plan keeps these and chooses the rest."""

    n_ctx: int | None = None
    n_gpu_layers: int | None = None
    max_batch_size: int | None = None
    prefix_cache_bytes: int | None = None


@dataclass(frozen=True)
class Plan:
    n_ctx: int
    """The tokens that one request may use."""
    pool: int
    """The tokens that all sequences share."""
    max_running: int
    slots: int
    n_gpu_layers: int = 0

    def cache_bytes(self, shape: Shape) -> int:
        windowed = min(self.pool, shape.window * self.slots + _UBATCH) * shape.window_token_bytes
        return self.pool * shape.token_bytes + windowed + self.slots * shape.state_bytes


def shape_of(metadata: Mapping[str, Any], weight_bytes: int, type_k: str, type_v: str) -> Shape:
    architecture = metadata["general.architecture"]

    def get(key: str, default: Any = 0) -> Any:
        return metadata.get(f"{architecture}.{key}", default)

    def per_layer(value: Any) -> list[int]:
        return value if isinstance(value, list) else [value] * layers

    def every(period: int) -> list[bool]:
        return [(layer + 1) % period == 0 for layer in range(layers)]

    def head_bytes(suffix: str) -> float:
        usual = get("embedding_length") // max(1, *heads)
        key = get(f"attention.key_length{suffix}") or get("attention.key_length", usual)
        value = get(f"attention.value_length{suffix}") or get("attention.value_length", usual)
        return float(key * CACHE_TYPE_BYTES[type_k] + value * CACHE_TYPE_BYTES[type_v])

    layers = get("block_count", 1)
    heads = per_layer(get("attention.head_count"))
    kv_heads = per_layer(get("attention.head_count_kv", heads))
    attends = every(get("full_attention_interval", 1))
    kv_heads = [
        count if attending else 0 for count, attending in zip(kv_heads, attends, strict=False)
    ]
    window = get("attention.sliding_window")
    pattern = get("attention.sliding_window_pattern", _FULL_LAYER_PERIOD.get(architecture, 1))
    slides = pattern if isinstance(pattern, list) else [not full for full in every(pattern or 1)]
    sliding_heads = sum(n for n, s in zip(kv_heads, slides, strict=False) if s) if window else 0
    state = get("ssm.inner_size") * (get("ssm.state_size") + get("ssm.conv_kernel"))
    state += get("embedding_length") * (get("shortconv.l_cache") + get("wkv.head_size"))
    return Shape(
        weight_bytes=weight_bytes,
        layers=layers,
        trained_context=get("context_length") or _LONGEST_CONTEXT,
        token_bytes=round((sum(kv_heads) - sliding_heads) * head_bytes("")),
        window=window,
        window_token_bytes=round(sliding_heads * head_bytes("_swa")),
        state_bytes=4 * state * (kv_heads.count(0) or layers),
    )


def plan_for(shape: Shape, memory: Memory, overrides: Overrides) -> Plan:
    """Prefer, in this order: a context of 16k tokens, full offload, more slots, more context."""
    gpu = memory.gpu if overrides.n_gpu_layers != 0 else 0
    host = 0 if gpu and memory.unified else memory.host
    needed = shape.weight_bytes + _COMPUTE_BYTES
    good = _smallest_good(shape, overrides)
    if good.cache_bytes(shape) <= gpu - needed:
        plan = _grow(good, shape, overrides, gpu - needed)
    elif gpu and good.cache_bytes(shape) <= gpu + host - needed:
        plan = good  # Each further byte would push a layer off the GPU.
    else:
        room = (gpu + host or memory.host) - needed
        # The host's memory is also the program's.
        plan = _grow(_shrink(good, shape, overrides, room), shape, overrides, room // 2)
    if overrides.n_gpu_layers is not None:
        return replace(plan, n_gpu_layers=overrides.n_gpu_layers)
    return replace(plan, n_gpu_layers=_layers_that_fit(plan, shape, gpu))


def shortfall(plan: Plan, shape: Shape, memory: Memory, *, is_mapped: bool) -> int:
    """The bytes that are missing. Mapped weights can be read from disk as they are needed."""
    free = max(memory.host, memory.gpu) if memory.unified else memory.host + memory.gpu
    return max(0, plan.cache_bytes(shape) + (0 if is_mapped else shape.weight_bytes) - free)


def _layout(shape: Shape, overrides: Overrides, n_ctx: int, running: int) -> Plan:
    running = overrides.max_batch_size or running
    kept = (overrides.prefix_cache_bytes or 0) // max(
        1, shape.token_bytes + shape.window_token_bytes
    )
    pool = n_ctx + kept if shape.token_bytes else n_ctx
    return Plan(n_ctx, pool, running, slots=min(_MAX_SLOTS, running + max(2, running // 2)))


def _smallest_good(shape: Shape, overrides: Overrides) -> Plan:
    n_ctx = overrides.n_ctx or min(shape.trained_context, _GOOD_CONTEXT)
    few, many = (_layout(shape, overrides, n_ctx, running) for running in (2, 16))
    # Slots are free, unless each has a window or a recurrent state of its own.
    return many if many.cache_bytes(shape) - few.cache_bytes(shape) <= 256 * MIB else few


def _shrink(plan: Plan, shape: Shape, overrides: Overrides, room: int) -> Plan:
    while not overrides.n_ctx and plan.n_ctx > _SHORTEST_CONTEXT and plan.cache_bytes(shape) > room:
        plan = _layout(shape, overrides, max(_SHORTEST_CONTEXT, plan.n_ctx // 2), plan.max_running)
    return plan


def _grow(plan: Plan, shape: Shape, overrides: Overrides, room: int) -> Plan:
    def if_it_fits(larger: Plan) -> Plan:
        return larger if larger.cache_bytes(shape) <= room else plan

    for running in (4, 8, 16):
        plan = if_it_fits(_layout(shape, overrides, plan.n_ctx, max(running, plan.max_running)))
    longest = overrides.n_ctx or min(shape.trained_context, _LONGEST_CONTEXT)
    plan = if_it_fits(_layout(shape, overrides, longest, plan.max_running))
    plan = if_it_fits(_layout(shape, overrides, plan.n_ctx, 32))
    if overrides.prefix_cache_bytes is None and shape.token_bytes:
        spare = _SPARE_POOL_BYTES // (shape.token_bytes + shape.window_token_bytes)
        plan = if_it_fits(replace(plan, pool=plan.pool + min(spare, _GOOD_CONTEXT)))
    return plan


def _layers_that_fit(plan: Plan, shape: Shape, gpu: int) -> int:
    """A layer takes its share of the cache with it. The output layer counts as one more."""
    total = shape.weight_bytes + plan.cache_bytes(shape)
    room = max(0, gpu - _COMPUTE_BYTES)
    return -1 if room >= total else room * (shape.layers + 1) // total
