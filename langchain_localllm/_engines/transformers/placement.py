"""Chooses the device and the dtype where the user has not."""

from collections.abc import Callable
from typing import Any

import torch

from .. import hardware


def choose_device_map() -> str:
    if torch.cuda.is_available() or torch.xpu.is_available():
        return "auto"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def choose_dtype(
    device_map: Any,
    *,
    saved: Any,
    quantised: bool,
    overflows_float16: bool,
    parameters: Callable[[], int],
) -> Any:
    """Return float32 on a CPU if it fits, and otherwise a half precision that suits the model."""
    if quantised:
        return "auto"  # The quantiser decides, and its weights must not be cast.
    device = _main_device(device_map)
    is_cuda = device == "cuda"
    lacks_bfloat16 = is_cuda and not torch.cuda.is_bf16_supported(including_emulation=False)
    # Most CPUs only emulate half precision.
    if device == "cpu" or (lacks_bfloat16 and overflows_float16):
        gpus = range(torch.cuda.device_count() if lacks_bfloat16 else 0)
        free = free_memory({torch.device("cuda", index) for index in gpus})
        return torch.float32 if 4 * parameters() < 0.7 * free else torch.bfloat16
    wants_float16 = lacks_bfloat16 or saved == torch.float16
    return torch.float16 if wants_float16 and not overflows_float16 else torch.bfloat16


def free_memory(devices: set[torch.device]) -> int:
    gpus = [device for device in devices if device.type == "cuda"]
    # What torch has reserved and is not using counts as free.
    unused = sum(torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu) for gpu in gpus)
    return unused + sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus) or hardware.free_memory()


def return_cached_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def _main_device(device_map: Any) -> str:
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    place = next((p for p in places if str(p) not in ("cpu", "disk")), "cpu")
    if isinstance(place, int) or place in ("auto", "balanced", "balanced_low_0", "sequential"):
        return "cuda" if torch.cuda.is_available() else choose_device_map().replace("auto", "xpu")
    return str(torch.device(place).type)
