"""Loads a GGUF file into a scheduler."""

import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._common.checks import refuse_unknown
from langchain_localllm._hub.content import content_digest
from langchain_localllm._hub.gguf import find_gguf, parts_of
from langchain_localllm._hub.projector import ProjectorFile, find_projector
from langchain_localllm._hub.sources import Source, locate, version_of
from langchain_localllm._runtime.loaded import LoadedModel, MemoryPlan, ModelInfo
from langchain_localllm._runtime.pool import POOL
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from langchain_localllm._runtime.scheduling.disk_cache import DiskCache
from langchain_localllm._runtime.scheduling.runner import MAX_STALL_SECONDS, SchedulerConfig
from langchain_localllm._runtime.scheduling.scheduler import Scheduler

from .. import hardware
from ..spec import Loader, detach
from . import footprint, ggml, native, parameters
from .context import Context
from .growth import GrowingContext
from .planning import (
    Footprint,
    Layout,
    Memory,
    Overrides,
    Plan,
    has_room_to_grow,
    missing_host_bytes,
    plan_for,
)
from .runner import LlamaRunner
from .spec import GgufOptions, LlamaCppOptions
from .vocabulary import LlamaVocabulary

_CMAKE_FLAGS = {"NVIDIA": "-DGGML_CUDA=on", "AMD": "-DGGML_HIP=on", "Apple": "-DGGML_METAL=on"}
# An estimate: the engine tells the true size only once the projector is loaded.
_PROJECTOR_COMPUTE = 256 << 20
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "last_n_tokens",
}
T = TypeVar("T")


class _SharedWeights(native.Weights):
    plan: Plan
    """The plan of their first load, which has fixed the layers that are on the GPU."""


def loader(options: LlamaCppOptions) -> Loader[LoadedModel]:
    native.initialize()
    refuse_unknown(options.model_kwargs, parameters.model_kwarg_names(), "llama.cpp's model_kwargs")
    source, name = options._source, options.draft_model
    path = find_gguf(source)
    draft = find_gguf(Source(locate(str(name)), token=source.token)) if name else None
    own, key = detach(options, LlamaCppOptions)
    projector = _projector(options, path)
    load = partial(_load, path, draft, projector, own._disk_cache(), own)
    versions = version_of(path), draft and version_of(draft), projector and projector.version
    return Loader((key, *versions), with_verbose_logging(options, load))


def _projector(options: LlamaCppOptions, model: Path) -> ProjectorFile | None:
    if options.mmproj is None:
        named = Path(options.model).expanduser().absolute()  # It may be a link to the file.
        return find_projector(options._source, named if named.resolve() == model else model)
    if options.mmproj is False:
        return None
    return ProjectorFile.at(
        find_gguf(Source(locate(str(options.mmproj)), token=options._secret_token))
    )


def with_verbose_logging(options: GgufOptions, load: Callable[[], T]) -> Callable[[], T]:
    """Return `load`, wrapped to show llama.cpp's log on stderr if the user set `verbose`."""
    if options.n_gpu_layers != 0:
        warn_once_of_unused_gpu()
    # LangChain's global `verbose` does not turn on the engine's log.
    is_verbose = "verbose" in options.model_fields_set and vars(options)["verbose"]
    return native.log_on_stderr()(load) if is_verbose else load


@cache
def warn_once_of_unused_gpu() -> None:
    native.initialize()
    if not native.supports_gpu() and (gpu := hardware.find_gpu()):
        warnings.warn(
            f"This machine has an {gpu} GPU, but llama-cpp-python was built without support for "
            f'it. Rebuild it: CMAKE_ARGS="{_CMAKE_FLAGS[gpu]}" pip install --force-reinstall '
            "--no-cache-dir --no-deps llama-cpp-python. To stay on the CPU, pass n_gpu_layers=0.",
            stacklevel=2,
        )


