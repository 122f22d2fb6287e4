"""Measures the memory that a model has taken, and compares that with its plan."""

import shutil
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil

from langchain_localllm._engines import hardware
from langchain_localllm._runtime.loaded import MemoryPlan

from .results import Result, verdict

_MIB = 1 << 20
# What no plan counts: the tokenizer, the grammars, the engine's own code and a GPU's context.
_OVERHEAD, _OVERHEAD_SHARE = 1024 * _MIB, 0.1
_DRIVER_OVERHEAD = 2048 * _MIB  # A GPU's libraries, in host memory.


class Usage(NamedTuple):
    host: int
    """This process's resident bytes. On Linux, those of mapped files are left out."""
    mapped: int
    gpus: dict[str, int]
    """The bytes in use on each NVIDIA GPU, by any program. Other GPUs are not measured."""

    def since(self, before: "Usage") -> "Usage":
        gpus = {
            name: max(0, used - before.gpus.get(name, used)) for name, used in self.gpus.items()
        }
        return Usage(max(0, self.host - before.host), max(0, self.mapped - before.mapped), gpus)


def measure_usage() -> Usage:
    memory = psutil.Process().memory_info()
    mapped = getattr(memory, "shared", 0)  # The system can drop these pages at any time.
    return Usage(memory.rss - mapped, mapped, _nvidia_usage())


def check_memory(plan: MemoryPlan, taken: Usage) -> Result:
    """Fail if more was taken than planned. Less is usual, since caches grow with use."""
    host_plan = plan.host_bytes + (plan.gpu_bytes if hardware.is_apple_silicon() else 0)
    # Elsewhere than on Linux, weights can count twice: as a mapped file, and as a repacked copy.
    counted_twice = 0 if sys.platform == "linux" else plan.host_bytes
    driver = _DRIVER_OVERHEAD if plan.gpu_bytes else 0
    fits = taken.host <= _limit(host_plan) + counted_twice + driver
    mapped = f" and mapped {_gigabytes(taken.mapped)}" if taken.mapped else ""
    summary = f"took {_gigabytes(taken.host)}{mapped}, planned {_gigabytes(host_plan)}"
    if plan.gpu_bytes and taken.gpus:
        on_gpus = sum(taken.gpus.values())
        contexts = max(1, sum(map(bool, taken.gpus.values())))
        fits = fits and on_gpus <= _limit(plan.gpu_bytes, contexts)
        summary += f"; on GPUs took {_gigabytes(on_gpus)}, planned {_gigabytes(plan.gpu_bytes)}"
    elif plan.gpu_bytes and not hardware.is_apple_silicon():
        summary += f"; the {_gigabytes(plan.gpu_bytes)} planned on GPUs were not measured"
    return verdict(fits, summary)


def describe_device(plan: MemoryPlan, taken: Usage) -> str:
    """Say where the engine put the model, and which GPUs' memory grew by it."""
    if not plan.gpu_bytes:
        vendor = hardware.find_gpu()
        unused = f", and not the {vendor} GPU: see `localllm info`" if vendor else ""
        return f"CPU{unused} ({plan.details})"
    grown = [f"{name} (+{_gigabytes(size)})" for name, size in taken.gpus.items() if size]
    return f"{', '.join(grown or plan.devices) or 'GPU'} ({plan.details})"


def _limit(planned: int, devices: int = 1) -> float:
    return planned * (1 + _OVERHEAD_SHARE) + devices * _OVERHEAD


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"


def _nvidia_usage() -> dict[str, int]:
    """Ask the driver's own tool, which works for every engine and opens no CUDA context."""
    query = ["--query-gpu=index,name,memory.used", "--format=csv,noheader,nounits"]
    if program := shutil.which("nvidia-smi"):
        # A GPU that shares the host's memory reports no number.
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            lines = subprocess.check_output([program, *query], text=True, timeout=10).splitlines()
            rows = (line.split(", ") for line in lines)
            return {f"GPU {index}, {name}": int(used) * _MIB for index, name, used in rows}
    return {}
