"""Runs requests' subgraphs on threads, by the rule that the planner's simulator assumes.

An instance is a lane: it runs one subgraph at a time, one request's subgraphs in the listed order, and of those
that are ready, the oldest request's. Each subgraph costs O(its edges + log requests).

Waking a thread takes about 0.1 ms, so this wakes few. There is a worker for each lane, but none is tied to one:
a thread that ends a subgraph goes straight on to one that this made ready. And a caller that would only wait
runs its own request's brief subgraphs itself. Long ones stay with the workers, so that Ctrl-C is heard at once.

Cores differ in speed, by design or because others use them, and a pipeline whose stages kept their cores would go at
the slowest one's pace. So a lane where requests queue up moves to a worker that has run out of work.
"""

import copy
import heapq
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from threading import Event
from typing import Any

from partita.basics.heap import trim_heap
from partita.execution.engine import Recorder, cancelled_error, check_wanted, closed_error
from partita.execution.outsized_requests import OutsizedRequests, size_of
from partita.execution.tasks import BRIEF_SECONDS, Task
from partita.runtime.device_values import on_host
from partita.runtime.sessions import run_options
from partita.runtime.values import for_python, for_session

# A lane moves to another worker only after a task this long. Moving costs a wake-up, which is about 1% of it.
_MOVABLE_SECONDS = 0.01


class _Request:
    """One request's tensors, by index, and how much of it is left to run."""

    def __init__(
        self,
        scheduler: "Scheduler",
        inputs: Sequence[Any],
        variant: int,
        in_flight: int,
        cancel_event: Event | None = None,
    ) -> None:
        self.scheduler, self.cancel_event = scheduler, cancel_event
        self.number = -1
        self.variant, self.in_flight = variant, in_flight
        self.values = {-position - 1: for_session(value) for position, value in enumerate(inputs)}
        self.size = size_of(inputs)
        self.outputs: list[Any] = [None] * (scheduler.output_count + scheduler.state_count)
        self.waits = scheduler.waits[variant].copy()
        self.readers = scheduler.readers[variant].copy()
        self.tasks_left = len(self.waits)
        self.options = run_options()
        self.releases_memory = scheduler.outsized[variant].should_release(self.size)
        self.error: BaseException | None = None
        self.finished = False
        self.end_signal = threading.Lock()
        self.end_signal.acquire()

    def done(self) -> bool:
        return self.finished

    def result(self) -> Sequence[Any]:
        return [for_python(on_host(value)) for value in self.raw_outputs()[: self.scheduler.output_count]]

    def raw_outputs(self) -> list[Any]:
        """Waits for the outputs, which may still be on a device."""
        # A signal that comes just before the wait, or to another thread, doesn't interrupt it.
        while not self.finished:
            if self.cancel_event and self.cancel_event.is_set():
                self.cancel()
            self.end_signal.acquire(timeout=BRIEF_SECONDS)
        if self.releases_memory:
            trim_heap()
        if self.error:
            raise self.error
        outputs, self.outputs = self.outputs, []
        return outputs

    def cancel(self) -> None:
        if not self.finished:
            self.scheduler.cancel(self)

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.options.terminate = True


_Work = tuple[_Request, Task]
"""One task of one request."""


