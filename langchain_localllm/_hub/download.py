"""Fetches some files of a repository, unless they are in the cache."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelNotFoundError

from .errors import explain_hub_errors
from .sources import Source


def sizes_in(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def download(source: Source, repo: str, choose: Callable[[Mapping[str, int]], list[str]]) -> Path:
    """`choose` picks files from their names and sizes. Return the path of the first."""
    import huggingface_hub as hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    with suppress(LocalEntryNotFoundError, ModelNotFoundError):
        folder = Path(hub.snapshot_download(repo, revision=source.revision, local_files_only=True))
        paths = [folder / name for name in choose(sizes_in(folder))]
        if all(path.exists() for path in paths):
            return paths[0]
    where: dict[str, Any] = {"revision": source.revision, "token": source.token}
    with explain_hub_errors(repo):
        files = hub.list_repo_tree(repo, recursive=True, **where)
        names = choose({file.path: getattr(file, "size", 0) for file in files})
        first, *_ = (hub.hf_hub_download(repo, name, **where) for name in names)
    return Path(first)
