"""The C library's heap."""

import ctypes
import sys

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Gives the heap's free pages back to the system. glibc keeps those that lie below a block in use."""
    if _malloc_trim:
        _malloc_trim(0)
