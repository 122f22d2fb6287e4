"""What this machine has."""

import math
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

_CPU_INFO = Path("/proc/cpuinfo")
_CGROUP = Path("/sys/fs/cgroup")


def performance_cores() -> int:
    """The threads to compute on. All wait for the slowest, so efficiency cores only slow a step."""
    logical = psutil.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    apple = _output("sysctl", "-n", "hw.perflevel0.physicalcpu") if is_apple_silicon() else ""
    # On a hybrid Intel chip, only the performance cores have two threads.
    is_hybrid = physical < logical < 2 * physical
    cores = int(apple) if apple else logical - physical if is_hybrid else physical
    return max(1, min(cores, _allowed_cpus() or cores))


def free_memory() -> int:
    available = int(psutil.virtual_memory().available)
    limit = _cgroup_numbers("memory.max")
    if not limit:
        return available
    # The container's own count includes file pages, which the kernel would give back.
    return min(available, limit[0] - int(psutil.Process().memory_info().rss))


def is_amd_cpu() -> bool:
    described = _CPU_INFO.read_text() if _CPU_INFO.exists() else platform.processor()
    return "AuthenticAMD" in described


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def find_gpu() -> str | None:
    """The kind of GPU present, whether or not an installed engine can use it."""
    if is_apple_silicon():
        return "Apple"
    if "GPU" in _output("nvidia-smi", "-L"):
        return "NVIDIA"
    if "gfx" in _output("rocminfo"):
        return "AMD"
    return None


def _allowed_cpus() -> int | None:
    counts = []
    if sys.platform != "darwin":
        counts.append(len(psutil.Process().cpu_affinity() or ()))
    if quota_and_period := _cgroup_numbers("cpu.max"):
        counts.append(math.ceil(quota_and_period[0] / quota_and_period[1]))
    return min(counts, default=None)


def _cgroup_numbers(name: str) -> list[int]:
    """The fields of a container's limit, or none where there is no limit."""
    file = _CGROUP / name
    fields = file.read_text().split() if file.exists() else []
    return [] if "max" in fields else [int(field) for field in fields]


def _output(program: str, *arguments: str) -> str:
    if not (path := shutil.which(program)):
        return ""
    try:
        result = subprocess.run([path, *arguments], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.strip() if result.returncode == 0 else ""
