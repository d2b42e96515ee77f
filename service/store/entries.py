"""The store: folders that never change, called entries, and the index that lists them.

An entry is written in a scratch folder. Publishing it syncs the folder, renames it into place and only then commits its
row, so a row always has its files and a crash leaves at most a folder that nobody knows of.

Whoever reads an entry holds a lease on its folder. Deleting an entry removes its row at once, and its files when the
last lease is closed. When the store is over its size, it evicts the entries that were least recently used and have no
lease. The times of use are collected in memory and saved with the next commit, so that reading writes nothing.

An export's id starts with its plan's, and it is removed with that plan.
"""

import json
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from partita.basics.disk_sync import sync, sync_tree
from partita.service import metrics
from partita.service.resource_errors import is_disk_full
from partita.service.store.data_folder import SCRATCH, Kind, claim, repair
from partita.service.store.leases import Lease, Leases

_COLUMNS = "position, kind, id, bytes, created, about"


@dataclass(frozen=True, slots=True)
class Entry:
    """A row of the index: one stored model, plan, export or job."""

    position: int
    """A number that rises with each entry that is published. Lists are paged by it."""
    kind: Kind
    id: str
    bytes: int
    created: float
    metadata_json: str
    """What the publisher wanted kept in the index, as JSON. Its column is `about`."""

    def metadata(self) -> Any:
        return json.loads(self.metadata_json)


