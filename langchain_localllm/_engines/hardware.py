"""Detects this machine's cores, memory and GPU."""

import math
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from langchain_localllm._runtime.scheduling.runner import DraftCost

_CPU_INFO = Path("/proc/cpuinfo")
_CGROUP = Path("/sys/fs/cgroup")


def performance_cores() -> int:
    """Count the usable cores to compute on, as llama.cpp's own programs do.

    A step waits for its slowest thread, so efficiency cores are left out, except on Windows.
    """
    logical = psutil.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    apple = _run_command("sysctl", "-n", "hw.perflevel0.physicalcpu") if is_apple_silicon() else ""
    # On a hybrid Intel chip, only the performance cores have two threads.
    is_hybrid = physical < logical < 2 * physical and not is_windows()
    cores = int(apple) if apple else logical - physical if is_hybrid else physical
    return max(1, min(cores, _allowed_cpus() or cores))


def draft_cost(*, on_gpu: bool, is_quantized: bool = True) -> DraftCost:
    """Return what a draft costs on this kind of device.

    The longer a pass waits for its weights, the less a further token adds. A CPU hardly waits for
    quantised ones, and a graphics card mostly waits. Only the CPU's figures are measured.
    """
    if not on_gpu:
        return DraftCost(0.3, per_draft=0.4) if is_quantized else DraftCost(0.1)
    return DraftCost(0.2 if is_apple_silicon() else 0.04)


def free_memory() -> int:
    available = int(psutil.virtual_memory().available)
    limit = _cgroup_numbers("memory.max")
    if not limit:
        return available
    # Use our RSS, since the cgroup's own usage counts file pages that the kernel can reclaim.
    return min(available, limit[0] - int(psutil.Process().memory_info().rss))


def is_amd_cpu() -> bool:
    described = _CPU_INFO.read_text() if _CPU_INFO.exists() else platform.processor()
    return "AuthenticAMD" in described


def has_amx() -> bool:
    return _CPU_INFO.exists() and "amx_int8" in _CPU_INFO.read_text()


def is_windows() -> bool:
    return sys.platform == "win32"


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def find_gpu() -> str | None:
    """Return the GPU's vendor or None, whether or not an installed engine can use it."""
    if is_apple_silicon():
        return "Apple"
    if "GPU" in _run_command("nvidia-smi", "-L"):
        return "NVIDIA"
    if "gfx" in _run_command("rocminfo"):
        return "AMD"
    return None


def is_gpu_hidden() -> bool:
    """Whether the user has hidden every GPU from this process."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def cuda_driver() -> tuple[int, ...]:
    """Return the newest CUDA version that NVIDIA's driver runs, or () without one."""
    return _version(r"CUDA (?:UMD )?Version: (\d+)\.(\d+)", _run_command("nvidia-smi"))


def cuda_toolkit() -> tuple[int, ...]:
    """Return the version of the installed CUDA toolkit, or () without one."""
    return _version(r"release (\d+)\.(\d+)", _run_command("nvcc", "--version"))


def compute_capability() -> float:
    """Return the lowest compute capability among NVIDIA's GPUs, or 0 if none is reported."""
    listed = _run_command("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return min(map(float, re.findall(r"\d+\.\d+", listed)), default=0)


def _version(pattern: str, text: str) -> tuple[int, ...]:
    found = re.search(pattern, text)
    return tuple(map(int, found.groups())) if found else ()


def _allowed_cpus() -> int | None:
    counts = []
    if sys.platform != "darwin":
        counts.append(len(psutil.Process().cpu_affinity() or ()))
    if quota_and_period := _cgroup_numbers("cpu.max"):
        counts.append(math.ceil(quota_and_period[0] / quota_and_period[1]))
    return min(counts, default=None)


def _cgroup_numbers(name: str) -> list[int]:
    """Return the numbers in a cgroup limit file, or an empty list if there is no limit."""
    file = _CGROUP / name
    fields = file.read_text().split() if file.exists() else []
    return [] if "max" in fields else [int(field) for field in fields]


def _run_command(program: str, *arguments: str) -> str:
    if not (path := shutil.which(program)):
        return ""
    try:
        result = subprocess.run([path, *arguments], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.strip() if result.returncode == 0 else ""
