"""Gives a new context host buffers whose pages take no memory until they are written.

llama.cpp fills a new KV cache with zeros, which makes all of it resident. An anonymous mapping
already reads as zeros on every system. So while a context is created, ggml's CPU buffer type hands
out such mappings, and skips their first clear. Passes then run without any call into Python.

ggml has no public way to do this, so function pointers in its private structs are replaced. Their
places are found by trial. If that fails, buffers are allocated and cleared as usual.
"""

import ctypes
import logging
import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import CFUNCTYPE, POINTER, c_size_t, c_uint8, c_void_p
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from .ggml import function

_logger = logging.getLogger("langchain_localllm.llama_cpp")
_Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Clear = CFUNCTYPE(None, c_void_p, c_uint8)
_Free = CFUNCTYPE(None, c_void_p)
_MAX_METHODS = 32  # A buffer and a buffer type each start with a table of functions.
_first_use = threading.Lock()


@dataclass(frozen=True)
class _Offsets:
    """The places of fields in ggml's structs, counted in pointers."""

    allocate: int
    """In a buffer type. The others are in a buffer."""
    free: int
    clear: int
    buffer_type: int


@dataclass
class _Creation:
    """The state of a thread that is creating a context."""

    allows_huge_pages: bool
    uncleared: dict[int, int] = field(default_factory=dict)
    """ggml's own clear function, for each buffer that has ours in its place."""


class _Allocator:
    """Stands in for the allocator of the CPU buffer type, on threads that create a context."""

    def __init__(self, offsets: _Offsets) -> None:
        self.mappings: dict[int, mmap.mmap] = {}
        self._offsets = offsets
        self._type = _words(_cpu_type())
        self._usual = self._type[offsets.allocate]
        self._creations: dict[int, _Creation] = {}
        self._lock = threading.Lock()
        self._callbacks = _Allocate(self._allocate), _Clear(self._clear), _Free(self._free)
        self._on_allocate, self._on_clear, self._on_free = map(_address, self._callbacks)

    @contextmanager
    def installed(self, creation: _Creation) -> Iterator[None]:
        # The lock is not held meanwhile, since a thread whose RPC server has died never returns.
        with self._lock:
            self._creations[threading.get_ident()] = creation
            self._type[self._offsets.allocate] = self._on_allocate
        try:
            yield
        finally:
            for buffer, clear in creation.uncleared.items():
                _words(buffer)[self._offsets.clear] = clear
            with self._lock:
                del self._creations[threading.get_ident()]
                if not self._creations:
                    self._type[self._offsets.allocate] = self._usual

    def _allocate(self, buffer_type: int, size: int) -> Any:
        creation = self._creations.get(threading.get_ident())
        if not (creation and (pages := _map(size, allows_huge_pages=creation.allows_huge_pages))):
            return _Allocate(self._usual)(buffer_type, size)
        buffer, offsets = _buffer_over(pages), self._offsets
        words = _words(buffer)
        self.mappings[buffer], creation.uncleared[buffer] = pages, words[offsets.clear]
        words[offsets.clear], words[offsets.free] = self._on_clear, self._on_free
        words[offsets.buffer_type] = buffer_type
        return buffer

    def _clear(self, buffer: int, value: int) -> None:
        clear = self._creations[threading.get_ident()].uncleared.pop(buffer)
        _words(buffer)[self._offsets.clear] = clear
        if value:
            _Clear(clear)(buffer, value)

    def _free(self, buffer: int) -> None:
        if creation := self._creations.get(threading.get_ident()):
            creation.uncleared.pop(buffer, None)
        self.mappings.pop(buffer).close()


@contextmanager
def lazy_host_buffers(*, allows_huge_pages: bool) -> Iterator[None]:
    """Make the host buffers that ggml allocates on this thread resident only as they are used."""
    if allocator := _allocator():
        with allocator.installed(_Creation(allows_huge_pages)):
            yield
    else:
        yield


def _allocator() -> _Allocator | None:
    with _first_use:  # A second allocator could mistake the first one's function for ggml's.
        return _create_allocator()


@cache
def _create_allocator() -> _Allocator | None:
    if offsets := _find_offsets():
        allocator = _Allocator(offsets)
        # ggml points into it, so it must outlast even the interpreter's last collection.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(allocator))
        return allocator
    _logger.info("This ggml has unknown buffer structs, so each KV cache is resident in full.")
    return None


def _map(size: int, *, allows_huge_pages: bool) -> mmap.mmap | None:
    """Return untouched pages of zeros, or None if the system refuses them."""
    try:
        if sys.platform == "win32":
            pages = mmap.mmap(-1, size)
        else:
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        return None
    if sys.platform == "linux" and not allows_huge_pages:
        with suppress(OSError):  # The kernel may have none.
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return pages


def _find_offsets() -> _Offsets | None:
    """Find each function's place by seeing which one ggml calls, in structs that nobody shares."""
    type_of = function("ggml-base", "ggml_backend_buffer_get_type", c_void_p, c_void_p)
    clear = function("ggml-base", "ggml_backend_buffer_clear", None, c_void_p, c_uint8)
    free = function("ggml-base", "ggml_backend_buffer_free", None, c_void_p)
    allocate = function("ggml-base", "ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)
    with mmap.mmap(-1, mmap.PAGESIZE) as pages:
        buffer = _buffer_over(pages)
        words, own_type = _words(buffer), type_of(buffer)
        # The table of functions ends where the buffer's type is stored.
        methods = next((at for at in range(_MAX_METHODS) if words[at] == own_type), 0)
        clear_at = _method_called(buffer, methods, lambda: clear(buffer, 0))
        free_at = _method_called(buffer, methods, lambda: free(buffer))
    if clear_at is None or free_at is None:
        return None
    blank_type = (c_void_p * _MAX_METHODS)()
    address = ctypes.addressof(blank_type)
    allocate_at = _method_called(address, _MAX_METHODS, lambda: allocate(address, 1))
    return None if allocate_at is None else _Offsets(allocate_at, free_at, clear_at, methods)


def _method_called(struct: int, methods: int, action: Callable[[], object]) -> int | None:
    """Overwrite a struct's functions, and return the index of the only one that `action` calls."""
    called: list[int] = []
    recorders = [CFUNCTYPE(c_void_p)(partial(called.append, at)) for at in range(methods)]
    for at, recorder in enumerate(recorders):
        _words(struct)[at] = _address(recorder)
    action()
    return called[0] if len(called) == 1 else None


def _cpu_type() -> int:
    return int(function("ggml-base", "ggml_backend_cpu_buffer_type", c_void_p)())


def _buffer_over(pages: mmap.mmap) -> int:
    """Return a ggml buffer that uses `pages`, and does not own them."""
    wrap = function("ggml-base", "ggml_backend_cpu_buffer_from_ptr", c_void_p, c_void_p, c_size_t)
    return int(wrap(ctypes.addressof(ctypes.c_char.from_buffer(pages)), len(pages)))


def _words(struct: int) -> Any:
    return ctypes.cast(struct, POINTER(c_void_p))


def _address(callback: Any) -> int | None:
    return ctypes.cast(callback, c_void_p).value
