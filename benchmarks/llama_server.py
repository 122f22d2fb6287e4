"""Builds and runs llama-server from the source that llama-cpp-python was compiled from."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.models import llama_cpp_source, made_once

_FLAGS = [
    *("-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=OFF", "-DLLAMA_OPENSSL=OFF"),
    *("-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF"),
    *("-DLLAMA_BUILD_UI=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"),  # Its web page is a download.
]


def binary():
    """CMAKE_ARGS applies here as it does to llama-cpp-python, so both get the same GPU support."""
    source = llama_cpp_source()

    def build(path):
        cmake = shutil.which("cmake", path=Path(sys.executable).parent)
        folder, own = path.parent / "build", os.environ.get("CMAKE_ARGS", "").split()
        subprocess.run([cmake, "-S", source, "-B", folder, *_FLAGS, *own], check=True)
        target = ["--target", "llama-server", "--parallel", str(os.cpu_count())]
        subprocess.run([cmake, "--build", folder, *target], check=True)
        (folder / "bin" / "llama-server").rename(path)

    return made_once(f"{source.name}-server", build)


@contextmanager
def running(model, flags):
    """Yield the server's address, which is on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [binary(), "-m", model, "--host", "127.0.0.1", "--port", str(port), *flags]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while not _is_ready(f"http://127.0.0.1:{port}/health"):
            if server.poll() is not None:
                raise RuntimeError(f"llama-server has exited. Run it to see why: {command}")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.terminate()
        server.wait()


def _is_ready(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
