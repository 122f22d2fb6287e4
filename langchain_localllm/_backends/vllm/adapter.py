"""Drives an `LLMEngine` step by step, so that concurrent calls land in its own batch."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from langchain_core.exceptions import ModelError, ModelInvalidRequestError

from langchain_localllm._backends.adapters import check_width
from langchain_localllm._backends.vllm import parameters
from langchain_localllm._backends.vllm.grammars import ending_in
from langchain_localllm._runtime.constraint import Grammar
from langchain_localllm._runtime.request import Choice, Delta, Event, Lora, Request, nan_error
from langchain_localllm._runtime.transcript import Transcript
from langchain_localllm._runtime.vocabulary import Vocabulary


@dataclass(eq=False)
class _Job:
    reply: Transcript
    params: Any
    id: str = ""
    """The engine's request, while there is one."""
    core_id: str = ""
    """The name that the engine gives it inside."""


class Adapter:
    def __init__(
        self, package: str, engine: Any, vocabulary: Vocabulary, eos: int, close: Callable[[], None]
    ) -> None:
        self._package = package
        self._types = import_module(f"{package}.sampling_params")
        self._on_cpu = import_module(f"{package}.platforms").current_platform.is_cpu()
        self._engine = engine
        self._vocabulary = vocabulary
        self._eos = eos
        self._close = close
        self._ids = map(str, itertools.count())
        self._jobs: dict[Request, _Job] = {}
        self._waiting: deque[_Job] = deque()
        self._running: dict[str, _Job] = {}
        self._loras: dict[Lora | None, Any] = {None: None}
        self._with_nans = _watch_for_nans(engine.engine_core)

    def add(self, request: Request) -> None:
        if request.lora and request.lora not in self._loras:
            self._load_lora(request.lora)
        reply = Transcript(request, self._vocabulary)
        self._jobs[request] = job = _Job(reply, self._params(reply, request.grammar))
        self._waiting.append(job)

    def abort(self, request: Request) -> None:
        job = self._jobs.pop(request)
        if job.id:
            self._withdraw(job)
        else:
            self._waiting.remove(job)

    def step(self) -> list[Event]:
        events = self._admit()
        for output in self._engine.step() if self._running else ():
            if job := self._running.get(output.request_id):
                events += self._guarded(job, self._read, output)
        return events

    def close(self) -> None:
        del self._engine.engine_core.get_output, self._engine
        self._close()

    def _load_lora(self, lora: Lora) -> None:
        """Now, since a failure in mid-step would end every request."""
        number = int(next(self._ids)) + 1
        kind = import_module(f"{self._package}.lora.request").LoRARequest
        request = kind(lora.version, number, lora.path)
        try:
            check_width(lora, self._engine.model_config.get_hidden_size())
            self._engine.add_lora(request)
        except Exception as error:
            raise ModelInvalidRequestError(
                f"{lora.path} cannot be used as a LoRA of this model ({error}). Give a PEFT "
                "adapter that was trained on it, with a rank within `max_lora_rank`."
            ) from error
        self._loras[lora] = request

    def _admit(self) -> list[Event]:
        events: list[Event] = []
        while self._waiting:
            running = next(iter(self._running.values()), self._waiting[0])
            if self._batch_kind(running) != self._batch_kind(self._waiting[0]):
                break
            events += self._guarded(self._waiting.popleft(), self._submit)
        return events

    def _batch_kind(self, job: _Job) -> tuple[bool, bool]:
        """Requests of different kinds would spoil each other in one batch.

        Mirostat switches off Aphrodite's other samplers for all. On a CPU, both engines give a
        request that has no LoRA its neighbour's.
        """
        request = job.reply.request
        return parameters.uses_mirostat(request.sampling), self._on_cpu and bool(request.lora)

    def _guarded(self, job: _Job, action: Callable[..., list[Delta]], *args: Any) -> list[Event]:
        try:
            deltas = action(job, *args)
        except Exception as error:
            deltas = [Delta(error=error)]
        if deltas and deltas[-1].is_final:
            del self._jobs[job.reply.request]
            self._withdraw(job)
        return [(job.reply.request, delta) for delta in deltas]

    def _params(self, reply: Transcript, grammar: Grammar | None) -> Any:
        request = reply.request
        fields = parameters.shared_parameters(request, len(reply.tokens))
        if self._package == "aphrodite":
            fields |= parameters.aphrodite_parameters(request.sampling)
        if grammar:
            source = ending_in(grammar.source, request.stopping.tokens - {self._eos})
            fields["structured_outputs"] = self._types.StructuredOutputsParams(grammar=source)
        try:
            kind = self._types.RequestOutputKind.DELTA
            return self._types.SamplingParams(**fields, output_kind=kind)
        except Exception as error:
            raise self._refusal(error) from None

    def _submit(self, job: _Job) -> list[Delta]:
        tokens = [*job.reply.request.prompt, *job.reply.tokens]
        name = next(self._ids)
        try:
            prompt = {"type": "token", "prompt_token_ids": tokens}
            lora = self._loras[job.reply.request.lora]
            job.core_id = self._engine.add_request(name, prompt, job.params, lora_request=lora)
        except Exception as error:
            raise self._refusal(error) from error
        job.id, self._running[name] = name, job
        return []

    def _withdraw(self, job: _Job) -> None:
        if self._running.pop(job.id, None):
            self._engine.abort_request([job.id])
        job.id = ""

    def _read(self, job: _Job, output: Any) -> list[Delta]:
        if job.core_id in self._with_nans:
            raise nan_error()
        reply, [completion] = job.reply, output.outputs
        sampling = reply.request.sampling
        if not reply.tokens:
            reply.cached_tokens = output.num_cached_tokens or 0
        if output.prompt_logprobs and sampling.prompt_logprobs is not None:
            found = zip(reply.request.prompt[1:], list(output.prompt_logprobs)[1:], strict=True)
            reply.prompt_choices = tuple(_choice(*pair, sampling.prompt_logprobs) for pair in found)
        deltas = []
        for index, token in enumerate(completion.token_ids):
            scores = None if sampling.logprobs is None else completion.logprobs[index]
            deltas.append(reply.append(_choice(token, scores, sampling.logprobs or 0)))
            if deltas[-1].is_final:
                return deltas
            if closing := reply.overdue_closing():
                return deltas + self._close_reasoning(job, closing)
        if output.finished:
            raise ModelError(
                f"The engine ended this request early ({completion.finish_reason}), most often "
                f"for a grammar that it cannot follow. The `{self._package}` logger says more."
            )
        return deltas

    def _close_reasoning(self, job: _Job, closing: tuple[int, ...]) -> list[Delta]:
        """The engine cannot be made to write given tokens, so it starts anew after them."""
        reply, budget = job.reply, job.reply.request.reasoning_budget
        self._withdraw(job)
        deltas = []
        for token in closing:
            deltas.append(reply.append(Choice(token, 0.0)))
            if deltas[-1].is_final:
                return deltas
        job.params = self._params(reply, budget.answer_grammar if budget else None)
        return deltas + self._submit(job)

    def _refusal(self, error: Exception) -> ModelInvalidRequestError:
        return ModelInvalidRequestError(f"{self._package} refuses this request: {error}")


def _watch_for_nans(core: Any) -> set[str]:
    """The requests of the latest step that had NaN logits. `LLMEngine` does not pass this on."""
    get_output, found = core.get_output, set[str]()

    def watched() -> Any:
        step = get_output()
        found.clear()
        found.update(output.request_id for output in step.outputs if output.num_nans_in_logits)
        return step

    core.get_output = watched
    return found


def _choice(token: int, scores: Mapping[int, Any] | None, alternatives: int) -> Choice:
    if scores is None:
        return Choice(token)
    best = sorted(scores.items(), key=lambda item: -item[1].logprob)[:alternatives]
    return Choice(token, scores[token].logprob, tuple((t, score.logprob) for t, score in best))
