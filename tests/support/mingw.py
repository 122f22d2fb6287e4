"""Cross-compiles llama-cpp-python for Windows, since it publishes no wheel on PyPI."""

import os
import shutil
import subprocess
from functools import partial
from importlib.metadata import distribution

from tests.support import debian
from tests.support.models import llama_cpp_source, made_once

_RUNTIME = ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll")
# MinGW 10 declares these only for processes. Those for threads have the same layout and values.
_ALIASES = " ".join(
    f"-DTHREAD_POWER_THROTTLING_{name}=PROCESS_POWER_THROTTLING_{name}"
    for name in ("STATE", "CURRENT_VERSION", "EXECUTION_SPEED")
)
# On Windows, GCC does not align the stack for AVX, so its aligned moves would crash.
_COMPILER_FLAGS = f"-O2 -DNDEBUG -Wa,-muse-unaligned-vector-move {_ALIASES}"
_FLAGS = [
    *("-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=x86_64", "-DBUILD_SHARED_LIBS=ON"),
    *(f"-DCMAKE_{language}_FLAGS_RELEASE={_COMPILER_FLAGS}" for language in ("C", "CXX")),
    *("-DCMAKE_BUILD_TYPE=Release", "-DGGML_OPENMP=OFF", "-DLLAMA_BUILD_COMMON=OFF"),
    *(f"-DGGML_{feature}=ON" for feature in ("AVX", "AVX2", "FMA", "F16C")),
]


def llama_cpp_for_windows():
    """Return a folder for PYTHONPATH, with the installed release's Python files and its DLLs."""
    installed = distribution("llama-cpp-python")

    def make(path):
        for file in installed.files:
            if file.suffix == ".py" or file.name == "METADATA":
                (path / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file.locate(), path / file)
        (path / "llama_cpp/lib").mkdir()
        for library in _compile(path.with_name("build")):
            shutil.copy(library, path / "llama_cpp/lib")

    return made_once(f"llama-cpp-python-{installed.version}-windows", make)


def _compile(folder):
    """Build libllama and ggml, and return their DLLs with those of the compiler's runtime."""
    root = made_once("mingw-debian", partial(debian.unpack, ["g++-mingw-w64-x86-64-posix"]))
    tools = root / "usr/bin/x86_64-w64-mingw32"
    compilers = {"C": "gcc-posix", "CXX": "g++-posix", "RC": "windres"}
    chosen = [f"-DCMAKE_{key}_COMPILER={tools}-{name}" for key, name in compilers.items()]
    environment = os.environ | {"PATH": f"{tools.parent}{os.pathsep}{os.environ['PATH']}"}
    run = partial(subprocess.run, check=True, env=environment)
    run(["cmake", "-S", llama_cpp_source(), "-B", folder, *_FLAGS, *chosen])
    run(["cmake", "--build", folder, "--target", "llama", "--parallel", str(os.cpu_count())])
    return [*folder.glob("bin/*.dll"), *(next(root.rglob(name)) for name in _RUNTIME)]
