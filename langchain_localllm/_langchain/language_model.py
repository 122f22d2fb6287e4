"""What the text and chat classes share: checking options, counting tokens and batching."""

import os
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.language_models import BaseLanguageModel, LangSmithParams, LanguageModelInput
from langchain_core.runnables import RunnableConfig, get_config_list

from langchain_localllm._common import progress
from langchain_localllm._common.checks import read_text
from langchain_localllm._engines.spec import ContextOptions
from langchain_localllm._hub.sources import version_of
from langchain_localllm._runtime.output.repetition import RepetitionLimits
from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import Lora, Request, SamplingParams, StopConditions
from langchain_localllm._session import streams
from langchain_localllm._session.checks import check_engine_has
from langchain_localllm._session.fan_out import aas_completed, as_completed, in_order
from langchain_localllm._session.options import GenerationOptions, Options, options_for_call
from langchain_localllm._session.sharing import Lease
from langchain_localllm._version import __version__

from .base import LocalModel
from .fingerprints import fingerprints

Configs = RunnableConfig | Sequence[RunnableConfig] | None

_NOT_IDENTIFYING = {
    *BaseLanguageModel.model_fields,
    *("rate_limiter", "disable_streaming", "profile", "streaming", "token"),
    *("max_batch_size", "prefix_cache_bytes", "n_threads"),
    *("prefix_cache_dir", "prefix_cache_disk_bytes"),
}


