"""Brings a server's data folder up to date: its SQLite index, and the files that the index lists.

The index's `user_version` counts the steps that the folder has been through. A step's changes to the index commit
together with that number, and its changes to files are on disk before then and are safe to repeat. So if a server is
killed during a step, the next one to start runs the whole step again.
"""

import base64
import json
import re
import shutil
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from partita.basics.disk_sync import sync
from partita.basics.errors import InputError, quoted

Step: TypeAlias = Callable[[sqlite3.Connection, Path], None]
"""Takes the index, in an open transaction, and the data folder."""

_FIRST_SCHEMA = """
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
    CREATE INDEX ended_jobs_by_age ON ended_jobs (ended)
"""


def _create_index(index: sqlite3.Connection, root: Path) -> None:
    # One statement at a time, since `executescript` would commit the open transaction.
    for statement in _FIRST_SCHEMA.split(";"):
        index.execute(statement)


def _remove_stored_zips(index: sqlite3.Connection, root: Path) -> None:
    """Version 0.1 stored a bundle's zip once it had been downloaded. The server makes a zip as it sends it."""
    for folder in (root / "zips").glob("*"):
        if re.fullmatch("[0-9a-f]{16,}", folder.name):
            shutil.rmtree(folder, ignore_errors=True)
    index.execute("DELETE FROM entries WHERE kind = 'zips'")
    with suppress(OSError):
        (root / "zips").rmdir()


def _write_unsynced_files(index: sqlite3.Connection, root: Path) -> None:
    """Version 0.1 kept the files of small entries in the index until it had synced them. The index is the safe copy."""
    query = "SELECT kind, id, name, content FROM unsynced_files JOIN entries ON entry = position"
    for kind, entry_id, name, content in index.execute(query).fetchall():
        _write_durably(root, Path(kind, entry_id, name), content)
    index.execute("DROP TABLE unsynced_files")


def _move_graphs_into_files(index: sqlite3.Connection, root: Path) -> None:
    """Version 0.1 kept a job's small JSON graph inside `request.json`, though it listed it among the model's files."""
    for (job_id,) in index.execute("SELECT id FROM entries WHERE kind = 'jobs'").fetchall():
        job = Path("jobs", job_id)
        request = _read_object(root / job / "request.json")
        if graph := request.pop("graph", None):
            _write_durably(root, job / "model" / "model", base64.urlsafe_b64decode(graph))
            _write_durably(root, job / "request.json", json.dumps(request).encode())


def _complete_descriptions(index: sqlite3.Connection, root: Path) -> None:
    """Version 0.1 recorded less about its jobs and plans in the column `about`. It had neither sweeps nor state."""
    for position, kind, entry_id, text in index.execute("SELECT position, kind, id, about FROM entries").fetchall():
        about = json.loads(text)
        if kind == "jobs" and "kind" not in about:
            about |= {"kind": "partition", "model_name": ""}
        elif kind == "plans" and "sizes" not in about["outline"]:
            about["outline"]["sizes"] = _sizes_of(_read_object(root / kind / entry_id / "plan.json"))
            about["has_state"] = False
        else:
            continue
        index.execute("UPDATE entries SET about = ? WHERE position = ?", (json.dumps(about), position))


STEPS: tuple[Step, ...] = (
    _create_index,
    _remove_stored_zips,
    _write_unsynced_files,
    _move_graphs_into_files,
    _complete_descriptions,
)
"""Step N takes a folder from version N to N + 1. Add steps at the end, and never change one that was released."""


def migrate(index: sqlite3.Connection, root: Path, steps: Sequence[Step] = STEPS) -> None:
    """Runs the steps that the folder has not been through. The caller holds the folder's lock."""
    (version,) = index.execute("PRAGMA user_version").fetchone()
    if version > len(steps):
        raise InputError(
            "newer-store",
            f"A newer Partita wrote the data folder {quoted(str(root))} (schema {version}; this one reads up to "
            f"{len(steps)}). Upgrade Partita, or choose another --data-dir.",
        )
    for reached, step in enumerate(steps[version:], version + 1):
        with index:
            index.execute("BEGIN IMMEDIATE")
            step(index, root)
            index.execute(f"PRAGMA user_version = {reached}")


def _sizes_of(plan: dict[str, Any]) -> dict[str, Any] | None:
    """The sizes that a plan of version 0.1 was made for, or None if its file was lost or damaged."""
    try:
        shapes = [tuple(each["shape"]) for each in plan["tensors"] if each["role"] == "input" and each["shape"]]
        values = {name: value for name, value in plan["fixed_values"].items() if not isinstance(value, list)}
    except (KeyError, TypeError, AttributeError):
        return None
    return {"shapes": list(dict.fromkeys(shapes)), "assume": {}, "up_to": {}, "values": values, "variants": {}}


def _read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file. It is empty if the file is gone or damaged: one entry must not stop the server."""
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}


def _write_durably(root: Path, file: Path, content: bytes) -> None:
    """Replaces a file, given relative to `root`. After a power cut it has either its old content or the new."""
    (root / file).parent.mkdir(parents=True, exist_ok=True)
    # The name is fixed, so a second try reuses what a killed one left.
    temporary = root / "migrating.tmp"
    temporary.write_bytes(content)
    sync(temporary)
    temporary.replace(root / file)
    for folder in file.parents:
        sync(root / folder)
