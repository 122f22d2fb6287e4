"""The files of the prefix cache on disk. A failed read or write is only a cache miss."""

import hashlib
import json
import logging
import os
import struct
import sys
import tempfile
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Queue
from typing import BinaryIO

from langchain_localllm._version import __version__

from ..prompt import CacheKey
from ..request import Lora
from .runner import SavedCache

_logger = logging.getLogger("langchain_localllm.prefix_cache")
# A file begins with the lengths of its JSON description and of its data, and a checksum of both.
_HEADER = struct.Struct("<QQI")
_SUFFIX = ".localllm-kv"
_READ_ERRORS = OSError, ValueError, LookupError, TypeError, RecursionError, struct.error
MIN_TOKENS_GAINED = 64
"""A prefix is read or written only if that saves the prefill of this many tokens."""


@dataclass(frozen=True)
class Entry:
    path: Path
    owner: str
    keys: list[CacheKey]


class DiskCache:
    def __init__(self, folder: Path, budget: int, model: str) -> None:
        """`model` identifies the weights and every setting that affects a cache's contents."""
        self._folder, self._budget = folder, budget
        self._model = repr([model, __version__, sys.byteorder])
        self._name_start = _digest(self._model)
        self._known: dict[str, tuple[int, Entry]] = {}  # By file name, each with its group.
        self._index: dict[int, list[Entry]] = {}
        self._indexed_version: int | None = None
        self._indexing = threading.Lock()
        self._update_index()
        self._jobs: Queue[tuple[str, list[CacheKey], SavedCache] | None] = Queue()
        # Started now, since the last entries are written at exit, when no thread can start.
        self._writer = threading.Thread(target=self._write_all, name="localllm-disk", daemon=True)
        self._writer.start()

    @property
    def is_writing(self) -> bool:
        return bool(self._jobs.unfinished_tasks)

    def entries(self, wanted: list[CacheKey], lora: Lora | None) -> list[Entry]:
        """Return the saved prefixes that begin like `wanted`, including those of other processes.

        The folder is listed only if another process has changed it. The writer lists it itself.
        """
        if not self.is_writing and self._folder_version() != self._indexed_version:
            self._update_index()
        return self._index.get(_group(self._owner(lora), wanted), [])

    def read(self, entry: Entry) -> SavedCache | None:
        """Return an entry's cache, or delete it if damaged: bad state may abort an engine."""
        try:
            with entry.path.open("rb") as file:
                description, checksum = _read_description(file)
                data = file.read()
            fields = json.loads(description)
            is_ours = (fields["owner"], fields["keys"]) == (entry.owner, entry.keys)
            if is_ours and zlib.crc32(data, zlib.crc32(description)) == checksum:
                with suppress(OSError):
                    os.utime(entry.path)
                return SavedCache(fields["facts"], data)
        except _READ_ERRORS:
            pass
        with suppress(OSError):
            entry.path.unlink()
        self._update_index(changed=entry.path.name)
        return None

    def write(self, keys: list[CacheKey], lora: Lora | None, saved: SavedCache) -> None:
        self._jobs.put((self._owner(lora), list(keys), saved))

    def wait(self) -> None:
        self._jobs.join()

    def close(self) -> None:
        self._jobs.put(None)
        self._writer.join()

    def _owner(self, lora: Lora | None) -> str:
        return _digest(repr([self._model, lora and lora.version]))

    def _folder_version(self) -> int | None:
        with suppress(OSError):
            return self._folder.stat().st_mtime_ns
        return None

    def _update_index(self, changed: str = "") -> None:
        """List the folder, and read the description of each file that is new or is `changed`."""
        with self._indexing:
            self._indexed_version, known = self._folder_version(), {}
            self._known.pop(changed, None)
            for name in self._names(self._name_start):
                if found := self._known.get(name) or _describe(self._folder / name):
                    known[name] = found
            index: dict[int, list[Entry]] = {}
            for group, entry in known.values():
                index.setdefault(group, []).append(entry)
            self._known, self._index = known, index

    def _names(self, start: str = "") -> list[str]:
        with suppress(OSError):
            names = os.listdir(self._folder)
            return [name for name in names if name.startswith(start) and name.endswith(_SUFFIX)]
        return []

    def _write_all(self) -> None:
        while job := self._jobs.get():
            try:
                self._write(*job)
            except Exception as error:
                _logger.warning("A prefix was not saved in %s: %s", self._folder, error)
            del job
            self._jobs.task_done()

    def _write(self, owner: str, keys: list[CacheKey], saved: SavedCache) -> None:
        description = json.dumps({"owner": owner, "keys": keys, "facts": saved.metadata}).encode()
        size = _HEADER.size + len(description) + len(saved.data)
        if size > self._budget:
            raise ValueError(f"its {size:,} bytes are more than `prefix_cache_disk_bytes`")
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._evict(self._budget - size)
        checksum = zlib.crc32(saved.data, zlib.crc32(description))
        name = f"{self._name_start}-{_digest(repr([owner, keys]))}{_SUFFIX}"
        handle, partial = tempfile.mkstemp(_SUFFIX, "partial-", self._folder)
        try:
            with open(handle, "wb") as file:
                file.write(_HEADER.pack(len(description), len(saved.data), checksum) + description)
                file.write(saved.data)
            os.replace(partial, self._folder / name)
        finally:
            Path(partial).unlink(missing_ok=True)
            self._update_index(changed=name)

    def _evict(self, room: int) -> None:
        """Delete the least recently used files, partial ones too, until the rest fit in `room`."""
        paths = (self._folder / name for name in self._names())
        files = [(path, stat) for path in paths if (stat := _stat_if_ours(path))]
        for path, stat in sorted(files, key=lambda file: -file[1].st_mtime_ns):
            if (room := room - stat.st_size) < 0:
                with suppress(OSError):
                    path.unlink()


def _stat_if_ours(path: Path) -> os.stat_result | None:
    with suppress(OSError):
        stat = path.stat()
        if sys.platform == "win32" or stat.st_uid == os.geteuid():
            return stat
    return None


def _group(owner: str, keys: list[CacheKey]) -> int:
    """Return a hash that is equal for prefixes that have enough in common to be of use."""
    return hash((owner, *keys[:MIN_TOKENS_GAINED]))


def _describe(path: Path) -> tuple[int, Entry] | None:
    if _stat_if_ours(path):
        with suppress(*_READ_ERRORS), path.open("rb") as file:
            fields = json.loads(_read_description(file)[0])
            entry = Entry(path, fields["owner"], list(fields["keys"]))
            return _group(entry.owner, entry.keys), entry
    return None


def _read_description(file: BinaryIO) -> tuple[bytes, int]:
    length, data_length, checksum = _HEADER.unpack(file.read(_HEADER.size))
    if _HEADER.size + length + data_length != os.fstat(file.fileno()).st_size:
        raise ValueError("The file is cut short.")
    return file.read(length), checksum


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