def _load(
    path: Path,
    draft: Path | None,
    projector: ProjectorFile | None,
    open_disk: Callable[[str], DiskCache | None],
    options: LlamaCppOptions,
) -> LoadedModel:
    metadata = native.read_metadata(path)
    trained, engine, vision = footprint.trained_context(metadata), None, None
    if options.vocab_only:
        vocabulary = LlamaVocabulary(native.Weights(path, {"vocab_only": True}))
        layout, memory = Layout(options.n_ctx or trained, 0, 1, 0), MemoryPlan(details="no weights")
    else:
        extra_bytes = _size_of_draft(draft, options) if draft else lambda _: 0
        runner, vocabulary, plan = _create_runner(path, options, metadata, extra_bytes, projector)
        layout, memory, vision = plan.layout, _memory_plan(plan), runner.vision
        try:
            if draft and not runner.config.max_speculating:
                raise ValueError("This model cannot take back a draft. Leave `draft_model` unset.")
            drafts = _draft_runner(draft, options, layout, vocabulary) if draft else None
            disk = open_disk(
                _disk_cache_identity(
                    path, projector, options, _has_long_rope(metadata) and layout.kv_tokens
                )
            )
            engine = Scheduler(runner, vocabulary, drafts, disk)
        except BaseException:
            runner.close()
            raise
    info = ModelInfo(
        vocabulary=vocabulary,
        grammars=GrammarCompiler(vocabulary),
        context_length=layout.n_ctx,
        context_advice=f"raise `n_ctx` (the model was trained for {trained})",
        max_running=layout.max_running,
        chat_templates=_chat_templates(metadata),
        sampling_defaults=_sampling_defaults(metadata),
        memory=memory,
        vision=vision,
        vision_advice="If it is a vision model, name its projector as `mmproj`.",
    )
    return LoadedModel(engine, info)


def _disk_cache_identity(
    path: Path, projector: ProjectorFile | None, options: LlamaCppOptions, rope_context: int
) -> str:
    """Return all that a saved KV cache depends on. llama.cpp itself checks only the shape."""
    parts = parts_of(path.name) if options.prefix_cache_dir else []
    files = [content_digest(path.with_name(name)) for name in parts]
    kv = options.type_k, options.type_v, options.flash_attn, sorted(options.model_kwargs.items())
    return repr([files, projector and projector.version, kv, rope_context, native.RELEASE])


def _memory_plan(plan: Plan) -> MemoryPlan:
    experts = f", less the experts of the first {plan.n_cpu_moe}" if plan.n_cpu_moe else ""
    layers, tokens = sum(plan.layers_by_gpu), plan.layout.kv_tokens
    details = f"{layers} layers on the GPU{experts}; a KV cache for {tokens:,} tokens"
    return MemoryPlan(plan.host_weights + plan.host_buffers, plan.gpu_bytes, details)


def _free_memory(options: LlamaCppOptions) -> Memory:
    """Return the free memory of the host and of the GPUs that these options use."""
    gpus, integrated = ggml.free_gpu_memory()
    given = options.model_kwargs
    if options.n_gpu_layers == 0:
        gpus = ()
    elif given.get("split_mode") == 0:
        gpus = gpus[given.get("main_gpu", 0) :][:1]
    elif gpus and (shares := given.get("tensor_split")):
        pairs = zip(gpus, shares, strict=False)
        gpus = (int(min(free * sum(shares) / share for free, share in pairs if share)),)
    elif gpus and given.get("split_mode", 1) != 1:  # Rows are split, so the GPUs act as one.
        gpus = (sum(gpus),)
    is_unified = bool(gpus) and (integrated or hardware.is_apple_silicon())
    return Memory(hardware.free_memory(), gpus, is_unified)


def _create_runner(
    path: Path,
    options: LlamaCppOptions,
    metadata: Mapping[str, Any],
    extra_bytes: Callable[[Layout], int] = lambda _: 0,
    projector: ProjectorFile | None = None,
) -> tuple[LlamaRunner, LlamaVocabulary, Plan]:
    memory = _free_memory(options)
    measured = footprint.measure(path, metadata, options, on_gpu=bool(memory.gpus))
    projector_bytes = projector.size + _PROJECTOR_COMPUTE if projector else 0
    measured = replace(measured, extra_bytes=lambda layout: extra_bytes(layout) + projector_bytes)
    weights, plan = _load_weights(path, options, measured, memory)
    on_gpu, layout = bool(plan.gpu_bytes), plan.layout
    slots_have_state = weights.is_recurrent or bool(weights.window)
    context = GrowingContext(
        lambda now: Context(weights, parameters.for_context(options, now, on_gpu=on_gpu)),
        layout,
        # Growing holds the cache twice for a moment.
        grows=not on_gpu and has_room_to_grow(plan, memory) and not _has_long_rope(metadata),
        slots_have_state=slots_have_state,
    )
    prefill_tokens, budget = (
        parameters.prefill_tokens(options, on_gpu=on_gpu),
        options.prefix_cache_bytes,
    )
    rollback = context.current.max_rollback
    drafting = parameters.max_speculating(options, layout, on_gpu=on_gpu)
    config = SchedulerConfig(
        max_running=layout.max_running,
        slots=layout.slots,
        prefill_tokens=prefill_tokens,
        mixed_prefill_tokens=min(prefill_tokens, 512 if on_gpu else 64),
        prefix_cache_bytes=sys.maxsize if budget is None else budget,  # The KV cache bounds it.
        max_stall=MAX_STALL_SECONDS,
        max_speculating=drafting if rollback or not weights.is_recurrent else 0,
        max_rollback=rollback,
        needs_snapshots=slots_have_state,
    )
    # PLaMo 2 writes its state to the wrong place, or aborts, when a pass has several sequences.
    mixes = metadata["general.architecture"] != "plamo2"
    vision = None
    if projector:
        from .vision import MtmdVision  # A build may leave out the library that it loads.

        threads, n_ubatch = parameters.threads(options), context.current.n_ubatch
        vision = MtmdVision(projector.fetch, weights, threads, n_ubatch, on_gpu=on_gpu)
    runner = LlamaRunner(
        weights, context, config, on_gpu=on_gpu, mixes_sequences=mixes, vision=vision
    )
    return runner, LlamaVocabulary(weights), plan


