"""Calls ggml's C interface directly, to read a GGUF file's metadata and to load its plug-ins."""

import ctypes
import os
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int8, c_int64, c_size_t, c_uint8, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

FOLDER = Path(llama_cpp.llama_cpp._base_path)
"""Where the libraries are: in the package, or at LLAMA_CPP_LIB_PATH."""
TENSORS = "tensors"
"""A key that we add to the metadata: the bytes of each tensor, by name."""

_STRING, _ARRAY = 8, 9
_NUMBERS: dict[int, Any] = {
    **dict(enumerate((c_uint8, c_int8, ctypes.c_uint16, ctypes.c_int16, ctypes.c_uint32, c_int))),
    **dict(enumerate((ctypes.c_float, c_bool), start=6)),
    **dict(enumerate((ctypes.c_uint64, c_int64, ctypes.c_double), start=10)),
}
_MAX_PER_LAYER_ARRAY = 1024


class _InitParameters(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


@cache
def function(library: str, name: str, result: Any, *arguments: Any) -> Any:
    """Return a C function of one of the engine's libraries, with its types declared."""
    # A wheel has a copy of each library under each of its names, and each copy has its own state.
    # A search from libllama finds the one that it uses. Windows has no copies, and no such search.
    found = load_shared_library(library if sys.platform == "win32" else "llama", FOLDER)[name]
    found.restype, found.argtypes = result, arguments
    return found


def cache_type(name: str) -> int:
    return {"bf16": 30}.get(name) or int(getattr(llama_cpp, f"GGML_TYPE_{name.upper()}"))


def read_metadata(path: Path) -> dict[str, Any] | None:
    """Return a GGUF file's metadata without its vocabulary, or None if the file is damaged."""
    open_file = function("ggml-base", "gguf_init_from_file", c_void_p, c_char_p, _InitParameters)
    file = open_file(os.fsencode(path), _InitParameters(no_alloc=True))
    if not file:
        return None

    def get(what: str, result: Any, index: int) -> Any:
        return function("ggml-base", f"gguf_get_{what}", result, c_void_p, c_int64)(file, index)

    metadata: dict[str, Any] = {}
    for index in range(function("ggml-base", "gguf_get_n_kv", c_int64, c_void_p)(file)):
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
        for index in range(function("ggml-base", "gguf_get_n_tensors", c_int64, c_void_p)(file))
    }
    function("ggml-base", "gguf_free", None, c_void_p)(file)
    return metadata


def load_plugins() -> None:
    """Load the back ends that a build keeps as plug-ins beside its library.

    llama.cpp would otherwise look for them in the working directory, and run what it finds.
    """
    count = function("ggml", "ggml_backend_reg_count", c_size_t)
    if not count():
        function("ggml", "ggml_backend_load_all_from_path", None, c_char_p)(os.fsencode(FOLDER))
    if not count():
        raise ImportError(
            f"The llama.cpp in {FOLDER} has no back end. Put the ggml-cpu plug-ins of its release "
            "into that folder.",
            name="llama_cpp",
        )
