"""A provider in a child process, where a vendor's library can crash or hang without taking Partita along.

`multiprocessing` would run the user's script again, and can't start from a daemon process, so it is a plain subprocess.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from partita.basics.errors import PartitaError, RunError, printable, quoted
from partita.runtime.load_reports import LoadReport, ProviderInfo
from partita.runtime.reference import SessionError
from partita.runtime.runtime_settings import Runtime

_PROGRAM = "from partita.runtime.load_tester import main; main()"
_LOG_BYTES = 300


class ProviderProcess:
    def __init__(self, device: str, provider: str, timeout_s: float, log: Path) -> None:
        self._who = f"The provider {quoted(provider)} of device {quoted(device)}"
        self._timeout_s, self._log = timeout_s, log
        self._timed_out = False
        with log.open("wb") as file:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
            )

    def info(self, runtime: Runtime, sample: Path) -> ProviderInfo:
        """`sample` is a model that any provider loads."""
        return cast(ProviderInfo, self._ask("info", runtime, sample))

    def load(self, runtime: Runtime, model: Path, must_take_all: bool) -> LoadReport:
        """With `must_take_all`, a report without a fault means that the model loaded with the CPU forbidden."""
        return cast(LoadReport, self._ask("load", runtime, model, must_take_all))

    @contextmanager
    def session(
        self,
        runtime: Runtime,
        model: Path | bytes,
        data_folder: str | None = None,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
    ) -> Iterator[Callable[[Mapping[str, Any]], dict[str, Any]]]:
        """Loads a model once, and gives a function that runs it on a feed. Both raise `SessionError` if they fail.

        `data_folder` has the external data of a model that is given as bytes.
        """
        number = self._ask("open", runtime, model, data_folder, custom_ops)
        try:
            yield lambda feed: self._ask("run", number, dict(feed))
        finally:
            if self._process.poll() is None:
                self._ask("close", number)

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:
            pass

    def _ask(self, question: str, *arguments: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        alarm = threading.Timer(self._timeout_s, self._give_up)
        alarm.start()
        try:
            pickle.dump((question, arguments), self._process.stdin)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout=5)
            raise self._cause_of_death() from None
        finally:
            alarm.cancel()
        if isinstance(reply, PartitaError | SessionError):
            raise reply
        return reply

    def _give_up(self) -> None:
        self._timed_out = True
        self._process.kill()

    def _cause_of_death(self) -> RunError:
        if self._timed_out:
            message = f"{self._who} gave no answer in {self._timeout_s:g} s. If it needs longer, raise ask_timeout_s."
            return RunError("provider-timeout", message, "devices")
        status = self._process.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        lines = self._log.read_bytes()[-_LOG_BYTES:].decode(errors="replace").strip().splitlines()
        said = f" Its last output was {quoted(lines[-1], _LOG_BYTES)}." if lines else ""
        message = (
            f"{self._who} crashed while it was asked about the model ({printable(str(how))}).{said} "
            "Try another version of it, or keep the operators that it crashes on from it with except_ops."
        )
        return RunError("provider-crashed", message, "devices")
