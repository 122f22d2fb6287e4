"""Loads a GGUF file into a scheduler."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._common.checks import refuse_unknown
from langchain_localllm._hub.gguf import find_gguf, parts_of
from langchain_localllm._hub.sources import Source, locate, version_of
from langchain_localllm._runtime.loaded import LoadedModel, ModelInfo
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from langchain_localllm._runtime.scheduling.runner import LONGEST_DRAFT, SchedulerConfig
from langchain_localllm._runtime.scheduling.scheduler import Scheduler

from .. import hardware
from ..spec import Loader, detach
from . import ggml, native
from .planning import Memory, Overrides, Plan, Shape, plan_for, shape_of, shortfall
from .runner import LlamaRunner
from .spec import GgufOptions, LlamaCppOptions
from .vocabulary import LlamaVocabulary

_CMAKE_FLAGS = {"NVIDIA": "-DGGML_CUDA=on", "AMD": "-DGGML_HIP=on", "Apple": "-DGGML_METAL=on"}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "last_n_tokens",
}
# What the plan or a named option decides, and what would break batching.
_MANAGED = {
    *("n_ctx", "n_batch", "n_seq_max", "n_threads", "n_gpu_layers", "n_outputs_max", "n_samplers"),
    *("type_k", "type_v", "flash_attn_type", "kv_unified", "embeddings", "vocab_only", "no_alloc"),
    "load_mode",
}
T = TypeVar("T")

_weights: weakref.WeakValueDictionary[Hashable, native.Weights] = weakref.WeakValueDictionary()
_gpu_checked = False


def loader(options: LlamaCppOptions) -> Loader[LoadedModel]:
    refuse_unknown(options.model_kwargs, _model_kwarg_names(), "llama.cpp's model_kwargs")
    source, name = options._source, options.draft_model
    path = find_gguf(source)
    draft = find_gguf(Source(locate(str(name)), token=source.token)) if name else None
    own, key = detach(options, LlamaCppOptions)
    load = as_asked(options, partial(_load, path, draft, own))
    return Loader((key, version_of(path), draft and version_of(draft)), load)


def as_asked(options: GgufOptions, load: Callable[[], T]) -> Callable[[], T]:
    """`load` with llama.cpp's log on stderr, if the user wants that."""
    if options.n_gpu_layers != 0:
        warn_once_of_unused_gpu()
    # LangChain's global `verbose` is not a wish for the engine's log.
    is_verbose = "verbose" in options.model_fields_set and vars(options)["verbose"]
    return native.log_on_stderr()(load) if is_verbose else load


def _model_kwarg_names() -> set[str]:
    return (native.model_parameter_names() | native.context_parameter_names()) - _MANAGED


def warn_once_of_unused_gpu() -> None:
    global _gpu_checked
    if _gpu_checked:
        return
    _gpu_checked = True
    native.initialize()
    if not native.supports_gpu() and (gpu := hardware.find_gpu()):
        warnings.warn(
            f"This machine has an {gpu} GPU, but llama-cpp-python was built without support for "
            f'it. Rebuild it: CMAKE_ARGS="{_CMAKE_FLAGS[gpu]}" pip install --force-reinstall '
            "--no-cache-dir --no-deps llama-cpp-python. To stay on the CPU, pass n_gpu_layers=0.",
            stacklevel=2,
        )


def _load(path: Path, draft: Path | None, options: LlamaCppOptions) -> LoadedModel:
    native.initialize()
    metadata = read_metadata(path)
    size = sum(part.stat().st_size for part in _existing_parts(path))
    shape = shape_of(metadata, size, options.type_k, options.type_v)
    engine = None
    if options.vocab_only:
        vocabulary = LlamaVocabulary(native.Weights(path, {"vocab_only": True}))
        n_ctx = options.n_ctx or shape.trained_context
        plan = Plan(n_ctx, 0, 1, 0)
    else:
        runner, vocabulary, plan = _start(path, options, metadata, shape)
        try:
            if draft and not runner.config.max_speculating:
                raise ValueError("A recurrent model cannot take drafts. Leave `draft_model` unset.")
            drafts = _draft_runner(draft, options, plan, vocabulary) if draft else None
            engine = Scheduler(runner, vocabulary, drafts)
        except BaseException:
            runner.close()
            raise
    info = ModelInfo(
        vocabulary=vocabulary,
        grammars=GrammarCompiler(vocabulary),
        context_length=plan.n_ctx,
        context_advice=f"raise `n_ctx` (the model was trained for {shape.trained_context})",
        max_running=plan.max_running,
        chat_templates=_chat_templates(metadata),
        sampling_defaults=_sampling_defaults(metadata),
        memory_plan=_describe(plan, shape),
    )
    return LoadedModel(engine, info)


