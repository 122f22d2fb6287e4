"""Loads a GGUF file into a scheduler."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._backends import hardware
from langchain_localllm._backends.llama_cpp import ggml, native
from langchain_localllm._backends.llama_cpp.files import parts_of
from langchain_localllm._backends.llama_cpp.planning import (
    Memory,
    Plan,
    Shape,
    Wishes,
    plan_for,
    shape_of,
    shortfall,
)
from langchain_localllm._backends.llama_cpp.runner import LlamaRunner
from langchain_localllm._backends.llama_cpp.vocabulary import LlamaVocabulary
from langchain_localllm._runtime.constraint import GrammarCompiler
from langchain_localllm._runtime.loaded import LoadedModel, ModelFacts
from langchain_localllm._runtime.request import Event, Request
from langchain_localllm._runtime.runner import LONGEST_DRAFT, Limits
from langchain_localllm._runtime.scheduler import Scheduler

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

_weights: weakref.WeakValueDictionary[Hashable, native.Weights] = weakref.WeakValueDictionary()
_gpu_checked = False


@dataclass(frozen=True)
class Settings:
    path: Path
    wishes: Wishes
    n_threads: int | None
    n_batch: int | None
    flash_attn: bool | None
    type_k: str
    type_v: str
    model_kwargs: Mapping[str, Any]
    use_mmap: bool | None = None
    use_mlock: bool = False
    vocab_only: bool = False
    draft_path: Path | None = None


def model_kwarg_names() -> set[str]:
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


def load(settings: Settings, shown: bool | None) -> LoadedModel:
    native.initialize()
    metadata = read_metadata(settings.path)
    size = sum(path.stat().st_size for path in _existing_parts(settings.path))
    shape = shape_of(metadata, size, settings.type_k, settings.type_v)
    engine: Scheduler | _NoWeights
    if settings.vocab_only:
        vocabulary = LlamaVocabulary(native.Weights(settings.path, {"vocab_only": True}))
        n_ctx = settings.wishes.n_ctx or shape.trained_context
        engine, plan = _NoWeights(), Plan(n_ctx, 0, 1, 0)
    else:
        runner, vocabulary, plan = _start(settings, metadata, shape, shown)
        try:
            if settings.draft_path and not runner.limits.drafting:
                raise ValueError("A recurrent model cannot take drafts. Leave `draft_model` unset.")
            engine = Scheduler(runner, vocabulary, _draft_runner(settings, plan, vocabulary, shown))
        except BaseException:
            runner.close()
            raise
    facts = ModelFacts(
        vocabulary=vocabulary,
        grammars=GrammarCompiler(vocabulary),
        context_length=plan.n_ctx,
        context_advice=f"raise `n_ctx` (the model was trained for {shape.trained_context})",
        max_running=plan.max_running,
        chat_templates=_chat_templates(metadata),
        sampling_defaults=_sampling_defaults(metadata),
    )
    return LoadedModel(engine, facts)


class _NoWeights:
    def add(self, request: Request) -> None:
        raise ModelInvalidRequestError("With vocab_only=True a model can only tokenize.")

    def step(self) -> list[Event]:
        return []

    def abort(self, request: Request) -> None:
        """No request is ever taken."""

    def close(self) -> None:
        """The vocabulary is freed with its last reference."""


def _start(
    settings: Settings, metadata: Mapping[str, Any], shape: Shape, shown: bool | None
) -> tuple[LlamaRunner, LlamaVocabulary, Plan]:
    gpu, integrated = ggml.free_gpu_memory()
    unified = integrated or hardware.is_apple_silicon()
    weights, plan = _load_weights(settings, shape, gpu, unified, shown)
    if not weights.predicts_next_token or _is_embedding_model(metadata):
        raise ModelInvalidRequestError(
            f"{settings.path} is an embedding, encoder-decoder or diffusion model "
            f"({metadata['general.architecture']}). Choose one that predicts the next token, "
            "or for embeddings use LlamaCppEmbeddings."
        )
    on_gpu = bool(gpu and weights.n_gpu_layers)
    limits = _limits(settings, shape, plan, weights, on_gpu=on_gpu)
    context = native.Context(weights, _context_parameters(settings, plan, limits))
    # llama.cpp cuts its batch down to a small cache.
    if context.n_batch <= _reserved_rows(limits):
        limits = replace(limits, drafting=0)
    room = max(1, context.n_batch - _reserved_rows(limits))
    limits = replace(
        limits,
        step_tokens=min(limits.step_tokens, room),
        shared_step_tokens=min(limits.shared_step_tokens, room),
    )
    runner = LlamaRunner(weights, context, shape, limits, on_gpu=on_gpu)
    return runner, LlamaVocabulary(weights), plan


def _draft_runner(
    settings: Settings, plan: Plan, vocabulary: LlamaVocabulary, shown: bool | None
) -> LlamaRunner | None:
    if (path := settings.draft_path) is None:
        return None
    metadata = read_metadata(path)
    shape = shape_of(metadata, path.stat().st_size, settings.type_k, settings.type_v)
    on_cpu = settings.wishes.n_gpu_layers == 0
    wishes = Wishes(plan.n_ctx, 0 if on_cpu else None, max_batch_size=1, prefix_cache_bytes=0)
    own = replace(settings, path=path, wishes=wishes, model_kwargs={}, draft_path=None)
    runner, other, _ = _start(own, metadata, shape, shown)
    # Sizes of one family differ in the unused ids at the end.
    used = max(other.end_ids | vocabulary.end_ids | {len(vocabulary.pieces) * 9 // 10})
    if other.pieces[: used + 1] != vocabulary.pieces[: used + 1] or not runner.limits.drafting:
        runner.close()
        raise ModelInvalidRequestError(
            f"draft_model {path.name} must have the vocabulary of {settings.path.name}, and no "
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
    settings: Settings, shape: Shape, gpu: int, unified: bool, shown: bool | None
) -> tuple[native.Weights, Plan]:
    """Weights that are already loaded serve again, whatever the context options."""
    wishes = settings.wishes
    names = native.model_parameter_names()
    parameters = {name: value for name, value in settings.model_kwargs.items() if name in names}
    parameters |= native.load_mode(use_mmap=settings.use_mmap, use_mlock=settings.use_mlock)
    version = settings.path.stat().st_mtime_ns
    key = (settings.path, version, wishes.n_gpu_layers, repr(sorted(parameters.items())))
    memory = Memory(hardware.free_memory(), gpu, unified)
    if weights := _weights.get(key):
        wishes = replace(wishes, n_gpu_layers=weights.n_gpu_layers)
        if gpu and weights.n_gpu_layers < 0:
            memory = replace(memory, unified=True)  # The whole cache must follow them to the GPU.
        shape = replace(shape, weight_bytes=0)
    plan = plan_for(shape, memory, wishes)
    # The system would kill the process, where it does not refuse the memory outright.
    if missing := shortfall(plan, shape, memory, is_mapped=bool(settings.use_mmap)):
        raise ModelInvalidRequestError(
            f"{settings.path.name} with a context of {plan.n_ctx} tokens needs {missing / 1e9:.1f} "
            "GB more memory than is free. Lower `n_ctx`, choose a smaller quantisation, or pass "
            "use_mmap=True to read the weights from disk as they are needed."
        )
    if weights is None:
        if shortfall(plan, shape, memory, is_mapped=False):
            parameters["use_extra_bufts"] = False  # Repacking would copy them into memory.
        parameters["n_gpu_layers"] = plan.n_gpu_layers
        weights = _weights[key] = native.Weights(settings.path, parameters, shown)
    return weights, plan


def _limits(
    settings: Settings, shape: Shape, plan: Plan, weights: native.Weights, *, on_gpu: bool
) -> Limits:
    step_tokens = settings.n_batch or (2048 if on_gpu else 256)
    budget = settings.wishes.prefix_cache_bytes
    # A CPU is kept busy by two sequences, so beside more a draft only adds work.
    drafting = 1 if settings.draft_path else min(plan.max_running, 8 if on_gpu else 2)
    return Limits(
        max_running=plan.max_running,
        slots=plan.slots,
        step_tokens=step_tokens,
        shared_step_tokens=min(step_tokens, 512 if on_gpu else 64),
        # By default the pool is the only bound: its memory is taken whether it is used or not.
        idle_bytes=plan.slots * shape.sequence_bytes(plan.n_ctx) if budget is None else budget,
        drafting=0 if weights.has_recurrent_state else drafting,
        needs_snapshots=weights.has_recurrent_state or bool(weights.window),
    )


def _reserved_rows(limits: Limits) -> int:
    return limits.max_running + limits.drafting * LONGEST_DRAFT


def _context_parameters(settings: Settings, plan: Plan, limits: Limits) -> dict[str, Any]:
    names = native.context_parameter_names()
    threads = settings.n_threads or hardware.performance_cores()
    n_batch = max(limits.step_tokens + _reserved_rows(limits), plan.slots)
    return {
        "n_ctx": max(plan.pool, 2 * plan.slots),
        "n_seq_max": plan.slots,
        "n_batch": n_batch,
        "n_outputs_max": max(plan.slots, _reserved_rows(limits)),
        "n_threads": threads,
        "n_threads_batch": threads,
        "kv_unified": True,
        "swa_full": False,
        "flash_attn_type": -1 if settings.flash_attn is None else int(settings.flash_attn),
        "type_k": ggml.cache_type(settings.type_k),
        "type_v": ggml.cache_type(settings.type_v),
        **{name: value for name, value in settings.model_kwargs.items() if name in names},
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
