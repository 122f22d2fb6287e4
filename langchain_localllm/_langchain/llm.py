"""The base class of text completion models, on any engine."""

from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Self

from langchain_core.language_models import BaseLLM
from langchain_core.outputs import GenerationChunk, LLMResult
from pydantic import BaseModel, PrivateAttr

from langchain_localllm._session.completion import TokenPrompt
from langchain_localllm._session.language_models import TextSession, TextSettings

from .fields import fields_only
from .language_model import LocalLanguageModel, Stop

_RUN_ARGUMENTS = ("callbacks", "tags", "metadata", "run_name", "run_id")


@fields_only
class _TextFields(TextSettings): ...


class LocalLLM(LocalLanguageModel, _TextFields, BaseLLM):
    """Text completion on any engine.

    The prompt is raw: "<|endoftext|>" in it, for example, becomes that control token.

    Invoke:
        ```python
        llm.invoke("The three primary colours are", stop=["\\n"])
        llm.batch(["The capital of Peru is", "The capital of Chad is"])
        ```

    Stream:
        ```python
        for text in llm.stream("Once upon a time"):
            print(text, end="")
        ```

    Constrain:
        ```python
        llm.invoke("Is ice cold? ", choices=["yes", "no"])
        ```

    Main options of every engine:
        max_tokens, temperature, top_p, top_k, seed, stop: Sampling. A call can set them too.
        n_ctx: The tokens that one request may use, prompt and reply together.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """

    _session_class = TextSession
    _call_options: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def _llm_type(self) -> str:
        return self.provider

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {**super()._identifying_params, **self._call_options}

    def generate(
        self, prompts: list[str], stop: Stop = None, *args: Any, **kwargs: Any
    ) -> LLMResult:
        view = self._with_cache_key(prompts, stop, kwargs)
        return BaseLLM.generate(view, prompts, stop, *args, **kwargs)

    async def agenerate(
        self, prompts: list[str], stop: Stop = None, *args: Any, **kwargs: Any
    ) -> LLMResult:
        view = self._with_cache_key(prompts, stop, kwargs)
        return await BaseLLM.agenerate(view, prompts, stop, *args, **kwargs)

    def _with_cache_key(self, prompts: list[str], stop: Stop, kwargs: Mapping[str, Any]) -> Self:
        """Return a view whose cache key has the call's options, which BaseLLM's leaves out."""
        view = BaseModel.__copy__(self)
        object.__setattr__(view, "_session", self._session)
        view._call_options = self._call_key(
            {n: v for n, v in kwargs.items() if n not in _RUN_ARGUMENTS}
        )
        if self.stop and stop is None:  # BaseLLM overwrites `stop` in the key.
            view._call_options["default_stop"] = self.stop
        if ids := [prompt.ids for prompt in prompts if isinstance(prompt, TokenPrompt)]:
            view._call_options["prompt_ids"] = ids
        return view

    # BaseLLM gives `_generate` only the first prompt's run manager. These pass all of them on.

    def _generate_helper(
        self, prompts: list[str], stop: Stop, run_managers: Any, **kwargs: Any
    ) -> LLMResult:
        kwargs["_managers"] = run_managers
        return super()._generate_helper(prompts, stop, run_managers, **kwargs)

    async def _agenerate_helper(
        self, prompts: list[str], stop: Stop, run_managers: Any, **kwargs: Any
    ) -> LLMResult:
        kwargs["_managers"] = run_managers
        return await super()._agenerate_helper(prompts, stop, run_managers, **kwargs)

    def _generate(
        self, prompts: list[str], stop: Stop = None, run_manager: Any = None, **kwargs: Any
    ) -> Any:
        managers = kwargs.pop("_managers", [run_manager])
        return self._session.generate(prompts, {**kwargs, "stop": stop}, managers)

    async def _agenerate(
        self, prompts: list[str], stop: Stop = None, run_manager: Any = None, **kwargs: Any
    ) -> Any:
        managers = kwargs.pop("_managers", [run_manager])
        return await self._session.agenerate(prompts, {**kwargs, "stop": stop}, managers)

    def _stream(
        self, prompt: str, stop: Stop = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[GenerationChunk]:
        return self._session.stream(prompt, {**kwargs, "stop": stop}, run_manager)

    def _astream(
        self, prompt: str, stop: Stop = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[GenerationChunk]:
        return self._session.astream(prompt, {**kwargs, "stop": stop}, run_manager)
