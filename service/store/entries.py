"""Folders that never change, each named by its content, and the index that says which of them count.

Publishing syncs a folder, renames it into place and only then commits its row, so a row always has its files.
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
    position: int
    """Rises with each publication. It is the cursor of paging."""
    kind: Kind
    id: str
    bytes: int
    created: float
    about: str
    """JSON, as its publisher gave it."""

    def facts(self) -> Any:
        return json.loads(self.about)


class Store:
    """Safe between threads. `publish`, `delete` and `tidy` wait for the disk; nothing else does."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self.root = root.absolute()
        self.max_bytes = max_bytes
        self._lock, self.database = claim(self.root)
        self._removed = frozenset(repair(self.root, self.database))
        """Rows that no longer count. The next commit deletes them, since on a full disk there can be none."""
        self.on_removal: Callable[[Path], object] = str
        """Called, on any thread, with an entry's folder when that is removed, and before it can be made again."""
        self._leases = Leases(self.root / SCRATCH, lambda folder: self.on_removal(folder))
        self._changing = threading.RLock()
        self._used: dict[int, float] = {}
        self.total_bytes: int = self._rows("coalesce(sum(bytes), 0)")[0][0]
        metrics.STORE_BYTES.set_function(lambda: self.total_bytes)
        metrics.STORE_LIMIT_BYTES.set(max_bytes)

    def scratch(self) -> Lease:
        """A new folder, which goes with its last lease unless it is published. Whoever first writes to it makes it."""
        folder = self.root / SCRATCH / secrets.token_hex(16)
        lease = self._leases.take(folder)
        self._leases.mark_for_removal(folder)
        return lease

    def open(self, kind: Kind, entry_id: str) -> tuple[Entry, Lease] | None:
        return self._open("kind = ? AND id = ?", kind, entry_id)

    def open_answer(self, request_key: str) -> tuple[Entry, Lease] | None:
        """The entry that was published for this request."""
        return self._open("position = (SELECT entry FROM requests WHERE key = ?)", request_key)

    def _open(self, condition: str, *values: str) -> tuple[Entry, Lease] | None:
        with self._leases.lock:
            entries = self._select(f"WHERE {condition}", *values)
            if not entries:
                return None
            folder = self._folder(entries[0])
            # People free a full disk by hand, too.
            if self._leases.is_marked_for_removal(folder) or not folder.exists():
                return None
            self._used[entries[0].position] = time.time()
            return entries[0], self._leases.take(folder)

    def newest(self, kind: Kind, limit: int = -1, before: int | None = None) -> list[Entry]:
        return self._select(
            "WHERE kind = ? AND position < ? ORDER BY position DESC LIMIT ?", kind, before or 2**63 - 1, limit
        )

    def publish(
        self, kind: Kind, entry_id: str, staged: Path, about: str, request_key: str | None = None
    ) -> tuple[Entry, Lease, bool]:
        """Makes a scratch folder an entry, durably. The flag is false if the entry existed, in which case it stays."""
        size = sum(path.stat().st_size for path in staged.rglob("*") if path.is_file())
        sync_tree(staged)
        with self._changing, ExitStack() as on_failure:
            found = self.open(kind, entry_id)
            if not found and (fileless := self._select("WHERE kind = ? AND id = ?", kind, entry_id)):
                self._remove(fileless[0], even_in_use=True)
            lease = on_failure.enter_context(found[1] if found else self._move_in(staged, self.root / kind / entry_id))
            sync(self.root / kind)
            with self._transaction() as index:
                entry = found[0] if found else self._insert(index, kind, entry_id, size, about)
                if request_key:
                    index.execute("INSERT OR REPLACE INTO requests VALUES (?, ?)", (request_key, entry.position))
            if not found:
                self._leases.cancel_removal(lease.folder)
                self.total_bytes += size
            on_failure.pop_all()
        self.tidy()
        return entry, lease, not found

    def _move_in(self, staged: Path, folder: Path) -> Lease:
        """The folder stays condemned, and so unseen, until its row is committed."""
        with self._leases.lock:
            # A deleted entry that is still being read has the same bytes, and serves again.
            if not (self._leases.in_use(folder) and folder.exists()):
                shutil.rmtree(folder, ignore_errors=True)
                staged.rename(folder)
            self._leases.mark_for_removal(folder)
            return self._leases.take(folder)

    def _insert(self, index: sqlite3.Connection, kind: Kind, entry_id: str, size: int, about: str) -> Entry:
        now = time.time()
        added = index.execute(
            "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?)", (kind, entry_id, size, now, now, about)
        )
        return Entry(added.lastrowid or 0, kind, entry_id, size, now, about)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Also writes what waits for a commit: removals, and the times of reads, which so cost no write."""
        with self._leases.lock:
            used, self._used = self._used, {}
        with self.database.transaction() as index:
            index.executemany("DELETE FROM entries WHERE position = ?", [(row,) for row in self._removed])
            index.executemany("UPDATE entries SET used = ? WHERE position = ?", [(at, row) for row, at in used.items()])
            yield index
        self._removed = frozenset()

    def tidy(self) -> None:
        """Removes the least recently used entries until the rest fit. Those in use stay, and so do jobs' uploads.

        A failure here must not fail a request whose entry is durable: the next one tries again.
        """
        busy = 0
        with self._changing, suppress(OSError, sqlite3.OperationalError):
            while self.total_bytes > self.max_bytes:
                oldest = self._select("WHERE kind != 'jobs' ORDER BY used LIMIT 1 OFFSET ?", busy)
                if not oldest:
                    return
                if self._remove(oldest[0], even_in_use=False):
                    metrics.EVICTIONS.inc()
                else:
                    busy += 1

    def delete(self, kind: Kind, entry_id: str) -> bool:
        """Whether it existed. Its space is then free, unless someone holds a lease, who keeps the files until done."""
        with self._changing:
            entries = self._select("WHERE kind = ? AND id = ?", kind, entry_id)
            existed = bool(entries) and self._remove(entries[0], even_in_use=True)
        self.wait_for_removals()
        return existed

    def _remove(self, entry: Entry, even_in_use: bool) -> bool:
        folder = self._folder(entry)
        with self._leases.lock:
            if not even_in_use and self._leases.in_use(folder):
                return False
            lease = self._leases.take(folder)
            self._leases.mark_for_removal(folder)
        with lease:
            try:
                with self._transaction() as index:
                    index.execute("DELETE FROM entries WHERE position = ?", (entry.position,))
            except BaseException as error:
                if not is_disk_full(error):
                    self._leases.cancel_removal(folder)
                    raise
                # Deleting is the way out of a full disk. After a crash, `repair` finds the row without its folder.
                self._removed |= {entry.position}
        self.total_bytes -= entry.bytes
        return True

    def wait_for_removals(self) -> None:
        """Until the space of everything that was deleted or abandoned, and is unused, is free."""
        self._leases.wait_for_removals()

    def close(self) -> None:
        with self._changing:
            with suppress(sqlite3.OperationalError), self._transaction():
                pass
            self._leases.close()
            self.database.close()
            self._lock.close()

    def _select(self, clauses: str, *values: object) -> list[Entry]:
        return [Entry(*row) for row in self._rows(_COLUMNS, clauses, *values)]

    def _rows(self, columns: str, clauses: str = "", *values: object) -> list[Any]:
        counting = f"SELECT * FROM entries WHERE position NOT IN ({', '.join(map(str, self._removed))})"
        return self.database.rows(f"SELECT {columns} FROM ({counting}) {clauses}", *values)

    def _folder(self, entry: Entry) -> Path:
        return self.root / entry.kind / entry.id
