"""Finds the GGUF file that `model` means, downloading it if need be."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from langchain_core.exceptions import ModelInvalidRequestError, ModelNotFoundError

from langchain_localllm._backends.sources import GGML_MAGICS, HubId, explain_hub_errors

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16")


def find_gguf(source: Path | HubId, revision: str | None, token: str | None) -> Path:
    """The model's file, or the first of its parts."""
    if isinstance(source, HubId):
        path = _download(source, revision, token)
    elif source.is_dir():
        path = source / choose_file(_names_in(source), None, str(source))
    else:
        path = source
    _check_format(path)
    return path


def parts_of(name: str) -> list[str]:
    if not (match := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{n + 1:05}-of-{match[2]}", name) for n in range(int(match[2]))]


def choose_file(names: Iterable[str], variant: str | None, where: str) -> str:
    choices = sorted({parts_of(n)[0] for n in names if n.endswith(".gguf") and "mmproj" not in n})
    if not choices:
        raise ModelNotFoundError(
            f"{where} holds no GGUF model. Look for a GGUF build of it (often under the same name "
            "with -GGUF), or run it with ChatHuggingFace or HuggingFacePipeline."
        )
    if variant is None and len(choices) == 1:
        return choices[0]
    for wanted in [variant] if variant else _PREFERRED:
        if matches := _matching(choices, wanted):
            return min(matches, key=len)
    raise ModelNotFoundError(
        f"{where} has no file for {variant or 'a usual quantisation'}. "
        f"Name one of these: {', '.join(choices)}."
    )


def _matching(names: Iterable[str], variant: str) -> list[str]:
    pattern = re.compile(rf"(^|[-./_]){re.escape(variant)}($|[-./])", re.IGNORECASE)
    return [name for name in names if pattern.search(name)]


def _names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]


def _download(hub_id: HubId, revision: str | None, token: str | None) -> Path:
    import huggingface_hub as hub

    if cached := _cached(hub_id, revision):
        return cached
    with explain_hub_errors(hub_id.repo):
        names = hub.list_repo_files(hub_id.repo, revision=revision, token=token)
        parts = parts_of(choose_file(names, hub_id.variant, hub_id.repo))
        paths = [hub.hf_hub_download(hub_id.repo, p, revision=revision, token=token) for p in parts]
    return Path(paths[0])


def _cached(hub_id: HubId, revision: str | None) -> Path | None:
    """A model that is already here loads without the network."""
    import huggingface_hub as hub

    try:
        folder = Path(hub.snapshot_download(hub_id.repo, revision=revision, local_files_only=True))
        name = choose_file(_names_in(folder), hub_id.variant, hub_id.repo)
    except (hub.errors.LocalEntryNotFoundError, ModelNotFoundError):
        return None
    return folder / name if all((folder / part).exists() for part in parts_of(name)) else None


def _check_format(path: Path) -> None:
    with path.open("rb") as file:
        head = file.read(32)
    if head.startswith(b"GGUF"):
        return
    if head.startswith(b"version https://git-lfs"):
        advice = "It is a Git LFS pointer: run `git lfs pull` to get the weights."
    elif head[:4] in GGML_MAGICS:
        advice = "It has the old GGML format, which CTransformers reads. Or get a GGUF build."
    else:
        advice = "Get a GGUF build, or give a transformers model's folder to ChatHuggingFace."
    raise ModelInvalidRequestError(f"{path} is not a GGUF file. {advice}")
