"""What the text and chat classes share: checking options, loading, copying and batching."""

from __future__ import annotations

import hashlib
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.language_models import BaseLanguageModel, LangSmithParams, LanguageModelInput
from langchain_core.runnables import Runnable, RunnableConfig, get_config_list
from langchain_core.utils import secret_from_env
from pydantic import ConfigDict, Field, PrivateAttr, SecretStr, field_validator, model_validator
from typing_extensions import Self

from langchain_localllm._backends.sources import HubId, locate
from langchain_localllm._models.handle import Handle
from langchain_localllm._models.options import (
    GenerationOptions,
    Options,
    options_for_call,
    refuse_unknown,
)
from langchain_localllm._models.support import check_engine_has
from langchain_localllm._runtime.fan_out import fan_out
from langchain_localllm._runtime.sharing import Lease
from langchain_localllm._version import __version__

Configs = RunnableConfig | Sequence[RunnableConfig] | None

_NOT_IDENTIFYING = {
    *BaseLanguageModel.model_fields,
    *("rate_limiter", "disable_streaming", "profile", "streaming", "token", "timeout"),
    *("max_batch_size", "prefix_cache_bytes", "n_threads"),
}
_LONGEST_TRACED = 200


class LocalModel(GenerationOptions, BaseLanguageModel[Any]):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    provider: ClassVar[str]

    model: str | Path = Field(frozen=True)
    """A local path, or a Hugging Face id."""
    revision: str | None = Field(default=None, frozen=True)
    """For a Hugging Face id: a branch, tag or commit."""
    token: SecretStr | None = Field(default_factory=secret_from_env("HF_TOKEN", default=None))
    """For gated and private repositories. By default HF_TOKEN, or the stored login."""
    n_ctx: int | None = Field(default=None, ge=2, frozen=True)
    """The tokens that one request may use, prompt and reply together."""
    max_batch_size: int | None = Field(default=None, ge=1, le=254, frozen=True)
    """How many requests run at once. Others wait their turn."""
    prefix_cache_bytes: int | None = Field(default=None, ge=0, frozen=True)
    """The memory in which finished requests stay warm. 0 keeps none."""
    model_kwargs: dict[str, Any] = Field(default_factory=dict, frozen=True)
    """Further load options, under the engine's own names."""
    streaming: bool | None = None
    """LangChain's switch for chat models. Token callbacks fire whatever it is."""

    _handle: Handle = PrivateAttr(default_factory=Handle)
    _location: Path | HubId = PrivateAttr()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_options(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            refuse_unknown(values, cls.model_fields, cls.__name__)
        return values

    @field_validator("model")
    @classmethod
    def _as_text(cls, model: str | Path) -> str:
        if not model:
            raise ValueError("Give the path or the Hugging Face id of a model.")
        return os.fspath(model)

    @field_validator("model_kwargs")
    @classmethod
    def _refuse_named_options(cls, model_kwargs: dict[str, Any]) -> dict[str, Any]:
        for name in model_kwargs.keys() & cls.model_fields.keys():
            raise ValueError(f"Pass {name!r} to {cls.__name__} itself, not in model_kwargs.")
        return model_kwargs

    def model_post_init(self, context: Any, /) -> None:
        """Check the options, then the environment, and then load."""
        super().model_post_init(context)
        self._add_version("langchain-localllm", __version__)
        self._refuse_conflicts()
        check_engine_has(self, self.provider)
        self._check_engine()
        self._location = locate(str(self.model))
        self._lease()
        try:
            self._after_loading()
        except BaseException:
            self.close()
            raise

    def _after_loading(self) -> None:
        """For subclasses, since Pydantic's wrapper of `model_post_init` skips second bases."""

    @abstractmethod
    def _check_engine(self) -> None: ...

    @abstractmethod
    def _acquire(self) -> Lease:
        """Find the model's files, and share or load it."""

    def _lease(self) -> Lease:
        return self._handle.lease(self._acquire)

    def _options(self, kind: type[Options], given: Mapping[str, Any]) -> Options:
        """This object's options, overridden by those of a call."""
        options = options_for_call(kind, self, given)
        try:
            check_engine_has(options, self.provider)
        except ValueError as error:
            raise ModelInvalidRequestError(str(error)) from None
        return options

    def _secret_token(self) -> str | None:
        return (self.token and self.token.get_secret_value()) or None

    def _serving(self, kwargs: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """The holder of the model that a call names, if it names one, and the call's options."""
        options = {name: value for name, value in kwargs.items() if name not in ("model", "stream")}
        model = os.fspath(kwargs.get("model") or self.model)
        if model == self.model:
            return self, options
        self._lease()  # A closed object serves nothing.
        substitute: Self | None = self._handle.substitute
        if substitute is None or substitute.model != model:
            substitute = self.model_copy(update={"model": model, "revision": None})
            self._handle.substitute = substitute
        return substitute, options

    def close(self) -> None:
        """Release the model. Its memory is freed once no other object shares it."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with some options changed and checked. It shares the model where it can."""
        copy = super().model_copy(deep=deep)
        if not update:
            return copy
        given = {name: getattr(copy, name) for name in self.model_fields_set}
        try:
            return type(self)(**{**given, **update})
        finally:
            copy.close()

    def __copy__(self) -> Self:
        return self._with_own_handle(super().__copy__())

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self._with_own_handle(super().__deepcopy__(memo))

    def _with_own_handle(self, copy: Self) -> Self:
        copy._handle = Handle()
        if self._handle.is_held:
            copy._lease()
        return copy

    def get_token_ids(self, text: str) -> list[int]:
        """The model's own tokens for a text, without a BOS."""
        if self.custom_get_token_ids:
            return self.custom_get_token_ids(text)
        return self.tokenize(text)

    def tokenize(self, text: str) -> list[int]:
        """The ids of a text, without a BOS. Control tokens in it are read as such."""
        return self._lease().facts.vocabulary.encode(text)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The text of these ids, with control tokens spelled out."""
        return self._lease().facts.vocabulary.decode(tokens)

    def batch(
        self,
        inputs: list[LanguageModelInput],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        """Run the inputs in one continuous batch, and return the results in order."""

        def invoke(one: LanguageModelInput, own_config: RunnableConfig) -> Any:
            try:
                return self.invoke(one, own_config, **kwargs)
            except Exception as error:
                if return_exceptions:
                    return error
                raise

        if not inputs:
            return []
        configs = self._wide_configs(config, len(inputs))
        calls = [partial(invoke, *pair) for pair in zip(inputs, configs, strict=True)]
        return fan_out(calls, configs[0]["max_concurrency"] or 1)

    async def abatch(
        self, inputs: list[LanguageModelInput], config: Configs = None, **kwargs: Any
    ) -> list[Any]:
        return await Runnable.abatch(
            self, inputs, self._wide_configs(config, len(inputs)), **kwargs
        )

    def batch_as_completed(
        self, inputs: Sequence[LanguageModelInput], config: Configs = None, **kwargs: Any
    ) -> Iterator[tuple[int, Any]]:
        return super().batch_as_completed(inputs, self._wide_configs(config, len(inputs)), **kwargs)

    def _batch_width(self) -> int:
        """Enough calls at once to fill the batch, with the next ones ready."""
        return 2 * self._lease().facts.max_running

    def _wide_configs(self, config: Configs, count: int) -> list[RunnableConfig]:
        # LangChain's own default goes by the number of cores.
        return [
            {**own, "max_concurrency": own.get("max_concurrency") or self._batch_width()}
            for own in get_config_list(config, count)
        ]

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
    def _identifying_params(self) -> dict[str, Any]:
        """All that decides a reply. It goes to tracers, and into the key of LangChain's cache."""
        names = type(self).model_fields.keys() - _NOT_IDENTIFYING
        options = {name: getattr(self, name) for name in sorted(names)}
        params = {name: fingerprint(v) for name, v in options.items() if v is not None and v != {}}
        if isinstance(self._location, Path):
            params["model_file"] = fingerprint(self._location)
        return {**params, "model": self.model}

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        params = super()._get_ls_params(stop=stop or self.stop, **kwargs)
        params["ls_provider"] = self.provider
        return params


def fingerprint(value: Any) -> Any:
    """A short stand-in for an option, which changes whenever the option or its file does."""
    if isinstance(value, Path) and (path := value.expanduser()).exists():
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        stats = [file.stat() for file in files if file.is_file()]
        return _digest(repr([str(path), *((stat.st_size, stat.st_mtime_ns) for stat in stats)]))
    return _digest(value) if isinstance(value, str) and len(value) > _LONGEST_TRACED else value


def _digest(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
