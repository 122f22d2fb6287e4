"""Makes a server's catalog from its command line, a TOML file or the Hugging Face cache."""

import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from langchain_core.exceptions import ModelError
from pydantic import ValidationError

from langchain_localllm._common.checks import read_text
from langchain_localllm._hub.cache import cached_models
from langchain_localllm._hub.gguf import is_side_file
from langchain_localllm._langchain.sessions import Kind, new_sessions
from langchain_localllm._session.paths import NAMES_OWN_HEAD

from .catalog import Catalog
from .served import Limits, ServedModel

KINDS: tuple[Kind, ...] = get_args(Kind)
# Where the server's defaults differ from the library's. Vectors and overflows are as OpenAI's.
_DEFAULTS: dict[Kind, dict[str, Any]] = {
    "chat": {"stream_tool_calls": True},
    "embeddings": {"normalize": True, "truncate": False},
    "reranker": {},
}
_FOR_EVERY_KIND = ("timeout", "max_queue", "keep_alive")
_PATHS = ("model", "draft_model", "mmproj", "lora", "chat_template")
_EXAMPLE = '[models.agent]\nmodel = "owner/repo:Q4_K_M"'


@dataclass(frozen=True)
class ModelConfig:
    name: str
    kind: Kind
    options: Mapping[str, Any]
    """Those of the model's class, with `model` itself."""

    def served(self) -> ServedModel:
        options = {**_DEFAULTS[self.kind], **self.options}
        given = {name: options.pop(name, None) for name in Limits.model_fields}
        with _naming(self.name):
            limits = Limits(**{name: value for name, value in given.items() if value is not None})
        make = partial(new_sessions, self.kind, options.pop("model"), options)
        return ServedModel(self.name, self.kind, make, limits)


def with_options(models: Sequence[ModelConfig], given: Mapping[str, Any]) -> list[ModelConfig]:
    """Add the command line's options to the models that they are for. A model's own ones win.

    `KIND.NAME` is for the models of that kind, and a bare name for chat models.
    """
    by_kind: dict[str, dict[str, Any]] = {model.kind: {} for model in models}
    for key, value in sorted(given.items(), key=lambda pair: "." in pair[0]):
        kind, _, name = key.rpartition(".")
        for one in [kind] if kind else by_kind if name in _FOR_EVERY_KIND else ["chat"]:
            if one not in by_kind:
                raise ValueError(
                    f"{key}=... is for a model of the kind {one!r}, and there is none. "
                    f"Write {' or '.join(f'{other}.{name}=...' for other in by_kind)}."
                )
            by_kind[one][name] = value
    return [replace(model, options={**by_kind[model.kind], **model.options}) for model in models]


def checked_catalog(models: Sequence[ModelConfig], *, takes_any_name: bool = False) -> Catalog:
    """Return the catalog of `models`, and raise now for a wrong path or option. None is loaded."""
    served = [model.served() for model in models]
    for model in served:
        with _naming(model.name):
            model.new_sessions()
    return Catalog(served, takes_any_name)


def read_config(path: Path) -> list[ModelConfig]:
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    tables = document.pop("models", None)
    if document or not tables or not isinstance(tables, dict):
        problem = f"has the key {next(iter(document))!r}" if document else "names no model"
        raise ValueError(f"{path} {problem}. It takes a table for each model:\n{_EXAMPLE}")
    return [_read_table(name, table, path) for name, table in tables.items()]


def _read_table(name: str, table: object, path: Path) -> ModelConfig:
    if not isinstance(table, dict) or not isinstance(table.get("model"), str):
        raise ValueError(
            f"[models.{name}] in {path} has no `model`. Put a name with a dot in quotes, and "
            f"write its table like this:\n{_EXAMPLE}"
        )
    if (kind := table.pop("kind", "chat")) not in KINDS:
        raise ValueError(f"[models.{name}] has kind = {kind!r}. Choose from: {', '.join(KINDS)}.")
    folder = path.absolute().parent
    for key in _PATHS:  # Each may also be an id or a text, so only an existing file is a path.
        may_be_path = isinstance(value := table.get(key), str) and (key, value) != NAMES_OWN_HEAD
        if may_be_path and value and os.path.exists(folder / value):
            table[key] = str(folder / value)
    if isinstance(value := table.get("prefix_cache_dir"), str) and value:
        table["prefix_cache_dir"] = str(folder / Path(value).expanduser())
    return ModelConfig(name, kind, table)


def cached_configs() -> list[ModelConfig]:
    """Return every cached model, as each kind. The route of a request tells which it is."""
    models = [m for m in cached_models() if not is_side_file(m.name.partition(":")[2])]
    return [ModelConfig(m.name, kind, {"model": str(m.path)}) for m in models for kind in KINDS]


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Say which model an error is about."""
    try:
        yield
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}." for one in error.errors())
        raise ValueError(f"The options of {name} are not valid. {' '.join(problems)}") from None
    except (ValueError, ModelError) as error:
        raise ValueError(f"{name}: {error}") from None
