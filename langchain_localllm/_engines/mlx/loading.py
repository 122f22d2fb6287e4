"""Loads an MLX model into a scheduler, with a context that fits the memory."""

import sys
from bisect import bisect_right
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._hub.content import content_digest
from langchain_localllm._hub.sources import Source, identity, locate, version_of
from langchain_localllm._runtime.loaded import LoadedModel, MemoryPlan, ModelInfo, NoRoomError
from langchain_localllm._runtime.pool import POOL
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from langchain_localllm._runtime.scheduling.disk_cache import DiskCache
from langchain_localllm._runtime.scheduling.runner import MAX_STALL_SECONDS, SchedulerConfig
from langchain_localllm._runtime.scheduling.scheduler import Scheduler

from .. import hardware
from ..checkpoint_defaults import sampling_defaults
from ..spec import Loader, detach
from .checkpoints import adopt, load_checkpoint
from .files import find_checkpoint
from .library import borrow_cpu_stream, free_memory, mlx_lm, mx, on_gpu
from .runner import MlxRunner
from .spec import MlxOptions
from .weights import Weights, size_of

_DEFAULT_CONTEXT = 32768
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length")
_MAX_PREFIX_CACHE_BYTES = 2 << 30
# The share of free memory for caches. The rest is for activations, and for copies while restacking.
_CACHE_SHARE = 2 / 3


def loader(options: MlxOptions) -> Loader[LoadedModel]:
    own, _ = detach(options, MlxOptions)
    find = partial(find_checkpoint, with_code=options.trust_remote_code)
    tokenizer = options.tokenizer is not None and identity(options.tokenizer)
    folder = None if options._is_preloaded else find(options._source)
    settings = options.dtype, options.trust_remote_code, sorted(options.model_kwargs.items())
    version = repr([version_of(folder) if folder else _check_preloaded(options), settings])
    key = version, tokenizer, repr(options.tokenizer_config)
    name = options.draft_model
    draft = find(Source(locate(str(name)), token=options._secret_token)) if name else None
    context = options.n_ctx, options.max_batch_size, options.prefix_cache_bytes
    disk = options.prefix_cache_dir, options.prefix_cache_disk_bytes
    load = partial(_load, key, folder, draft, own._disk_cache(), own)
    return Loader((key, context, disk, draft and version_of(draft)), load)


def _check_preloaded(options: MlxOptions) -> str:
    """Check a model that the user has loaded, and return its identity."""
    for name in ("dtype", "revision", "model_kwargs"):
        if getattr(options, name):
            raise ValueError(f"The model is already loaded, so `{name}` cannot apply to it.")
    if options.tokenizer is None:
        raise ValueError("A loaded model needs its `tokenizer` too.")
    # This is the caller's thread, and only the thread that made a lazy array can evaluate it.
    mx.eval(options.pipeline.model.state)
    return identity(options.pipeline.model)


def _load(
    key: Hashable,
    folder: Path | None,
    draft_folder: Path | None,
    open_disk: Callable[[str], DiskCache | None],
    options: MlxOptions,
) -> LoadedModel:
    borrow_cpu_stream()
    name, weights = str(options.model), POOL.resources.get(key)
    if weights is None:
        weights = POOL.resources[key] = (
            load_checkpoint(folder, name, options)
            if folder
            else adopt(options.pipeline.model, options.tokenizer)
        )
    if options.prefix_cache_dir and not weights.layout.can_save:
        raise ValueError(f"The cache of {name} cannot be saved. Leave `prefix_cache_dir` unset.")
    draft = _load_draft(draft_folder, weights, options) if draft_folder else None
    budget = int(free_memory() * _CACHE_SHARE)
    n_ctx, advice = _context(options, [weights, draft] if draft else [weights], budget)
    budget -= draft.layout.bytes_for(n_ctx) if draft else 0
    runner = MlxRunner(weights, _scheduler_config(options, weights, budget), budget)
    drafts = MlxRunner(draft, SchedulerConfig(1, 1, 512, 512), sys.maxsize) if draft else None
    info = ModelInfo(
        vocabulary=weights.vocabulary,
        grammars=GrammarCompiler(weights.vocabulary),
        context_length=n_ctx,
        context_advice=advice,
        max_running=runner.config.max_running,
        chat_templates=weights.tokenizer.chat_template,
        sampling_defaults=sampling_defaults(folder, name) if folder else {},
        memory=_memory_plan([weights if folder else None, draft], budget),
        vision_advice="MLX takes no images here. Use ChatLlamaCpp or ChatHuggingFace for them.",
    )
    files = content_digest(folder) if folder and options.prefix_cache_dir else None
    # The size tells which type an unset `dtype` has become.
    settings = options.dtype, size_of(weights.model), sorted(options.model_kwargs.items())
    disk = open_disk(repr([files, settings, mx.__version__, mlx_lm.__version__]))
    return LoadedModel(Scheduler(runner, weights.vocabulary, drafts, disk), info)


