"""Drives an `LLMEngine` step by step, so that concurrent calls land in its own batch."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from langchain_core.exceptions import ModelError, ModelInvalidRequestError

from langchain_localllm._hub.lora import check_width
from langchain_localllm._runtime.output.processor import OutputProcessor
from langchain_localllm._runtime.request import (
    Delta,
    Engine,
    Event,
    Lora,
    Request,
    SampledToken,
    nan_error,
)
from langchain_localllm._runtime.sampling.grammar import Grammar
from langchain_localllm._runtime.vocabulary import Vocabulary

from . import parameters
from .grammars import with_stop_tokens
from .vision import EngineVision


@dataclass(eq=False)
class _Sequence:
    reply: OutputProcessor
    params: Any
    id: str = ""
    """The id of the request in the engine, or "" while it is not submitted."""
    core_id: str = ""
    """The id under which the engine's core reports the request."""


class VllmEngine(Engine):
    def __init__(
        self,
        package: str,
        engine: Any,
        vocabulary: Vocabulary,
        eos: int,
        close: Callable[[], None],
        vision: EngineVision | None,
    ) -> None:
        self._package = package
        self._types = import_module(f"{package}.sampling_params")
        self._on_cpu = import_module(f"{package}.platforms").current_platform.is_cpu()
        self._engine = engine
        self._vocabulary = vocabulary
        self._eos = eos
        self._close = close
        self._vision = vision
        self._ids = map(str, itertools.count())
        self._sequences: dict[Request, _Sequence] = {}
        self._waiting: deque[_Sequence] = deque()
        self._running: dict[str, _Sequence] = {}
        self._loras: dict[Lora | None, Any] = {None: None}
        self._nan_requests = _watch_for_nans(engine.engine_core)

    def add(self, request: Request) -> None:
        package = self._package
        config = getattr(self._engine, f"{package}_config")
        if request.speculate is False and config.speculative_config:
            raise ModelInvalidRequestError(
                f"With `speculative_config`, {package} drafts for every request. Take out "
                "either that or speculate=False."
            )
        if request.lora and not config.lora_config:
            raise ModelInvalidRequestError(
                f"{package} must be loaded for LoRAs. Give `lora` to the constructor, or "
                f'{package}_kwargs={{"enable_lora": True}}.'
            )
        if request.lora and request.lora not in self._loras:
            self._load_lora(request.lora)
        reply = OutputProcessor(request, self._vocabulary)
        self._sequences[request] = sequence = _Sequence(reply, self._params(reply, request.grammar))
        self._waiting.append(sequence)

    def abort(self, request: Request) -> None:
        sequence = self._sequences.pop(request)
        if sequence.id:
            self._abort_in_engine(sequence)
        else:
            self._waiting.remove(sequence)

    def step(self) -> list[Event]:
        events = self._admit()
        for output in self._engine.step() if self._running else ():
            if sequence := self._running.get(output.request_id):
                events += self._isolate_errors(sequence, self._process_output, output)
        return events

    def close(self) -> None:
        del self._engine.engine_core.get_output, self._engine
        self._close()

    def _load_lora(self, lora: Lora) -> None:
        """Load an adapter before its first step, where a failure would end every request."""
        number = int(next(self._ids)) + 1
        kind = import_module(f"{self._package}.lora.request").LoRARequest
        request = kind(f"{lora.path}@{lora.version}", number, lora.path)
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
            if self._batch_key(running) != self._batch_key(self._waiting[0]):
                break
            events += self._isolate_errors(self._waiting.popleft(), self._submit)
        return events

    def _batch_key(self, sequence: _Sequence) -> tuple[bool, bool]:
        """Return a key that is equal for requests that can safely share a batch.

        Mirostat switches off Aphrodite's other samplers for all. On a CPU, both engines give a
        request that has no LoRA its neighbour's.
        """
        request = sequence.reply.request
        return parameters.uses_mirostat(request.sampling), self._on_cpu and bool(request.lora)

    def _isolate_errors(
        self, sequence: _Sequence, action: Callable[..., list[Delta]], *args: Any
    ) -> list[Event]:
        try:
            deltas = action(sequence, *args)
        except Exception as error:
            deltas = [Delta(error=error)]
        if deltas and deltas[-1].is_final:
            del self._sequences[sequence.reply.request]
            self._abort_in_engine(sequence)
        return [(sequence.reply.request, delta) for delta in deltas]

    def _params(self, reply: OutputProcessor, grammar: Grammar | None) -> Any:
        request = reply.request
        fields = parameters.shared_parameters(request, len(reply.tokens))
        if self._package == "aphrodite":
            fields |= parameters.aphrodite_parameters(request.sampling)
        if grammar:
            source = with_stop_tokens(grammar.source, request.stopping.tokens - {self._eos})
            fields["structured_outputs"] = self._types.StructuredOutputsParams(grammar=source)
        try:
            kind = self._types.RequestOutputKind.DELTA
            return self._types.SamplingParams(**fields, output_kind=kind)
        except Exception as error:
            raise self._refusal(error) from None

    def _submit(self, sequence: _Sequence) -> list[Delta]:
        original, written = sequence.reply.request.prompt, sequence.reply.tokens
        name = next(self._ids)
        try:
            prompt = {"type": "token", "prompt_token_ids": original.tokens + written}
            if original.media and self._vision:
                given = self._vision.engine_prompt(original, written, self._vocabulary)
                [prompt] = self._engine.renderer.render_cmpl([given])
            if salt := sequence.reply.request.cache_salt:
                prompt["cache_salt"] = salt
            lora = self._loras[sequence.reply.request.lora]
            sequence.core_id = self._engine.add_request(
                name, prompt, sequence.params, lora_request=lora
            )
        except Exception as error:
            raise self._refusal(error) from error
        sequence.id, self._running[name] = name, sequence
        return []

    def _abort_in_engine(self, sequence: _Sequence) -> None:
        if self._running.pop(sequence.id, None):
            self._engine.abort_request([sequence.id])
        sequence.id = ""

    def _process_output(self, sequence: _Sequence, output: Any) -> list[Delta]:
        if sequence.core_id in self._nan_requests:
            raise nan_error()
        reply, [completion] = sequence.reply, output.outputs
        sampling = reply.request.sampling
        if not reply.tokens:
            reply.cached_tokens = output.num_cached_tokens or 0
        if output.prompt_logprobs and sampling.prompt_logprobs is not None:
            tokens, count = reply.request.prompt.tokens, sampling.prompt_logprobs
            pairs = zip(tokens[1:], list(output.prompt_logprobs)[1:], strict=True)
            reply.prompt_choices = tuple(_sampled_token(*pair, count) for pair in pairs)
        deltas = []
        for index, token in enumerate(completion.token_ids):
            scores = completion.logprobs[index] if completion.logprobs else None
            count = reply.request.alternatives_at(len(reply.tokens)) or 0
            deltas.append(reply.append(_sampled_token(token, scores, count)))
            if deltas[-1].is_final:
                return deltas
            if closing := reply.overdue_closing():
                return deltas + self._close_reasoning(sequence, closing)
        if output.finished:
            raise ModelError(
                f"The engine ended this request early ({completion.finish_reason}), most often "
                f"for a grammar that it cannot follow. The `{self._package}` logger says more."
            )
        return deltas

    def _close_reasoning(self, sequence: _Sequence, closing: tuple[int, ...]) -> list[Delta]:
        """Append the tokens that end reasoning and resubmit, as the engine cannot force tokens."""
        reply, span = sequence.reply, sequence.reply.request.reasoning
        self._abort_in_engine(sequence)
        deltas = []
        for token in closing:
            deltas.append(reply.append(SampledToken(token, 0.0)))
            if deltas[-1].is_final:
                return deltas
        sequence.params = self._params(reply, span.answer_grammar if span else None)
        return deltas + self._submit(sequence)

    def _refusal(self, error: Exception) -> ModelInvalidRequestError:
        return ModelInvalidRequestError(f"{self._package} refuses this request: {error}")


def _watch_for_nans(core: Any) -> set[str]:
    """Return a live set of the last step's requests with NaN logits, which `LLMEngine` hides."""
    get_output, found = core.get_output, set[str]()

    def watched() -> Any:
        step = get_output()
        found.clear()
        found.update(output.request_id for output in step.outputs if output.num_nans_in_logits)
        return step

    core.get_output = watched
    return found


def _sampled_token(token: int, scores: Mapping[int, Any] | None, alternatives: int) -> SampledToken:
    if scores is None:
        return SampledToken(token)
    best = sorted(scores.items(), key=lambda item: -item[1].logprob)[:alternatives]
    return SampledToken(token, scores[token].logprob, tuple((t, s.logprob) for t, s in best))
