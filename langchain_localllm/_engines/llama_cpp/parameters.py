"""Converts load options and a memory plan into llama.cpp's model and context parameters."""

from collections.abc import Sequence
from typing import Any

from langchain_localllm._runtime.scheduling.runner import MAX_DRAFT_TOKENS

from .. import hardware
from . import ggml, native
from .devices import Device
from .head import MAX_BACKLOG
from .planning import Layout, Plan, expert_patterns
from .spec import OWN_HEAD, LlamaCppOptions

# Fields that `model_kwargs` may not set: the plan or an option does, or batching depends on them.
_MANAGED = {
    *("n_ctx", "n_batch", "n_seq_max", "n_threads", "n_gpu_layers", "n_outputs_max", "n_samplers"),
    *("type_k", "type_v", "flash_attn_type", "kv_unified", "embeddings", "vocab_only", "no_alloc"),
    "load_mode",
}
_IMAGE_TOKENS = 512  # Some models must read all of an image's tokens in one pass.


def model_kwarg_names() -> set[str]:
    return (native.model_parameter_names() | native.context_parameter_names()) - _MANAGED


def from_user(options: LlamaCppOptions) -> dict[str, Any]:
    """Return the model parameters that come from the user's options and not from the plan."""
    names = native.model_parameter_names()
    given = {name: value for name, value in options.model_kwargs.items() if name in names}
    given |= native.load_mode(use_mmap=options.use_mmap, use_mlock=options.use_mlock)
    if options.draft_model == OWN_HEAD:
        given["load_mtp"] = True
    return {**given, "tensor_buft_overrides": options._tensor_places or None}


def places_layers(options: LlamaCppOptions) -> bool:
    """Whether the user's options name GPUs by number, so that llama.cpp must know them all."""
    given = options.model_kwargs
    names_gpu = any(kind != "CPU" for _, kind in options._tensor_places)
    return names_gpu or bool(given.get("tensor_split")) or given.get("split_mode", 1) != 1


def for_placement(plan: Plan, gpus: Sequence[Device]) -> dict[str, Any]:
    """Return the model parameters that put a plan's layers on its GPUs, and touch no others."""
    used = {gpu: count for gpu, count in zip(gpus, plan.layers_by_gpu, strict=True) if count}
    # Without our split, llama.cpp spreads layers over GPUs as if all had the same size.
    split = {"tensor_split": [*used.values()]} if len(used) > 1 else {}
    return {"n_gpu_layers": plan.n_gpu_layers, "devices": [*used], **split}


def for_model(options: LlamaCppOptions, plan: Plan, gpus: Sequence[Device]) -> dict[str, Any]:
    places = [*options._tensor_places, *((p, "CPU") for p in expert_patterns(plan.n_cpu_moe))]
    placed = {"n_gpu_layers": plan.n_gpu_layers, "devices": gpus}
    if options.n_gpu_layers != 0 and not places_layers(options):
        placed = for_placement(plan, gpus)
    return {**from_user(options), **placed, "tensor_buft_overrides": places or None}


def for_head_file(options: LlamaCppOptions, gpu: Device | None) -> dict[str, Any]:
    """Return the model parameters of a multi-token head that has a file of its own."""
    mode = native.load_mode(use_mmap=options.use_mmap, use_mlock=options.use_mlock)
    placed = {"n_gpu_layers": -1, "devices": [gpu]} if gpu else {"n_gpu_layers": 0}
    return {**mode, **placed, "load_mtp": True}


def threads(options: LlamaCppOptions) -> int:
    return options.n_threads or hardware.performance_cores()


def prefill_tokens(options: LlamaCppOptions, *, on_gpu: bool) -> int:
    return options.n_batch or (2048 if on_gpu else 128)


def max_speculating(options: LlamaCppOptions, layout: Layout, *, on_gpu: bool) -> int:
    # Two sequences saturate a CPU, so with more running a draft only adds work.
    most = min(layout.max_running, 8 if on_gpu else 2)
    # A draft model has one slot. A head has them all, but runs its passes for one at a time.
    return min(most, 2 if options.draft_model == OWN_HEAD else 1) if options.draft_model else most


def decode_rows(options: LlamaCppOptions, layout: Layout, *, on_gpu: bool) -> int:
    """Return the most rows of logits that one step can need, counting drafts."""
    return layout.max_running + MAX_DRAFT_TOKENS * max_speculating(options, layout, on_gpu=on_gpu)


def for_context(options: LlamaCppOptions, layout: Layout, *, on_gpu: bool) -> dict[str, Any]:
    names = native.context_parameter_names()
    rows = max(layout.slots, decode_rows(options, layout, on_gpu=on_gpu))
    n_batch = max(prefill_tokens(options, on_gpu=on_gpu) + rows, _IMAGE_TOKENS)
    return {
        # llama.cpp would reduce `n_batch` to a smaller `n_ctx`.
        "n_ctx": max(layout.kv_tokens, 2 * layout.slots, n_batch),
        "n_seq_max": layout.slots,
        "n_rs_seq": layout.rollback,
        "n_batch": n_batch,
        "n_outputs_max": rows,
        **dict.fromkeys(("n_threads", "n_threads_batch"), threads(options)),
        "kv_unified": True,
        "swa_full": False,
        "flash_attn_type": -1 if options.flash_attn is None else int(options.flash_attn),
        "type_k": ggml.cache_type(options.type_k),
        "type_v": ggml.cache_type(options.type_v),
        **{name: value for name, value in options.model_kwargs.items() if name in names},
    }


def for_head(options: LlamaCppOptions, layout: Layout, *, on_gpu: bool) -> dict[str, Any]:
    """Return the context parameters of a multi-token head, which follows the model's slots."""
    fields = for_context(options, layout, on_gpu=on_gpu)
    # Slots that share a prefix each read their own copy of its backlog.
    spare_cells = layout.slots * MAX_BACKLOG + MAX_DRAFT_TOKENS
    return fields | {
        "n_ctx": fields["n_ctx"] + spare_cells,
        "n_batch": fields["n_batch"] + MAX_BACKLOG,
        "n_outputs_max": layout.slots,
        "n_rs_seq": 0,
    }
