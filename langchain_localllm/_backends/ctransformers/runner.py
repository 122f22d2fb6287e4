"""ctransformers as a Runner with a single slot, which it rewinds by writing over it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain_localllm._backends.ctransformers.native import Model
from langchain_localllm._backends.ctransformers.vocabulary import GgmlVocabulary
from langchain_localllm._runtime.constraint import GrammarCompiler
from langchain_localllm._runtime.loaded import LoadedModel, ModelFacts
from langchain_localllm._runtime.request import Lora, Request
from langchain_localllm._runtime.runner import Feed, Limits, Rows, Runner
from langchain_localllm._runtime.sampler import NumpySampler, Sampler
from langchain_localllm._runtime.scheduler import Scheduler

# For files that do not state their length. The engine's own default for Llama is 512.
_DEFAULT_CONTEXT = 2048
_STEP_TOKENS = 64


@dataclass(frozen=True)
class Settings:
    path: Path
    model_type: str
    lib: str | None
    n_ctx: int | None
    gpu_layers: int
    mmap: bool
    mlock: bool
    batch_size: int
    threads: int
    keeps_prefix: bool
    sampling_defaults: Mapping[str, Any]


class CTransformersRunner(Runner):
    def __init__(self, model: Model, settings: Settings) -> None:
        step = max(_STEP_TOKENS, settings.batch_size)
        self.limits = Limits(1, 1, step, step, idle_bytes=int(settings.keeps_prefix))
        self.vocabulary = GgmlVocabulary(model)
        self._model = model
        self._settings = settings

    def forward(self, feeds: Sequence[Feed]) -> list[Rows]:
        [feed], settings = feeds, self._settings
        row = self._model.evaluate(
            feed.tokens, feed.position, settings.batch_size, settings.threads
        )
        return [[row] * feed.rows]

    def can_resume(self, slot: int, length: int) -> bool:
        return True

    def fork(self, source: int, target: int, length: int) -> None:
        raise NotImplementedError("There is only one slot.")

    def rewind(self, slot: int, length: int) -> None:
        """The next feed writes over the rest."""

    def load_lora(self, lora: Lora) -> None:
        raise NotImplementedError("ctransformers has no LoRA.")

    def release(self, slot: int) -> None:
        """The next feed writes over it."""

    def size_of(self, slot: int) -> int:
        return 1  # Its memory is taken whether it is used or not, so it is either kept or not.

    def sampler(self, request: Request) -> Sampler:
        # The engine's own reseeds for every token, and from the clock's seconds when unseeded.
        return NumpySampler(request)

    def close(self) -> None:
        del self._model


def open_model(settings: Settings) -> Model:
    config = {
        "context_length": settings.n_ctx or _DEFAULT_CONTEXT,
        "gpu_layers": settings.gpu_layers,
        "mmap": settings.mmap,
        "mlock": settings.mlock,
    }
    model = Model(settings.path, settings.model_type, settings.lib, config)
    if settings.n_ctx and settings.n_ctx > model.context_length:
        raise ValueError(
            f"A context of {settings.n_ctx} is more than the {model.context_length} positions "
            f"that {settings.path.name} has. Lower `n_ctx` (`context_length`), or leave it unset."
        )
    return model


def load(settings: Settings) -> LoadedModel:
    model = open_model(settings)
    runner = CTransformersRunner(model, settings)
    facts = ModelFacts(
        vocabulary=runner.vocabulary,
        grammars=GrammarCompiler(runner.vocabulary),
        context_length=settings.n_ctx or model.context_length,
        context_advice="raise `n_ctx` (`context_length`), if the model has more positions",
        max_running=1,
        chat_templates={},
        sampling_defaults=settings.sampling_defaults,
    )
    return LoadedModel(Scheduler(runner, runner.vocabulary), facts)
