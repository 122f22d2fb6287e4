"""Finds the `mtp-` file that holds a GGUF model's multi-token head, and downloads it if needed."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from langchain_core.exceptions import ModelNotFoundError

from .download import Sizes, download, known_files, snapshot_of
from .gguf import by_preference, is_side_file, parts_of, stem_of
from .sources import HubId, Source

_HEAD = re.compile(r"(^|/)mtp-[^/]*\.gguf$", re.IGNORECASE)


def find_head(source: Source, model: Path) -> Path | None:
    """Return the head in the model's repository, or in its folder or that folder's `MTP`."""
    if not isinstance(hub_id := source.location, HubId):
        folder = hub_id if hub_id.is_dir() else model.parent
        files = [*folder.glob("*"), *folder.glob("[mM][tT][pP]/*")]
        name = _head_for(model.name, (file.relative_to(folder).as_posix() for file in files))
        return folder / name if name else None

    def choose(sizes: Sizes) -> list[str]:
        if not (name := _head_for(model.name, sizes)):
            raise ModelNotFoundError(f"{hub_id.repo} has no head for {model.name}.")
        return parts_of(name)

    # The listing from the model's download answers without the network.
    if not (listing := known_files(snapshot_of(model))) or _head_for(model.name, listing):
        with suppress(ModelNotFoundError):
            return download(source, hub_id.repo, choose)
    return None


def _head_for(model: str, names: Iterable[str]) -> str | None:
    """Pick the head named after `model`, or any head if there is no other model."""
    files = sorted({parts_of(name)[0] for name in names if name.lower().endswith(".gguf")})
    stems = {name: stem_of(PurePosixPath(name).name) for name in files}
    own = stem_of(model)
    heads = [name for name in files if _HEAD.search(name)]
    named = [name for name in heads if stems[name].removeprefix("mtp") == own]
    is_only_model = {stems[name] for name in files if not is_side_file(name)} <= {own}
    return next(iter(by_preference(named or (heads if is_only_model else []))), None)
