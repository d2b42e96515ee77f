"""The server's handle on one worker process. It sends calls, reads replies, and kills the worker at a limit."""

import asyncio
import contextvars
import logging
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from partita.basics.errors import PartitaError
from partita.basics.progress import Progress
from partita.service.logs import log
from partita.service.workers.limits import WorkerLimits, exit_error
from partita.service.workers.worker import FRAME_HEADER, encode_frame, main

# How often a busy worker's time and memory are checked. Less often costs less, and lets it overshoot further.
_WATCH_INTERVAL_S = 0.05
# Finding a worker's children reads every process's status. Until the next scan, a new child's memory goes uncounted.
_CHECKS_PER_CHILD_SCAN = 20
# A longer limit allows for slower imports on a busy machine, and lets a hung worker hold its calls for longer.
_START_LIMIT_S = 300


@dataclass(eq=False)
class WorkerCall:
    """One call of a function in a worker, from when it is queued until its result arrives."""

    number: int
    frame: bytes
    """The pickled function and arguments, ready to send."""
    progress: Progress
    affinity: str | None
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    result: Any = None
    error: BaseException | None = None
    has_waiter: bool = True
    """False once the call is cancelled."""
    first_failure: PartitaError | None = None
    """The error that ended an earlier try. A call that has one gets a worker to itself."""
    shared_worker: bool = False
    """Whether other calls ran in the worker at the same time."""
    deadline: float = math.inf
    """When the call's time is up, by `time.monotonic`."""
    is_out_of_time: bool = False
    """Whether the worker was killed for this call's deadline."""
    stop_by: float = math.inf
    """When the worker is killed if this cancelled call is still running."""
    peak_bytes: int = 0
    """The most memory that the worker was seen to hold during the call."""


