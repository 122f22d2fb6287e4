"""Keeps the relative paths in a model's options valid after a change of directory."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from langchain_localllm._engines.llama_cpp.spec import OWN_HEAD

Options = TypeVar("Options", bound=BaseModel)

# These name a path only if it exists, and else a repository, a build or a grammar's text.
_FILES = ("model", "draft_model", "mmproj", "lora", "lib", "grammar")
NAMES_OWN_HEAD = ("draft_model", OWN_HEAD)
"""An option and value that name no file, even if there is one of that name."""
_FOLDERS = ("prefix_cache_dir", "download_dir", "cache_folder")


def absolute_paths(options: BaseModel) -> dict[str, str]:
    """Map each relative path among `options` to what it means in the current directory."""
    found = {}
    for name, given in _paths_in(options).items():
        path = Path(given).expanduser()
        if not path.is_absolute() and (name in _FOLDERS or os.path.exists(path)):
            found[f"{name}={given}"] = str(path.absolute())
    return found


def with_absolute_paths(options: Options, paths: Mapping[str, str]) -> Options:
    """Return `options` with the result of `absolute_paths` applied to those that are unchanged."""
    update = {
        name: type(given)(path)
        for name, given in _paths_in(options).items()
        if (path := paths.get(f"{name}={given}"))
    }
    return options.model_copy(update=update) if update else options


def _paths_in(options: BaseModel) -> dict[str, str | Path]:
    values = {name: vars(options).get(name) for name in (*_FILES, *_FOLDERS)}
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Path)
        or (isinstance(value, str) and name != "grammar" and (name, value) != NAMES_OWN_HEAD)
    }
