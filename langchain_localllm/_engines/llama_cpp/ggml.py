"""Calls ggml's C interface directly, to read a GGUF file's metadata and to list the devices."""

import ctypes
import os
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int8, c_int64, c_size_t, c_uint8, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

TENSORS = "tensors"
"""A key that we add to the metadata: the bytes of each tensor, by name."""

_STRING, _ARRAY = 8, 9
_NUMBERS: dict[int, Any] = {
    **dict(enumerate((c_uint8, c_int8, ctypes.c_uint16, ctypes.c_int16, ctypes.c_uint32, c_int))),
    **dict(enumerate((ctypes.c_float, c_bool), start=6)),
    **dict(enumerate((ctypes.c_uint64, c_int64, ctypes.c_double), start=10)),
}
_MAX_PER_LAYER_ARRAY = 1024
_DEDICATED_GPU, _INTEGRATED_GPU = 1, 2


class _InitParameters(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


@cache
def _function(library: str, name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(load_shared_library(library, Path(llama_cpp.llama_cpp._base_path)), name)
    function.restype, function.argtypes = result, arguments
    return function


def cache_type(name: str) -> int:
    return {"bf16": 30}.get(name) or int(getattr(llama_cpp, f"GGML_TYPE_{name.upper()}"))


def read_metadata(path: Path) -> dict[str, Any] | None:
    """Return a GGUF file's metadata without its vocabulary, or None if the file is damaged."""
    open_file = _function("ggml-base", "gguf_init_from_file", c_void_p, c_char_p, _InitParameters)
    file = open_file(os.fsencode(path), _InitParameters(no_alloc=True))
    if not file:
        return None

    def get(what: str, result: Any, index: int) -> Any:
        return _function("ggml-base", f"gguf_get_{what}", result, c_void_p, c_int64)(file, index)

    metadata: dict[str, Any] = {}
    for index in range(_function("ggml-base", "gguf_get_n_kv", c_int64, c_void_p)(file)):
        key, kind = get("key", c_char_p, index).decode(), get("kv_type", c_int, index)
        if kind == _STRING:
            metadata[key] = get("val_str", c_char_p, index).decode(errors="replace")
        elif kind != _ARRAY:
            metadata[key] = get("val_data", POINTER(_NUMBERS[kind]), index)[0]
        elif (item := _NUMBERS.get(get("arr_type", c_int, index))) and (
            0 < (count := get("arr_n", c_size_t, index)) <= _MAX_PER_LAYER_ARRAY
        ):
            metadata[key] = get("arr_data", POINTER(item), index)[:count]
    metadata[TENSORS] = {
        get("tensor_name", c_char_p, index).decode(): get("tensor_size", c_size_t, index)
        for index in range(_function("ggml-base", "gguf_get_n_tensors", c_int64, c_void_p)(file))
    }
    _function("ggml-base", "gguf_free", None, c_void_p)(file)
    return metadata


def free_gpu_memory() -> tuple[tuple[int, ...], bool]:
    """Return the free bytes on each GPU that llama.cpp would use, and whether it is integrated."""
    type_of = _function("ggml-base", "ggml_backend_dev_type", c_int, c_void_p)
    size = POINTER(c_size_t)
    memory_of = _function("ggml-base", "ggml_backend_dev_memory", None, c_void_p, size, size)
    by_type: dict[int, list[int]] = {_DEDICATED_GPU: [], _INTEGRATED_GPU: []}
    for device in _devices():
        memory_of(device, free := c_size_t(), c_size_t())
        by_type.setdefault(type_of(device), []).append(free.value)
    dedicated = by_type[_DEDICATED_GPU]
    return tuple(dedicated or by_type[_INTEGRATED_GPU]), not dedicated


def buffer_types() -> dict[str, int]:
    """Return the buffer types that can hold a tensor, by names such as CPU and CUDA0."""
    type_of = _function("ggml-base", "ggml_backend_dev_buffer_type", c_void_p, c_void_p)
    name_of = _function("ggml-base", "ggml_backend_buft_name", c_char_p, c_void_p)
    return {name_of(kind).decode(): kind for kind in map(type_of, _devices()) if kind}


def _devices() -> list[int]:
    device_at = _function("ggml", "ggml_backend_dev_get", c_void_p, c_size_t)
    return [device_at(n) for n in range(_function("ggml", "ggml_backend_dev_count", c_size_t)())]
