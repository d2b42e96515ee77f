"""Shows long work on standard error: one changing line on a terminal, a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from partita.basics.progress import Progress

_QUIET_SECONDS = 2.0
_TERMINAL_INTERVAL = 0.2
_LOG_INTERVAL = 5.0


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """A thread does the showing, so that the clock moves during steps that report nothing."""
    stream, started, ended = sys.stderr, time.monotonic(), threading.Event()
    on_terminal = stream.isatty()
    state = "starting"

    def report(stage: str, done: float | None) -> None:
        nonlocal state
        state = stage if done is None else f"{stage} {done:.0%}"

    def show() -> None:
        shown = False
        while not ended.wait((_TERMINAL_INTERVAL if on_terminal else _LOG_INTERVAL) if shown else _QUIET_SECONDS):
            line = f"{state} ({time.monotonic() - started:.0f} s)"
            print(f"\r{line}\x1b[K" if on_terminal else f"{line}\n", end="", file=stream, flush=True)
            shown = True
        if shown and on_terminal:
            print("\r\x1b[K", end="", file=stream, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield report
    finally:
        ended.set()
        thread.join()
