"""Fetches some files of a repository, unless they are in the cache."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelError, ModelNotFoundError

from .errors import explain_hub_errors
from .sources import Source

Sizes = Mapping[str, int]


def sizes_in(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def download(source: Source, repo: str, choose: Callable[[Sizes], list[str]]) -> Path:
    """`choose` picks files from their names and sizes. Return the path of the first.

    It sees all that the repository holds. Only without the hub does it see the cache alone.
    """
    import huggingface_hub as hub

    folder = _snapshot(source, repo)
    if folder and (path := _cached(folder, known_files(folder), choose)):
        return path
    where: dict[str, Any] = {"revision": source.revision, "token": source.token}
    try:
        with explain_hub_errors(repo):
            files = hub.list_repo_tree(repo, recursive=True, **where)
            sizes = {file.path: getattr(file, "size", 0) for file in files}
    except ModelError:  # It is away or busy, or the model is gated and there is no token now.
        if folder and (path := _cached(folder, sizes_in(folder), choose)):
            return path
        raise
    if not (path := folder and _cached(folder, sizes, choose)):
        with explain_hub_errors(repo):
            path, *_ = (Path(hub.hf_hub_download(repo, name, **where)) for name in choose(sizes))
    with suppress(OSError):
        (note := _note_on(snapshot_of(path))).parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(sizes))
    return path


def snapshot_of(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.parent.name == "snapshots")


def known_files(snapshot: Path) -> Sizes:
    """What the hub listed when we last fetched into this folder."""
    with suppress(OSError, ValueError):
        return dict(json.loads(_note_on(snapshot).read_bytes()))
    return {}


def _note_on(snapshot: Path) -> Path:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE, "langchain-localllm", hashlib.sha256(bytes(snapshot)).hexdigest())


def _snapshot(source: Source, repo: str) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(hub.snapshot_download(repo, revision=source.revision, local_files_only=True))
    except LocalEntryNotFoundError as error:
        partial = getattr(error, "snapshot_path", None)  # Only some files were fetched.
        return Path(partial) if partial else None


def _cached(folder: Path, sizes: Sizes, choose: Callable[[Sizes], list[str]]) -> Path | None:
    with suppress(ModelNotFoundError):
        paths = [folder / name for name in choose(sizes)]
        if all(path.exists() for path in paths):
            return paths[0]
    return None