class Store:
    """The entries of one data folder. It is thread-safe. Only `publish`, `delete` and `evict` wait for the disk."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self.root = root.absolute()
        self.max_bytes = max_bytes
        self._folder_lock, self.database = claim(self.root)
        self._deleted_rows = frozenset(repair(self.root, self.database))
        """Rows that are ignored until the next commit deletes them. A full disk allows no commit of their own."""
        self.on_removal: Callable[[Path], object] = str
        """A function that is called, on any thread, with the folder of an entry that is being removed."""
        self._leases = Leases(self.root / SCRATCH, lambda folder: self.on_removal(folder))
        self._change_lock = threading.RLock()
        self._unsaved_uses: dict[int, float] = {}
        """When each entry was last opened, by its position, for those opened since the last commit."""
        self.total_bytes: int = self._rows("coalesce(sum(bytes), 0)")[0][0]
        metrics.STORE_BYTES.set_function(lambda: self.total_bytes)
        metrics.STORE_LIMIT_BYTES.set(max_bytes)

    def scratch(self) -> Lease:
        """Leases a new path for a folder, which the caller creates.

        Unless it is published, it goes with its last lease.
        """
        folder = self.root / SCRATCH / secrets.token_hex(16)
        lease = self._leases.take(folder)
        self._leases.mark_for_removal(folder)
        return lease

    def open(self, kind: Kind, entry_id: str) -> tuple[Entry, Lease] | None:
        """Finds an entry and leases its folder, which counts as a use. The caller closes the lease."""
        return self._open("kind = ? AND id = ?", kind, entry_id)

    def open_for_request(self, request_key: str) -> tuple[Entry, Lease] | None:
        """Like `open`, for the entry that was published with this request's key."""
        return self._open("position = (SELECT entry FROM requests WHERE key = ?)", request_key)

    def _open(self, condition: str, *values: str) -> tuple[Entry, Lease] | None:
        with self._leases.lock:
            entries = self._select(f"WHERE {condition}", *values)
            if not entries:
                return None
            folder = self._folder(entries[0])
            # The folder may be missing because someone removed it by hand, to free a full disk.
            if self._leases.is_marked_for_removal(folder) or not folder.exists():
                return None
            self._unsaved_uses[entries[0].position] = time.time()
            return entries[0], self._leases.take(folder)

    def newest(self, kind: Kind, limit: int = -1, before: int | None = None) -> list[Entry]:
        """Lists the entries of a kind, newest first. With `before`, only those at lower positions."""
        return self._select(
            "WHERE kind = ? AND position < ? ORDER BY position DESC LIMIT ?", kind, before or 2**63 - 1, limit
        )

    def publish(
        self, kind: Kind, entry_id: str, staged: Path, metadata_json: str, request_key: str | None = None
    ) -> tuple[Entry, Lease, bool]:
        """Turns the scratch folder `staged` into an entry, durably. An entry that exists with this id is kept instead.

        It returns the entry, a lease for the caller to close, and whether the entry is new.
        """
        size = sum(path.stat().st_size for path in staged.rglob("*") if path.is_file())
        sync_tree(staged)
        with self._change_lock, ExitStack() as on_failure:
            found = self.open(kind, entry_id)
            if not found and (stale := self._select("WHERE kind = ? AND id = ?", kind, entry_id)):
                self._remove(stale[0], even_in_use=True)
            lease = on_failure.enter_context(found[1] if found else self._move_in(staged, self.root / kind / entry_id))
            sync(self.root / kind)
            with self._transaction() as index:
                entry = found[0] if found else self._insert(index, kind, entry_id, size, metadata_json)
                if request_key:
                    index.execute("INSERT OR REPLACE INTO requests VALUES (?, ?)", (request_key, entry.position))
            if not found:
                self._leases.cancel_removal(lease.folder)
                self.total_bytes += size
            on_failure.pop_all()
        self.evict()
        return entry, lease, not found

    def _move_in(self, staged: Path, folder: Path) -> Lease:
        """Renames `staged` into place and leases it. It is marked for removal, in case its row is never committed."""
        with self._leases.lock:
            # If this entry was deleted and is still being read, its folder has the same bytes and is kept.
            if not (self._leases.in_use(folder) and folder.exists()):
                shutil.rmtree(folder, ignore_errors=True)
                staged.rename(folder)
            self._leases.mark_for_removal(folder)
            return self._leases.take(folder)

    def _insert(self, index: sqlite3.Connection, kind: Kind, entry_id: str, size: int, metadata_json: str) -> Entry:
        now = time.time()
        added = index.execute(
            "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?)", (kind, entry_id, size, now, now, metadata_json)
        )
        return Entry(added.lastrowid or 0, kind, entry_id, size, now, metadata_json)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A transaction that also saves the deletions and the times of use that were waiting for one."""
        with self._leases.lock:
            used, self._unsaved_uses = self._unsaved_uses, {}
        with self.database.transaction() as index:
            index.executemany("DELETE FROM entries WHERE position = ?", [(row,) for row in self._deleted_rows])
            index.executemany("UPDATE entries SET used = ? WHERE position = ?", [(at, row) for row, at in used.items()])
            yield index
        self._deleted_rows = frozenset()

    def evict(self) -> None:
        """Removes the least recently used entries until the rest fit. It keeps jobs, and entries that have a lease.

        It ignores a failure, which must not fail a request whose entry is already stored. The next call tries again.
        """
        skipped = 0
        with self._change_lock, suppress(OSError, sqlite3.OperationalError):
            while self.total_bytes > self.max_bytes:
                oldest = self._select("WHERE kind != 'jobs' ORDER BY used LIMIT 1 OFFSET ?", skipped)
                if not oldest:
                    return
                if self._remove(oldest[0], even_in_use=False):
                    metrics.EVICTIONS.inc()
                else:
                    skipped += 1

    def delete(self, kind: Kind, entry_id: str) -> bool:
        """Deletes an entry, and returns whether it existed. Its space is free on return, unless it has a lease."""
        with self._change_lock:
            entries = self._select("WHERE kind = ? AND id = ?", kind, entry_id)
            existed = bool(entries) and self._remove(entries[0], even_in_use=True)
        self.wait_for_removals()
        return existed

    def _remove(self, entry: Entry, even_in_use: bool) -> bool:
        """Deletes an entry's row and marks its folder for removal. It returns False if a lease prevented that."""
        folder = self._folder(entry)
        with self._leases.lock:
            if not even_in_use and self._leases.in_use(folder):
                return False
            lease = self._leases.take(folder)
            self._leases.mark_for_removal(folder)
        with lease:
            try:
                # They go first, so that a crash leaves none without its plan.
                for export in self._exports_of(entry):
                    self._remove(export, even_in_use=True)
                with self._transaction() as index:
                    index.execute("DELETE FROM entries WHERE position = ?", (entry.position,))
            except BaseException as error:
                if not is_disk_full(error):
                    self._leases.cancel_removal(folder)
                    raise
                # Deleting is the way out of a full disk. After a crash, `repair` finds the row without its folder.
                self._deleted_rows |= {entry.position}
        self.total_bytes -= entry.bytes
        return True

    def _exports_of(self, entry: Entry) -> list[Entry]:
        return self._select("WHERE kind = 'exports' AND id GLOB ?", f"{entry.id}*") if entry.kind == "plans" else []

    def wait_for_removals(self) -> None:
        """Waits until the folders that were deleted or abandoned, and have no lease, are off the disk."""
        self._leases.wait_for_removals()

    def close(self) -> None:
        with self._change_lock:
            with suppress(sqlite3.OperationalError), self._transaction():
                pass
            self._leases.close()
            self.database.close()
            self._folder_lock.close()

    def _select(self, clauses: str, *values: object) -> list[Entry]:
        return [Entry(*row) for row in self._rows(_COLUMNS, clauses, *values)]

    def _rows(self, columns: str, clauses: str = "", *values: object) -> list[Any]:
        live = f"SELECT * FROM entries WHERE position NOT IN ({', '.join(map(str, self._deleted_rows))})"
        return self.database.rows(f"SELECT {columns} FROM ({live}) {clauses}", *values)

    def _folder(self, entry: Entry) -> Path:
        return self.root / entry.kind / entry.id
