"""Keeps what a vendor's library prints off standard output, which may be JSON or an .npz file."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_REDIRECTING = threading.RLock()


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Sends standard output to standard error. That affects the whole process, so it is only for loading a model."""
    flush = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush
    with _REDIRECTING, ExitStack() as undo:
        # A daemon may have closed either.
        with suppress(OSError):
            saved = os.dup(1)
            undo.callback(os.close, saved)
            flush(None)
            os.dup2(2, 1)
            undo.callback(os.dup2, saved, 1)
            undo.callback(flush, None)
        yield
