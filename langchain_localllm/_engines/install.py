"""The pip commands that install an engine for this system, this Python and this GPU.

The wheels' indexes and requirements are those in llama-cpp-python's README and in PyTorch's
release notes.
"""

import sys

from . import hardware

_LLAMA_CPP = '"llama-cpp-python>=0.3.36,<0.4"'
_LLAMA_CPP_WHEELS = "https://abetlen.github.io/llama-cpp-python/whl"
_TORCH_WHEELS = "https://download.pytorch.org/whl"
_CMAKE_FLAGS = {"NVIDIA": "-DGGML_CUDA=on", "AMD": "-DGGML_HIP=on", "Apple": "-DGGML_METAL=on"}
_CUDA_WHEELS = ((13, 2), (13, 0), (12, 5), (12, 4), (12, 3), (12, 2), (12, 1), (11, 8))
# By CUDA's major version: the lowest and the highest compute capability of its wheels.
_CAPABILITIES = {11: (6.0, 8.9), 12: (6.0, 99), 13: (7.5, 99)}
_NEWEST_PYTHON_OF_GPU_WHEELS = (3, 12)
# pip keeps an installed release, and reuses a cached wheel whatever its build flags were.
_AGAIN = "--force-reinstall --no-cache-dir --no-deps"
# Without these, GCC 12 drops the stores that configure AMX tiles.
_AMX_FLAGS = "-fno-tree-dse -fno-dse"


def command_for(extra: str) -> str:
    """Return what to run in a clone of the project in order to install one of its extras."""
    plain = f'pip install ".[{extra}]"'
    if extra == "llamacpp":
        return _llama_cpp('".[llamacpp]"')
    if extra == "transformers" and hardware.is_windows() and hardware.find_gpu() == "NVIDIA":
        return f"{reinstall_torch()}; {plain}"  # The default torch for Windows has no CUDA.
    return plain


def reinstall_llama_cpp() -> str:
    """Return the command that replaces llama-cpp-python by a build for this machine's GPU."""
    return _llama_cpp(f"{_AGAIN} {_LLAMA_CPP}")


def recompile_llama_cpp(*cmake_flags: str) -> str:
    """Return the command that compiles llama-cpp-python again, for this machine's GPU and CPU."""
    return _compile(f"{_AGAIN} {_LLAMA_CPP}", *cmake_flags)


def reinstall_torch() -> str:
    """Return the command that installs torch for this machine's NVIDIA or AMD GPU."""
    if hardware.find_gpu() == "AMD":
        build = "rocm7.2"
    else:
        driver, capability = hardware.cuda_driver(), hardware.compute_capability()
        build = "cu130" if driver >= (13, 0) and capability >= 7.5 else "cu126"
    return f"pip install --force-reinstall torch --index-url {_TORCH_WHEELS}/{build}"


def _llama_cpp(arguments: str) -> str:
    if not (wheel := _llama_cpp_wheel()):
        return _compile(arguments)
    index = f"--only-binary llama-cpp-python --extra-index-url {_LLAMA_CPP_WHEELS}/{wheel}"
    return f"pip install {arguments} {index}"


def _llama_cpp_wheel() -> str | None:
    """Return the name of the prebuilt wheel's index, or None if no wheel suits this machine."""
    gpu = hardware.find_gpu()
    if gpu is None:
        return "cpu"
    if gpu == "AMD":
        return "hip-radeon" if hardware.is_windows() else "rocm72"
    if sys.version_info[:2] > _NEWEST_PYTHON_OF_GPU_WHEELS:
        return None
    return "metal" if gpu == "Apple" else _cuda_wheel()


def _cuda_wheel() -> str | None:
    cuda, capability = (
        hardware.cuda_toolkit() or hardware.cuda_driver(),
        hardware.compute_capability(),
    )
    for major, minor in _CUDA_WHEELS:
        lowest, highest = _CAPABILITIES[major]
        if (major, minor) <= cuda and lowest <= capability <= highest:
            return f"cu{major}{minor}"
    return None


def _compile(arguments: str, *cmake_flags: str) -> str:
    flags = filter(None, [_CMAKE_FLAGS.get(hardware.find_gpu() or ""), *cmake_flags])
    variables = {"CMAKE_ARGS": " ".join(flags), "CXXFLAGS": _AMX_FLAGS * hardware.has_amx()}
    form = '$env:{}="{}"; ' if hardware.is_windows() else '{}="{}" '  # PowerShell, or a POSIX shell
    settings = "".join(form.format(name, value) for name, value in variables.items() if value)
    return f"{settings}pip install {arguments}"
