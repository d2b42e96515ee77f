"""The connections to the SQLite index. Its tables are defined in `partita.migrations.data_folder`."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from partita.migrations.data_folder import migrate


class Database:
    """A writing connection, whose commits are durable, and a reading one that never waits for it. It is thread-safe."""

    def __init__(self, path: Path) -> None:
        """Opens the index at `path`, and migrates it and the data folder that it is in."""
        self._write_lock = threading.Lock()
        self._read_lock = threading.Lock()
        self._writer = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
        try:
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
                self._writer.execute(f"PRAGMA {pragma}")
            migrate(self._writer, path.parent)
        except BaseException:
            self._writer.close()
            raise
        self._reader = sqlite3.connect(path, check_same_thread=False, isolation_level=None)

    def rows(self, query: str, *values: Any) -> list[Any]:
        with self._read_lock:
            return self._reader.execute(query, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._write_lock, self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            yield self._writer

    def close(self) -> None:
        with self._write_lock, self._read_lock:
            self._reader.close()
            self._writer.close()
