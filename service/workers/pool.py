"""A few worker processes behind a bounded queue.

The standard library's pools lose every task when one process dies, and can't stop a task that has started.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, TypeVarTuple, cast

from partita.basics.errors import PartitaError
from partita.basics.progress import Progress, no_progress
from partita.service import metrics
from partita.service.workers.process import Caps, WorkerProcess

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")
_log = logging.getLogger("partita")


def queue_full() -> PartitaError:
    return PartitaError("queue-full", "The server's queue is full. Try again shortly.")


class Pool:
    """Starts its workers on demand, or all at once with `warm_up`. Each first runs `prepare`. For one event loop."""

    def __init__(self, name: str, size: int, queue: int, caps: Caps, prepare: Callable[[], object] = int) -> None:
        self.name = name
        self.size = size
        self.queue = queue
        self.waiting = 0
        self.caps = caps
        self._prepare = prepare
        self._keep_warm = False
        self._free = asyncio.Semaphore(size)
        self._idle: list[WorkerProcess] = []
        self._busy: set[WorkerProcess] = set()
        self._stopping: set[asyncio.Task[int]] = set()
        metrics.QUEUE_LENGTH.labels(name).set_function(lambda: self.waiting)
        metrics.BUSY_WORKERS.labels(name).set_function(lambda: len(self._busy))

    def warm_up(self) -> None:
        self._keep_warm = True
        while len(self._idle) + len(self._busy) < self.size:
            self._idle.insert(0, WorkerProcess(self._prepare, self.caps))

    async def run(
        self,
        function: Callable[[*_Arguments], _Result],
        *arguments: *_Arguments,
        progress: Progress = no_progress,
        affinity: str | None = None,
        admitted: bool = False,
    ) -> _Result:
        """`function(*arguments)` in a worker. All three are pickled. Cancelling it kills the worker.

        Calls with one `affinity` prefer the same worker. An `admitted` call waits even if the queue is full.
        """
        if not admitted and self._free.locked() and self.waiting >= self.queue:
            raise queue_full()
        self.waiting += 1
        try:
            await self._free.acquire()
        finally:
            self.waiting -= 1
        try:
            worker = self._take(affinity)
            cause = "cancelled"
            try:
                progress("starting", None)
                return cast(_Result, await worker.call(function, arguments, progress))
            except PartitaError as error:
                cause = error.code
                raise
            finally:
                self._give_back(worker, cause)
        finally:
            self._free.release()

    def _take(self, affinity: str | None) -> WorkerProcess:
        for dead in [worker for worker in self._idle if not worker.alive]:
            self._idle.remove(dead)
            self._retire(dead, "worker-killed")
        if self._idle:
            # Among equals the last one used, whose caches are warmest.
            worker = max(reversed(self._idle), key=lambda idle: idle.affinity == affinity)
            self._idle.remove(worker)
        else:
            worker = WorkerProcess(self._prepare, self.caps)
        worker.affinity = affinity
        self._busy.add(worker)
        return worker

    def _give_back(self, worker: WorkerProcess, cause: str) -> None:
        self._busy.discard(worker)
        # What one request left behind must not push the next over the cap.
        if worker.usable and worker.memory_bytes() <= self.caps.memory_bytes * 3 // 4:
            self._idle.append(worker)
        else:
            self._retire(worker, "grown" if worker.usable else cause)
        if self._keep_warm:
            # If no process can start now, `_take` tries again.
            with suppress(OSError):
                self.warm_up()

    def _retire(self, worker: WorkerProcess, cause: str) -> None:
        metrics.WORKERS_REPLACED.labels(self.name, cause).inc()
        _log.warning("worker replaced", extra={"fields": {"pool": self.name, "cause": cause}})
        worker.kill()
        stopping = asyncio.create_task(worker.stop())
        self._stopping.add(stopping)
        stopping.add_done_callback(self._stopping.discard)

    def stop_warming(self) -> None:
        self._keep_warm = False

    async def close(self) -> None:
        self.stop_warming()
        await asyncio.gather(*(worker.stop() for worker in (*self._idle, *self._busy)), *self._stopping)
