"""Finds a model or an adapter that is a folder of files, and downloads those that are needed."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from pathlib import Path

from langchain_core.exceptions import ModelNotFoundError

from .download import download
from .sources import HubId, Source

TOKENIZER_FILES = "*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"


def find_folder(
    source: Source, needed: Sequence[str], optional: Sequence[str], advice: str
) -> Path:
    """Return a folder with a file for each `needed` pattern. Subfolders are not searched."""
    location = source.location
    name = location.repo if isinstance(location, HubId) else str(location)

    def choose(files: Iterable[str]) -> list[str]:
        top = sorted(file for file in files if "/" not in file)
        for pattern in needed:
            if not any(fnmatch(file, pattern) for file in top):
                raise ModelNotFoundError(f"{name} has no {pattern}. {advice}")
        return [file for file in top if any(fnmatch(file, one) for one in (*needed, *optional))]

    if isinstance(location, HubId):
        return download(source, name, choose).parent
    choose(file.name for file in location.glob("*"))
    return location
