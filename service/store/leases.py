"""Reference counts on folders, which keep a folder on disk for as long as anything uses it.

Nothing removes a folder directly. It is marked for removal, and whoever closes its last lease renames it into the
trash, where a background thread deletes it.
"""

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
        """Takes another lease on the same folder, for work that may outlive this lease."""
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
    """Counts the leases on each folder, and removes a marked folder when its count reaches 0. It is thread-safe."""

    def __init__(self, trash: Path, on_removal: Callable[[Path], object]) -> None:
        self.lock = threading.RLock()
        """Hold this lock to look a folder up and lease it in one step. It is never held during slow disk work."""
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
        """Has the folder removed when its last lease is closed. The caller must hold one."""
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
        # It is renamed at once, since its name may be needed again before gigabytes have been deleted.
        if folder.parent != self._trash:
            try:
                folder = folder.rename(self._trash / secrets.token_hex(16))
            except OSError:
                shutil.rmtree(folder, ignore_errors=True)
        # After `close` the thread takes no work, and the next start empties the trash.
        with suppress(RuntimeError):
            self._remover.submit(shutil.rmtree, folder, ignore_errors=True)

    def wait_for_removals(self) -> None:
        """Waits for every deletion that has been queued, by queuing an empty task behind them."""
        self._remover.submit(lambda: None).result()

    def close(self) -> None:
        self._remover.shutdown()
