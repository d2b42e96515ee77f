"""The server's handle on one worker process, which it stops at a time or memory limit."""

import asyncio
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from partita.basics.errors import PartitaError
from partita.basics.progress import Progress
from partita.service.workers.worker import FRAME_HEADER, frame, main

_WATCH_INTERVAL_S = 0.05
_CHECKS_A_SEARCH = 20
_START_LIMIT_S = 300


@dataclass(frozen=True, slots=True)
class Caps:
    seconds: float
    seconds_flag: str
    """The setting that an error names."""
    memory_bytes: int


def usable_memory(control_group: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int((control_group / name).read_text()))
    return min(limits)


class WorkerProcess:
    def __init__(self, prepare: Callable[[], object], caps: Caps) -> None:
        self._caps = caps
        self._socket, theirs = socket.socketpair()
        # The first call. Its answer says that the worker is ready, and its time counts for no request.
        self._socket.sendall(frame((prepare, ())))
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._verdict: PartitaError | None = None
        environment = {name: value for name, value in os.environ.items() if name != "PARTITA_TOKEN"}
        program = [sys.executable, "-P", "-c", f"from {main.__module__} import main; main()"]
        with theirs:
            self._process = subprocess.Popen(
                [*program, str(theirs.fileno()), str(os.getpid())],
                env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                # Ctrl-C reaches the server alone, and a kill reaches all that a plug-in started.
                start_new_session=True,
            )
        self._status = psutil.Process(self._process.pid)
        self._children: list[psutil.Process] = []
        """Those that it asks providers in."""
        self.affinity: str | None = ""
        self.usable = True
        """False from the start of a call until its answer has been read."""

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def memory_bytes(self) -> int:
        """Resident memory that no file backs. A limit on address space would count mapped weights and idle stacks."""
        total = 0
        for process in (self._status, *self._children):
            with suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
        return total

    async def call(self, function: Callable[..., Any], arguments: Sequence[Any], progress: Progress) -> Any:
        request = frame((function, arguments))
        self.usable = False
        try:
            if self._streams is None:
                self._streams = await asyncio.open_unix_connection(sock=self._socket, limit=1 << 20)
                await asyncio.wait_for(_receive(self._streams[0]), _START_LIMIT_S)
            reader, writer = self._streams
            watch = asyncio.create_task(self._watch(time.monotonic() + self._caps.seconds))
            try:
                writer.write(request)
                while (message := await _receive(reader))[0] == "progress":
                    progress(*message[1])
            finally:
                watch.cancel()
        except (asyncio.IncompleteReadError, ConnectionError, TimeoutError):
            raise self._verdict or _cause_of_death(await self.stop()) from None
        self.usable = self._verdict is None
        if message[0] == "error":
            raise message[1]
        return message[1]

    async def _watch(self, deadline: float) -> None:
        caps, checks = self._caps, itertools.count(1)
        while self.alive and not self._verdict:
            await asyncio.sleep(_WATCH_INTERVAL_S)
            # Finding them means reading every process's status.
            if next(checks) % _CHECKS_A_SEARCH == 0:
                with suppress(psutil.Error):
                    self._children = self._status.children()
            if time.monotonic() > deadline:
                self._verdict = _stopped("time-limit", f"{caps.seconds:g} s", caps.seconds_flag)
            elif self.memory_bytes() > caps.memory_bytes:
                self._verdict = _stopped("memory-limit", f"{caps.memory_bytes:,} bytes of memory", "--worker-memory")
        self.kill()

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        (self._streams[1] if self._streams else self._socket).close()

    async def stop(self) -> int:
        """Its exit status."""
        self.kill()
        return await asyncio.to_thread(self._process.wait)


async def _receive(reader: asyncio.StreamReader) -> Any:
    (size,) = FRAME_HEADER.unpack(await reader.readexactly(FRAME_HEADER.size))
    return pickle.loads(await reader.readexactly(size))


def _stopped(code: str, limit: str, flag: str) -> PartitaError:
    return PartitaError(code, f"The work took over {limit}, and was stopped. The server's {flag} sets that.")


def _cause_of_death(status: int) -> PartitaError:
    if status == -signal.SIGKILL:
        message = "The worker process was killed, perhaps because the machine ran out of memory. Try again."
        return PartitaError("worker-killed", message)
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    message = f"The worker process crashed on this request ({how}). Check that onnxruntime can run the whole model."
    return PartitaError("worker-crashed", message)
