"""Recognizes a full disk and a lack of file descriptors, which are neither bugs nor the fault of a request."""

import errno
import shutil
import sqlite3
from pathlib import Path

from partita.basics.errors import PartitaError

# Uploads leave this much free, so that the index can still record how a job ended.
_RESERVE_BYTES = 1 << 20
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_INDEX_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
_ADVICE = "Delete plans or models, lower --max-store, or give --data-dir more space."


def require_space(folder: Path, needed: int) -> None:
    """Raises `disk-full` unless the folder's disk has room for `needed` more bytes."""
    free = max(shutil.disk_usage(folder).free - _RESERVE_BYTES, 0)
    if needed > free:
        raise PartitaError("disk-full", f"The server needs {needed:,} bytes of disk, and has {free:,} free. {_ADVICE}")


def is_disk_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) in _FULL or getattr(error, "sqlite_errorcode", None) in _INDEX_FULL


def is_out_of_descriptors(error: BaseException | None) -> bool:
    return getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)


def as_resource_error(error: BaseException) -> PartitaError | None:
    """The error to show the client if `error` is from a full disk or a lack of descriptors, and otherwise None."""
    if is_out_of_descriptors(error):
        return PartitaError("out-of-descriptors", "The server has too many files open. Try again shortly.")
    return PartitaError("disk-full", f"The server's disk is full. {_ADVICE}") if is_disk_full(error) else None
