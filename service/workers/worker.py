"""The inside of a worker process: takes pickled calls in order, and sends back their progress and results."""

import ctypes
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, NoPlanError, PartitaError, RunError
from partita.service.resource_errors import as_resource_error

FRAME_HEADER = struct.Struct("<QQ")
"""A call's number, and the size of the pickle that follows. From the server, the size 0 cancels the call."""
_PR_SET_PDEATHSIG = 1
_PROGRESS_INTERVAL_S = 0.1
_MOST_CALLS = 32

_sending = threading.Lock()
_reported = ("", 0.0)
_current = 0
_cancels: dict[int, threading.Event] = {}


@dataclass(frozen=True, slots=True)
class Continuation:
    """A function returns this to do the rest of its work on a thread, while the worker takes the next call."""

    work: Callable[[threading.Event], Any]
    """Gives the call's result. The event is set if the call is cancelled."""
    most_calls: int
    """How many calls with this one's affinity are worth having under way."""


def frame(number: int, message: Any) -> bytes:
    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return FRAME_HEADER.pack(number, len(pickled)) + pickled


def report_progress(stage: str, done: float | None) -> None:
    """The `Progress` of a function that runs in a worker. Each new stage is sent at once."""
    global _reported
    if stage != _reported[0] or time.monotonic() > _reported[1] + _PROGRESS_INTERVAL_S:
        _reported = (stage, time.monotonic())
        _send(_current, "progress", (stage, done))


def main() -> None:
    _follow_the_server(int(sys.argv[2]))
    threads = ThreadPoolExecutor(_MOST_CALLS)
    with suppress(ConnectionError), _server().makefile("rb") as calls:
        _server().set_inheritable(False)
        while header := calls.read(FRAME_HEADER.size):
            number, size = FRAME_HEADER.unpack(header)
            if size:
                _begin(number, calls.read(size), threads)
            elif cancel := _cancels.get(number):
                cancel.set()
                _send(number, "stopping")


@cache
def _server() -> socket.socket:
    return socket.socket(fileno=int(sys.argv[1]))


def _follow_the_server(server_pid: int) -> None:
    # An init system signals every process of a service, but the server decides when its workers stop.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # After `stty tostop`, a line on the server's terminal would stop the worker.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # When memory runs out, the kernel should kill a worker and not the server.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getppid() != server_pid:
        sys.exit()


def _begin(number: int, call: bytes, threads: ThreadPoolExecutor) -> None:
    global _current
    _current = number
    with _sending_errors(number):
        function, arguments = pickle.loads(call)
        result = function(*arguments)
        if isinstance(result, Continuation):
            _cancels[number] = threading.Event()
            threads.submit(_finish, number, result)
        else:
            _send(number, "result", (result, 1))


def _finish(number: int, continuation: Continuation) -> None:
    with _sending_errors(number):
        _send(number, "result", (continuation.work(_cancels[number]), min(continuation.most_calls, _MOST_CALLS)))
    del _cancels[number]


@contextmanager
def _sending_errors(number: int) -> Iterator[None]:
    try:
        yield
    except PartitaError as error:
        # A subclass could make the server import its module.
        plain = next(kind for kind in (InputError, NoPlanError, RunError, PartitaError) if isinstance(error, kind))
        _send(number, "error", plain(error.code, error.message, error.field))
    except MemoryError:
        _send(number, "error", PartitaError("memory-limit", "The work needs more memory than the server has."))
    except Exception as error:
        _send(number, "error", as_resource_error(error) or RuntimeError(f"A worker failed:\n{traceback.format_exc()}"))


def _send(number: int, kind: str, content: Any = None) -> None:
    with _sending:
        _server().sendall(frame(number, (kind, content)))
