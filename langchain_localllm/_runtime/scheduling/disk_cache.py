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
from collections.abc import Iterator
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


@dataclass(frozen=True)
class Entry:
    path: Path
    keys: list[CacheKey]


class DiskCache:
    def __init__(self, folder: Path, budget: int, model: str) -> None:
        """`model` identifies the weights and every setting that affects a cache's contents."""
        self._folder, self._budget = folder, budget
        self._model = repr([model, __version__, sys.byteorder])
        self._keys: dict[Path, list[CacheKey]] = {}
        self._jobs: Queue[tuple[str, list[CacheKey], SavedCache] | None] = Queue()
        # Started now, since the last entries are written at exit, when no thread can start.
        self._writer = threading.Thread(target=self._write_all, name="localllm-disk", daemon=True)
        self._writer.start()

    @property
    def is_writing(self) -> bool:
        return bool(self._jobs.unfinished_tasks)

    def entries(self, lora: Lora | None) -> list[Entry]:
        """List this model's saved prefixes for a LoRA, including those of other processes."""
        owner, found = self._owner(lora), []
        for path, _ in self._files(f"{owner}-*{_SUFFIX}"):
            with suppress(*_READ_ERRORS):
                if path not in self._keys:
                    with path.open("rb") as file:
                        self._keys[path] = list(json.loads(_read_description(file)[0])["keys"])
                found.append(Entry(path, self._keys[path]))
        for path in self._keys.keys() - {entry.path for entry in found}:
            if path.name.startswith(owner):
                del self._keys[path]
        return found

    def read(self, entry: Entry, lora: Lora | None) -> SavedCache | None:
        """Return an entry's cache, or delete it if damaged: bad state may abort an engine."""
        try:
            with entry.path.open("rb") as file:
                description, checksum = _read_description(file)
                data = file.read()
            fields = json.loads(description)
            is_ours = (fields["owner"], fields["keys"]) == (self._owner(lora), entry.keys)
            if is_ours and zlib.crc32(data, zlib.crc32(description)) == checksum:
                with suppress(OSError):
                    os.utime(entry.path)
                return SavedCache(fields["facts"], data)
        except _READ_ERRORS:
            pass
        self._keys.pop(entry.path, None)
        with suppress(OSError):
            entry.path.unlink()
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

    def _files(self, pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
        with suppress(OSError):
            for path in list(self._folder.glob(pattern)):
                with suppress(OSError):
                    stat = path.stat()
                    if sys.platform == "win32" or stat.st_uid == os.geteuid():
                        yield path, stat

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
        handle, partial = tempfile.mkstemp(_SUFFIX, "partial-", self._folder)
        try:
            with open(handle, "wb") as file:
                file.write(_HEADER.pack(len(description), len(saved.data), checksum) + description)
                file.write(saved.data)
            os.replace(partial, self._folder / f"{owner}-{_digest(repr(keys))}{_SUFFIX}")
        finally:
            Path(partial).unlink(missing_ok=True)

    def _evict(self, room: int) -> None:
        """Delete the least recently used files, partial ones too, until the rest fit in `room`."""
        files = sorted(self._files(f"*{_SUFFIX}"), key=lambda file: -file[1].st_mtime_ns)
        for path, stat in files:
            if (room := room - stat.st_size) < 0:
                with suppress(OSError):
                    path.unlink()


def _read_description(file: BinaryIO) -> tuple[bytes, int]:
    length, data_length, checksum = _HEADER.unpack(file.read(_HEADER.size))
    if _HEADER.size + length + data_length != os.fstat(file.fileno()).st_size:
        raise ValueError("The file is cut short.")
    return file.read(length), checksum


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
