"""Loads a GGML file into a scheduler."""

import sys
from functools import partial

from langchain_localllm._hub.ggml import ModelFile, find_ggml
from langchain_localllm._hub.sources import magic_of, version_of
from langchain_localllm._runtime.loaded import LoadedModel, MemoryPlan, ModelInfo
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from langchain_localllm._runtime.scheduling.runner import SchedulerConfig
from langchain_localllm._runtime.scheduling.scheduler import Scheduler

from .. import hardware
from ..spec import Loader, detach
from .native import Model
from .runner import CTransformersRunner
from .spec import MODEL_TYPES, SAMPLING_NAMES, CTransformersOptions, GgmlOptions
from .vocabulary import GgmlVocabulary

# For files that do not state their length. The engine's own default for Llama is 512.
_DEFAULT_CONTEXT = 2048

_STEP_TOKENS = 64


def _type_of(file: ModelFile, given: str | None) -> str:
    if magic_of(file.path) == b"GGUF":
        return "gguf"
    if name := given or file.config.get("model_type"):
        return str(name)
    raise ValueError(
        f"A GGML file does not name its architecture. Set `model_type` for {file.path.name} "
        f"to one of: {', '.join(MODEL_TYPES)}."
    )


def open_model(file: ModelFile, options: GgmlOptions, n_ctx: int | None, batch_size: int) -> Model:
    config = options.model_dump(include={"gpu_layers", "mmap", "mlock"})
    config |= {"context_length": n_ctx or _DEFAULT_CONTEXT, "batch_size": batch_size}
    config["threads"] = options.threads or hardware.performance_cores()
    model = Model(file.path, _type_of(file, options.model_type), options.lib, config)
    if n_ctx and n_ctx > model.context_length:
        raise ValueError(
            f"A context of {n_ctx} is more than the {model.context_length} positions that "
            f"{file.path.name} has. Lower `n_ctx` (`context_length`), or leave it unset."
        )
    return model


def loader(options: CTransformersOptions) -> Loader[LoadedModel]:
    file = find_ggml(options._source, options.model_file)
    own, key = detach(options, CTransformersOptions)
    return Loader((key, version_of(file.path), repr(file.config)), partial(_load, file, own))


def _load(file: ModelFile, options: CTransformersOptions) -> LoadedModel:
    model = open_model(file, options, options.n_ctx, options.batch_size)
    step, vocabulary = max(_STEP_TOKENS, options.batch_size), GgmlVocabulary(model)
    config = SchedulerConfig(
        1, 1, step, step, 0 if options.prefix_cache_bytes == 0 else sys.maxsize
    )
    defaults = file.config.get("task_specific_params", {}).get("text-generation", {})
    info = ModelInfo(
        vocabulary=vocabulary,
        grammars=GrammarCompiler(vocabulary),
        context_length=options.n_ctx or model.context_length,
        context_advice="raise `n_ctx` (`context_length`), if the model has more positions",
        max_running=1,
        chat_templates={},
        sampling_defaults={n: defaults[n] for n in SAMPLING_NAMES if defaults.get(n, -1) >= 0},
        memory=MemoryPlan(file.path.stat().st_size, details="the KV cache comes on top"),
    )
    return LoadedModel(Scheduler(CTransformersRunner(model, config), vocabulary), info)
