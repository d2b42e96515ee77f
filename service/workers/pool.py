"""A few worker processes behind a bounded queue.

The standard library's pools lose every task when one process dies, and can't stop a task that has started.
"""

import asyncio
import bisect
import itertools
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, TypeVarTuple, cast

from partita.basics.errors import PartitaError
from partita.basics.progress import Progress, no_progress
from partita.service import metrics
from partita.service.workers.limits import WorkerLimits
from partita.service.workers.process import WorkerCall, WorkerProcess
from partita.service.workers.worker import frame

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")
_log = logging.getLogger("partita")


def queue_full() -> PartitaError:
    return PartitaError("queue-full", "The server's queue is full. Try again shortly.")


class Pool:
    """Starts its workers on demand, or all at once with `warm_up`. Each first runs `prepare`. For one event loop.

    Calls start in the order that they came. One that a worker's death may not be the fault of is tried again.
    """

    def __init__(
        self, name: str, size: int, queue: int, limits: WorkerLimits, prepare: Callable[[], object] = int
    ) -> None:
        self.name = name
        self.size = size
        self.queue = queue
        self.limits = limits
        self._prepare = prepare
        self._keep_warm = self._is_closed = False
        self._numbers = itertools.count(1)
        self._waiting: list[WorkerCall] = []
        self._workers: list[WorkerProcess] = []
        """The last one used comes first: its caches are warmest."""
        metrics.QUEUE_LENGTH.labels(name).set_function(lambda: len(self._waiting))
        metrics.BUSY_WORKERS.labels(name).set_function(lambda: sum(bool(each.calls) for each in self._workers))

    def warm_up(self) -> None:
        self._keep_warm = True
        while len(self._workers) < self.size:
            self._new_worker()

    async def run(
        self,
        function: Callable[[*_Arguments], _Result],
        *arguments: *_Arguments,
        progress: Progress = no_progress,
        affinity: str | None = None,
        admitted: bool = False,
    ) -> _Result:
        """`function(*arguments)` in a worker. All three are pickled. If cancelled, it waits until the work has stopped.

        Calls with one `affinity` prefer the same worker, and overlap there if the function returns a `Continuation`.
        An `admitted` call waits even if the queue is full. If a second try fails, its error's cause is the first's.
        """
        number = next(self._numbers)
        call = WorkerCall(number, frame(number, (function, arguments)), progress, affinity)
        self._waiting.append(call)
        self._dispatch()
        if not admitted and len(self._waiting) > self.queue:
            self._waiting.pop()
            raise queue_full()
        try:
            await call.ended.wait()
        except asyncio.CancelledError:
            await self._cancel(call)
            raise
        finally:
            # Not as soon as a worker dies, or one that can't start would be started without end.
            if self._keep_warm:
                with suppress(OSError):
                    self.warm_up()
        if call.error:
            raise call.error from call.stopped_by
        return cast(_Result, call.result)

    def tell(self, function: Callable[[], object]) -> None:
        """Has each worker run `function` between two calls, and doesn't wait."""
        for worker in self._workers:
            worker.tell(function)

    async def _cancel(self, call: WorkerCall) -> None:
        if call in self._waiting:
            self._waiting.remove(call)
            self._dispatch()
        elif worker := next((each for each in self._workers if call.number in each.calls), None):
            worker.cancel(call)
            # The caller holds the folders that the work reads and writes.
            await call.ended.wait()

    def _dispatch(self) -> None:
        for worker in [each for each in self._workers if each.has_ended]:
            self._retire(worker)
        while self._waiting and not self._is_closed:
            call = self._waiting[0]
            try:
                chosen = self._worker_for(call)
            except OSError as error:
                call.error = error
                call.ended.set()
            else:
                if chosen is None:
                    return
                self._workers.sort(key=lambda each: each is not chosen)
                chosen.begin(call)
            del self._waiting[0]

    def _worker_for(self, call: WorkerCall) -> WorkerProcess | None:
        usable = [each for each in self._workers if each.is_usable]
        idle = [each for each in usable if not each.calls]
        if call.stopped_by:
            best = (each for each in idle if not each.calls_taken)
        else:
            loaded = (each for each in idle if each.affinity == call.affinity)
            best = (each for each in itertools.chain(loaded, usable) if each.has_room_for(call))
        worker = next(best, None)
        if worker is None and len(self._workers) < self.size and (call.stopped_by or not idle):
            return self._new_worker()
        return worker or next(iter(idle), None)

    def _new_worker(self) -> WorkerProcess:
        self._workers.append(WorkerProcess(self._prepare, self.limits, self._dispatch))
        return self._workers[-1]

    def _retire(self, worker: WorkerProcess) -> None:
        verdict = worker.verdict
        assert verdict
        self._workers.remove(worker)
        if not self._is_closed:
            metrics.WORKERS_REPLACED.labels(self.name, verdict.code).inc()
            _log.warning("worker replaced", extra={"fields": {"pool": self.name, "cause": verdict.code}})
        # Earlier calls leave memory behind: loaded plans, their buffers, and what the allocator keeps.
        had_leftovers = verdict.code == "memory-limit" and worker.calls_taken > 1
        for call in worker.calls.values():
            if call.is_wanted and (call.had_company or had_leftovers):
                call.stopped_by = verdict
                bisect.insort(self._waiting, call, key=lambda each: each.number)
            else:
                call.error = PartitaError(verdict.code, verdict.message)
                call.ended.set()

    def stop_warming(self) -> None:
        self._keep_warm = False

    async def close(self) -> None:
        self._keep_warm, self._is_closed = False, True
        await asyncio.gather(*(worker.stop() for worker in self._workers))
