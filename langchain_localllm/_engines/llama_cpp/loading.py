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
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from langchain_localllm._runtime.scheduling.disk_cache import DiskCache
from langchain_localllm._runtime.scheduling.runner import MAX_STALL_SECONDS, SchedulerConfig
from langchain_localllm._runtime.scheduling.scheduler import Scheduler

from .. import hardware, install
from ..spec import Loader, detach
from . import devices, footprint, ggml, native, parameters, placement, rpc
from .context import Context
from .draft_files import DraftFile, find_draft
from .head import Head
from .head_context import HeadContext
from .lazy_memory import lazy_host_buffers
from .planning import Layout
from .runner import LlamaRunner
from .spec import GgufOptions, LlamaCppOptions
from .tiles import TilePadding
from .vocabulary import LlamaVocabulary

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "last_n_tokens",
}
T = TypeVar("T")


def loader(options: LlamaCppOptions) -> Loader[LoadedModel]:
    native.initialize()
    refuse_unknown(options.model_kwargs, parameters.model_kwarg_names(), "llama.cpp's model_kwargs")
    source, name = options._source, options.draft_model
    path = find_gguf(source)
    draft = find_draft(name, source, path, _as_named(options, path)) if name else None
    own, key = detach(options, LlamaCppOptions)
    projector = _projector(options, path)
    load = partial(_load, path, draft, projector, own._disk_cache(), own)
    if options.rpc_servers:
        load = partial(rpc.load_supervised, load, options.rpc_servers)
    versions = version_of(path), draft and version_of(draft.path), projector and projector.version
    return Loader((key, *versions), with_verbose_logging(options, load))


def _as_named(options: LlamaCppOptions, model: Path) -> Path:
    """Return the path that side files lie beside: the user's own, if that is a link to `model`."""
    named = Path(options.model).expanduser().absolute()
    return named if named.resolve() == model else model


def _projector(options: LlamaCppOptions, model: Path) -> ProjectorFile | None:
    if options.mmproj is None:
        return find_projector(options._source, _as_named(options, model))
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
    if cure := cure_for_unused_gpu():
        warnings.warn(
            "This machine has a GPU, but this build of llama-cpp-python cannot use it. To stay on "
            f"the CPU, pass n_gpu_layers=0. Or run: {cure}",
            stacklevel=2,
        )


def cure_for_unused_gpu() -> str | None:
    """Return the command that installs a build for this machine's GPU, if this one sees none."""
    native.initialize()
    is_unused = not (devices.has_gpu() or hardware.is_gpu_hidden()) and hardware.find_gpu()
    return install.reinstall_llama_cpp() if is_unused else None


