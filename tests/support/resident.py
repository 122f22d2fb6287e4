"""Looks inside a llama.cpp model, to see how much of its KV cache is in memory."""

import ctypes
import mmap
import re
import sys
from pathlib import Path

import numpy as np

# In Linux's page map: present, and mapped only here. The shared page of zeros lacks the second.
_OWN_PAGE = np.uint64(1 << 63 | 1 << 56)


def runner_of(model):
    return model._session.lease().worker.call(lambda scheduler: scheduler._runner)


def resident_cache_bytes(context):
    """Return the resident bytes of the KV buffers that have this context's sizes. Linux only."""
    if sys.platform != "linux":
        return 0
    from langchain_localllm._engines.llama_cpp import lazy_memory  # vLLM's soak has no llama.cpp.

    sizes = re.findall(r"KV buffer size = +([\d.]+)", " ".join(context.log))
    mappings = list(lazy_memory._allocator().mappings.values())
    return sum(_resident(pages) for pages in mappings if f"{len(pages) / 2**20:.2f}" in sizes)


def _resident(pages):
    first = ctypes.addressof(ctypes.c_char.from_buffer(pages)) // mmap.PAGESIZE
    with Path("/proc/self/pagemap").open("rb") as file:
        file.seek(8 * first)
        entries = np.frombuffer(file.read(8 * (len(pages) // mmap.PAGESIZE)), np.uint64)
    return int(np.count_nonzero(entries & _OWN_PAGE == _OWN_PAGE)) * mmap.PAGESIZE
