"""What the layers above know of an engine: its `EngineSpec`, and the shared load options."""

from __future__ import annotations

import importlib
import json
import os
import re
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from langchain_core.utils import secret_from_env
from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from langchain_localllm._hub.lora import peft_lora
from langchain_localllm._hub.sources import Location, Source, locate
from langchain_localllm._runtime.request import Lora

from . import install

if TYPE_CHECKING:
    from langchain_localllm._runtime.scheduling.disk_cache import DiskCache

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(r"-?([\d.]+|([\d.]+(ms|s|m|h))+)")
_DISK_BYTES = 8 << 30
_NOT_IN_KEY = ("model", "token", "progress", "verbose", "keep_alive")


class LoadOptions(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        protected_namespaces=(),
        hide_input_in_errors=True,
        defer_build=True,
        use_attribute_docstrings=True,
    )

    model: str | Path = Field(frozen=True)
    """A local path, or a Hugging Face id."""
    revision: str | None = Field(default=None, frozen=True)
    """For a Hugging Face id: a branch, tag or commit."""
    token: SecretStr | None = Field(default_factory=secret_from_env("HF_TOKEN", default=None))
    """The token for gated and private repositories. By default HF_TOKEN, or the stored login."""
    progress: bool | None = None
    """Show progress bars. Unset, they show in a terminal or a notebook, and not in logs."""
    keep_alive: float | None = Field(default=None, ge=0, allow_inf_nan=False, frozen=True)
    """Free the model after this many idle seconds; the next call loads it again. Unset, never."""

    _location: Location | None = None

    @field_validator("keep_alive", mode="before")
    @classmethod
    def _as_seconds(cls, value: Any) -> Any:
        """Accept Ollama's forms too: "5m", and a negative time for never."""
        if isinstance(value, str) and _DURATION.fullmatch(value):
            parts = re.findall(r"([\d.]+)([a-z]*)", value)
            seconds = sum(float(number) * _SECONDS_IN[unit or "s"] for number, unit in parts)
            value = -seconds if value.startswith("-") else seconds
        return None if isinstance(value, int | float) and value < 0 else value

    @field_validator("model")
    @classmethod
    def _check_model(cls, model: str | Path) -> str:
        if not model:
            raise ValueError("Give the path or the Hugging Face id of a model.")
        return os.fspath(model)

    @property
    def _is_preloaded(self) -> bool:
        """Whether the user passed in a loaded model, so that `model` is only its name."""
        return False

    @property
    def _secret_token(self) -> str | None:
        return (self.token and self.token.get_secret_value()) or None

    @property
    def _source(self) -> Source:
        return Source(self._location or locate(str(self.model)), self.revision, self._secret_token)


class ContextOptions(LoadOptions):
    """The load options of a language model."""

    n_ctx: int | None = Field(default=None, ge=2, frozen=True)
    """The tokens that one request may use, prompt and reply together."""
    max_batch_size: int | None = Field(default=None, ge=1, le=254, frozen=True)
    """How many requests run at once. Others wait their turn."""
    prefix_cache_bytes: int | None = Field(default=None, ge=0, frozen=True)
    """The memory of the prefix cache, where finished requests stay warm. 0 keeps none."""
    model_kwargs: dict[str, Any] = Field(default_factory=dict, frozen=True)
    """Further load options, under the engine's own names."""

    @field_validator("model_kwargs")
    @classmethod
    def _refuse_named_options(cls, model_kwargs: dict[str, Any]) -> dict[str, Any]:
        for name in model_kwargs.keys() & cls.model_fields.keys():
            raise ValueError(f"Pass {name!r} to {cls.__name__} itself, not in model_kwargs.")
        return model_kwargs


