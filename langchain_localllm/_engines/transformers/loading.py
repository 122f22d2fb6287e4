"""Loads a transformers checkpoint into a scheduler."""

import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import transformers

from langchain_localllm._common import progress
from langchain_localllm._hub.content import content_digest
from langchain_localllm._hub.errors import explain_hub_errors
from langchain_localllm._hub.sources import checkpoint_name, identity, version_of
from langchain_localllm._runtime.loaded import LoadedModel, MemoryPlan, ModelInfo
from langchain_localllm._runtime.pool import POOL
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from langchain_localllm._runtime.scheduling.disk_cache import DiskCache
from langchain_localllm._runtime.scheduling.runner import MAX_STALL_SECONDS, Runner, SchedulerConfig
from langchain_localllm._runtime.scheduling.scheduler import Scheduler
from langchain_localllm._runtime.worker import THREAD_NAME

from .. import hardware
from ..spec import Loader, detach
from . import caches, generation_config, placement
from .checkpoints import GENERATION_CONFIG, Checkpoint, load_checkpoint
from .generate_runner import GenerateRunner
from .runner import TransformersRunner
from .spec import TransformersOptions
from .weights import Weights

_logger = logging.getLogger("langchain_localllm.transformers")

_ADVICE_AT_LIMIT = "choose a model with a longer context, since `n_ctx` is at this one's limit"
_CONTEXT_OPTIONS = (
    "n_ctx",
    "max_batch_size",
    "prefix_cache_bytes",
    "prefix_cache_dir",
    "prefix_cache_disk_bytes",
)
_DEFAULT_CONTEXT = 32768
_MAX_PREFIX_CACHE_BYTES = 2 << 30


_Opener = Callable[[], tuple[Any, ...]]

_HUB_KWARGS = ("cache_dir", "local_files_only", "subfolder")


def loader(options: TransformersOptions) -> Loader[LoadedModel]:
    key, opener = _preloaded_model(options) if options._is_preloaded else _checkpoint(options)
    context = [getattr(options, name) for name in _CONTEXT_OPTIONS]
    own, _ = detach(options, TransformersOptions)
    return Loader((key, *context), partial(_load, key, opener, own._disk_cache(), own))


def _preloaded_model(options: TransformersOptions) -> tuple[Hashable, _Opener]:
    for name in ("dtype", "device_map", "revision", "model_kwargs"):
        if getattr(options, name) not in (None, {}):
            raise ValueError(f"The model is already loaded, so `{name}` cannot apply to it.")
    model = options.pipeline.model
    tokenizer = options.pipeline.tokenizer if options.tokenizer is None else options.tokenizer
    if tokenizer is None:
        raise ValueError("A loaded model needs its `tokenizer` too.")
    processor = getattr(options.pipeline, "processor", None)
    opened = model, tokenizer, processor and (lambda: processor)
    return (identity(model), identity(tokenizer)), lambda: opened


