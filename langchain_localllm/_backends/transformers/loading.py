"""Loads a transformers checkpoint into a scheduler."""

from __future__ import annotations

import logging
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import transformers

from langchain_localllm._backends.sources import explain_hub_errors
from langchain_localllm._backends.transformers import caches, placement
from langchain_localllm._backends.transformers.generate_runner import GenerateRunner
from langchain_localllm._backends.transformers.runner import TransformersRunner
from langchain_localllm._backends.transformers.weights import Weights
from langchain_localllm._runtime import progress
from langchain_localllm._runtime.constraint import GrammarCompiler
from langchain_localllm._runtime.loaded import LoadedModel, ModelFacts
from langchain_localllm._runtime.runner import Limits, Runner
from langchain_localllm._runtime.scheduler import Scheduler
from langchain_localllm._runtime.worker import THREAD_NAME

_logger = logging.getLogger("langchain_localllm.transformers")
_weights: weakref.WeakValueDictionary[Hashable, Weights] = weakref.WeakValueDictionary()

_SAMPLING_NAMES = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
_UNSTATED_CONTEXT = 32768
_MOST_IDLE_BYTES = 2 << 30


@dataclass(frozen=True)
class Settings:
    open_weights: Callable[[], tuple[Any, Any]]
    """Gives the model and its tokenizer."""
    weights_key: Hashable
    n_ctx: int | None
    max_batch_size: int | None
    prefix_cache_bytes: int | None


def load(name: str, settings: Settings, shown: bool | None) -> LoadedModel:
    weights = _weights.get(settings.weights_key)
    if weights is None:
        with quiet(shown), explain_hub_errors(name):
            weights = _weights[settings.weights_key] = Weights(*settings.open_weights())
    trained = getattr(weights.text_config, "max_position_embeddings", None)
    if trained and settings.n_ctx and settings.n_ctx > trained:
        raise ValueError(
            f"n_ctx={settings.n_ctx} is more than the {trained} positions that {name} has. "
            "Lower it, or leave it unset."
        )
    runner = _runner(settings, weights)
    n_ctx = settings.n_ctx or trained or _UNSTATED_CONTEXT
    templates = weights.tokenizer.chat_template or {}
    facts = ModelFacts(
        vocabulary=weights.vocabulary,
        grammars=GrammarCompiler(weights.vocabulary),
        context_length=n_ctx,
        context_advice="raise `n_ctx`"
        if n_ctx != trained
        else "choose a model with a longer context, since `n_ctx` is at this one's limit",
        max_running=runner.limits.max_running,
        chat_templates={"default": templates} if isinstance(templates, str) else templates,
        sampling_defaults=_sampling_defaults(weights.model.generation_config),
    )
    return LoadedModel(Scheduler(runner, weights.vocabulary), facts)


def _runner(settings: Settings, weights: Weights) -> Runner:
    if not weights.can_step:
        return GenerateRunner(weights, settings.max_batch_size or 4)
    free = placement.free_memory({parameter.device for parameter in weights.model.parameters()})
    running, budget = settings.max_batch_size or 32, settings.prefix_cache_bytes
    on_gpu, rewinds = weights.device.type != "cpu", caches.always_rewinds(weights.new_cache())
    limits = Limits(
        max_running=running,
        slots=running + 32,
        step_tokens=2048 if on_gpu else 1024,
        shared_step_tokens=512 if on_gpu else 128,
        idle_bytes=min(free // 8, _MOST_IDLE_BYTES) if budget is None else budget,
        drafting=int(rewinds),
        needs_snapshots=not rewinds,
        mixes_lengths=False,
    )
    if not weights.resumes_in_chunks:
        limits = replace(limits, step_tokens=sys.maxsize, shared_step_tokens=sys.maxsize)
    # Restacking holds the old and the new copy of a cache for a moment.
    return TransformersRunner(weights, limits, running_bytes=free // 3)


def _sampling_defaults(config: Any) -> dict[str, Any]:
    found = {name: getattr(config, name, None) for name in _SAMPLING_NAMES}
    if config.do_sample is False:
        found["temperature"] = 0.0
    return {name: value for name, value in found.items() if value is not None}


def _divert_our_records(record: logging.LogRecord) -> bool:
    """Keep what transformers logs on our threads out of stderr, and leave the program's alone."""
    if threading.current_thread().name != THREAD_NAME:
        return True
    _logger.debug("%s", record.getMessage())
    return False


@contextmanager
def quiet(shown: bool | None) -> Iterator[None]:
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
