"""Tells a path from a Hugging Face id, and explains what goes wrong with either."""

from __future__ import annotations

import hashlib
import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from langchain_core.exceptions import (
    ModelConnectionError,
    ModelInvalidRequestError,
    ModelNotFoundError,
    ModelPermissionDeniedError,
)

_HUB_ID = re.compile(r"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]+)(?::(?P<variant>[\w.-]+))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".bin", ".safetensors")
GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"ccgg")


@dataclass(frozen=True)
class HubId:
    repo: str
    variant: str | None
    """What follows the colon: a quantisation or a file's name."""


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require_engine(extra: str, *modules: str) -> None:
    for module in modules:
        if not is_installed(module):
            raise ImportError(
                f"This class needs `{module}`, which is not installed. Install the extra "
                f'"langchain-localllm[{extra}]": in a clone, run pip install ".[{extra}]"',
                name=module,
            )


def magic_of(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(4)


def digest(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def version_of(source: Path | HubId) -> str:
    """A name that changes with the file, or with any file in the folder."""
    if isinstance(source, HubId) or not (path := source.expanduser()).exists():
        return str(source)
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stats = [file.stat() for file in files if file.is_file()]
    return digest(repr([str(path), *((stat.st_size, stat.st_mtime_ns) for stat in stats)]))


def locate(model: str) -> Path | HubId:
    """An existing path wins. Otherwise only text shaped like `owner/repo:variant` is an id."""
    path = Path(model).expanduser()
    if path.exists():
        return path.resolve()
    match = _HUB_ID.fullmatch(model)
    if match and not match["repo"].endswith(_FILE_SUFFIXES):
        return HubId(match["repo"], match["variant"])
    raise ModelNotFoundError(
        f"No model at {model!r} (looked for {path.absolute()}). Give the path of a model "
        'that exists, or a Hugging Face id such as "owner/repo".'
    )


def checkpoint_name(location: Path | HubId, engine: str) -> str:
    """For the engines that load a folder or a whole repository."""
    if isinstance(location, Path) and location.is_dir():
        return str(location)
    if isinstance(location, Path) or location.variant:
        shown = location if isinstance(location, Path) else f"{location.repo}:{location.variant}"
        raise ModelInvalidRequestError(
            f"{shown} names one file, and {engine} loads a folder or a repository. "
            "Give the folder that holds config.json; for GGUF, use ChatLlamaCpp or LlamaCpp."
        )
    return location.repo


def check_on_hub(location: Path | HubId, revision: str | None, token: str | None) -> None:
    """For engines whose own errors hide that a repository is missing, gated or out of reach."""
    from huggingface_hub import errors, hf_hub_download

    if isinstance(location, HubId):
        with explain_hub_errors(location.repo), suppress(errors.RemoteEntryNotFoundError):
            hf_hub_download(location.repo, "config.json", revision=revision, token=token)


@contextmanager
def explain_hub_errors(repo: str) -> Iterator[None]:
    """Also sees through transformers, which wraps the hub's errors in OSError."""
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:
        cause = error.__cause__ if type(error) is OSError and error.__cause__ else error
        if isinstance(cause, errors.GatedRepoError):
            raise ModelPermissionDeniedError(
                f"{repo} is gated. Ask for access at https://huggingface.co/{repo}, then run "
                "`hf auth login` or set HF_TOKEN."
            ) from error
        if isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            raise ModelNotFoundError(
                f"{repo!r} is neither a path here nor a Hugging Face repository with that "
                "revision. Check its spelling; for a private one, set HF_TOKEN."
            ) from error
        if isinstance(cause, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
            raise ModelConnectionError(
                f"{repo!r} is neither a path here nor in the Hugging Face cache, and the hub "
                "cannot be reached. Check the name and the connection, and unset HF_HUB_OFFLINE."
            ) from error
        # The hub's HTTP library differs between its releases.
        is_transport = any(kind.__name__ == "TransportError" for kind in type(cause).__mro__)
        if is_transport or "Consistency check failed" in str(cause):
            raise ModelConnectionError(
                f"The download of {repo!r} was interrupted ({cause}). Try again."
            ) from error
        raise