class DiskCacheOptions(ContextOptions):
    prefix_cache_dir: str | Path | None = Field(default=None, frozen=True)
    """A folder in which the prefix cache outlasts the process. Its files reveal your prompts."""
    prefix_cache_disk_bytes: int | None = Field(default=None, ge=1, frozen=True)
    """The most bytes that the files in `prefix_cache_dir` may take. Unset, 8 GiB."""

    @field_validator("prefix_cache_dir")
    @classmethod
    def _check_folder(cls, folder: str | Path | None) -> str | None:
        if folder is not None and (not folder or Path(folder).expanduser().is_file()):
            raise ValueError(f"{os.fspath(folder)!r} is no folder. Name one; it need not exist.")
        return None if folder is None else os.fspath(folder)

    def _disk_cache(self) -> Callable[[str], DiskCache | None]:
        """Return a function that opens the disk cache, if any, for a model's identity string."""
        if self.prefix_cache_dir is None:
            if self.prefix_cache_disk_bytes:
                raise ValueError("`prefix_cache_disk_bytes` needs a `prefix_cache_dir`.")
            return lambda _model: None
        if self.prefix_cache_bytes == 0 or self._is_preloaded:
            raise ValueError(
                "`prefix_cache_dir` needs a `prefix_cache_bytes` above 0, and a `model` that is a "
                "path or an id, by which its files are told from another model's."
            )
        from langchain_localllm._runtime.scheduling.disk_cache import DiskCache

        folder = Path(self.prefix_cache_dir).expanduser().absolute()
        return partial(DiskCache, folder, self.prefix_cache_disk_bytes or _DISK_BYTES)


Options = TypeVar("Options", bound=LoadOptions)


def detach(options: Options, kind: type[Options]) -> tuple[Options, str]:
    """Return a copy with only the fields of `kind`, and a key of those that affect the load."""
    values = {name: getattr(options, name) for name in kind.model_fields}
    keyed = {n: v for n, v in values.items() if n not in _NOT_IN_KEY}
    return kind.model_construct(**values), json.dumps(keyed, sort_keys=True, default=repr)


T = TypeVar("T")

RARE_SAMPLERS = frozenset(
    (
        *("typical_p", "top_a", "tfs", "eta_cutoff", "epsilon_cutoff"),
        *("xtc_probability", "xtc_threshold", "mirostat_mode", "mirostat_tau", "mirostat_eta"),
        *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_range", "dry_sequence_breakers"),
    )
)
SCHEDULER_OPTIONS = RARE_SAMPLERS | {"last_n_tokens", "field_confidence"}
"""The options that every `Runner` honours, since our own sampler applies them."""


class Claim(IntEnum):
    """How well an engine suits a model, judged by the model's name or its files."""

    NONE = 0
    POSSIBLE = 1
    LIKELY = 2
    CERTAIN = 3
    EXCLUSIVE = 4
    """The model is in the engine's own variant of a format that others would claim too."""


@dataclass(frozen=True)
class Loader(Generic[T]):
    key: Hashable
    """Loaders with equal keys share one model."""
    load: Callable[[], T]
    """Loads the model. It must not refer to a LangChain object, which could then never be freed."""


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    name: str
    """The engine's name as a `backend`, as a provider and as an extra."""
    title: str
    modules: tuple[str, ...]
    """The modules that the extra installs."""
    claims: Callable[[Location], Claim]
    honours: Collection[str]
    """Which of the options that some engines lack this engine supports."""
    loader: str
    """The "module:function" that makes a `Loader` from settings. It is imported at a load."""
    scores_after_mask: bool = False
    """Whether its log-probabilities are those left by a grammar's mask, and not the model's own."""
    embedding_loader: str = ""
    embedding_modules: tuple[str, ...] = ()
    """The modules that embeddings need, if those differ from `modules`."""
    cross_encoder_loader: str = ""
    download: str = ""
    """The "module:function" that downloads a `Source`. Unset, a whole checkpoint is fetched."""
    find_lora: Callable[[str, str | None], Lora] = peft_lora
    is_preferred: Callable[[], bool] = lambda: False
    """Whether, on this machine, it wins over earlier engines with an equal claim."""


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require_engine(extra: str, *modules: str) -> None:
    for module in modules:
        if not is_installed(module):
            raise ImportError(
                f"This class needs `{module}`, which is not installed. Install the extra "
                f'"langchain-localllm[{extra}]": in a clone, run {install.command_for(extra)}',
                name=module,
            )
