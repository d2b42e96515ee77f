"""The main loop of a worker process. It runs pickled calls in order, and sends back their progress and results."""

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
from partita.service.logs import log_as_json
from partita.service.resource_errors import as_resource_error

FRAME_HEADER = struct.Struct("<QQ")
"""Each message starts with a call's number and the size of the pickle that follows. A size of 0 cancels the call."""
_PR_SET_PDEATHSIG = 1
# More frequent reports make a progress bar smoother, and cost the server's event loop more.
_PROGRESS_INTERVAL_S = 0.1
# The most calls that overlap in one worker. More can fill a longer pipeline, and each takes a thread and its tensors.
_MAX_CALLS = 32

_send_lock = threading.Lock()
_last_report = ("", 0.0)
_current_call = 0
_cancel_events: dict[int, threading.Event] = {}


@dataclass(frozen=True, slots=True)
class Continuation:
    """A function returns this to do the rest of its work on a thread, while the worker takes the next call."""

    work: Callable[[threading.Event], Any]
    """The function that computes the call's result. Its argument is an event that is set if the call is cancelled."""
    max_calls: int
    """How many calls with the same affinity are worth running at once."""


def encode_frame(number: int, message: Any) -> bytes:
    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return FRAME_HEADER.pack(number, len(pickled)) + pickled


def report_progress(stage: str, done: float | None) -> None:
    """The `Progress` to use in a worker. A new stage is sent to the server at once, and other updates are throttled."""
    global _last_report
    if stage != _last_report[0] or time.monotonic() > _last_report[1] + _PROGRESS_INTERVAL_S:
        _last_report = (stage, time.monotonic())
        _send(_current_call, "progress", (stage, done))


def main() -> None:
    _tie_to_server(int(sys.argv[2]))
    log_as_json(sys.argv[3])
    threads = ThreadPoolExecutor(_MAX_CALLS)
    with suppress(ConnectionError), _server_socket().makefile("rb") as calls:
        _server_socket().set_inheritable(False)
        while header := calls.read(FRAME_HEADER.size):
            number, size = FRAME_HEADER.unpack(header)
            if size:
                _begin(number, calls.read(size), threads)
            elif cancel := _cancel_events.get(number):
                cancel.set()
                _send(number, "stopping")


@cache
def _server_socket() -> socket.socket:
    return socket.socket(fileno=int(sys.argv[1]))


def _tie_to_server(server_pid: int) -> None:
    """Makes the worker end when the server does, and at no other signal that both receive."""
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
    global _current_call
    _current_call = number
    with _sending_errors(number):
        function, arguments = pickle.loads(call)
        result = function(*arguments)
        if isinstance(result, Continuation):
            _cancel_events[number] = threading.Event()
            threads.submit(_finish, number, result)
        else:
            _send(number, "result", (result, 1))


def _finish(number: int, continuation: Continuation) -> None:
    with _sending_errors(number):
        _send(number, "result", (continuation.work(_cancel_events[number]), min(continuation.max_calls, _MAX_CALLS)))
    del _cancel_events[number]


@contextmanager
def _sending_errors(number: int) -> Iterator[None]:
    """Sends any exception in the block to the server, as the error of this call."""
    try:
        yield
    except PartitaError as error:
        # Unpickling a subclass could make the server import its module.
        plain = next(kind for kind in (InputError, NoPlanError, RunError, PartitaError) if isinstance(error, kind))
        _send(number, "error", plain(error.code, error.message, error.field))
    except MemoryError:
        _send(number, "error", PartitaError("memory-limit", "The work needs more memory than the server has."))
    except Exception as error:
        _send(number, "error", as_resource_error(error) or RuntimeError(f"A worker failed:\n{traceback.format_exc()}"))


def _send(number: int, kind: str, content: Any = None) -> None:
    with _send_lock:
        _server_socket().sendall(encode_frame(number, (kind, content)))