class WorkerProcess:
    """One worker process and the calls that it is running.

    It calls `on_change` when a call or the process has ended.
    """

    def __init__(self, prepare: Callable[[], object], limits: WorkerLimits, on_change: Callable[[], None]) -> None:
        self._limits, self._on_change = limits, on_change
        self._process, self._socket = _start_process(prepare)
        self._status = psutil.Process(self._process.pid)
        self._writer: asyncio.StreamWriter | None = None
        """The stream to the worker, or None until it is ready. No call's time runs before that."""
        self._children: list[psutil.Process] = []
        """The processes that the worker has started to ask providers in. Their memory counts as its own."""
        self._timer: asyncio.TimerHandle | None = None
        self._checks = 0
        self._max_calls = 1
        """How many calls of the current affinity may overlap."""
        self._call_bytes = 0
        """The temporary memory of the last call that ran alone, as an estimate for each further call."""
        self._is_killed = False
        self.calls: dict[int, WorkerCall] = {}
        self.calls_taken = 0
        self.affinity: str | None = ""
        self.stop_reason: PartitaError | None = None
        """Why the worker was killed, or why it died."""
        self.has_ended = False
        # The request that happened to start it must not lend its id to the worker's log lines.
        self._listening = asyncio.create_task(self._listen(), context=contextvars.Context())

    @property
    def is_usable(self) -> bool:
        return not self._is_killed and self._process.poll() is None

    def has_room_for(self, call: WorkerCall) -> bool:
        """Whether the call may run beside the worker's current calls, going by affinity, their number and memory."""
        return (
            call.affinity == self.affinity
            and len(self.calls) < self._max_calls
            and not any(each.first_failure for each in (call, *self.calls.values()))
            and self.memory_bytes() + (len(self.calls) + 1) * self._call_bytes <= self._limits.memory_bytes
        )

    def memory_bytes(self) -> int:
        """The resident memory of the worker and its children that no file backs.

        A limit on address space would also count mapped weights and idle stacks.
        """
        total = 0
        for process in (self._status, *self._children):
            with suppress(psutil.Error, OSError):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
        return total

    def begin(self, call: WorkerCall) -> None:
        if call.affinity != self.affinity:
            self.affinity, self._max_calls = call.affinity, 1
        self.calls[call.number] = call
        self.calls_taken += 1
        for each in self.calls.values():
            each.shared_worker = len(self.calls) > 1
        call.progress("starting", None)
        self._send(call)

    def cancel(self, call: WorkerCall) -> None:
        """Asks the worker to stop the call, or kills the worker if its limits allow no time for that."""
        call.has_waiter = False
        if self._writer is None:
            self._end(call)
        elif not self._limits.stop_seconds:
            self.kill(_cancelled())
        elif not self._is_killed:
            self._writer.write(FRAME_HEADER.pack(call.number, 0))

    def notify(self, function: Callable[[], object]) -> None:
        """Has the worker run `function`, unless it is still starting.

        No call has the number 0, so the reply is dropped.
        """
        if self._writer and not self._is_killed:
            self._writer.write(encode_frame(0, (function, ())))

    def kill(self, stop_reason: PartitaError | None = None) -> None:
        if not self._is_killed:
            self._is_killed, self.stop_reason = True, stop_reason
            if self._process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            # A plug-in's child may hold the other end open.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    async def stop(self) -> None:
        self.kill()
        await self._listening

    def _send(self, call: WorkerCall) -> None:
        if self._writer and not self._is_killed:
            call.deadline, call.peak_bytes = time.monotonic() + self._limits.seconds, 0
            self._writer.write(call.frame)
            self._timer = self._timer or asyncio.get_running_loop().call_later(_WATCH_INTERVAL_S, self._watch)

    async def _listen(self) -> None:
        """Handles the worker's messages until it ends, and then records why it did."""
        reader, writer = await asyncio.open_unix_connection(sock=self._socket, limit=1 << 20)
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError, TimeoutError):
                await self._wait_until_ready(reader)
                self._writer = writer
                for call in self.calls.values():
                    self._send(call)
                while True:
                    self._handle(*await _receive(reader))
        finally:
            self.kill()
            writer.transport.abort()
            status = await asyncio.to_thread(self._process.wait)
            self.stop_reason, self.has_ended = self.stop_reason or exit_error(status), True
            self._on_change()

    async def _wait_until_ready(self, reader: asyncio.StreamReader) -> None:
        try:
            await asyncio.wait_for(_receive(reader), _START_LIMIT_S)
        except TimeoutError:
            message = f"A worker process did not start within {_START_LIMIT_S} s, and was killed. Try again."
            self.kill(PartitaError("worker-killed", message))
            raise

    def _handle(self, number: int, kind: str, content: Any) -> None:
        call = self.calls.get(number)
        if call is None:
            return
        if kind == "progress":
            call.progress(*content)
        elif kind == "stopping":
            call.stop_by = time.monotonic() + self._limits.stop_seconds
        elif kind == "error":
            call.error = content
            self._end(call)
        else:
            call.result, max_calls = content
            if not call.shared_worker:
                self._max_calls = max_calls
                self._call_bytes = call.peak_bytes and max(0, call.peak_bytes - self.memory_bytes())
            self._end(call)

    def _end(self, call: WorkerCall) -> None:
        del self.calls[call.number]
        call.ended.set()
        # Later calls may have waited for this one, which must not use up their time.
        for each in self.calls.values():
            if each.number > call.number:
                each.deadline = time.monotonic() + self._limits.seconds
        if not self.calls and self.memory_bytes() > self._limits.memory_bytes:
            self.kill(PartitaError("grown", "The worker kept more memory than it may use."))
        self._on_change()

    def _watch(self) -> None:
        """Kills the worker if it is over a limit. It runs on a timer while the worker has calls."""
        self._timer = None
        if self._is_killed or not self.calls:
            return
        self._checks += 1
        # Finding them means reading every process's status.
        if self._checks % _CHECKS_PER_CHILD_SCAN == 0:
            with suppress(psutil.Error, OSError):
                self._children = self._status.children()
        now, memory = time.monotonic(), self.memory_bytes()
        for call in self.calls.values():
            call.peak_bytes = max(call.peak_bytes, memory)
            # Only the oldest call is to blame, since later ones may be waiting for it.
            if now > call.deadline and not self._is_killed:
                call.is_out_of_time = True
                self.kill(self._limits.too_slow())
            elif now > call.stop_by:
                self.kill(_cancelled())
        if memory > self._limits.memory_bytes:
            self.kill(self._limits.too_large())
        elif not self.is_usable:
            self.kill()
        self._timer = asyncio.get_running_loop().call_later(_WATCH_INTERVAL_S, self._watch)


def _start_process(prepare: Callable[[], object]) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    ours, theirs = socket.socketpair()
    environment = {name: value for name, value in os.environ.items() if name != "PARTITA_TOKEN"}
    program = [sys.executable, "-P", "-c", f"from {main.__module__} import main; main()"]
    with ours, theirs:
        # The reply to this first call says that the worker is ready.
        ours.sendall(encode_frame(0, (prepare, ())))
        process = subprocess.Popen(
            [*program, str(theirs.fileno()), str(os.getpid()), logging.getLevelName(log.getEffectiveLevel())],
            env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            pass_fds=[theirs.fileno()],
            # Ctrl-C reaches the server alone, and a kill reaches all that a plug-in started.
            # In a session of its own, Linux's scheduler would ignore the server's `nice`.
            process_group=0,
        )
        return process, socket.socket(fileno=ours.detach())


async def _receive(reader: asyncio.StreamReader) -> tuple[int, str, Any]:
    number, size = FRAME_HEADER.unpack(await reader.readexactly(FRAME_HEADER.size))
    kind, content = pickle.loads(await reader.readexactly(size))
    return number, kind, content


def _cancelled() -> PartitaError:
    return PartitaError("cancelled", "The worker was stopped, since nobody waited for its work.")
