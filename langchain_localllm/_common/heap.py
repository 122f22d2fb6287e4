"""Gives freed memory back to the system."""

import ctypes
import sys


def return_freed_heap() -> None:
    """Call glibc's `malloc_trim`. Otherwise each thread's heap stays at its peak size."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
