"""A script that multiplies two small matrices in one of ggml's CPU buffer types, on Linux.

Its arguments are the libraries' folder and the buffer type's name. It imports nothing of ours, so
that it starts quickly.
"""

import ctypes
import os
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from itertools import takewhile
from typing import Any

_F32, _Q4_0, _CPU = 0, 2, 0
_WIDTH, _ROWS, _TOKENS = 256, 64, 32  # A single token would not use the tiles.


class _InitParameters(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def multiply(folder: str, buffer_type: str) -> bool:
    """Run the product. Return False if the CPU offers no such buffer type."""
    library = ctypes.CDLL(os.path.join(folder, "libggml.so"))

    def call(name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
        function = getattr(library, f"ggml_{name}")
        function.restype = returns
        result = function(*arguments)
        return c_void_p(result) if returns is c_void_p else result

    if not call("backend_reg_count", returns=c_size_t):
        call("backend_load_all_from_path", os.fsencode(folder))
    cpu = call("backend_dev_by_type", _CPU)
    registry = call("backend_dev_backend_reg", cpu)
    address = call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    extras = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address.value)(cpu)
    kinds = map(c_void_p, takewhile(bool, extras))
    named = {call("backend_buft_name", kind, returns=c_char_p).decode(): kind for kind in kinds}
    if buffer_type not in named:
        return False

    of_weights, of_graph = (call("init", _InitParameters(1 << 20, None, True)) for _ in range(2))
    weights = call("new_tensor_2d", of_weights, _Q4_0, c_int64(_WIDTH), c_int64(_ROWS))
    inputs = call("new_tensor_2d", of_graph, _F32, c_int64(_WIDTH), c_int64(_TOKENS))
    graph, backend = call("new_graph", of_graph), call("backend_dev_init", cpu, None)
    call("build_forward_expand", graph, call("mul_mat", of_graph, weights, inputs))
    call("backend_alloc_ctx_tensors_from_buft", of_weights, named[buffer_type])
    call("backend_alloc_ctx_tensors", of_graph, backend)
    for tensor in (weights, inputs):
        size = call("nbytes", tensor, returns=c_size_t)
        call("backend_tensor_set", tensor, bytes(size), c_size_t(0), c_size_t(size))
    return bool(call("backend_graph_compute", backend, graph, returns=c_int) == 0)


if __name__ == "__main__" and sys.platform == "linux":
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is expected, and needs no dump.
    print("multiplied" if multiply(*sys.argv[1:]) else "absent")
