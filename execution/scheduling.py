"""Runs requests' subgraphs on threads, by the rule that the planner's simulator assumes.

An instance is a lane: it runs one subgraph at a time, one request's subgraphs in the listed order, and of those
that are ready, the oldest request's. There is a worker for each lane, but none is tied to one. A worker that ends
a subgraph goes straight on to one that this made ready, so a chain that changes device at every step wakes no thread.
Each subgraph costs O(its edges + log requests).
"""

import heapq
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from execution.engine import closed_error
from execution.piece import Piece
from execution.sessions import run_options
from execution.values import for_python, for_session
from partitioners.plan import Plan

Recorder = Callable[[int, int, float, float], None]
"""Takes a request's number, a subgraph's, and its start and end in seconds."""


@dataclass(frozen=True, slots=True)
class _Step:
    piece: Piece
    lane: int
    reads: list[int]
    writes: list[int]
    followers: list[int]


class _Request:
    def __init__(self, scheduler: "Scheduler", inputs: Sequence[Any], in_flight: int) -> None:
        self.scheduler = scheduler
        self.number = -1
        self.in_flight = in_flight
        self.values = {-position - 1: for_session(value) for position, value in enumerate(inputs)}
        self.outputs: list[Any] = [None] * scheduler.output_count
        self.waits = scheduler.waits.copy()
        self.readers = scheduler.readers.copy()
        self.steps_left = len(self.waits)
        self.running = 0
        self.options = run_options()
        self.error: BaseException | None = None
        self.finished = False
        # A bare lock wakes its waiter in a third of the time of an Event, and Ctrl-C interrupts it.
        self.gate = threading.Lock()
        self.gate.acquire()

    def done(self) -> bool:
        return self.finished

    def result(self) -> Sequence[Any]:
        if not self.finished:
            self.gate.acquire()
        if self.error:
            raise self.error
        outputs, self.outputs = self.outputs, []
        return [for_python(value) for value in outputs]

    def cancel(self) -> None:
        if not self.finished:
            self.scheduler.cancel(self)


