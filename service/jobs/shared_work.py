"""Makes a stored entry once, however many requests wait for it."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from partita.basics.progress import Progress, no_progress
from partita.service.store.data_folder import Kind
from partita.service.store.entries import Entry, Store
from partita.service.store.leases import Lease

Published = tuple[Entry, Lease, bool]
"""An entry, a lease for the caller to close, and whether the entry is new."""


async def publish(
    store: Store, kind: Kind, entry_id: str, staged: Path, metadata_json: str, request_key: str | None = None
) -> Published:
    """Calls `Store.publish` on a thread, so that the event loop doesn't wait for the disk."""
    work = asyncio.get_running_loop().run_in_executor(
        None, store.publish, kind, entry_id, staged, metadata_json, request_key
    )
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        # A thread can't be cancelled: `staged` must outlive it, and its lease must be closed.
        with suppress(Exception):
            (await work)[1].close()
        raise


@dataclass(eq=False)
class _Computation:
    """Work in progress, with a progress callback for each request that is waiting for it."""

    task: asyncio.Task[Published] = field(init=False)
    listeners: list[Progress] = field(default_factory=list)
    latest: tuple[str, float | None] = ("queued", None)

    def report(self, stage: str, done: float | None) -> None:
        self.latest = (stage, done)
        for listener in self.listeners:
            listener(stage, done)


class SharedWork:
    """Lets concurrent requests with the same key share one computation, which is cancelled when the last leaves."""

    def __init__(self) -> None:
        self._computations: dict[str, _Computation] = {}

    async def join(
        self,
        key: str,
        make: Callable[[Progress], Coroutine[Any, Any, Published]],
        reads: Sequence[Lease],
        progress: Progress = no_progress,
    ) -> Published:
        """Waits for the computation of `key`, and starts it with `make` if it isn't running.

        `reads` are leases on the folders that `make` needs. They are kept for it even if the first request leaves.
        """
        computation = self._computations.get(key)
        is_first = computation is None
        if computation is None:
            computation = self._computations[key] = _Computation()
            computation.task = asyncio.create_task(make(computation.report))
            for kept in [lease.share() for lease in reads]:
                computation.task.add_done_callback(lambda _, kept=kept: kept.close())  # type: ignore[misc]
        computation.listeners.append(progress)
        progress(*computation.latest)
        try:
            entry, lease, created = await asyncio.shield(computation.task)
            return entry, lease.share(), created and is_first
        finally:
            computation.listeners.remove(progress)
            if not computation.listeners:
                del self._computations[key]
                computation.task.cancel()
                computation.task.add_done_callback(_close_result)
                # A failed task's frames hold the computation, and the cycle would keep the request in memory.
                del computation.task


def _close_result(task: asyncio.Task[Published]) -> None:
    if not task.cancelled() and task.exception() is None:
        task.result()[1].close()
