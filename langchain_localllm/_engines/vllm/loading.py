"""Starts and stops vLLM or Aphrodite."""

import dataclasses
import gc
import inspect
import logging
import os
import random
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._common import progress
from langchain_localllm._common.checks import refuse_unknown, set_once
from langchain_localllm._hub.lora import peft_lora, rank_of
from langchain_localllm._hub.sources import check_on_hub, checkpoint_name, version_of
from langchain_localllm._runtime.loaded import LoadedModel, MemoryPlan, ModelInfo, NoRoomError
from langchain_localllm._runtime.pool import POOL
from langchain_localllm._runtime.request import Lora

from ..spec import ContextOptions, Loader
from .spec import AphroditeOptions, ServingOptions

_logger = logging.getLogger("langchain_localllm.vllm")

_ENVIRONMENT = {
    # In this process, so that a script needs no `__main__` guard.
    "ENABLE_V1_MULTIPROCESSING": "0",
    "NO_USAGE_STATS": "1",
    "CONFIGURE_LOGGING": "0",
    "COMPUTE_NANS_IN_LOGITS": "1",
}
_DEFAULTS = {
    "max_model_len": -1,  # As long as fits in memory.
    "max_logprobs": 256,
    "tokenizer_mode": "hf",
    "structured_outputs_config": {"backend": "guidance"},
}
# Arguments that a named option sets, or that would break text, grammars or log-probabilities.
_MANAGED = {
    *("self", "kwargs", "model", "hf_token", "chat_template", "skip_tokenizer_init"),
    *("structured_outputs_config", "logprobs_mode"),
}
_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)
_EXIT_TIMEOUT_SECONDS = 30
# From 0.35 on, vLLM would take all of a GPU and leave nothing for an embedder.
_GPU_SHARE = 0.9
_SAMPLING_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclasses.dataclass
class _ProcessOwner:
    """The model that a package's global state belongs to."""

    name: str


@cache
def _import(package: str) -> Any:
    """Import an engine, after setting the variables that it reads. The user's own values win."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(f"{package.upper()}_{name}", value)
    if package == "aphrodite":
        # The newer runner's sampler never reads the options that only Aphrodite has.
        os.environ.setdefault("APHRODITE_USE_V2_MODEL_RUNNER", "0")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    logging.getLogger(package).addHandler(logging.NullHandler())
    return import_module(package)


def loader(options: Any) -> Loader[LoadedModel]:
    package = "aphrodite" if isinstance(options, AphroditeOptions) else "vllm"
    source = options._source
    lora = peft_lora(os.fspath(options.lora), source.token) if options.lora else None
    name, arguments = checkpoint_name(source.location, package), _arguments(package, options, lora)
    check_on_hub(source)
    key = repr([package, version_of(source.location), sorted(arguments.items())])
    return Loader(key, partial(load, package, name, arguments, source.token, options.progress))


def _arguments(package: str, options: ServingOptions, lora: Lora | None) -> dict[str, Any]:
    """Return the arguments for the engine's `LLM` class."""
    if options.prefix_cache_bytes:
        raise ValueError(
            f"{package} keeps finished requests in whatever its cache has free, so "
            "`prefix_cache_bytes` can only be 0. Size the cache with `gpu_memory_utilization`."
        )
    own = ServingOptions.model_fields.keys() - ContextOptions.model_fields.keys()
    arguments = {
        **{name: getattr(options, name) for name in own},
        "download_dir": options.download_dir and str(Path(options.download_dir).expanduser()),
        "revision": options.revision,
        "max_num_seqs": options.max_batch_size,
        "enable_prefix_caching": None if options.prefix_cache_bytes is None else False,
    }
    arguments = {name: value for name, value in arguments.items() if value is not None}
    for more in (getattr(options, f"{package}_kwargs"), options.model_kwargs):
        refuse_unknown(more, argument_names(package), f"{package}_kwargs")
        for name, value in more.items():
            set_once(arguments, name, value)
    if lora:
        set_once(arguments, "enable_lora", True)
        rank = rank_of(lora)
        arguments.setdefault("max_lora_rank", next((r for r in _LORA_RANKS if r >= rank), rank))
    if options.n_ctx and 0 < arguments.setdefault("max_model_len", options.n_ctx) < options.n_ctx:
        raise ValueError(f"n_ctx={options.n_ctx} is above `max_model_len`. Give only one.")
    return arguments


def argument_names(package: str) -> set[str]:
    module = _import(package)
    fields = {field.name for field in dataclasses.fields(module.EngineArgs)}
    return (fields | set(inspect.signature(module.LLM.__init__).parameters)) - _MANAGED


