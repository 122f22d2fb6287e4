"""Text completion on any engine."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseLLM
from langchain_core.outputs import Generation, GenerationChunk, LLMResult
from langchain_core.runnables import run_in_executor
from pydantic import BaseModel, PrivateAttr
from typing_extensions import Self

from langchain_localllm._models.base import LocalModel
from langchain_localllm._models.infill import infill_prompt
from langchain_localllm._models.options import TextOptions
from langchain_localllm._models.requests import build_request, constrained_answer
from langchain_localllm._models.runs import Run, Tally, refuse_streaming_many, token_usage
from langchain_localllm._runtime.request import Delta

_OF_RUNS = ("callbacks", "tags", "metadata", "run_name", "run_id")


class _Completion:
    def __init__(self, tally: Tally, llm: LocalLLM, prompt: str, before: str, after: str) -> None:
        self.tally = tally
        self._llm = llm
        self._prompt = prompt
        self._unsent, self._after = before, after
        self._texts: list[str] = []

    def read(self, delta: Delta) -> list[GenerationChunk]:
        self.tally.add(delta)
        texts = [text for text in (self._unsent, delta.text, delta.finish and self._after) if text]
        self._unsent = ""
        self._texts += texts
        chunks = [GenerationChunk(text=text) for text in texts]
        if delta.finish:
            self._llm._remember(self._prompt, self.tally)
            last = chunks.pop().text if chunks else ""
            chunks.append(GenerationChunk(text=last, generation_info=self._info()))
        return chunks

    def generation(self) -> Generation:
        return Generation(text="".join(self._texts), generation_info=self._info())

    def _info(self) -> dict[str, Any]:
        return {
            "finish_reason": self.tally.last.finish,
            "model_name": str(self._llm.model),
            "usage_metadata": self.tally.usage(),
            **self.tally.report(),
        }


class _TextRun(Run[GenerationChunk]):
    def __init__(self, llm: LocalLLM, prompts: Sequence[str], given: Mapping[str, Any]) -> None:
        holder, given = llm._serving(given)
        options = llm._options(TextOptions, given)
        lease, answer = holder._lease(), constrained_answer(options)
        vocabulary, grammar = lease.facts.vocabulary, answer.source if answer else None
        self.n = options.n or 1
        self._model_name = str(holder.model)
        self._completions: list[_Completion] = []
        lora, suffix = llm._lora(options), options.suffix or ""
        for prompt in prompts:
            infill = infill_prompt(vocabulary, prompt, suffix) if suffix else None
            ids = holder._prompt_ids(infill or prompt)
            around = prompt if options.echo else "", "" if infill else suffix
            self._completions += [
                _Completion(Tally(copy, vocabulary), holder, prompt, *around)
                for copy in build_request(ids, options, lease.facts, lora, grammar).copies(self.n)
            ]
        super().__init__(lease, self._completions, options)

    def listener(self, index: int, managers: Sequence[Any]) -> Any:
        """Callbacks hear the first generation of each prompt."""
        prompt, copy = divmod(index, self.n)
        return managers[prompt] if not copy and prompt < len(managers) else None

    def result(self) -> LLMResult:
        generations = [completion.generation() for completion in self._completions]
        usage = token_usage([completion.tally.usage() for completion in self._completions], self.n)
        return LLMResult(
            generations=[
                generations[at : at + self.n] for at in range(0, len(generations), self.n)
            ],
            llm_output={"token_usage": usage, "model_name": self._model_name},
        )


class LocalLLM(LocalModel, TextOptions, BaseLLM):
    """The prompt is raw: control tokens in it are read as such."""

    _call_options: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def _llm_type(self) -> str:
        return self.provider

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {**super()._identifying_params, **self._call_options}

    def _prompt_ids(self, prompt: str) -> list[int]:
        return self._lease().facts.vocabulary.encode_prompt(prompt)

    def _remember(self, prompt: str, tally: Tally) -> None:
        """For classes whose next prompt can go on from a finished reply."""

    def generate(
        self, prompts: list[str], stop: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> LLMResult:
        return BaseLLM.generate(self._keyed_by(stop, kwargs), prompts, stop, *args, **kwargs)

    async def agenerate(
        self, prompts: list[str], stop: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> LLMResult:
        return await BaseLLM.agenerate(self._keyed_by(stop, kwargs), prompts, stop, *args, **kwargs)

    def _keyed_by(self, stop: list[str] | None, kwargs: Mapping[str, Any]) -> Self:
        """BaseLLM's cache key leaves out a call's options, and overwrites the object's `stop`."""
        view = BaseModel.__copy__(self)  # Not our own __copy__: it shares this object's handle.
        view._call_options = self._call_key({n: v for n, v in kwargs.items() if n not in _OF_RUNS})
        if self.stop and stop is None:
            view._call_options["default_stop"] = self.stop
        return view

    # BaseLLM gives `_generate` only the first prompt's run manager. These pass all of them on.

    def _generate_helper(
        self,
        prompts: list[str],
        stop: list[str] | None,
        run_managers: list[CallbackManagerForLLMRun],
        **kwargs: Any,
    ) -> LLMResult:
        return super()._generate_helper(
            prompts, stop, run_managers, _managers=run_managers, **kwargs
        )

    async def _agenerate_helper(
        self,
        prompts: list[str],
        stop: list[str] | None,
        run_managers: list[AsyncCallbackManagerForLLMRun],
        **kwargs: Any,
    ) -> LLMResult:
        return await super()._agenerate_helper(
            prompts, stop, run_managers, _managers=run_managers, **kwargs
        )

    def _generate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        managers = kwargs.pop("_managers", [run_manager])
        run = _TextRun(self, prompts, {**kwargs, "stop": stop})
        with closing(run.chunks()) as chunks:
            for index, chunk in chunks:
                if chunk.text and (manager := run.listener(index, managers)):
                    manager.on_llm_new_token(chunk.text, chunk=chunk)
        return run.result()

    async def _agenerate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        managers = kwargs.pop("_managers", [run_manager])
        run = await run_in_executor(None, _TextRun, self, prompts, {**kwargs, "stop": stop})
        async with aclosing(run.achunks()) as chunks:
            async for index, chunk in chunks:
                if chunk.text and (manager := run.listener(index, managers)):
                    await manager.on_llm_new_token(chunk.text, chunk=chunk)
        return run.result()

    def _stream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[GenerationChunk]:
        run = _TextRun(self, [prompt], {**kwargs, "stop": stop})
        refuse_streaming_many(run.n)
        with closing(run.chunks()) as chunks:
            for _, chunk in chunks:
                if chunk.text and run_manager:
                    run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                yield chunk

    async def _astream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[GenerationChunk]:
        run = await run_in_executor(None, _TextRun, self, [prompt], {**kwargs, "stop": stop})
        refuse_streaming_many(run.n)
        async with aclosing(run.achunks()) as chunks:
            async for _, chunk in chunks:
                if chunk.text and run_manager:
                    await run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                yield chunk