class Scheduler:
    """The engine that runs pieces in this process. `variants` has each variant's tasks, and `outsized` its sizes."""

    def __init__(
        self,
        variants: Sequence[Sequence[Task]],
        outsized: Sequence[OutsizedRequests],
        output_count: int,
        record: Recorder | None = None,
        state_count: int = 0,
    ) -> None:
        self.waits = [[task.waits for task in tasks] for tasks in variants]
        self.readers = [dict(Counter(index for task in tasks for index in task.reads)) for tasks in variants]
        self.outsized = outsized
        self.output_count, self.state_count = output_count, state_count
        self.declined = [each for tasks in variants for task in tasks for each in task.piece.declined]
        self._first_tasks = [[task for task in tasks if not task.waits] for tasks in variants]
        self._record = record
        lanes = 1 + max((task.lane for tasks in variants for task in tasks), default=0)

        self._lock = threading.Lock()
        self._ready: list[list[tuple[int, _Request, Task]]] = [[] for _ in range(lanes)]
        """The ready tasks of each lane, in a heap by request. A request has at most one task in each."""
        self._running: dict[int, tuple[_Request, int]] = {}
        """The request and the thread that each busy lane is running."""
        self._startable: dict[int, None] = {}
        """The lanes that are free and have a ready task, as an ordered set."""
        self._queued: deque[_Request] = deque()
        self._active: set[_Request] = set()
        self._idle_workers: list[threading.Lock] = []
        self._submitted = 0
        self._closed = False
        self._workers = [threading.Thread(target=self._work, name="partita-worker", daemon=True) for _ in range(lanes)]
        for worker in self._workers:
            worker.start()

    def run(self, inputs: Sequence[Any], variant: int, in_flight: int, cancel: Event | None) -> Sequence[Any]:
        return self._run(_Request(self, inputs, variant, in_flight, cancel), _Request.result)

    def step(self, inputs: Sequence[Any], variant: int, in_flight: int, cancel: Event | None) -> Sequence[Any]:
        return self._run(_Request(self, inputs, variant, in_flight, cancel), _Request.raw_outputs)

    def copied(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: copy.copy(for_python(on_host(value))) for name, value in state.items()}

    def release(self, state: Mapping[str, Any]) -> None:
        """There is nothing to do, since a value is freed with its last reference."""

    def _run(self, request: _Request, end: Callable[[_Request], Sequence[Any]]) -> Sequence[Any]:
        try:
            with self._lock:
                self._enqueue(request)
                work = self._take_own(request)
            while work:
                made = self._execute(*work)
                with self._lock:
                    self._finish(*work, made)
                    del made
                    work = self._take_own(request)
            return end(request)
        except BaseException:
            self.cancel(request, interrupted=True)
            raise

    def submit(self, inputs: Sequence[Any], variant: int, in_flight: int) -> _Request:
        request = _Request(self, inputs, variant, in_flight)
        try:
            with self._lock:
                self._enqueue(request)
                self._wake()
        except BaseException:
            self.cancel(request, interrupted=True)
            raise
        return request

    def cancel(self, request: _Request, interrupted: bool = False) -> None:
        request.fail(cancelled_error())
        # The garbage collector may drop an abandoned stream on a thread that holds the lock.
        if not self._lock.acquire(timeout=1):
            return
        try:
            if interrupted:
                self._repair(request)
            self._end_if_idle(request)
            self._admit()
            self._wake()
        finally:
            self._lock.release()

    def close(self) -> None:
        if threading.current_thread() in self._workers:
            # The garbage collector called, maybe while this worker holds the lock.
            threading.Thread(target=self.close).start()
            return
        with self._lock:
            self._closed = True
            for request in [*self._queued, *self._active]:
                request.fail(closed_error())
                self._end_if_idle(request)
            self._queued.clear()
            self._first_tasks = []
            self._ready = [[] for _ in self._ready]
            self._startable.clear()
            self._wake()
        for worker in self._workers:
            worker.join()
        trim_heap()

    def _work(self) -> None:
        wake_signal = threading.Lock()
        wake_signal.acquire()
        work: _Work | None = None
        while True:
            made = self._execute(*work) if work else []
            with self._lock:
                if work:
                    self._finish(*work, made)
                del made
                if self._closed:
                    return
                work = self._take(work[1].lane, self._should_move(*work)) if work else self._take()
                self._wake()
                if work:
                    continue
                self._idle_workers.append(wake_signal)
            wake_signal.acquire()

    def _execute(self, request: _Request, task: Task) -> list[Any]:
        try:
            check_wanted(request.cancel_event)
            start = time.perf_counter()
            run = task.piece.run_and_shrink if request.releases_memory else task.piece.run
            made = run([request.values[index] for index in task.reads], request.options)
            end = time.perf_counter()
        except BaseException as error:
            request.fail(error)
            return []
        task.last_seconds, task.last_size = end - start, request.size
        if self._record:
            self._record(request.number, task.piece.number, start, end)
        return made

    # The rest is called with the lock held.

    def _enqueue(self, request: _Request) -> None:
        if self._closed:
            raise closed_error()
        request.number = self._submitted
        self._submitted += 1
        self._queued.append(request)
        self._admit()

    def _admit(self) -> None:
        """Starts queued requests, the oldest first, as far as its own `in_flight` and the active ones' allow."""
        while self._queued and (not self._active or self._has_room(self._queued[0])):
            request = self._queued[0]
            if request.error or not request.tasks_left:
                self._end_if_idle(request)
            else:
                self._active.add(request)
                for task in self._first_tasks[request.variant]:
                    self._offer(request, task)
            self._queued.popleft()

    def _has_room(self, request: _Request) -> bool:
        count = len(self._active)
        return count < request.in_flight and all(count < each.in_flight for each in self._active)

    def _offer(self, request: _Request, task: Task) -> None:
        heapq.heappush(self._ready[task.lane], (request.number, request, task))
        if task.lane not in self._running:
            self._startable[task.lane] = None

    def _should_move(self, request: _Request, task: Task) -> bool:
        """Whether the worker that ended this task should leave its lane to an idle one."""
        if task.last_seconds < _MOVABLE_SECONDS or not self._idle_workers:
            return False
        waiting = self._ready[task.lane]
        return bool(waiting) and waiting[0][1] is not request

    def _next_lane(self, last_lane: int, should_move: bool) -> int | None:
        """The lane to run next. A worker prefers the one that it just ran, whose weights are in its core's cache."""
        if last_lane in self._startable and not should_move:
            return last_lane
        for lane in self._startable:
            if lane != last_lane:
                return lane
        return None

    def _take(self, last_lane: int = -1, should_move: bool = False) -> _Work | None:
        while (lane := self._next_lane(last_lane, should_move)) is not None:
            request = self._ready[lane][0][1]
            if not request.error:
                return self._start(lane)
            heapq.heappop(self._ready[lane])
            if not self._ready[lane]:
                del self._startable[lane]
            self._end_if_idle(request)
            self._admit()
        return None

    def _take_own(self, request: _Request) -> _Work | None:
        """Starts a brief task of this request for its caller to run, if one is ready. Workers take the rest."""
        work = None
        for lane in self._startable:
            _, owner, task = self._ready[lane][0]
            if owner is request and task.is_brief(request.size) and not request.error:
                work = self._start(lane)
                break
        self._wake()
        return work

    def _start(self, lane: int) -> _Work:
        _, request, task = heapq.heappop(self._ready[lane])
        self._running[lane] = request, threading.get_ident()
        del self._startable[lane]
        return request, task

    def _finish(self, request: _Request, task: Task, made: list[Any]) -> None:
        del self._running[task.lane]
        if self._ready[task.lane]:
            self._startable[task.lane] = None
        if not request.error:
            self._hand_over(request, task, made)
        if request.error or not request.tasks_left:
            self._end_if_idle(request)
            self._admit()

    def _hand_over(self, request: _Request, task: Task, made: list[Any]) -> None:
        """Stores a task's outputs, frees the tensors that it read last, and offers the tasks that became ready."""
        values, readers, waits = request.values, request.readers, request.waits
        for index, value in zip(task.writes, made, strict=False):
            if index < 0:
                request.outputs[-index - 1] = value
            elif index in readers:
                values[index] = value
        for index in task.reads:
            readers[index] -= 1
            if not readers[index]:
                del values[index]
        for follower in task.followers:
            waits[follower.number] -= 1
            if not waits[follower.number]:
                self._offer(request, follower)
        request.tasks_left -= 1

    def _end_if_idle(self, request: _Request) -> None:
        """Ends a request that is complete or has failed, once none of its pieces reads the caller's arrays."""
        if request.finished or (request.error and any(owner is request for owner, _ in self._running.values())):
            return
        self._active.discard(request)
        request.values.clear()
        request.finished = True
        request.end_signal.release()

    def _wake(self) -> None:
        count = len(self._workers if self._closed else self._startable)
        while count and self._idle_workers:
            # Released before it leaves the list: Ctrl-C between the two can then lose no worker.
            if self._idle_workers[-1].locked():
                self._idle_workers[-1].release()
            self._idle_workers.pop()
            count -= 1

    def _repair(self, request: _Request) -> None:
        """Ctrl-C can stop a caller between any two lines here. This frees its lane, and undoes half an admission."""
        own = (request, threading.get_ident())
        self._running = {lane: holder for lane, holder in self._running.items() if holder != own}
        if self._queued and self._queued[0] in self._active:
            self._active.remove(self._queued[0])
            self._ready = [sorted(item for item in heap if item[1] is not self._queued[0]) for heap in self._ready]
        self._startable = {lane: None for lane, heap in enumerate(self._ready) if heap and lane not in self._running}
