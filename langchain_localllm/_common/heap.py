"""Gives freed memory back to the system."""

import ctypes
import sys


def return_freed_heap() -> None:
    """Until it is asked, glibc keeps each thread's heap as large as its busiest moment made it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