def _load(
    path: Path,
    draft: DraftFile | None,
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
        runner, vocabulary, layout, memory = _create_runner(
            path, options, metadata, draft, projector
        )
        vision = runner.vision
        try:
            if draft and not runner.config.max_speculating:
                raise ValueError("This model cannot take back a draft. Leave `draft_model` unset.")
            head, drafts = runner if draft and draft.is_head else None, None
            if draft and not head:
                drafts = _draft_runner(draft.path, options, layout, vocabulary)
            disk = open_disk(
                _disk_cache_identity(
                    path, projector, options, _has_long_rope(metadata) and layout.kv_tokens
                )
            )
            engine = Scheduler(runner, vocabulary, drafts, disk, draft_head=head)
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


def _create_runner(
    path: Path,
    options: LlamaCppOptions,
    metadata: Mapping[str, Any],
    draft: DraftFile | None = None,
    projector: ProjectorFile | None = None,
) -> tuple[LlamaRunner, LlamaVocabulary, Layout, MemoryPlan]:
    gpus = placement.find_gpus(options)
    memory = placement.free_memory(options, gpus)
    head_file = draft.path if draft and draft.is_head else None
    measured = footprint.measure(
        path, metadata, options, gpus, on_gpu=bool(memory.gpus), head=head_file
    )
    draft_bytes = measured.extra_bytes
    if draft and not head_file:
        draft_bytes = _size_of_draft(draft.path, options)
    projector_bytes = projector.size + footprint.projector_compute(projector) if projector else 0
    measured = replace(measured, extra_bytes=lambda layout: draft_bytes(layout) + projector_bytes)
    weights, plan = placement.load_weights(path, options, measured, memory, gpus)
    on_gpu, layout = bool(plan.gpu_bytes), plan.layout
    # The plan has put a projector and a head's own file here.
    gpu = next((gpu for gpu in gpus if on_gpu and not gpu.connection), None)
    head_weights = weights if head_file else None
    if head_file and head_file != path:
        head_weights = native.Weights(head_file, parameters.for_head_file(options, gpu))
    context, head = _create_contexts(weights, head_weights, options, layout, on_gpu=on_gpu)
    prefill_tokens, budget = (
        parameters.prefill_tokens(options, on_gpu=on_gpu),
        options.prefix_cache_bytes,
    )
    rollback = context.max_rollback
    drafting = parameters.max_speculating(options, layout, on_gpu=on_gpu)
    config = SchedulerConfig(
        max_running=layout.max_running,
        slots=layout.slots,
        prefill_tokens=prefill_tokens,
        mixed_prefill_tokens=min(prefill_tokens, 512 if on_gpu else 64),
        prefix_cache_bytes=sys.maxsize if budget is None else budget,  # The KV cache bounds it.
        max_stall=MAX_STALL_SECONDS,
        max_speculating=drafting if rollback or not weights.is_recurrent else 0,
        draft_cost=hardware.draft_cost(on_gpu=on_gpu),
        max_rollback=rollback,
        needs_snapshots=weights.is_recurrent or bool(weights.window),
    )
    # PLaMo 2 writes its state to the wrong place, or aborts, when a pass has several sequences.
    mixes = metadata["general.architecture"] != "plamo2"
    vision = None
    if projector:
        from .vision import MtmdVision  # A build may leave out the library that it loads.

        threads, n_ubatch = parameters.threads(options), context.n_ubatch
        vision = MtmdVision(projector, weights, threads, n_ubatch, gpu)
    runner = LlamaRunner(
        weights,
        context,
        config,
        on_gpu=on_gpu,
        mixes_sequences=mixes,
        vision=vision,
        head=head,
        padding=None if on_gpu or head else TilePadding.of(weights, options, context.n_ubatch),
    )
    return runner, LlamaVocabulary(weights), layout, placement.describe(plan, weights, options)


def _create_contexts(
    weights: native.Weights,
    head_weights: native.Weights | None,
    options: LlamaCppOptions,
    layout: Layout,
    *,
    on_gpu: bool,
) -> tuple[Context, Head | None]:
    # Without flash attention the values are stored transposed, so that one token writes all over
    # their buffer. Huge pages would then make all of it resident at once.
    with lazy_host_buffers(allows_huge_pages=options.flash_attn is not False):
        context = Context(weights, parameters.for_context(options, layout, on_gpu=on_gpu))
        if head_weights is None:
            return context, None
        try:
            fields = parameters.for_head(options, layout, on_gpu=on_gpu)
            return context, Head(HeadContext(head_weights, fields, context), context)
        except BaseException:
            context.close()
            raise


def _has_long_rope(metadata: Mapping[str, Any]) -> bool:
    """Whether the model uses LongRoPE, whose factors llama.cpp picks by the context's size."""
    return "rope_factors_long.weight" in metadata[ggml.TENSORS]


def _draft_options(options: LlamaCppOptions, n_ctx: int | None = None) -> LlamaCppOptions:
    unset = dict.fromkeys(("draft_model", "n_cpu_moe", "override_tensor", "rpc_servers"))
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
    gpus = placement.find_gpus(own := _draft_options(options))
    draft = footprint.measure(path, native.read_metadata(path), own, gpus, on_gpu=bool(gpus))

    def size(layout: Layout) -> int:
        buffers = draft.buffers(Layout(layout.n_ctx, layout.n_ctx, 1, 3))
        return sum(draft.tensors.values()) + sum(buffers.caches) + buffers.compute

    return size


def _draft_runner(
    path: Path, options: LlamaCppOptions, layout: Layout, vocabulary: LlamaVocabulary
) -> LlamaRunner:
    runner, other, *_ = _create_runner(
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
