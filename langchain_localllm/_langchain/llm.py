"""Text completion on any engine."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseLLM
from langchain_core.outputs import GenerationChunk, LLMResult
from langchain_core.runnables import run_in_executor
from pydantic import BaseModel, PrivateAttr

from langchain_localllm._session.completion import TextRun, TokenPrompt
from langchain_localllm._session.options import TextOptions

from .language_model import LocalLanguageModel

_OF_RUNS = ("callbacks", "tags", "metadata", "run_name", "run_id")


class LocalLLM(LocalLanguageModel, TextOptions, BaseLLM):
    """The prompt is raw: control tokens in it are read as such."""

    _call_options: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def _llm_type(self) -> str:
        return self.provider

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {**super()._identifying_params, **self._call_options}

    def _history(self) -> list[int] | None:
        """For classes whose next prompt can go on from a finished reply."""
        return None

    def _start(self, prompts: Sequence[str], given: Mapping[str, Any]) -> TextRun:
        llm, given = self._serving(given)
        options = self._options(TextOptions, given)
        return TextRun(
            llm._lease(), prompts, options, self._lora(options), str(llm.model), llm._history()
        )

    def generate(
        self, prompts: list[str], stop: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> LLMResult:
        return BaseLLM.generate(
            self._keyed_by(prompts, stop, kwargs), prompts, stop, *args, **kwargs
        )

    async def agenerate(
        self, prompts: list[str], stop: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> LLMResult:
        return await BaseLLM.agenerate(
            self._keyed_by(prompts, stop, kwargs), prompts, stop, *args, **kwargs
        )

    def _keyed_by(
        self, prompts: list[str], stop: list[str] | None, kwargs: Mapping[str, Any]
    ) -> Self:
        """BaseLLM's cache key leaves out a call's options, and overwrites the object's `stop`."""
        view = BaseModel.__copy__(self)  # Not our own __copy__: it shares this object's handle.
        view._call_options = self._call_key({n: v for n, v in kwargs.items() if n not in _OF_RUNS})
        if self.stop and stop is None:
            view._call_options["default_stop"] = self.stop
        if ids := [prompt.ids for prompt in prompts if isinstance(prompt, TokenPrompt)]:
            view._call_options["prompt_ids"] = ids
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
        run = self._start(prompts, {**kwargs, "stop": stop})
        for _ in run.chunks(managers):
            pass
        return run.result()

    async def _agenerate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        managers = kwargs.pop("_managers", [run_manager])
        run = await run_in_executor(None, self._start, prompts, {**kwargs, "stop": stop})
        async for _ in run.achunks(managers):
            pass
        return run.result()

    def _stream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[GenerationChunk]:
        run = self._start([prompt], {**kwargs, "stop": stop})
        run.refuse_many()
        yield from run.chunks([run_manager])

    async def _astream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[GenerationChunk]:
        run = await run_in_executor(None, self._start, [prompt], {**kwargs, "stop": stop})
        run.refuse_many()
        async with aclosing(run.achunks([run_manager])) as chunks:
            async for chunk in chunks:
                yield chunk
