"""Finds out whether the build's AMX kernels work, before they can kill the process.

GCC 12 drops the stores that configure AMX tiles unless it is given two flags. A library does not
record its flags, so a child process tries the kernels.
"""

import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

import llama_cpp as lib

from .. import hardware, install
from . import ggml

_PROBE = Path(__file__).with_name("amx_probe.py")


@cache
def is_broken() -> bool:
    """Whether to do without AMX. If so, warn once with the command that rebuilds the engine."""
    if not (hardware.has_amx() and _is_built_in()) or _multiplies("AMX"):
        return False
    warnings.warn(
        "This build of llama-cpp-python crashes in its AMX kernels, as those from GCC 12 do. "
        f"They are turned off, which halves the speed of prompts and batches. To mend it, run: "
        f"{install.recompile_llama_cpp()}",
        stacklevel=2,
    )
    return True


def _is_built_in() -> bool:
    return b"AMX_INT8 = 1" in lib.llama_print_system_info()


def _multiplies(buffer_type: str) -> bool:
    """Whether a child process survives a product with weights in this buffer type."""
    command = [sys.executable, "-I", str(_PROBE), str(ggml.FOLDER), buffer_type]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
