"""Syncing files, and telling that the disk is full."""

import errno
import os
import shutil
import sqlite3
from pathlib import Path

from partita.basics.errors import PartitaError

# Kept free, so that the index can still record a deletion.
_RESERVE_BYTES = 1 << 20
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ADVICE = "Delete plans or models, lower --max-store, or give --data-dir more space."


def sync(path: Path) -> None:
    """Makes a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def require_space(folder: Path, needed: int) -> None:
    free = max(shutil.disk_usage(folder).free - _RESERVE_BYTES, 0)
    if needed > free:
        raise PartitaError("disk-full", f"The server needs {needed:,} bytes of disk, and has {free:,} free. {_ADVICE}")


def as_disk_full(error: BaseException) -> PartitaError | None:
    """The error to show, if `error` says that the disk is full."""
    full = (isinstance(error, OSError) and error.errno in _FULL) or getattr(error, "sqlite_errorcode", None) in (
        sqlite3.SQLITE_FULL,
        sqlite3.SQLITE_IOERR_WRITE,
        sqlite3.SQLITE_IOERR_SHMSIZE,
    )
    return PartitaError("disk-full", f"The server's disk is full. {_ADVICE}") if full else None
