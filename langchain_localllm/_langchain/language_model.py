"""What the text and chat classes share: tokenizing, batching, serialising and cache keys."""

import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from langchain_core.language_models import BaseLanguageModel, LangSmithParams, LanguageModelInput
from langchain_core.runnables import Runnable, RunnableConfig, get_config_list
from pydantic import PrivateAttr

from langchain_localllm._common import progress
from langchain_localllm._common.checks import read_text
from langchain_localllm._hub.sources import version_of
from langchain_localllm._runtime.output.repetition import RepetitionLimits
from langchain_localllm._session.fan_out import aas_completed, as_completed, in_order
from langchain_localllm._session.language_models import LanguageSession
from langchain_localllm._version import __version__

from .base import LocalModel
from .fingerprints import fingerprints

Configs = RunnableConfig | Sequence[RunnableConfig] | None
Stop = list[str] | None

_NOT_IDENTIFYING = {
    *BaseLanguageModel.model_fields,
    *("rate_limiter", "disable_streaming", "profile", "streaming", "token"),
    *("max_batch_size", "prefix_cache_bytes", "n_threads"),
    *("prefix_cache_dir", "prefix_cache_disk_bytes"),
}


class LocalLanguageModel(LocalModel, BaseLanguageModel):  # type: ignore[type-arg]
    model_config = LocalModel.model_config
    if TYPE_CHECKING:
        _session: LanguageSession[Any] = PrivateAttr()

    streaming: bool | None = None
    """LangChain's switch for chat models. Token callbacks fire whatever it is."""

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        self._add_version("langchain-localllm", __version__)

    def get_token_ids(self, text: str) -> list[int]:
        """Return the model's own token ids for a text, without a BOS."""
        if self.custom_get_token_ids:
            return self.custom_get_token_ids(text)
        return self.tokenize(text)

    def tokenize(self, text: str) -> list[int]:
        """Return a text's token ids, without a BOS. A control token's text becomes that token."""
        model = self._session.lease()
        return model.info.vocabulary.encode(text)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """Return the text of these ids, with control tokens spelled out."""
        model = self._session.lease()
        return model.info.vocabulary.decode(tokens)

    def batch(
        self, inputs: list[LanguageModelInput], config: Configs = None, **kwargs: Any
    ) -> list[Any]:
        """Run the inputs in one continuous batch, and return the results in order."""
        return in_order(self.batch_as_completed(inputs, config, **kwargs))

    async def abatch(
        self, inputs: list[LanguageModelInput], config: Configs = None, **kwargs: Any
    ) -> list[Any]:
        return in_order([pair async for pair in self.abatch_as_completed(inputs, config, **kwargs)])

    def batch_as_completed(
        self, inputs: Sequence[LanguageModelInput], config: Configs = None, **kwargs: Any
    ) -> Iterator[tuple[int, Any]]:
        results = as_completed(*self._batch_calls(Runnable.batch, inputs, config, kwargs))
        with self._progress_bar(len(inputs)) as bar, closing(results):
            for index, [result] in results:
                bar.update()
                yield index, result

    async def abatch_as_completed(
        self, inputs: Sequence[LanguageModelInput], config: Configs = None, **kwargs: Any
    ) -> AsyncIterator[tuple[int, Any]]:
        await self._session.amax_running(self._without_queue_limit(kwargs))  # Any load is here.
        results = aas_completed(*self._batch_calls(Runnable.abatch, inputs, config, kwargs))
        with self._progress_bar(len(inputs)) as bar:
            async with aclosing(results):
                async for index, [result] in results:
                    bar.update()
                    yield index, result

    def _progress_bar(self, total: int) -> Any:
        return progress.bar("Generating", total, self._session.settings.progress)

    def _without_queue_limit(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a batch's options with `max_queue` lifted. A batch limits its own concurrency."""
        is_bounded = self._session.settings.max_queue is not None or "max_queue" in kwargs
        return {**kwargs, "max_queue": sys.maxsize} if is_bounded else dict(kwargs)

    def _batch_concurrency(self, kwargs: Mapping[str, Any]) -> int:
        """Return enough concurrent calls to fill the batch and have the next ones waiting."""
        return 2 * self._session.max_running(self._without_queue_limit(kwargs))

    def _batch_calls(
        self, batch: Any, inputs: Sequence[Any], config: Configs, kwargs: Mapping[str, Any]
    ) -> tuple[list[Callable[[], Any]], int]:
        """Return a call of LangChain's `batch` on each input alone, and how many to run at once."""
        configs = get_config_list(config, len(inputs)) if inputs else []
        run = partial(batch, self, **self._without_queue_limit(kwargs))
        limit = (configs and configs[0].get("max_concurrency")) or self._batch_concurrency(kwargs)
        return [partial(run, [one], own) for one, own in zip(inputs, configs, strict=True)], limit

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
        """JSON forms of the values that `dumps` would otherwise leave out."""
        rich = {name for name, value in self if isinstance(value, Path | RepetitionLimits)}
        grammar = self._session.anchored_settings.grammar
        text = {"grammar": read_text(grammar)} if isinstance(grammar, Path) else {}
        return self.model_dump(mode="json", include=rich) | text

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """The options that affect a reply. They go to tracers and into LangChain's cache key."""
        names = type(self).model_fields.keys() - _NOT_IDENTIFYING
        params = fingerprints({n: value for n in names if (value := getattr(self, n)) != {}})
        if isinstance(location := self._session.location, Path):
            params["model_file"] = version_of(location)
        return {**params, "model": self._session.name}

    def _call_key(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's options for LangChain's cache key. Invalid ones are refused later."""
        try:
            return fingerprints(self._aliases.translate(kwargs, type(self).model_fields))
        except (ValueError, TypeError):
            return dict(kwargs)

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        params = super()._get_ls_params(stop=stop or self._session.settings.stop, **kwargs)
        params["ls_provider"] = self.provider
        return params
