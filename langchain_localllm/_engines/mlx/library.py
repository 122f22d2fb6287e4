"""Imports MLX and mlx-lm, and reads and sets the memory limits of MLX's device."""

import sys
import threading
import weakref
from contextlib import ExitStack
from unittest.mock import patch

import mlx.core as mx

from langchain_localllm._runtime.pool import POOL

from .. import hardware
from .spec import RELEASE

with ExitStack() as _importing:
    if sys.platform != "win32":
        import resource

        # mlx-lm sets the limits on open files to 2,048 and 4,096. A lowered hard limit can never
        # be raised again, and a server needs its sockets. So keep only the raising.
        _soft, _hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= _soft < 2048 and not 0 <= _hard < 2048:
            resource.setrlimit(resource.RLIMIT_NOFILE, (2048, _hard))
        _importing.enter_context(patch.object(resource, "setrlimit"))
    import mlx_lm
    from mlx_lm.models import cache

if not (_found := mlx_lm.__version__).startswith(RELEASE):
    raise ImportError(f'This class needs mlx-lm {RELEASE}x, not {_found}. Run pip install ".[mlx]"')

__all__ = ["WiredMemory", "borrow_cpu_stream", "cache", "free_memory", "mlx_lm", "mx", "on_gpu"]

_idle_streams: list[object] = []


def on_gpu() -> bool:
    return bool(mx.default_device() == mx.gpu)


def borrow_cpu_stream() -> None:
    """Give this thread a CPU stream of an earlier one. MLX never ends a stream's own thread."""
    stream = _idle_streams.pop() if _idle_streams else mx.new_thread_unsafe_stream(mx.cpu)
    mx.set_default_stream(stream)
    weakref.finalize(threading.current_thread(), _idle_streams.append, stream)


def free_memory() -> int:
    """Return the bytes that further weights and caches can take on MLX's device."""
    mx.clear_cache()
    device = mx.device_info() if on_gpu() else {}
    # macOS pages other programs out to make room, so there the limit is what Metal may wire.
    if limit := device.get("max_recommended_working_set_size"):
        return int(limit - mx.get_active_memory())
    return int(device.get("free_memory") or hardware.free_memory())


class WiredMemory:
    """Keeps macOS from paging weights out. The limit is process-wide, so all models share this."""

    @classmethod
    def shared(cls) -> object:
        return POOL.resources.get(__name__) or POOL.resources.setdefault(__name__, cls())

    def __init__(self) -> None:
        if on_gpu() and (limit := mx.device_info().get("max_recommended_working_set_size")):
            weakref.finalize(self, mx.set_wired_limit, mx.set_wired_limit(limit))
