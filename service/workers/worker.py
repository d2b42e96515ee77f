"""The inside of a worker process: runs one pickled call at a time, and reports its progress."""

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
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, NoPlanError, PartitaError, RunError
from partita.service.store.disk import as_disk_full

FRAME_HEADER = struct.Struct("<Q")
_PR_SET_PDEATHSIG = 1
_PROGRESS_INTERVAL_S = 0.1

_sending = threading.Lock()
_reported = ("", 0.0)


def frame(message: Any) -> bytes:
    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return FRAME_HEADER.pack(len(pickled)) + pickled


def report_progress(stage: str, done: float | None) -> None:
    """The `Progress` of a function that runs in a worker. Each new stage is sent at once."""
    global _reported
    if stage != _reported[0] or time.monotonic() > _reported[1] + _PROGRESS_INTERVAL_S:
        _reported = (stage, time.monotonic())
        _send("progress", (stage, done))


def main() -> None:
    _follow_the_server(int(sys.argv[2]))
    with suppress(ConnectionError), _server().makefile("rb") as calls:
        _server().set_inheritable(False)
        while header := calls.read(FRAME_HEADER.size):
            _answer(calls.read(*FRAME_HEADER.unpack(header)))


@cache
def _server() -> socket.socket:
    return socket.socket(fileno=int(sys.argv[1]))


def _follow_the_server(server_pid: int) -> None:
    # An init system signals every process of a service, but the server decides when its workers stop.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # When memory runs out, the kernel should kill a worker and not the server.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getppid() != server_pid:
        sys.exit()


def _answer(call: bytes) -> None:
    try:
        function, arguments = pickle.loads(call)
        _send("result", function(*arguments))
    except PartitaError as error:
        # A subclass could make the server import its module.
        plain = next(kind for kind in (InputError, NoPlanError, RunError, PartitaError) if isinstance(error, kind))
        _send("error", plain(error.code, error.message, error.field))
    except MemoryError:
        _send("error", PartitaError("memory-limit", "The work needs more memory than the server has."))
    except Exception as error:
        _send("error", as_disk_full(error) or RuntimeError(f"A worker failed:\n{traceback.format_exc()}"))


def _send(kind: str, content: Any) -> None:
    with _sending:
        _server().sendall(frame((kind, content)))
