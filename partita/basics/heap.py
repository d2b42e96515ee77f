"""The C library's heap."""

import ctypes
import sys


def trim_heap() -> None:
    """Gives the heap's free pages back to the system. glibc keeps those that lie below a block in use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
