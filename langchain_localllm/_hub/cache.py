"""Downloads checkpoints into the Hugging Face cache, and lists the models in it."""

from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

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


def cached_models() -> Iterator[tuple[str, int]]:
    """Yield each cached model's name, in the form that `model` takes, and its size in bytes."""
    from huggingface_hub import constants, scan_cache_dir

    if not Path(constants.HF_HUB_CACHE).is_dir():
        return
    for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos:
        if repo.repo_type != "model":
            continue
        sizes = {n: s for one in repo.revisions for n, s in sizes_in(one.snapshot_path).items()}
        ggufs = {parts_of(name)[0] for name in sizes if name.lower().endswith(".gguf")}
        for name in ggufs:
            yield f"{repo.repo_id}:{name}", sum(sizes.get(part, 0) for part in parts_of(name))
        if any(name.endswith((".safetensors", ".bin")) for name in sizes):
            yield repo.repo_id, sum(s for n, s in sizes.items() if not n.lower().endswith(".gguf"))