def load(
    package: str, name: str, arguments: Mapping[str, Any], token: str | None, shown: bool | None
) -> LoadedModel:
    module = _import(package)
    from ..transformers.vision import find_vision, load_processor
    from ..transformers.vocabulary import TokenizerVocabulary
    from .engine import VllmEngine
    from .grammars import EngineGrammars
    from .vision import EngineVision

    kind = import_module(f"{package}.platforms").current_platform.device_type
    device = "CPU" if kind == "cpu" else kind
    owner, core = _claim_process(package, name), None
    host_before, gpu_before = _memory_in_use()
    try:
        # The engine's fixed default seed would give every process the same unseeded replies.
        given = {
            **_DEFAULTS,
            "seed": secrets.randbits(31),
            "use_tqdm_on_load": progress.is_shown(shown),
            **arguments,
        }
        if not import_module(f"{package}.platforms").current_platform.is_cpu():
            given.setdefault("gpu_memory_utilization", _GPU_SHARE)
        # Aphrodite asks stdout for its file descriptor, which a notebook's may not have.
        stdout = sys.__stdout__ if package == "aphrodite" else sys.stdout
        with _keeping_random_state(), redirect_stdout(stdout):
            llm = module.LLM(model=name, hf_token=token, **given)
        engine, config, tokenizer = llm.llm_engine, llm.model_config, llm.get_tokenizer()
        core = engine.engine_core
        if config.runner_type != "generate" or config.is_encoder_decoder:
            raise ValueError("it is not a decoder-only model that generates text")
        generation = config.try_get_generation_config()
        ends = generation.get("eos_token_id")
        vocabulary = TokenizerVocabulary(
            tokenizer, config.get_vocab_size(), ends if isinstance(ends, list) else [ends]
        )
    except Exception as error:
        try:
            _shut_down(package, [core], owner)
        except Exception:  # A half-started engine may fail to stop, which must not hide the cause.
            _logger.debug("%s failed to clean up after a failed load", package, exc_info=True)
        raise ModelInvalidRequestError(
            f"{package} cannot load {name}: {error}{_parallel_advice(arguments)}"
        ) from error
    vision: Any = None
    advice = ""
    if package == "aphrodite":  # In our tests, SmolVLM's first image ends its engine.
        advice = "ChatAphrodite takes no images. For a vision model, use ChatVLLM."
    elif config.is_multimodal_model and config.multimodal_config.get_limit_per_prompt("image"):
        where = {"revision": config.revision, "trust_remote_code": config.trust_remote_code}
        processor = partial(load_processor, name, config.hf_config, {**where, "token": token})
        vision, advice = find_vision(lambda: EngineVision(processor(), config.hf_config, None))
    defaults = config.get_diff_sampling_param()
    greedy = {"temperature": 0.0} if generation.get("do_sample") is False else {}
    host, gpu = _memory_in_use()
    info = ModelInfo(
        vocabulary=vocabulary,
        grammars=EngineGrammars(vocabulary, tokenizer),
        context_length=config.max_model_len,
        context_advice="raise `n_ctx` or `max_model_len`, and if need be `gpu_memory_utilization`",
        max_running=getattr(engine, f"{package}_config").scheduler_config.max_num_seqs,
        chat_templates=tokenizer.chat_template or (vision and vision.chat_template),
        sampling_defaults={**{n: defaults[n] for n in _SAMPLING_NAMES if n in defaults}, **greedy},
        memory=MemoryPlan(max(0, host - host_before), max(0, gpu - gpu_before), devices=(device,)),
        vision=vision,
        vision_advice=advice,
    )
    close = partial(_shut_down, package, [core], owner)
    return LoadedModel(
        VllmEngine(package, engine, vocabulary, tokenizer.eos_token_id, close, vision), info
    )


def _memory_in_use() -> tuple[int, int]:
    """Return this process's host and GPU bytes. The engines do not report what they take."""
    return psutil.Process().memory_info().rss, import_module("torch").cuda.memory_reserved()


def _parallel_advice(arguments: Mapping[str, Any]) -> str:
    if all(arguments.get(f"{kind}_parallel_size", 1) == 1 for kind in ("tensor", "pipeline")):
        return ""
    return (
        " Its workers may import your script anew, so check that the script creates the model "
        "under `if __name__ == '__main__':`."
    )


def _claim_process(package: str, name: str) -> _ProcessOwner | None:
    """Refuse a second in-process model: stopping one engine resets the other's globals."""
    if getattr(import_module(f"{package}.envs"), f"{package.upper()}_ENABLE_V1_MULTIPROCESSING"):
        return None
    if package in POOL.resources:
        gc.unfreeze()  # The engine hides all older objects from the collector.
        gc.collect()
        POOL.wait_for_closing_models()
    if owner := POOL.resources.get(package):
        raise NoRoomError(
            f"{package} runs one model in a process, and {owner.name} is still open "
            "with other load options. Call close() on its objects first. Or set "
            f"{package.upper()}_ENABLE_V1_MULTIPROCESSING=1 before the first, which gives each "
            "model a process of its own and needs an `if __name__ == '__main__'` guard."
        )
    POOL.resources[package] = claim = _ProcessOwner(name)
    return claim


def _shut_down(package: str, cores: list[Any], owner: _ProcessOwner | None) -> None:
    """Stop the engine's core. It is popped from `cores`, so that nothing keeps the weights."""
    from ..transformers import placement

    try:
        if core := cores.pop():
            processes, layers = _processes_of(core), _layers_of(core)
            core.shutdown()
            _drop_weights(layers)
            for process in processes:  # The engine kills a slow one, and does not wait for it.
                process.join(_EXIT_TIMEOUT_SECONDS)
        del core
    finally:
        if owner:
            del POOL.resources[package]
            # This collects garbage and empties torch's cache, so it must come last.
            import_module(f"{package}.distributed.parallel_state").cleanup_dist_env_and_memory()
            placement.return_cached_memory()


def _layers_of(core: Any) -> list[Any]:
    """Return the model's modules, or none if they are in other processes."""
    executor = core.engine_core.model_executor if hasattr(core, "engine_core") else None
    worker = getattr(executor, "driver_worker", None)
    return list(worker.get_model().modules()) if worker else []


def _drop_weights(layers: list[Any]) -> None:
    """Empty the modules. A logged exception or the engine's tables may still refer to them."""
    while layers:
        layer = layers.pop()
        layer._parameters.clear()
        layer._buffers.clear()


def _processes_of(core: Any) -> list[Any]:
    manager = core.resources.engine_manager if hasattr(core, "resources") else None
    return list(getattr(manager, "processes", ()))


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Restore Python's and NumPy's generators, which the engine seeds but does not use."""
    import numpy as np

    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
