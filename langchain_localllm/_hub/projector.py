"""Finds the projector (mmproj) file of a GGUF vision model, without downloading it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from langchain_localllm._runtime.limits import run_detached

from .download import download, known_files, sizes_in, snapshot_of
from .gguf import is_side_file, stem_of
from .sources import HubId, Source, version_of

_PREFERRED = ("f16", "bf16", "q8_0", "f32")


@dataclass(frozen=True)
class ProjectorFile:
    size: int
    version: str
    fetch: Callable[[], Path]
    path: Path
    """Where the file is, or will be once it has been fetched."""

    @classmethod
    def at(cls, path: Path) -> ProjectorFile:
        return cls(path.stat().st_size, version_of(path), lambda: path, path)


def find_projector(source: Source, model: Path) -> ProjectorFile | None:
    if not isinstance(hub_id := source.location, HubId):
        folder = hub_id if hub_id.is_dir() else model.parent
        name = _projector_for(model.name, [file.name for file in folder.glob("*.[gG][gG][uU][fF]")])
        return ProjectorFile.at(folder / name) if name else None
    sizes = known_files(snapshot := snapshot_of(model)) or sizes_in(snapshot)
    if not (name := _best_projector(sizes)):
        return None
    fetch = partial(run_detached, partial(download, source, hub_id.repo, lambda _: [name]))
    return ProjectorFile(sizes[name], str(snapshot / name), fetch, snapshot / name)


def _projector_for(model: str, names: list[str]) -> str | None:
    """Pick the projector named after `model`. Another model's could load without an error."""
    is_only_model = {stem_of(name) for name in names if not is_side_file(name)} <= {stem_of(model)}
    exact = _best_projector(name for name in names if stem_of(name) == stem_of(model))
    return exact or _best_projector(
        n for n in names if is_only_model and stem_of(n) in stem_of(model)
    )


def _best_projector(names: Iterable[str]) -> str | None:
    def rank(name: str) -> list[bool]:
        return [not re.search(rf"(?<![a-z]){kind}", name.lower()) for kind in _PREFERRED]

    found = [n for n in sorted(names) if re.search(r"(?i)(^|/)(?!\.)[^/]*mmproj[^/]*\.gguf$", n)]
    return min(found, key=rank, default=None)
