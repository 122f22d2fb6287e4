"""Real devices without a GPU: llama.cpp's RPC servers, on loopback. This needs Linux.

To llama.cpp an RPC device is a GPU whose buffers are not host memory, so offload, splits and
copies of the KV cache run as they do on a card.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from ctypes import c_char_p, c_void_p
from functools import cache
from pathlib import Path

import psutil

from langchain_localllm._engines.llama_cpp import ggml, native, rpc
from tests.support.models import llama_cpp_source, made_once
from tests.support.processes import until


def compile_library(path, sources, *flags):
    """Compile a few of ggml's files against the installed libraries."""
    root = llama_cpp_source() / "ggml"
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-shared", "-fPIC", "-DNDEBUG"]
    command += [f"-I{root / 'include'}", f"-I{root / 'src'}", "-o", path]
    command += [root / "src" / source for source in sources]
    subprocess.run([*command, f"-L{ggml.FOLDER}", "-lggml-base", *flags], check=True)


def plugin():
    """The RPC back end, which the usual build leaves out."""
    sources = [f"ggml-rpc/{name}.cpp" for name in ("ggml-rpc", "log", "transport")]
    return made_once(
        f"libggml-rpc-{native.RELEASE}.so",
        lambda path: compile_library(path, sources, "-DGGML_BACKEND_DL", "-pthread"),
    )


@cache
def load_plugin():
    native.initialize()
    assert ggml.function("ggml", "ggml_backend_load", c_void_p, c_char_p)(bytes(plugin()))


@contextmanager
def server():
    """Yield the process of a new server, whose `address` is its "host:port"."""
    script = Path(__file__).with_name("rpc_server.py")
    command = [sys.executable, "-I", script, ggml.FOLDER, plugin()]
    with psutil.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        until(lambda: any(one.status == "LISTEN" for one in process.net_connections()))
        process.address = "{}:{}".format(*process.net_connections()[0].laddr)
        yield process


_gpu_servers = ExitStack()


@cache
def add_gpus():
    """Give this process two devices that every model takes for local GPUs, until it ends."""
    load_plugin()
    # Unlike a GPU, a server forgets every model's graphs when one model frees a buffer.
    os.environ["LLAMA_GRAPH_REUSE_DISABLE"] = "1"
    register = ggml.function("ggml", "ggml_backend_device_register", None, c_void_p)
    gpus = [rpc.devices_of(_gpu_servers.enter_context(server()).address)[0] for _ in range(2)]
    for gpu in gpus:
        register(gpu.handle)
    return gpus
