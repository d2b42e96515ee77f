"""The SQLite index: its schema, its migrations and its connections."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, quoted

# Step N takes a database from schema version N to N + 1. A released step never changes.
MIGRATIONS = (
    """
    CREATE TABLE entries (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        kind TEXT NOT NULL,
        id TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        created REAL NOT NULL,
        used REAL NOT NULL,
        about TEXT NOT NULL,
        UNIQUE (kind, id)
    );
    CREATE INDEX entries_by_use ON entries (used);
    CREATE INDEX entries_by_age ON entries (kind, position);
    CREATE TABLE requests (
        key TEXT PRIMARY KEY,
        entry INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE
    ) WITHOUT ROWID;
    CREATE INDEX requests_by_entry ON requests (entry);
    CREATE TABLE unsynced_files (
        entry INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE,
        name TEXT NOT NULL,
        content BLOB NOT NULL
    );
    CREATE TABLE ended_jobs (
        id TEXT PRIMARY KEY,
        ended REAL NOT NULL,
        record TEXT NOT NULL
    );
    CREATE INDEX ended_jobs_by_age ON ended_jobs (ended);
    """,
)


class Database:
    """One writer at a time, whose commits are durable, and readers that never wait for it. Safe between threads."""

    def __init__(self, path: Path, migrations: Sequence[str] = MIGRATIONS) -> None:
        self._writing = threading.Lock()
        self._reading = threading.Lock()
        self._writer = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
        try:
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
                self._writer.execute(f"PRAGMA {pragma}")
            self._migrate(path, migrations)
        except BaseException:
            self._writer.close()
            raise
        self._reader = sqlite3.connect(path, check_same_thread=False, isolation_level=None)

    def _migrate(self, path: Path, migrations: Sequence[str]) -> None:
        (version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if version > len(migrations):
            raise InputError(
                "newer-store",
                f"A newer Partita wrote {quoted(str(path))} (schema {version}; this one reads up to "
                f"{len(migrations)}). Upgrade Partita, or choose another --data-dir.",
            )
        for reached, step in enumerate(migrations[version:], version + 1):
            self._writer.executescript(f"BEGIN; {step}; PRAGMA user_version = {reached}; COMMIT;")

    def rows(self, query: str, *values: Any) -> list[Any]:
        with self._reading:
            return self._reader.execute(query, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._writing, self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            yield self._writer

    def close(self) -> None:
        with self._writing, self._reading:
            self._reader.close()
            self._writer.close()