def _load_draft(folder: Path, main: Weights, options: MlxOptions) -> Weights:
    if not main.layout.drops_drafts:
        raise ValueError("This model cannot take back a draft. Leave `draft_model` unset.")
    plain = options.model_copy(update={"model_kwargs": {}, "tokenizer": None})
    draft = load_checkpoint(folder, str(options.draft_model), plain)
    # Models of one family differ in the unused ids at the end of the vocabulary.
    used = min(len(main.tokenizer), main.vocabulary_size)
    has_same_tokens = draft.vocabulary.pieces[:used] == main.vocabulary.pieces[:used]
    if not has_same_tokens or not draft.layout.always_rewinds:
        raise ModelInvalidRequestError(
            f"draft_model {options.draft_model} must have the vocabulary of the main model, and no "
            "recurrent or sliding-window layers. Choose a smaller model of the same family."
        )
    return draft


def _context(options: MlxOptions, models: list[Weights], budget: int) -> tuple[int, str]:
    """Return the context length, and how to get a longer one."""
    trained = max(0, next(filter(None, map(models[0].config.get, _CONTEXT_KEYS)), 0))
    window = models[0].ignored_window
    wanted = options.n_ctx or min(trained or _DEFAULT_CONTEXT, window or sys.maxsize)
    if trained and wanted > trained:
        raise ValueError(
            f"n_ctx={wanted} is more than the {trained} positions that {options.model} has. "
            "Lower it, or leave it unset."
        )
    lengths = range(1, wanted + 1)
    fits = bisect_right(lengths, budget, key=lambda n: sum(m.layout.bytes_for(n) for m in models))
    if fits < (options.n_ctx or 2):
        raise NoRoomError(
            f"Beside the weights of {options.model}, memory holds the cache for {fits} tokens. "
            "Lower `n_ctx`, free some memory, or choose a smaller model."
        )
    if fits < wanted:
        return fits, "free some memory or choose a smaller model, since `n_ctx` is what fitted"
    if wanted == window != trained:
        return wanted, "raise `n_ctx`, though MLX ignores this model's sliding window from here on"
    at_limit = "choose a model with a longer context, since `n_ctx` is at this one's limit"
    return wanted, at_limit if wanted == trained else "raise `n_ctx`"


def _scheduler_config(options: MlxOptions, weights: Weights, budget: int) -> SchedulerConfig:
    running, kept, layout = options.max_batch_size or 32, options.prefix_cache_bytes, weights.layout
    return SchedulerConfig(
        max_running=running,
        slots=running + 32,
        prefill_tokens=2048 if on_gpu() else 128,
        mixed_prefill_tokens=256 if on_gpu() else 64,
        prefix_cache_bytes=min(budget // 2, _MAX_PREFIX_CACHE_BYTES) if kept is None else kept,
        max_stall=MAX_STALL_SECONDS,
        max_speculating=int(layout.drops_drafts),
        draft_cost=hardware.draft_cost(on_gpu=on_gpu()),
        max_rollback=sys.maxsize if layout.drops_drafts and not layout.always_rewinds else 0,
        needs_snapshots=not layout.always_rewinds,
        mixes_lengths=False,
    )


def _memory_plan(loaded_by_us: list[Weights | None], budget: int) -> MemoryPlan:
    size = sum(size_of(weights.model) for weights in loaded_by_us if weights)
    details = f"the KV cache grows with use, up to {budget / 1e9:.1f} GB"
    if on_gpu():
        return MemoryPlan(0, size, details, ("Metal" if sys.platform == "darwin" else "CUDA",))
    return MemoryPlan(size, 0, details, ("CPU",))
