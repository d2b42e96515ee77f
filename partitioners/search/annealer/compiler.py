"""Compiles the searches' inner loops with numba, on first use, and keeps the result on disk."""

import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Kernels allocate nothing, so they do without reference counts. numba has no public switch for that.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def inner(function: _Function) -> _Function:
    """A function that only kernels call. It is inlined, since a call would copy dozens of arrays' headers."""
    return cast(_Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def kernel(function: _Function) -> _Function:
    """A function that Python calls. It runs without the GIL."""
    folder, usual = _cache_folder(), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = folder
    try:
        compiled = numba.njit(cache=bool(folder), **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = usual

    def call(*arguments: Any) -> Any:
        nonlocal compiled
        try:
            return compiled(*arguments)
        except (OSError, EOFError, pickle.UnpicklingError):
            # The disk is full or the cache is damaged. This process does without, and the next one starts it afresh.
            for index in Path(folder).glob("*/*.nbi") if folder else ():
                with suppress(OSError):
                    index.unlink()
            compiled = numba.njit(**_OPTIONS)(function)
            return compiled(*arguments)

    return function if numba.config.DISABLE_JIT else cast(_Function, call)


@cache
def _cache_folder() -> str:
    """The first folder that can be written, or "". Its name covers the sources: numba watches only a kernel's file."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for root in _cache_roots():
        with suppress(OSError):
            folder = root / f"kernels-{digest.hexdigest()[:16]}"
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return str(folder)
    return ""


def _cache_roots() -> Iterator[Path]:
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR)
    yield Path(__file__).parent / "__pycache__"
    with suppress(RuntimeError):
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "partita"
    with suppress(OSError, AttributeError):
        shared = Path(tempfile.gettempdir()) / f"partita-{os.getuid()}"
        shared.mkdir(mode=0o700, exist_ok=True)
        # The cache holds code, so no one else may have made the folder or be able to write to it.
        status = shared.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            yield shared
