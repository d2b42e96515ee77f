"""A pool of worker processes behind a bounded queue.

The standard library's pools lose every task when one process dies, and can't stop a task that has started. This pool
kills a worker to stop its call, and replaces it.

Calls start in the order that they came. A call goes to a worker whose last call had the same affinity, such as the same
plan, and otherwise to the idle worker that was used last. A new process starts only if none is idle.

When a worker dies, a call that was alone in it fails. A call that shared it with others may not be to blame, and nor
may one that met the memory limit after earlier calls. Such a call is tried again, with a worker to itself, unless it
is the one whose time ran out.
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
from partita.service.workers.worker import encode_frame

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")
_log = logging.getLogger("partita")


def queue_full() -> PartitaError:
    return PartitaError("queue-full", "The server's queue is full. Try again shortly.")


class Pool:
    """Up to `size` workers, with up to `queue` calls waiting. All methods must be called from one event loop.

    Workers start on demand, or all at once with `warm_up`. Each runs `prepare` before its first call.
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
        """The workers, most recently used first, since that one's caches are warmest."""
        metrics.QUEUE_LENGTH.labels(name).set_function(lambda: len(self._waiting))
        metrics.BUSY_WORKERS.labels(name).set_function(lambda: sum(bool(each.calls) for each in self._workers))

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or any(each.calls for each in self._workers))

    def warm_up(self) -> None:
        """Starts all the workers, and from then on replaces those that end."""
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
        """Runs `function(*arguments)` in a worker. The function, its arguments and its result are pickled.

        Calls with the same `affinity` prefer the same worker, and overlap there if the function returns a
        `Continuation`. A call that is `admitted` belongs to work that was already accepted, and waits even if the queue
        is full.

        If this coroutine is cancelled, it ends only once the work has stopped. If a second try fails too, the first
        try's error is the `__cause__` of the one that is raised.
        """
        number = next(self._numbers)
        call = WorkerCall(number, encode_frame(number, (function, arguments)), progress, affinity)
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
            # Workers are replaced here and not when they die, or one that can't start would be started without end.
            if self._keep_warm:
                with suppress(OSError):
                    self.warm_up()
        if call.error:
            raise call.error from call.first_failure
        return cast(_Result, call.result)

    def notify(self, function: Callable[[], object]) -> None:
        """Has each worker run `function` between two calls. It doesn't wait for them."""
        for worker in self._workers:
            worker.notify(function)

    async def _cancel(self, call: WorkerCall) -> None:
        if call in self._waiting:
            self._waiting.remove(call)
            self._dispatch()
        elif worker := next((each for each in self._workers if call.number in each.calls), None):
            worker.cancel(call)
            # Wait, since the caller will release the folders that the work reads and writes.
            await call.ended.wait()

    def _dispatch(self) -> None:
        """Retires the workers that have ended, and starts waiting calls until one finds no worker."""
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
        """Chooses or starts a worker for the call, or returns None if it must wait. A second try prefers a new one."""
        usable = [each for each in self._workers if each.is_usable]
        idle = [each for each in usable if not each.calls]
        if call.first_failure:
            best = (each for each in idle if not each.calls_taken)
        else:
            same_affinity = (each for each in idle if each.affinity == call.affinity)
            best = (each for each in itertools.chain(same_affinity, usable) if each.has_room_for(call))
        worker = next(best, None)
        if worker is None and len(self._workers) < self.size and (call.first_failure or not idle):
            return self._new_worker()
        return worker or next(iter(idle), None)

    def _new_worker(self) -> WorkerProcess:
        self._workers.append(WorkerProcess(self._prepare, self.limits, self._dispatch))
        return self._workers[-1]

    def _retire(self, worker: WorkerProcess) -> None:
        """Removes a worker that has ended. Each of its calls either fails or is queued for another try."""
        stop_reason = worker.stop_reason
        assert stop_reason
        self._workers.remove(worker)
        if not self._is_closed:
            metrics.WORKERS_REPLACED.labels(self.name, stop_reason.code).inc()
            _log.warning("worker replaced", extra={"fields": {"pool": self.name, "cause": stop_reason.code}})
        # Earlier calls leave memory behind: loaded plans, their buffers, and what the allocator keeps.
        had_leftovers = stop_reason.code == "memory-limit" and worker.calls_taken > 1
        for call in worker.calls.values():
            if call.has_waiter and not call.is_out_of_time and (call.shared_worker or had_leftovers):
                call.first_failure = stop_reason
                bisect.insort(self._waiting, call, key=lambda each: each.number)
            else:
                call.error = PartitaError(stop_reason.code, stop_reason.message)
                call.ended.set()

    def stop_warming(self) -> None:
        self._keep_warm = False

    async def close(self) -> None:
        self._keep_warm, self._is_closed = False, True
        await asyncio.gather(*(worker.stop() for worker in self._workers))
