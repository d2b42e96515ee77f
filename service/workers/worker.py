"""The inside of a worker process: runs one pickled call at a time, and reports its progress."""

import ctypes
import importlib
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
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, NoPlanError, PartitaError, RunError
from partita.service.store.disk import as_disk_full

FRAME_HEADER = struct.Struct("<Q")
_PR_SET_PDEATHSIG = 1
_PROGRESS_INTERVAL_S = 0.1

_server: socket.socket | None = None
_sending = threading.RLock()
_unsent_progress: tuple[str, float | None] | None = None


def frame(message: Any) -> bytes:
    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return FRAME_HEADER.pack(len(pickled)) + pickled


def in_worker() -> bool:
    return _server is not None


def report_progress(stage: str, done: float | None) -> None:
    """The `Progress` of a function that runs in a worker."""
    global _unsent_progress
    with _sending:
        _unsent_progress = (stage, done)


def _forward_progress() -> None:
    """From a thread of its own, so that a call that ends in milliseconds wakes the server only once."""
    with suppress(OSError):
        while True:
            time.sleep(_PROGRESS_INTERVAL_S)
            with _sending:
                if _unsent_progress:
                    _send(("progress", _unsent_progress))


def main() -> None:
    global _server
    descriptor, server_pid, *warm_modules = sys.argv[1:]
    _follow_the_server(int(server_pid))
    _server = socket.socket(fileno=int(descriptor))
    _server.set_inheritable(False)
    for module in warm_modules:
        importlib.import_module(module)
    with suppress(ConnectionError), _server.makefile("rb") as calls:
        _send(("ready", None))
        threading.Thread(target=_forward_progress, daemon=True).start()
        while header := calls.read(FRAME_HEADER.size):
            _answer(calls.read(*FRAME_HEADER.unpack(header)))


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
        _send(("result", function(*arguments)))
    except PartitaError as error:
        # A subclass could make the server import its module.
        plain = next(kind for kind in (InputError, NoPlanError, RunError, PartitaError) if isinstance(error, kind))
        _send(("error", plain(error.code, error.message, error.field)))
    except MemoryError:
        _send(("error", PartitaError("memory-limit", "The work needs more memory than the server has.")))
    except Exception as error:
        _send(("error", as_disk_full(error) or RuntimeError(f"A worker failed:\n{traceback.format_exc()}")))


def _send(message: tuple[str, Any]) -> None:
    """Whatever is sent supersedes the progress so far, so none follows a call's answer."""
    global _unsent_progress
    with _sending:
        _unsent_progress = None
        if _server is not None:
            _server.sendall(frame(message))