def _describe(plan: Plan, shape: Shape) -> str:
    on_gpu = min(shape.layers, plan.n_gpu_layers) if plan.n_gpu_layers >= 0 else shape.layers
    return (
        f"{shape.weight_bytes / 1e9:.2f} GB of weights, with "
        f"{on_gpu if ggml.free_gpu_memory()[0] else 0} of {shape.layers} layers on the GPU; "
        f"{plan.cache_bytes(shape) / 1e9:.2f} GB of KV cache for {plan.pool:,} tokens"
    )


def _start(
    path: Path, options: LlamaCppOptions, metadata: Mapping[str, Any], shape: Shape
) -> tuple[LlamaRunner, LlamaVocabulary, Plan]:
    gpu, integrated = ggml.free_gpu_memory()
    unified = integrated or hardware.is_apple_silicon()
    weights, plan = _load_weights(path, options, shape, gpu, unified)
    if not weights.predicts_next_token or _is_embedding_model(metadata):
        raise ModelInvalidRequestError(
            f"{path} is an embedding, encoder-decoder or diffusion model "
            f"({metadata['general.architecture']}). Choose one that predicts the next token, "
            "or for embeddings use LlamaCppEmbeddings."
        )
    on_gpu = bool(gpu and weights.n_gpu_layers)
    config = _scheduler_config(options, shape, plan, weights, on_gpu=on_gpu)
    context = native.Context(weights, _context_parameters(options, plan, config))
    # llama.cpp cuts its batch down to a small cache.
    if context.n_batch <= _reserved_rows(config):
        config = replace(config, max_speculating=0)
    room = max(1, context.n_batch - _reserved_rows(config))
    config = replace(
        config,
        prefill_tokens=min(config.prefill_tokens, room),
        mixed_prefill_tokens=min(config.mixed_prefill_tokens, room),
    )
    runner = LlamaRunner(weights, context, shape, config, on_gpu=on_gpu)
    return runner, LlamaVocabulary(weights), plan


