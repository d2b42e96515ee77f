"""Keeps a folder on disk for as long as anything uses it."""

import secrets
import shutil
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self


class Lease:
    """One use of a folder. It is neither evicted nor removed until every lease on it is closed."""

    def __init__(self, leases: "Leases", folder: Path) -> None:
        self.folder = folder
        self._leases = leases
        self._open = True

    @property
    def is_marked_for_removal(self) -> bool:
        return self._leases.is_marked_for_removal(self.folder)

    def share(self) -> "Lease":
        """Another lease on the folder, for work that may outlive this one."""
        return self._leases.take(self.folder)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._leases.release(self.folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Leases:
    """Counts each folder's uses, and removes a condemned folder after its last. Safe between threads."""

    def __init__(self, trash: Path, on_removal: Callable[[Path], object]) -> None:
        self.lock = threading.RLock()
        """Hold it to look a folder up and lease it in one step. It is never held while waiting for the disk."""
        self._trash, self._on_removal = trash, on_removal
        self._uses: Counter[Path] = Counter()
        self._marked: set[Path] = set()
        self._remover = ThreadPoolExecutor(1, "remover")

    def take(self, folder: Path) -> Lease:
        with self.lock:
            self._uses[folder] += 1
        return Lease(self, folder)

    def in_use(self, folder: Path) -> bool:
        return folder in self._uses

    def is_marked_for_removal(self, folder: Path) -> bool:
        return folder in self._marked

    def mark_for_removal(self, folder: Path) -> None:
        """The folder goes when its last lease closes. The caller holds one."""
        with self.lock:
            self._marked.add(folder)

    def cancel_removal(self, folder: Path) -> None:
        with self.lock:
            self._marked.discard(folder)

    def release(self, folder: Path) -> None:
        with self.lock:
            self._uses[folder] -= 1
            if self._uses[folder] == 0:
                del self._uses[folder]
                if folder in self._marked:
                    self._marked.remove(folder)
                    self._remove(folder)

    def _remove(self, folder: Path) -> None:
        if folder.parent != self._trash:
            self._on_removal(folder)
        if not folder.exists():
            return
        # Renamed at once, since its name may be needed again before gigabytes are unlinked.
        if folder.parent != self._trash:
            try:
                folder = folder.rename(self._trash / secrets.token_hex(16))
            except OSError:
                shutil.rmtree(folder, ignore_errors=True)
        # After `close`, the next start sweeps it.
        with suppress(RuntimeError):
            self._remover.submit(shutil.rmtree, folder, ignore_errors=True)

    def wait_for_removals(self) -> None:
        self._remover.submit(int).result()

    def close(self) -> None:
        self._remover.shutdown()
