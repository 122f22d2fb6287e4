"""Chooses the device and the dtype where the user has not."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from .. import hardware, install

_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")


def choose_device_map() -> str:
    if torch.cuda.is_available() or torch.xpu.is_available():
        return "auto"
    return "mps" if torch.backends.mps.is_available() else "cpu"


@cache
def warn_once_of_unused_gpu() -> None:
    if cure := cure_for_unused_gpu():
        warnings.warn(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. To stay on the "
            f'CPU, pass device_map="cpu". Or run: {cure}',
            stacklevel=2,
        )


def cure_for_unused_gpu() -> str | None:
    """Return the command that installs a torch for this machine's GPU, if torch sees none."""
    if choose_device_map() != "cpu" or hardware.is_gpu_hidden():
        return None
    gpu = hardware.find_gpu()
    has_build = gpu == "NVIDIA" or (gpu == "AMD" and not hardware.is_windows())
    return install.reinstall_torch() if has_build else None


def room_on(device_map: Any) -> int | None:
    """Return the free bytes on the device that `device_map` names, or None if it has several."""
    if isinstance(device_map, dict) or device_map in (*_SPREADING, "disk"):
        return None
    kind = _main_device(device_map)
    if kind in ("cpu", "mps"):
        return hardware.free_memory() if kind == "cpu" else _room_on_mps()
    if kind != "cuda" or not torch.cuda.is_available():
        return None
    return free_memory(
        {torch.device(f"cuda:{device_map}" if str(device_map).isdigit() else device_map)}
    )


def _room_on_mps() -> int:
    """Up to Metal's limit, macOS makes room by compressing and swapping other programs."""
    left = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return max(int(left), hardware.free_memory())


def is_out_of_memory(error: Exception) -> bool:
    # Apple's back end raises a plain RuntimeError.
    is_from_mps = "MPS backend out of memory" in str(error) or "Invalid buffer size" in str(error)
    return isinstance(error, torch.OutOfMemoryError) or is_from_mps


def devices_of(model: Any) -> tuple[str, ...]:
    """Name the places of a model's weights. Those that accelerate has offloaded are on "meta"."""
    places = [str(weight.device) for weight in model.parameters() if not weight.is_meta]
    offloaded = (getattr(model, "hf_device_map", None) or {}).values()
    places += [place for place in offloaded if place in ("cpu", "disk")]
    return tuple(dict.fromkeys("CPU" if place == "cpu" else place for place in places))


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
    if isinstance(place, int) or place in _SPREADING:
        return "cuda" if torch.cuda.is_available() else choose_device_map().replace("auto", "xpu")
    return str(torch.device(place).type)
