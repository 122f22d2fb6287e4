"""Downloads checkpoints into the Hugging Face cache, and lists the models in it."""

from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from langchain_core.exceptions import ModelNotFoundError

from .download import sizes_in
from .errors import explain_hub_errors
from .gguf import parts_of
from .sources import Source, checkpoint_name

_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken")
# In order of preference. Repositories often hold the same weights in several forms.
_WEIGHTS = ("*model*.safetensors", "*model*.bin")
_OTHER_RUNTIMES = ("onnx/", "openvino/", "original/", "runs/")


def download_checkpoint(source: Source) -> Path:
    import huggingface_hub as hub

    repo = checkpoint_name(source.location, "transformers")
    with explain_hub_errors(repo):
        tree = hub.list_repo_tree(repo, recursive=True, **source.hub_kwargs)
        wanted = _files_to_load([entry.path for entry in tree], repo)
        return Path(hub.snapshot_download(repo, allow_patterns=wanted, **source.hub_kwargs))


def _files_to_load(names: list[str], repo: str) -> list[str]:
    names = [name for name in names if not name.startswith(_OTHER_RUNTIMES)]
    for pattern in _WEIGHTS:
        if weights := [name for name in names if fnmatch(name, pattern)]:
            return weights + [n for n in names if any(fnmatch(n, small) for small in _SMALL_FILES)]
    raise ModelNotFoundError(
        f'{repo} holds no checkpoint. For a GGUF file, add its quantisation: "{repo}:Q4_K_M".'
    )


class CachedModel(NamedTuple):
    name: str
    """In the form that `model` takes."""
    size: int
    path: Path


def cached_models() -> list[CachedModel]:
    """Return each cached GGUF file and checkpoint, by name, from `main` or its newest revision."""
    from huggingface_hub import constants, scan_cache_dir

    cache, found = Path(constants.HF_HUB_CACHE), dict[str, CachedModel]()
    repos = scan_cache_dir(cache).repos if cache.is_dir() else ()
    for repo in (repo for repo in repos if repo.repo_type == "model"):
        for revision in sorted(repo.revisions, key=lambda r: ("main" in r.refs, r.last_modified)):
            found |= {one.name: one for one in _models_in(revision.snapshot_path, repo.repo_id)}
    return sorted(found.values())


def _models_in(folder: Path, repo: str) -> Iterator[CachedModel]:
    sizes = sizes_in(folder)
    ggufs = {name for name in sizes if name.lower().endswith(".gguf")}
    for first in {parts_of(name)[0] for name in ggufs}:
        size = sum(sizes.get(part, 0) for part in parts_of(first))
        yield CachedModel(f"{repo}:{first}", size, folder / first)
    if any(name.endswith((".safetensors", ".bin")) for name in sizes):
        yield CachedModel(repo, sum(sizes[name] for name in sizes.keys() - ggufs), folder)
