"""Parses `model` into a path or a Hugging Face id, and fingerprints a model's files."""

import hashlib
import json
import re
import uuid
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from langchain_core.exceptions import ModelInvalidRequestError, ModelNotFoundError

from .errors import explain_hub_errors, naming_advice

_HUB_ID = re.compile(
    r"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]+)(?::(?P<variant>[\w.-]+(?:/\w[\w.-]*)*))?", re.ASCII
)
_HUB_URL = re.compile(
    r"(?:https?://)?(?:hf|huggingface)\.co/(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?::(?P<tag>[\w.-]+)|/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]+))?)?"
    r"/?(?:[?#].*)?",
    re.ASCII,
)
_CONFIG_FILE = re.compile(
    r"\w*config\w*\.json|special_tokens_map\.json|chat_template\.json|modules\.json"
)
_FILE_SUFFIXES = (".gguf", ".bin", ".safetensors")
GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"ccgg")


@dataclass(frozen=True)
class HubId:
    repo: str
    variant: str | None
    """The text after the colon: a quantisation or a file's name."""

    @property
    def name(self) -> str:
        """The repository's name in lower case, less its owner, which says nothing of the format."""
        return self.repo.rpartition("/")[2].lower()


Location = Path | HubId


@dataclass(frozen=True)
class Source:
    """A model's location, with the revision and the access token for downloading it."""

    location: Location
    revision: str | None = None
    token: str | None = field(default=None, repr=False)
    refresh: bool = False
    """Whether to ask the hub for newer files, even if the cache has some."""

    @property
    def hub_kwargs(self) -> dict[str, Any]:
        return {"revision": self.revision, "token": self.token}


def magic_of(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(4)


def digest(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def version_of(source: Location) -> str:
    """Return a fingerprint that changes when the file, or any file in the folder, changes."""
    if isinstance(source, HubId) or not (path := source.expanduser()).exists():
        return str(source)
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stats = [file.stat() for file in files if file.is_file()]
    # Unlike the modification time, which images fix, the time of the last change cannot be set.
    return digest(repr([str(path), *((s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)]))


def locate(model: str) -> Location:
    """Resolve `model` to an existing path, or else parse it as a hub id or URL."""
    path = Path(model).expanduser()
    if path.exists():
        # A link to part of a split file is not followed, since its name leads to the other parts.
        is_part = path.is_file() and re.search(r"-\d{5}-of-\d{5}\.", path.name)
        return path.parent.resolve() / path.name if is_part else path.resolve()
    return parse_hub_id(model)


def parse_hub_id(model: str) -> HubId:
    """Parse a hub id or URL, even if a path of that name exists."""
    if url := _HUB_URL.fullmatch(model):
        return _parse_hub_url(url)
    match = _HUB_ID.fullmatch(model)
    if match and not match["repo"].endswith(_FILE_SUFFIXES):
        if match["variant"] and "/" not in match["repo"]:
            raise ModelNotFoundError(f"{model!r} is a name of Ollama's. {naming_advice(model)}")
        return HubId(match["repo"], match["variant"])
    path = Path(model).expanduser().absolute()
    raise ModelNotFoundError(
        f"No model at {model!r} (looked for {path}). Give the path of a model "
        'that exists, or a Hugging Face id such as "owner/repo".'
    )


def _parse_hub_url(url: re.Match[str]) -> HubId:
    variant = unquote(url["file"]) if url["file"] else url["tag"]
    if url["revision"] not in (None, "main"):
        name = f"{url['repo']}:{variant}" if variant else url["repo"]
        raise ModelInvalidRequestError(
            f"This URL names a revision. Write model={name!r}, revision={url['revision']!r}."
        )
    return HubId(url["repo"], None if variant == "latest" else variant)


def checkpoint_name(location: Location, engine: str, unchecked_file: str = "") -> str:
    """Return the folder or repository id to load. Refuse one file, or an unreadable config."""
    if isinstance(location, Path) and location.is_dir():
        # transformers does not name a config file that it cannot read, and silently skips some.
        for file in location.glob("*.json"):
            if _CONFIG_FILE.fullmatch(file.name) and file.name != unchecked_file:
                read_json(file, encoding="utf-8")
        return str(location)
    if isinstance(location, Path) or location.variant:
        shown = location if isinstance(location, Path) else f"{location.repo}:{location.variant}"
        raise ModelInvalidRequestError(
            f"{shown} names one file, and {engine} loads a folder or a repository. "
            "Give the folder that holds config.json; for GGUF, use ChatLlamaCpp or LlamaCpp."
        )
    return location.repo


def check_on_hub(source: Source) -> None:
    """Raise if a repository is missing, gated or unreachable, which some engines' errors hide."""
    from huggingface_hub import errors, hf_hub_download

    if isinstance(hub_id := source.location, HubId):
        with explain_hub_errors(hub_id.repo), suppress(errors.RemoteEntryNotFoundError):
            hf_hub_download(hub_id.repo, "config.json", **source.hub_kwargs)


_names: dict[int, str] = {}


def identity(thing: object) -> str:
    """Return a unique name for an object. Unlike `id`, no other object or process reuses it."""
    if id(thing) not in _names:
        weakref.finalize(thing, _names.pop, id(thing), None)
    return _names.setdefault(id(thing), uuid.uuid4().hex)


def read_json(file: Path, encoding: str = "utf-8-sig") -> Any:
    try:
        return json.loads(file.read_text(encoding))
    except ValueError as error:
        raise ModelInvalidRequestError(
            f"{file} cannot be read ({error}). Save it as JSON in UTF-8 without a BOM."
        ) from None
