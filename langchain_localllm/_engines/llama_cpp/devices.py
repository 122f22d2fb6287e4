"""The GPUs that llama.cpp can use, and the memory that is free on them."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass, field

from .ggml import function

_CPU, _DEDICATED, _INTEGRATED = 0, 1, 2
_reserved = weakref.WeakKeyDictionary[object, tuple[int, int]]()  # owner -> (handle, bytes)


class _Properties(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("description", c_char_p), ("free", c_size_t), ("total", c_size_t)),
        *(("type", c_int), ("bus_id", c_char_p), ("capabilities", ctypes.c_byte * 256)),
    )


@dataclass(frozen=True)
class Device:
    handle: int
    connection: object = field(default=None, compare=False)
    """For a device of an RPC server: the connection, which stays open while the device is held."""

    @property
    def name(self) -> str:
        name_of = function("ggml-base", "ggml_backend_dev_name", c_char_p, c_void_p)
        return str(name_of(self.handle).decode())

    @property
    def is_integrated(self) -> bool:
        return _type_of(self.handle) == _INTEGRATED

    def free_bytes(self) -> int:
        """Return the bytes that are neither taken nor reserved. Asking creates a CUDA context."""
        held = sum(size for handle, size in list(_reserved.values()) if handle == self.handle)
        return max(0, reported_free_bytes(self) - held)


def reported_free_bytes(device: Device) -> int:
    size = POINTER(c_size_t)
    memory_of = function("ggml-base", "ggml_backend_dev_memory", None, c_void_p, size, size)
    memory_of(device.handle, free := c_size_t(), c_size_t())
    return free.value


def reserve(owner: object, gpu: Device | None, size: int) -> None:
    """Keep later plans from using bytes that `owner` will allocate. None ends its reservation."""
    _reserved[owner] = (gpu.handle if gpu else 0, size)


def has_gpu() -> bool:
    """Whether the build sees a GPU. Unlike llama.cpp's own answer, RPC support does not count."""
    return bool(_registered(_DEDICATED) or _registered(_INTEGRATED))


def local_gpus() -> list[Device]:
    """Return the GPUs as llama.cpp chooses them: the dedicated ones, or else integrated ones."""
    backend_of = function("ggml-base", "ggml_backend_dev_backend_reg", c_void_p, c_void_p)
    dedicated, integrated = _registered(_DEDICATED), _registered(_INTEGRATED)
    if len(set(map(backend_of, dedicated))) > 1:  # CUDA and Vulkan may list the same card.
        ids = [_bus_id(handle) or handle for handle in dedicated]
        dedicated = [handle for at, handle in enumerate(dedicated) if ids[at] not in ids[:at]]
    integrated = [one for one in integrated if backend_of(one) == backend_of(integrated[0])]
    return [Device(handle) for handle in dedicated or integrated]


def buffer_types(gpus: Sequence[Device]) -> dict[str, int]:
    """Return the buffer types of the CPU and of `gpus`, by names such as CPU and CUDA0."""
    type_of = function("ggml-base", "ggml_backend_dev_buffer_type", c_void_p, c_void_p)
    name_of = function("ggml-base", "ggml_backend_buft_name", c_char_p, c_void_p)
    kinds = map(type_of, [*(gpu.handle for gpu in gpus), *_registered(_CPU)])
    return {name_of(kind).decode(): kind for kind in kinds if kind}


def _registered(kind: int) -> list[int]:
    device_at = function("ggml", "ggml_backend_dev_get", c_void_p, c_size_t)
    handles = map(device_at, range(function("ggml", "ggml_backend_dev_count", c_size_t)()))
    return [handle for handle in handles if _type_of(handle) == kind]


def _type_of(handle: int) -> int:
    return int(function("ggml-base", "ggml_backend_dev_type", c_int, c_void_p)(handle))


def _bus_id(handle: int) -> bytes | None:
    read = function("ggml-base", "ggml_backend_dev_get_props", None, c_void_p, POINTER(_Properties))
    read(handle, properties := _Properties())
    return properties.bus_id and bytes(properties.bus_id)
