"""A script that offers the CPU as an RPC device on a free loopback port, until its input closes.

Its arguments are the folder of ggml's libraries and the RPC plug-in.
"""

import ctypes
import os
import sys
import threading

if __name__ == "__main__":
    folder, plugin = sys.argv[1:]
    ggml = ctypes.CDLL(os.path.join(folder, "libggml.so"))
    ggml.ggml_backend_dev_by_type.restype = ctypes.c_void_p
    cpu, one = ctypes.c_void_p(ggml.ggml_backend_dev_by_type(0)), ctypes.c_size_t(1)
    serve = ctypes.CDLL(plugin).ggml_backend_rpc_start_server
    arguments = b"127.0.0.1:0", None, one, one, ctypes.byref(cpu)
    threading.Thread(target=serve, args=arguments, daemon=True).start()
    sys.stdin.read()
    os._exit(0)