def _draft_runner(
    path: Path, options: LlamaCppOptions, plan: Plan, vocabulary: LlamaVocabulary
) -> LlamaRunner:
    metadata = read_metadata(path)
    shape = shape_of(metadata, path.stat().st_size, options.type_k, options.type_v)
    alone = {"n_ctx": plan.n_ctx, "max_batch_size": 1, "prefix_cache_bytes": 0, "model_kwargs": {}}
    layers = {"n_gpu_layers": 0 if options.n_gpu_layers == 0 else None, "draft_model": None}
    runner, other, _ = _start(path, options.model_copy(update=alone | layers), metadata, shape)
    # Sizes of one family differ in the unused ids at the end.
    used = max(other.end_ids | vocabulary.end_ids | {len(vocabulary.pieces) * 9 // 10})
    if (
        other.pieces[: used + 1] != vocabulary.pieces[: used + 1]
        or not runner.config.max_speculating
    ):
        runner.close()
        raise ModelInvalidRequestError(
            f"draft_model {path.name} must have the vocabulary of the main model, and no "
            "recurrent layers. Choose a smaller model of the same family."
        )
    return runner


def read_metadata(path: Path) -> dict[str, Any]:
    native.take_errors()
    metadata = ggml.read_metadata(path)
    if metadata is None or "general.architecture" not in metadata:
        raise ModelInvalidRequestError(
            f"{path} is cut short or damaged ({native.take_errors()}). Download it again."
        )
    return metadata


def _existing_parts(path: Path) -> list[Path]:
    return [part for name in parts_of(path.name) if (part := path.with_name(name)).exists()]


def _is_embedding_model(metadata: Mapping[str, Any]) -> bool:
    return not metadata.get(f"{metadata['general.architecture']}.attention.causal", True)


def _load_weights(
    path: Path, options: LlamaCppOptions, shape: Shape, gpu: int, unified: bool
) -> tuple[native.Weights, Plan]:
    """Weights that are already loaded serve again, whatever the context options."""
    overrides = Overrides(
        options.n_ctx, options.n_gpu_layers, options.max_batch_size, options.prefix_cache_bytes
    )
    names = native.model_parameter_names()
    parameters = {name: value for name, value in options.model_kwargs.items() if name in names}
    parameters |= native.load_mode(use_mmap=options.use_mmap, use_mlock=options.use_mlock)
    version = path.stat().st_mtime_ns
    key = (path, version, overrides.n_gpu_layers, repr(sorted(parameters.items())))
    memory = Memory(hardware.free_memory(), gpu, unified)
    if weights := _weights.get(key):
        overrides = replace(overrides, n_gpu_layers=weights.n_gpu_layers)
        if gpu and weights.n_gpu_layers < 0:
            memory = replace(memory, unified=True)  # The whole cache must follow them to the GPU.
        shape = replace(shape, weight_bytes=0)
    plan = plan_for(shape, memory, overrides)
    # The system would kill the process, where it does not refuse the memory outright.
    if missing := shortfall(plan, shape, memory, is_mapped=bool(options.use_mmap)):
        raise ModelInvalidRequestError(
            f"{path.name} with a context of {plan.n_ctx} tokens needs {missing / 1e9:.1f} "
            "GB more memory than is free. Lower `n_ctx`, choose a smaller quantisation, or pass "
            "use_mmap=True to read the weights from disk as they are needed."
        )
    if weights is None:
        if shortfall(plan, shape, memory, is_mapped=False):
            parameters["use_extra_bufts"] = False  # Repacking would copy them into memory.
        parameters["n_gpu_layers"] = plan.n_gpu_layers
        weights = _weights[key] = native.Weights(path, parameters, options.progress)
    return weights, plan


def _scheduler_config(
    options: LlamaCppOptions, shape: Shape, plan: Plan, weights: native.Weights, *, on_gpu: bool
) -> SchedulerConfig:
    prefill_tokens = options.n_batch or (2048 if on_gpu else 128)
    budget = options.prefix_cache_bytes
    # A CPU is kept busy by two sequences, so beside more a draft only adds work.
    max_speculating = 1 if options.draft_model else min(plan.max_running, 8 if on_gpu else 2)
    return SchedulerConfig(
        max_running=plan.max_running,
        slots=plan.slots,
        prefill_tokens=prefill_tokens,
        mixed_prefill_tokens=min(prefill_tokens, 512 if on_gpu else 64),
        # By default the pool is the only bound: its memory is taken whether it is used or not.
        prefix_cache_bytes=plan.slots * shape.sequence_bytes(plan.n_ctx)
        if budget is None
        else budget,
        max_speculating=0 if weights.is_recurrent else max_speculating,
        needs_snapshots=weights.is_recurrent or bool(weights.window),
    )


def _reserved_rows(config: SchedulerConfig) -> int:
    return config.max_running + config.max_speculating * LONGEST_DRAFT


def _context_parameters(
    options: LlamaCppOptions, plan: Plan, config: SchedulerConfig
) -> dict[str, Any]:
    names = native.context_parameter_names()
    threads = options.n_threads or hardware.performance_cores()
    n_batch = max(config.prefill_tokens + _reserved_rows(config), plan.slots)
    return {
        "n_ctx": max(plan.pool, 2 * plan.slots),
        "n_seq_max": plan.slots,
        "n_batch": n_batch,
        "n_outputs_max": max(plan.slots, _reserved_rows(config)),
        "n_threads": threads,
        "n_threads_batch": threads,
        "kv_unified": True,
        "swa_full": False,
        "flash_attn_type": -1 if options.flash_attn is None else int(options.flash_attn),
        "type_k": ggml.cache_type(options.type_k),
        "type_v": ggml.cache_type(options.type_v),
        **{name: value for name, value in options.model_kwargs.items() if name in names},
    }


def _chat_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {name: metadata[key] for name, key in keys.items() if key in metadata}


def _sampling_defaults(metadata: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}
    window = found.pop("last_n_tokens")
    if window == 0:  # llama.cpp's way to turn the penalty off
        del found["repetition_penalty"]
    elif window and window > 0:
        found["last_n_tokens"] = window
    return {name: value for name, value in found.items() if value is not None}