class LocalLanguageModel(GenerationOptions, LocalModel, ContextOptions, BaseLanguageModel[Any]):
    model_config = LocalModel.model_config

    streaming: bool | None = None
    """LangChain's switch for chat models. Token callbacks fire whatever it is."""

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        self._add_version("langchain-localllm", __version__)
        self._refuse_conflicts()
        check_engine_has(self, self._engine)
        self._open(self._engine.modules)
        try:
            self._try_lora()
        except BaseException:
            self.close()
            raise

    def _try_lora(self) -> None:
        """A LoRA that does not fit is refused now, and not at the first call."""
        if lora := self._lora(self):
            trial = Request(
                Prompt([0]), SamplingParams(temperature=0), StopConditions(max_tokens=1), lora=lora
            )
            lease = self._lease()
            list(streams.read(lease.worker, [trial]))

    def _lease(self) -> Lease:
        """Keep it for as long as its vocabulary is in use, since `keep_alive` may let go."""
        lease: Lease = self._held()
        return lease

    def _acquire(self) -> Lease:
        return Lease(resolve_name(self._engine.loader)(self), self.n_ctx)

    def _lora(self, options: GenerationOptions) -> Lora | None:
        if options.lora and self._is_preloaded:
            raise ModelInvalidRequestError(
                "`lora` would change the model that you have loaded. Call its `load_adapter` "
                "yourself, or give `model` as a path or an id."
            )
        return (
            self._engine.find_lora(os.fspath(options.lora), self._secret_token)
            if options.lora
            else None
        )

    def _options(self, kind: type[Options], given: Mapping[str, Any]) -> Options:
        """This object's options, overridden by those of a call."""
        try:
            translated = self._aliases.translate(given, kind.model_fields)
            options = options_for_call(kind, self, translated)
            check_engine_has(options, self._engine)
        except ValueError as error:
            raise ModelInvalidRequestError(str(error)) from None
        return options

    def _serving(self, kwargs: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """The holder of the model that a call names, if it names one, and the call's options."""
        options = {name: value for name, value in kwargs.items() if name not in ("model", "stream")}
        model = os.fspath(kwargs.get("model") or self.model)
        if model == self.model:
            return self, options
        self._lease()  # A closed object serves nothing.
        if self._is_preloaded:
            raise ModelInvalidRequestError(
                f"This object was given a loaded model. For {model!r}, create another."
            )
        substitute: Self | None = self._handle.substitute
        if substitute is None or substitute.model != model:
            substitute = self.model_copy(update={"model": model, "revision": None})
            self._handle.substitute = substitute
        return substitute, options

    def get_token_ids(self, text: str) -> list[int]:
        """The model's own tokens for a text, without a BOS."""
        if self.custom_get_token_ids:
            return self.custom_get_token_ids(text)
        return self.tokenize(text)

    def tokenize(self, text: str) -> list[int]:
        """The ids of a text, without a BOS. Control tokens in it are read as such."""
        lease = self._lease()
        return lease.info.vocabulary.encode(text)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The text of these ids, with control tokens spelled out."""
        lease = self._lease()
        return lease.info.vocabulary.decode(tokens)

    def batch(
        self,
        inputs: list[LanguageModelInput],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        """Run the inputs in one continuous batch, and return the results in order."""
        return in_order(
            self.batch_as_completed(inputs, config, return_exceptions=return_exceptions, **kwargs)
        )

    async def abatch(
        self,
        inputs: list[LanguageModelInput],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        results = self.abatch_as_completed(
            inputs, config, return_exceptions=return_exceptions, **kwargs
        )
        return in_order([result async for result in results])

    def batch_as_completed(
        self,
        inputs: Sequence[LanguageModelInput],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> Iterator[tuple[int, Any]]:
        def invoke(one: LanguageModelInput, own_config: RunnableConfig) -> Any:
            try:
                return self.invoke(one, own_config, **self._queuing_anyway(kwargs))
            except Exception as error:
                if return_exceptions:
                    return error
                raise

        results = as_completed(*self._calls(invoke, inputs, config))
        with progress.bar("Generating", len(inputs), self.progress) as bar, closing(results):
            for result in results:
                bar.update()
                yield result

    async def abatch_as_completed(
        self,
        inputs: Sequence[LanguageModelInput],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> AsyncIterator[tuple[int, Any]]:
        async def invoke(one: LanguageModelInput, own_config: RunnableConfig) -> Any:
            try:
                return await self.ainvoke(one, own_config, **self._queuing_anyway(kwargs))
            except Exception as error:
                if return_exceptions:
                    return error
                raise

        with progress.bar("Generating", len(inputs), self.progress) as bar:
            async with aclosing(aas_completed(*self._calls(invoke, inputs, config))) as results:
                async for result in results:
                    bar.update()
                    yield result

    def _queuing_anyway(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A batch bounds its own share of the queue, so `max_queue` does not refuse its inputs."""
        is_bounded = self.max_queue is not None or "max_queue" in kwargs
        return {**kwargs, "max_queue": sys.maxsize} if is_bounded else dict(kwargs)

    def _batch_width(self) -> int:
        """Enough calls at once to fill the batch, with the next ones ready."""
        return 2 * self._lease().info.max_running

    def _calls(
        self, invoke: Callable[..., Any], inputs: Sequence[LanguageModelInput], config: Configs
    ) -> tuple[list[Callable[[], Any]], int]:
        """And how many run at once. LangChain's own default goes by the number of cores."""
        configs = get_config_list(config, len(inputs)) if inputs else []
        width = (configs and configs[0].get("max_concurrency")) or self._batch_width()
        return [partial(invoke, *pair) for pair in zip(inputs, configs, strict=True)], width

    @classmethod
    def is_lc_serializable(cls) -> bool:
        return True

    @classmethod
    def get_lc_namespace(cls) -> list[str]:
        return ["langchain_localllm"]

    @property
    def lc_secrets(self) -> dict[str, str]:
        return {"token": "HF_TOKEN"}

    @property
    def lc_attributes(self) -> dict[str, Any]:
        """Plain forms of the values that `dumps` would leave out."""
        rich = {name for name, value in self if isinstance(value, Path | RepetitionLimits)}
        text = {"grammar": read_text(self.grammar)} if isinstance(self.grammar, Path) else {}
        return self.model_dump(mode="json", include=rich) | text

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """All that decides a reply. It goes to tracers, and into the key of LangChain's cache."""
        names = type(self).model_fields.keys() - _NOT_IDENTIFYING
        params = fingerprints({n: value for n in names if (value := getattr(self, n)) != {}})
        if isinstance(self._location, Path):
            params["model_file"] = version_of(self._location)
        return {**params, "model": self.model}

    def _call_key(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's part in the key of LangChain's cache. What is wrong is refused later."""
        try:
            return fingerprints(self._aliases.translate(kwargs, type(self).model_fields))
        except (ValueError, TypeError):
            return dict(kwargs)

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        params = super()._get_ls_params(stop=stop or self.stop, **kwargs)
        params["ls_provider"] = self.provider
        return params
