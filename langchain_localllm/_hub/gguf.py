"""Finds the GGUF file that `model` names, and downloads it if needed."""

import re
from collections.abc import Iterable
from pathlib import Path

from langchain_core.exceptions import ModelInvalidRequestError, ModelNotFoundError

from .download import download, sizes_in
from .sources import GGML_MAGICS, HubId, Source

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# GGUF files that are no model: projectors, importance matrices, draft heads, macOS's "._" files.
_SIDE_FILE = re.compile(r"mmproj|imatrix\b|(^|/)(\.|(mtp|eagle3|dflash|dspark)-)", re.IGNORECASE)
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16")
_GENERIC_NAME_PARTS = re.compile(
    r"mmproj|model|\.gguf$|\d{5}-of-\d{5}|(?<![a-z0-9])(ud|b?f16|f32|mxfp4|[it]?q\d\w*)(?![a-z0-9])"
)


def find_gguf(source: Source) -> Path:
    """Return the path of the model's GGUF file, or of its first part if it is split."""
    path = source.location
    if isinstance(path, HubId):
        repo, variant = path.repo, path.variant
        path = download(source, repo, lambda sizes: parts_of(choose_file(sizes, variant, repo)))
    elif path.is_dir():
        path /= choose_file(sizes_in(path), None, str(path))
    _check_format(path)
    return path


def parts_of(name: str) -> list[str]:
    """Return the names of all parts of a split GGUF file, or just `name` if it is not split."""
    if not (match := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{n + 1:05}-of-{match[2]}", name) for n in range(int(match[2]))]


def is_side_file(name: str) -> bool:
    return bool(_SIDE_FILE.search(name))


def stem_of(name: str) -> str:
    """Return what a file's name says of its model, less the quantisation and the punctuation."""
    return re.sub(r"[\W_]", "", _GENERIC_NAME_PARTS.sub("", name.lower()))


def by_preference(names: Iterable[str]) -> list[str]:
    """Sort file names by their quantisation, with the preferred one first."""
    return sorted(names, key=lambda name: [not matching([name], kind) for kind in _PREFERRED])


def choose_file(names: Iterable[str], variant: str | None, where: str) -> str:
    """Pick the model file for a quantisation or file name, or by preference if there is none."""
    files = sorted({parts_of(name)[0] for name in names if name.lower().endswith(".gguf")})
    if variant in files:
        return variant
    choices = [name for name in files if not is_side_file(name)]
    if not choices:
        raise ModelNotFoundError(
            f"{where} holds no GGUF model. Look for a GGUF build of it (often under the same name "
            "with -GGUF), or run it with ChatHuggingFace or HuggingFacePipeline."
        )
    if variant is None and len(choices) == 1:
        return choices[0]
    for wanted in [variant] if variant else _PREFERRED:
        if matches := matching(choices, wanted):
            return min(matches, key=len)
    raise ModelNotFoundError(
        f"{where} has no file for {variant or 'a usual quantisation'}. "
        f"Name one of these: {', '.join(choices)}."
    )


def matching(names: Iterable[str], variant: str) -> list[str]:
    """Return the file names that have a quantisation, in either case."""
    pattern = re.compile(rf"(^|[-./_]){re.escape(variant)}($|[-./])", re.IGNORECASE)
    return [name for name in names if pattern.search(name)]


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
