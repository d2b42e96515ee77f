"""A worker's limits of time and memory, and the errors of a worker that was stopped or died."""

import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from partita.basics.errors import PartitaError


@dataclass(frozen=True, slots=True)
class WorkerLimits:
    """The time that one call may take, and the memory that one worker may hold."""

    seconds: float
    seconds_flag: str
    """The server's flag that sets `seconds`, for the error to name."""
    memory_bytes: int
    stop_seconds: float = 0
    """How long a cancelled call's `Continuation` gets to stop by itself. With 0, its worker is killed at once."""

    def too_slow(self) -> PartitaError:
        return _stopped("time-limit", f"{self.seconds:g} s", self.seconds_flag)

    def too_large(self) -> PartitaError:
        return _stopped("memory-limit", f"{self.memory_bytes:,} bytes of memory", "--worker-memory")


def usable_memory(control_group: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int((control_group / name).read_text()))
    return min(limits)


def exit_error(status: int) -> PartitaError:
    """The error for a worker that ended by itself. A negative `status` is the signal that ended it."""
    if status == -signal.SIGKILL:
        message = "The worker process was killed, perhaps because the machine ran out of memory. Try again."
        return PartitaError("worker-killed", message)
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    message = f"The worker process crashed on this request ({how}). Check that onnxruntime can run the whole model."
    return PartitaError("worker-crashed", message)


def _stopped(code: str, limit: str, flag: str) -> PartitaError:
    return PartitaError(code, f"The work took over {limit}, and was stopped. The server's {flag} sets that.")
