"""Builds and runs llama-server from the source that llama-cpp-python was compiled from."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from benchmarks import loopback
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
    port = loopback.free_port()
    command = [binary(), "-m", model, "--host", loopback.HOST, "--port", str(port), *flags]
    url = f"http://{loopback.HOST}:{port}"
    with loopback.serving(command, f"{url}/health"):
        yield f"{url}/v1"
