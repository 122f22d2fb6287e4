"""Identifies weights by their content, for caches that outlast the process."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

_MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".py")
_SEGMENT_BYTES, _READ_BYTES = 64 << 20, 1 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def content_digest(path: Path) -> str:
    """Return a hash of a file, or of a checkpoint's files, that ignores their place and dates."""
    if not path.is_dir():
        stat = path.stat()
        return _file_digest(path, stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))
    files = sorted(f for f in path.iterdir() if f.suffix in _MODEL_SUFFIXES and f.is_file())
    return _hash(repr([(file.name, content_digest(file)) for file in files]).encode())


@lru_cache(maxsize=1024)
def _file_digest(path: Path, size: int, stamps: tuple[int, ...]) -> str:
    """Hash a whole file. A large one is read only once, and its hash is kept for later runs."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    if size <= _SEGMENT_BYTES:
        return _segment_digest(path, 0)
    # The samples are for file systems on which even the time of a change is fixed.
    name = _hash(os.fsencode(path) + repr((size, stamps)).encode() + _samples(path, size))
    record = Path(HF_ASSETS_CACHE, "langchain-localllm", "digests", name)
    with suppress(OSError, ValueError):
        if len(known := record.read_text()) == len(name):
            return known
    with ThreadPoolExecutor() as threads:
        parts = threads.map(partial(_segment_digest, path), range(0, size, _SEGMENT_BYTES))
        found = _hash("".join(parts).encode())
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(found)
    return found


def _segment_digest(path: Path, start: int) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(0, _SEGMENT_BYTES, _READ_BYTES):
            hashed.update(file.read(_READ_BYTES))
    return hashed.hexdigest()


def _samples(path: Path, size: int) -> bytes:
    data = b""
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(index * size // _SAMPLES)
            data += file.read(_SAMPLE_BYTES)
    return data


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