def _has_long_rope(metadata: Mapping[str, Any]) -> bool:
    """Whether the model uses LongRoPE, whose factors llama.cpp picks by the context's size."""
    return "rope_factors_long.weight" in metadata[ggml.TENSORS]


def _draft_options(options: LlamaCppOptions, n_ctx: int | None = None) -> LlamaCppOptions:
    unset = dict.fromkeys(("draft_model", "n_cpu_moe", "override_tensor"))
    alone: dict[str, Any] = {
        "n_ctx": n_ctx,
        "max_batch_size": 1,
        "prefix_cache_bytes": 0,
        "model_kwargs": {},
    }
    layers = {"n_gpu_layers": 0 if options.n_gpu_layers == 0 else None}
    return options.model_copy(update=unset | alone | layers)


def _size_of_draft(path: Path, options: LlamaCppOptions) -> Callable[[Layout], int]:
    """Return a function from the main model's layout to the draft model's bytes."""
    on_gpu = bool(_free_memory(options).gpus)
    draft = footprint.measure(
        path, native.read_metadata(path), _draft_options(options), on_gpu=on_gpu
    )

    def size(layout: Layout) -> int:
        buffers = draft.buffers(Layout(layout.n_ctx, layout.n_ctx, 1, 3))
        return sum(draft.tensors.values()) + sum(buffers.caches) + buffers.compute

    return size


def _draft_runner(
    path: Path, options: LlamaCppOptions, layout: Layout, vocabulary: LlamaVocabulary
) -> LlamaRunner:
    runner, other, _ = _create_runner(
        path, _draft_options(options, layout.n_ctx), native.read_metadata(path)
    )
    # Models of one family differ in the unused ids at the end of the vocabulary.
    used = max(other.end_ids | vocabulary.end_ids | {len(vocabulary.pieces) * 9 // 10})
    is_recurrent = runner.config.max_rollback or not runner.config.max_speculating
    if other.pieces[: used + 1] != vocabulary.pieces[: used + 1] or is_recurrent:
        runner.close()
        raise ModelInvalidRequestError(
            f"draft_model {path.name} must have the vocabulary of the main model, and no "
            "recurrent layers. Choose a smaller model of the same family."
        )
    return runner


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
    )


def _load_weights(
    path: Path, options: LlamaCppOptions, measured: Footprint, memory: Memory
) -> tuple[native.Weights, Plan]:
    """Plan the memory, and load the weights unless another context already has them."""
    overrides, own = _overrides(options), repr(sorted(parameters.from_user(options).items()))
    key = (path, version_of(path), options.n_gpu_layers, options.n_cpu_moe, own)
    if weights := POOL.resources.get(key):
        first = weights.plan
        overrides = replace(overrides, n_gpu_layers=first.n_gpu_layers, n_cpu_moe=first.n_cpu_moe)
        measured = replace(measured, tensors={})
    plan = plan_for(measured, memory, overrides)
    # Refuse early: the system may kill the process rather than fail the allocation.
    if missing := missing_host_bytes(plan, memory, is_mapped=bool(options.use_mmap)):
        raise ModelInvalidRequestError(
            f"{path.name} with a context of {plan.layout.n_ctx} tokens needs {missing / 1e9:.1f} "
            "GB more memory than is free. Lower `n_ctx`, choose a smaller quantisation, or pass "
            "use_mmap=True to read the weights from disk as they are needed."
        )
    if weights is None:
        fields = parameters.for_model(options, plan)
        if missing_host_bytes(plan, memory):
            fields["use_extra_bufts"] = False  # Repacking would copy them into memory.
        weights = POOL.resources[key] = _SharedWeights(path, fields, options.progress)
        weights.plan = plan
    return weights, plan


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
