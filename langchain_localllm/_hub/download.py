"""Downloads selected files of a repository, unless they are already cached."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from langchain_core.exceptions import ModelError, ModelNotFoundError

from .errors import explain_hub_errors
from .sources import Source

Sizes = Mapping[str, int]


def sizes_in(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def download(source: Source, repo: str, choose: Callable[[Sizes], list[str]]) -> Path:
    """Download the files that `choose` picks by name and size, and return the first one's path.

    `choose` sees the repository's full listing, or only the cached files if the hub is unreachable.
    """
    import huggingface_hub as hub

    folder = None if source.refresh else _cached_snapshot(source, repo)
    if folder and (path := _find_cached(folder, known_files(folder), choose)):
        return path
    where = source.hub_kwargs
    try:
        with explain_hub_errors(repo):
            files = hub.list_repo_tree(repo, recursive=True, **where)
            sizes = {file.path: getattr(file, "size", 0) for file in files}
    except ModelError:  # The hub is down or busy, or the model is gated and there is no token.
        for snapshot in _stand_ins(folder, source):
            if path := _find_cached(snapshot, sizes_in(snapshot), choose):
                return path
        raise
    if not (path := folder and _find_cached(folder, sizes, choose)):
        with explain_hub_errors(repo):
            path, *_ = (Path(hub.hf_hub_download(repo, name, **where)) for name in choose(sizes))
    with suppress(OSError):
        (listing := _listing_path(snapshot_of(path))).parent.mkdir(parents=True, exist_ok=True)
        listing.write_text(json.dumps(sizes))
    return path


def snapshot_of(path: Path) -> Path:
    """Return the folder of the repository's revision in the cache that contains `path`."""
    return next(parent for parent in path.parents if parent.parent.name == "snapshots")


def known_files(snapshot: Path) -> Sizes:
    """Return the repository's file listing as saved at the last download into `snapshot`."""
    with suppress(OSError, ValueError):
        return dict(json.loads(_listing_path(snapshot).read_bytes()))
    return {}


def _listing_path(snapshot: Path) -> Path:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE, "langchain-localllm", hashlib.sha256(bytes(snapshot)).hexdigest())


def _cached_snapshot(source: Source, repo: str) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(hub.snapshot_download(repo, revision=source.revision, local_files_only=True))
    except LocalEntryNotFoundError as error:
        partial = getattr(error, "snapshot_path", None)  # Only some files were fetched.
        return Path(partial) if partial else None


def _stand_ins(folder: Path | None, source: Source) -> list[Path]:
    """Return the snapshots to use without the hub. A newer one has only the files fetched since."""
    if folder is None or source.revision:
        return [folder] if folder else []
    return [folder, *sorted(folder.parent.iterdir(), key=lambda one: -one.stat().st_mtime_ns)]


def _find_cached(folder: Path, sizes: Sizes, choose: Callable[[Sizes], list[str]]) -> Path | None:
    with suppress(ModelNotFoundError):
        paths = [folder / name for name in choose(sizes)]
        if all(path.exists() for path in paths):
            return paths[0]
    return None