def _checkpoint(options: TransformersOptions) -> tuple[Hashable, _Opener]:
    location = options._source.location
    model_kwargs = dict(sorted(options.model_kwargs.items()))
    hub_kwargs = {key: model_kwargs.pop(key) for key in _HUB_KWARGS if key in model_kwargs}
    hub_kwargs |= {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    loading = options.dtype, options.device_map, hub_kwargs, model_kwargs
    tokenizer = None if options.tokenizer is None else identity(options.tokenizer)
    key = version_of(location), repr(loading), tokenizer
    hub_kwargs["token"] = options._secret_token
    checkpoint = Checkpoint(
        checkpoint_name(location, "transformers", GENERATION_CONFIG), *loading, options.tokenizer
    )
    return key, partial(load_checkpoint, checkpoint)


def _load(
    key: Hashable,
    opener: _Opener,
    open_disk: Callable[[str], DiskCache | None],
    options: TransformersOptions,
) -> LoadedModel:
    name, weights = str(options.model), POOL.resources.get(key)
    if weights is None:
        with quiet(options.progress), explain_hub_errors(name):
            weights = POOL.resources[key] = Weights(*opener())
    trained = max(0, getattr(weights.text_config, "max_position_embeddings", None) or 0)
    if trained and options.n_ctx and options.n_ctx > trained:
        raise ValueError(
            f"n_ctx={options.n_ctx} is more than the {trained} positions that {name} has. "
            "Lower it, or leave it unset."
        )
    if not options._is_preloaded:  # A pipeline's settings have become options.
        config = weights.model.generation_config
        generation_config.warn_of_refused(config, name, runs_generate=not weights.can_step)
    if options.prefix_cache_dir and not (
        weights.can_step and caches.can_stack(weights.new_cache())
    ):
        raise ValueError(f"The cache of {name} cannot be saved. Leave `prefix_cache_dir` unset.")
    runner = _runner(options, weights)
    n_ctx = options.n_ctx or trained or _DEFAULT_CONTEXT
    info = ModelInfo(
        vocabulary=weights.vocabulary,
        grammars=GrammarCompiler(weights.vocabulary),
        context_length=n_ctx,
        context_advice="raise `n_ctx`" if n_ctx != trained else _ADVICE_AT_LIMIT,
        max_running=runner.config.max_running,
        chat_templates=weights.tokenizer.chat_template
        or getattr(weights.vision, "chat_template", None),
        sampling_defaults=generation_config.sampling_defaults(weights.model.generation_config),
        memory=_memory_plan(weights.model, is_preloaded=options._is_preloaded),
        vision=weights.vision,
        vision_advice=weights.vision_advice,
    )
    files = [content_digest(folder) for folder in weights.folders if options.prefix_cache_dir]
    cache_inputs = files, weights.model.dtype, sorted(options.model_kwargs.items())
    disk = open_disk(repr([cache_inputs, transformers.__version__]))
    engine = Scheduler(runner, weights.vocabulary, disk=disk)
    return LoadedModel(engine, info)


def _memory_plan(model: Any, *, is_preloaded: bool) -> MemoryPlan:
    devices = placement.devices_of(model)
    if is_preloaded:  # Unloading it would free nothing.
        return MemoryPlan(details="you have loaded the weights", devices=devices)
    details = f"weights in {model.dtype} on {' and '.join(devices)}; the KV cache grows with use"
    size = model.get_memory_footprint()
    on_gpu = sum(p.nbytes for p in model.parameters() if p.device.type not in ("cpu", "meta"))
    return MemoryPlan(max(0, size - on_gpu), on_gpu, details, devices)


def _runner(options: TransformersOptions, weights: Weights) -> Runner:
    if not weights.can_step:
        running = options.max_batch_size or 4
        return GenerateRunner(weights, running if weights.traits.interleaves else 1)
    free = placement.free_memory({parameter.device for parameter in weights.model.parameters()})
    running, budget = options.max_batch_size or 32, options.prefix_cache_bytes
    on_gpu, rewinds = weights.device.type != "cpu", caches.always_rewinds(weights.new_cache())
    can_drop_drafts = caches.is_only_attention(weights.new_cache())
    config = SchedulerConfig(
        max_running=running,
        slots=running + 32,
        prefill_tokens=2048 if on_gpu else 160,
        mixed_prefill_tokens=512 if on_gpu else 128,
        prefix_cache_bytes=min(free // 8, _MAX_PREFIX_CACHE_BYTES) if budget is None else budget,
        max_stall=MAX_STALL_SECONDS,
        max_speculating=int(can_drop_drafts),
        draft_cost=hardware.draft_cost(on_gpu=on_gpu, is_quantized=False),
        max_rollback=sys.maxsize if can_drop_drafts and not rewinds else 0,
        draft_barrier=weights.traits.rope_switch,
        needs_snapshots=not rewinds,
        mixes_lengths=False,
    )
    if not weights.resumes_in_chunks:
        config = replace(
            config, prefill_tokens=sys.maxsize, mixed_prefill_tokens=sys.maxsize, max_stall=0
        )
    # Restacking holds the old and the new copy of a cache for a moment.
    return TransformersRunner(weights, config, running_bytes=free // 3)


def _divert_our_records(record: logging.LogRecord) -> bool:
    """A log filter that sends what transformers logs on our threads to our debug log."""
    # The program may have given one handler to transformers' logger and to ours.
    if threading.current_thread().name != THREAD_NAME or not record.name.startswith("transformers"):
        return True
    _logger.debug("%s", record.getMessage())
    return False


@contextmanager
def quiet(shown: bool | None) -> Iterator[None]:
    """Divert transformers' log, and hide this thread's progress bars unless they are wanted."""
    loader = threading.current_thread()

    def hide_our_bars(factory: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if threading.current_thread() is loader and not progress.is_shown(shown):
            return factory(*args, **{**kwargs, "disable": True})
        return previous(factory, args, kwargs) if previous else factory(*args, **kwargs)

    for handler in transformers.logging.get_logger().handlers:
        handler.addFilter(_divert_our_records)
    previous = transformers.logging.set_tqdm_hook(hide_our_bars)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)
