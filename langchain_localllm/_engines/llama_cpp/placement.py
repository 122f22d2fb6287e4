"""Loads weights onto the devices where a memory plan has found room for them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from langchain_localllm._hub.sources import version_of
from langchain_localllm._runtime.loaded import MemoryPlan, NoRoomError
from langchain_localllm._runtime.pool import POOL

from .. import hardware
from . import devices, footprint, native, parameters, rpc
from .devices import Device
from .planning import Footprint, Memory, Overrides, Plan, missing_host_bytes, plan_for
from .spec import GgufOptions, LlamaCppOptions


class _SharedWeights(native.Weights):
    plan: Plan
    """The plan of their first load, which has fixed the layers that are on each GPU."""


def find_gpus(options: LlamaCppOptions) -> list[Device]:
    """Return the GPUs that a language model may use, with those of its RPC servers first."""
    names_gpu = any(kind != "CPU" for _, kind in options._tensor_places)
    if options.n_gpu_layers == 0 and not (names_gpu or options.model_kwargs.get("op_offload")):
        return []
    remote = [gpu for server in options.rpc_servers or () for gpu in rpc.devices_of(server)]
    return remote + devices.local_gpus()


def free_memory(options: LlamaCppOptions, gpus: Sequence[Device]) -> Memory:
    """Return the free memory of the host and of the GPUs, as the user's split can use it."""
    given = options.model_kwargs
    if options.n_gpu_layers == 0 or not gpus:
        return _memory_of(())
    if given.get("split_mode") == 0:
        if (main := given.get("main_gpu", 0)) >= len(gpus):
            raise ValueError(f"main_gpu={main}, but there are {len(gpus)} GPUs. Count from 0.")
        return _memory_of([gpus[main]] if main >= 0 else ())
    memory = _memory_of(gpus)
    if shares := given.get("tensor_split"):
        pairs = zip(memory.gpus, shares, strict=False)
        whole = int(min((free * sum(shares) / share for free, share in pairs if share), default=0))
    elif given.get("split_mode", 1) != 1:  # Rows are split, so the GPUs act as one.
        whole = sum(memory.gpus)
    else:
        return memory
    return Memory(memory.host, [whole], memory.unified and not memory.remote, min(1, memory.remote))


def _memory_of(gpus: Sequence[Device]) -> Memory:
    host, free = hardware.free_memory(), [gpu.free_bytes() for gpu in gpus]
    remote = sum(bool(gpu.connection) for gpu in gpus)
    is_apple = hardware.is_apple_silicon() and remote < len(gpus)
    is_integrated = any(gpu.is_integrated for gpu in gpus)
    # Firmware may set memory aside for an integrated GPU, which the host then does not count.
    # Metal's figure, in contrast, is a fixed limit that ignores other programs.
    if is_integrated and not is_apple:
        host = max(host, free[-1])
    return Memory(host, free, is_apple or is_integrated, remote)


def load_weights(
    path: Path,
    options: LlamaCppOptions,
    measured: Footprint,
    memory: Memory,
    gpus: Sequence[Device],
) -> tuple[native.Weights, Plan]:
    """Plan the memory, and load the weights unless another context already has them."""
    overrides, own = _overrides(options), repr(sorted(parameters.from_user(options).items()))
    placed = options.n_gpu_layers, options.n_cpu_moe, *(gpu.handle for gpu in gpus)
    key = (path, version_of(path), placed, own)
    if weights := POOL.resources.get(key):
        names = "n_gpu_layers", "n_cpu_moe", "layers_by_gpu"
        overrides = replace(overrides, **{name: getattr(weights.plan, name) for name in names})
        measured = replace(measured, tensors={})
    plan = plan_for(measured, memory, overrides)
    _check_host_memory(path, plan, memory, is_mapped=overrides.is_mapped)
    if weights is None:
        fields = parameters.for_model(options, plan, gpus)
        if missing_host_bytes(plan, memory):
            fields["use_extra_bufts"] = False  # Repacking would copy them into memory.
        weights = POOL.resources[key] = _SharedWeights(path, fields, options.progress)
        weights.plan = plan
    return weights, plan


def load_encoder(
    path: Path, metadata: Mapping[str, Any], options: GgufOptions, context_fields: Mapping[str, Any]
) -> native.Weights:
    """Load an embedder or a cross-encoder, with as many layers on the GPUs as have room."""
    fields = native.load_mode(use_mmap=None, use_mlock=options.use_mlock)
    fields["n_gpu_layers"] = -1 if options.n_gpu_layers is None else options.n_gpu_layers
    if options.n_gpu_layers != 0 and (gpus := devices.local_gpus()):
        measured = footprint.measure_encoder(path, metadata, context_fields, gpus)
        overrides = Overrides(context_fields["n_ctx"], options.n_gpu_layers, n_cpu_moe=0)
        fields |= parameters.for_placement(plan_for(measured, _memory_of(gpus), overrides), gpus)
    return native.Weights(path, fields, options.progress)


def describe(plan: Plan, weights: native.Weights, options: LlamaCppOptions) -> MemoryPlan:
    """Return a plan's bytes and devices as the layers above know them."""
    layers, gpus = sum(plan.layers_by_gpu), weights.gpus
    given = options.model_kwargs
    if given.get("split_mode") == 0:
        gpus = gpus[given.get("main_gpu", 0) :][:1]
    elif shares := given.get("tensor_split"):
        gpus = [gpu for gpu, share in zip(gpus, shares, strict=False) if share]
    names = [gpu.name for gpu in gpus if layers]
    experts = f", less the experts of the first {plan.n_cpu_moe}" if plan.n_cpu_moe else ""
    details = f"{layers} layers on {' and '.join(names) or 'a GPU'}{experts}"
    keeps_tensors = any(kind == "CPU" for _, kind in options._tensor_places)
    uses_cpu = layers <= weights.n_layers or plan.n_cpu_moe or keeps_tensors
    return MemoryPlan(
        plan.host_weights + plan.host_buffers,
        plan.gpu_bytes,
        f"{details}; a KV cache for {plan.layout.kv_tokens:,} tokens",
        (*names, "CPU") if uses_cpu else tuple(names),
    )


def _overrides(options: LlamaCppOptions) -> Overrides:
    places = options._tensor_places
    return Overrides(
        options.n_ctx,
        options.n_gpu_layers,
        options.max_batch_size,
        options.prefix_cache_bytes,
        n_cpu_moe=(options.n_cpu_moe or 0) if places else options.n_cpu_moe,
        on_host=[pattern for pattern, kind in places if kind == "CPU"],
        cache_on_host=not options.model_kwargs.get("offload_kqv", True),
        needs_rollback=bool(options.draft_model),
        is_mapped=bool(options.use_mmap),
    )


def _check_host_memory(path: Path, plan: Plan, memory: Memory, *, is_mapped: bool) -> None:
    """Refuse a plan that does not fit: the system may kill the process without a message."""
    if not (missing := missing_host_bytes(plan, memory, is_mapped=is_mapped)):
        return
    lack = (
        f"{path.name} with a context of {plan.layout.n_ctx} tokens needs {missing / 1e9:.1f} GB "
        "more memory than is free."
    )
    # Up to Metal's limit, macOS makes room by compressing and swapping other programs.
    if memory.unified and memory.host + missing <= memory.gpus[-1]:
        warnings.warn(f"{lack} Close other programs, or expect swapping.", stacklevel=2)
        return
    mapping = ", or pass use_mmap=True to read the weights from disk as they are needed"
    raise NoRoomError(
        f"{lack} Lower `n_ctx` or choose a smaller quantisation{'' if is_mapped else mapping}."
    )