class Scheduler:
    def __init__(self, plan: Plan, pieces: Sequence[Piece], overlapped: bool, record: Recorder | None = None) -> None:
        self._steps, self.waits = _steps_of(plan, pieces, overlapped)
        self._first_steps = [number for number, waits in enumerate(self.waits) if not waits]
        self.readers = dict(Counter(index for step in self._steps for index in step.reads))
        self.output_count = len(plan.outputs)
        self._record = record
        lanes = 1 + max((step.lane for step in self._steps), default=0)

        self._lock = threading.Lock()
        self._ready: list[list[tuple[int, int, _Request]]] = [[] for _ in range(lanes)]
        self._busy = [False] * lanes
        self._startable: dict[int, None] = {}
        """Lanes that are free and have a ready step."""
        self._queued: deque[_Request] = deque()
        self._active: set[_Request] = set()
        self._sleepers: list[threading.Lock] = []
        self._submitted = 0
        self._closed = False
        self._workers = [threading.Thread(target=self._work, name="partita-worker", daemon=True) for _ in range(lanes)]
        for worker in self._workers:
            worker.start()

    def submit(self, inputs: Sequence[Any], in_flight: int) -> _Request:
        request = _Request(self, inputs, in_flight)
        try:
            with self._lock:
                if self._closed:
                    raise closed_error()
                request.number = self._submitted
                self._submitted += 1
                self._queued.append(request)
                self._admit()
                self._wake(len(self._startable))
        except KeyboardInterrupt:
            self.cancel(request)
            raise
        return request

    def cancel(self, request: _Request) -> None:
        request.error = request.error or closed_error()
        request.options.terminate = True
        # The garbage collector may drop an abandoned stream on a thread that holds the lock.
        if not self._lock.acquire(timeout=1):
            return
        try:
            self._settle(request)
            self._admit()
            self._wake(len(self._startable))
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for request in [*self._queued, *self._active]:
                request.error = request.error or closed_error()
                request.options.terminate = True
                self._settle(request)
            self._queued.clear()
            self._wake(len(self._workers))
        for worker in self._workers:
            if worker is not threading.current_thread():
                worker.join()
        self._steps = []

    def _work(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        task: tuple[_Request, int] | None = None
        while True:
            made = self._run(*task) if task else []
            with self._lock:
                lane = self._finish(*task, made) if task else -1
                del made
                if self._closed:
                    return
                task = self._take(lane)
                if task:
                    self._wake(len(self._startable))
                    continue
                self._sleepers.append(alarm)
            alarm.acquire()

    def _run(self, request: _Request, number: int) -> list[Any]:
        step = self._steps[number]
        try:
            start = time.perf_counter()
            made = step.piece.run([request.values[index] for index in step.reads], request.options)
            if self._record:
                self._record(request.number, number, start, time.perf_counter())
        except BaseException as error:
            request.error = request.error or error
            request.options.terminate = True
            return []
        return made

    # The rest is called with the lock held.

    def _take(self, last_lane: int) -> tuple[_Request, int] | None:
        """The next step to run. The lane that this worker just ran has its weights in this core's cache."""
        while self._startable:
            lane = last_lane if last_lane in self._startable else next(iter(self._startable))
            del self._startable[lane]
            while self._ready[lane]:
                _, number, request = heapq.heappop(self._ready[lane])
                if request.error:
                    self._settle(request)
                    self._admit()
                    continue
                self._startable.pop(lane, None)
                self._busy[lane] = True
                request.running += 1
                return request, number
        return None

    def _finish(self, request: _Request, number: int, made: list[Any]) -> int:
        step = self._steps[number]
        self._busy[step.lane] = False
        if self._ready[step.lane]:
            self._startable[step.lane] = None
        request.running -= 1
        if not request.error:
            self._hand_over(request, step, made)
        if request.error or not request.steps_left:
            self._settle(request)
            self._admit()
        return step.lane

    def _hand_over(self, request: _Request, step: _Step, made: list[Any]) -> None:
        values, readers, waits = request.values, request.readers, request.waits
        for index, value in zip(step.writes, made, strict=False):
            if index < 0:
                request.outputs[-index - 1] = value
            elif index in readers:
                values[index] = value
        for index in step.reads:
            readers[index] -= 1
            if not readers[index]:
                del values[index]
        for follower in step.followers:
            waits[follower] -= 1
            if not waits[follower]:
                self._offer(request, follower)
        request.steps_left -= 1

    def _offer(self, request: _Request, number: int) -> None:
        lane = self._steps[number].lane
        heapq.heappush(self._ready[lane], (request.number, number, request))
        if not self._busy[lane]:
            self._startable[lane] = None

    def _admit(self) -> None:
        while self._queued and not self._closed and len(self._active) < self._queued[0].in_flight:
            request = self._queued.popleft()
            if request.error or not request.steps_left:
                self._settle(request)
                continue
            self._active.add(request)
            for number in self._first_steps:
                self._offer(request, number)

    def _settle(self, request: _Request) -> None:
        """Ends a request that is complete or has failed, once none of its pieces reads the caller's arrays."""
        if request.running or request.finished:
            return
        self._active.discard(request)
        request.values.clear()
        request.finished = True
        request.gate.release()

    def _wake(self, count: int) -> None:
        while count > 0 and self._sleepers:
            # Released before it leaves the list: Ctrl-C between the two can then lose no worker.
            if self._sleepers[-1].locked():
                self._sleepers[-1].release()
            self._sleepers.pop()
            count -= 1


def _steps_of(plan: Plan, pieces: Sequence[Piece], overlapped: bool) -> tuple[list[_Step], list[int]]:
    """The steps, and how many others each waits for: those that make its inputs, and the one before it in its lane."""
    lanes: dict[str, int] = {}
    last_in_lane: dict[int, int] = {}
    writers: dict[int, int] = {}
    steps: list[_Step] = []
    waits: list[int] = []
    for number, (subgraph, piece) in enumerate(zip(plan.subgraphs, pieces, strict=True)):
        lane = lanes.setdefault(subgraph.device, len(lanes)) if overlapped else 0
        before = {writers[index] for index in subgraph.input_indexes if index >= 0}
        if lane in last_in_lane:
            before.add(last_in_lane[lane])
        for earlier in before:
            steps[earlier].followers.append(number)
        steps.append(_Step(piece, lane, subgraph.input_indexes, subgraph.output_indexes, []))
        waits.append(len(before))
        last_in_lane[lane] = number
        writers.update(dict.fromkeys(subgraph.output_indexes, number))
    return steps, waits
