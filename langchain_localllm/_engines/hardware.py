"""Detects this machine's cores, memory and GPU."""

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
    """Count the usable performance cores. A step waits for its slowest thread, so others hurt."""
    logical = psutil.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    apple = _run_command("sysctl", "-n", "hw.perflevel0.physicalcpu") if is_apple_silicon() else ""
    # On a hybrid Intel chip, only the performance cores have two threads.
    is_hybrid = physical < logical < 2 * physical
    cores = int(apple) if apple else logical - physical if is_hybrid else physical
    return max(1, min(cores, _allowed_cpus() or cores))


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
