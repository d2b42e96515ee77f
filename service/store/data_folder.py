"""Claims a data folder for one server, and repairs what a crash left in it."""

import fcntl
import re
import shutil
import sqlite3
from pathlib import Path
from typing import BinaryIO, Literal, get_args

from partita.basics.disk_sync import sync
from partita.basics.errors import InputError, quoted
from partita.service.resource_errors import is_disk_full
from partita.service.store.database import Database

Kind = Literal["models", "plans", "exports", "jobs"]
KINDS: tuple[Kind, ...] = get_args(Kind)
SCRATCH = "scratch"
_INDEX = "partita.db"
_OUR_NAME = re.compile("[0-9a-f]{16,}")


def claim(root: Path) -> tuple[BinaryIO, Database]:
    """Locks a data folder for this server, and opens its index. The lock lasts until it is closed."""
    shown = quoted(str(root))
    try:
        root.mkdir(parents=True, exist_ok=True)
        _refuse_foreign_files(root)
        lock = (root / "partita.lock").open("ab")
    except OSError as error:
        message = f"Can't write to the data folder {shown}: {error.strerror}. Choose another with --data-dir."
        raise InputError("bad-data-dir", message) from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        database = Database(root / _INDEX)
    except BaseException as error:
        lock.close()
        if isinstance(error, BlockingIOError):
            message = f"Another server is using the data folder {shown}. Stop it, or choose another --data-dir."
        elif is_disk_full(error):
            message = (
                f"Can't write to the data folder {shown}: {error}. If its disk is full, free 1 MB and start again. "
                "You may empty its scratch folder, or remove a folder in plans, which deletes that plan."
            )
        elif isinstance(error, sqlite3.Error):
            message = f"Can't open {_INDEX} in {shown}: {error}. Restore it, or choose another --data-dir."
        elif isinstance(error, OSError):
            message = f"Can't update the data folder {shown}: {error}. Check its permissions."
        else:
            raise
        raise InputError("bad-data-dir", message) from None
    for name in (*KINDS, SCRATCH):
        (root / name).mkdir(exist_ok=True)
    sync(root)
    return lock, database


def _refuse_foreign_files(root: Path) -> None:
    """Refuses a folder that someone else has filled, since `repair` would delete what the index doesn't list."""
    if (root / _INDEX).exists():
        return
    for name in (*KINDS, SCRATCH):
        if (root / name).is_dir() and any((root / name).iterdir()):
            raise InputError(
                "bad-data-dir",
                f"{quoted(str(root / name))} holds files, and there is no {_INDEX} beside it to say that they are "
                "Partita's. Choose an empty --data-dir.",
            )


def repair(root: Path, database: Database) -> set[int]:
    """Removes the folders that have no row in the index, and returns the positions of the rows that have no folder.

    A folder without a row was either deleted or never acknowledged to a client.
    """
    rows = database.rows("SELECT kind, id, position FROM entries")
    positions = {root / kind / entry_id: position for kind, entry_id, position in rows}
    for kind in (*KINDS, SCRATCH):
        for folder in (root / kind).glob("*"):
            if folder in positions:
                del positions[folder]
            elif _OUR_NAME.fullmatch(folder.name):
                shutil.rmtree(folder, ignore_errors=True)
    return set(positions.values())
