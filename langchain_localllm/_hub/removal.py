"""Deletes a model from the Hugging Face cache."""

from collections.abc import Collection
from dataclasses import replace

from langchain_core.exceptions import ModelNotFoundError

from .gguf import is_side_file, matching, parts_of
from .sources import HubId

_CHECKPOINT_WEIGHTS = (".safetensors", ".bin")


def remove_cached(model: HubId) -> int:
    """Delete a model from every cached revision, and return the bytes that its files took.

    The repository's other models stay. What they share, such as a projector, goes with the last.
    """
    from huggingface_hub import CacheNotFound, constants, scan_cache_dir

    try:
        cache = scan_cache_dir(constants.HF_HUB_CACHE)
        [repo] = (r for r in cache.repos if (r.repo_type, r.repo_id) == ("model", model.repo))
    except (CacheNotFound, ValueError):
        raise ModelNotFoundError(
            f"{model.repo} is not in the cache. `localllm list` shows what is."
        ) from None
    names = {
        file: file.file_path.relative_to(revision.snapshot_path).as_posix()
        for revision in repo.revisions
        for file in revision.files
    }
    chosen = _files_of(model, set(names.values()))
    kept = {file for file, name in names.items() if name not in chosen}
    if not any(_is_model(names[file]) for file in kept):
        cache.delete_revisions(*(revision.commit_hash for revision in repo.revisions)).execute()
        return repo.size_on_disk
    blobs = {file.blob_path: file.size_on_disk for file in names.keys() - kept}
    unshared = frozenset(blobs.keys() - {file.blob_path for file in kept})
    for file in names.keys() - kept:
        if file.file_path not in unshared:  # Without symbolic links, a file is its own blob.
            file.file_path.unlink()
    replace(cache.delete_revisions(), blobs=unshared).execute()
    return sum(blobs[path] for path in unshared)


def _files_of(model: HubId, names: Collection[str]) -> Collection[str]:
    """Return the files that a name stands for. Unlike a load, this never picks among several."""
    ggufs = sorted({parts_of(name)[0] for name in names if _is_gguf(name) and _is_model(name)})
    if model.variant and model.variant in names:
        return parts_of(model.variant)
    if model.variant:
        matches = matching(ggufs, model.variant)
    elif any(name.endswith(_CHECKPOINT_WEIGHTS) for name in names) or not ggufs:
        return [name for name in names if not _is_gguf(name)]
    else:
        matches = ggufs
    if len(matches) != 1:
        choices = ", ".join(f"{model.repo}:{name}" for name in matches or ggufs) or model.repo
        raise ModelNotFoundError(
            f"That name fits {len(matches)} cached models. Name one: {choices}"
        )
    return parts_of(matches[0])


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _is_model(name: str) -> bool:
    return not is_side_file(name) if _is_gguf(name) else name.endswith(_CHECKPOINT_WEIGHTS)
