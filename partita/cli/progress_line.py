"""Shows long work on standard error: one changing line on a terminal, a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from partita.basics.progress import Progress

# Work that ends sooner than this prints no progress at all.
_QUIET_SECONDS = 2.0
_TERMINAL_INTERVAL = 0.2
_LOG_INTERVAL = 5.0


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """Yields the function that takes reports. A thread prints them, so the clock moves in steps that report nothing."""
    stream, started, ended = sys.stderr, time.monotonic(), threading.Event()
    on_terminal = stream.isatty()
    state = "starting"

    def report(stage: str, done: float | None) -> None:
        nonlocal state
        state = stage if done is None else f"{stage} {done:.0%}"

    def show() -> None:
        width = 0
        while not ended.wait((_TERMINAL_INTERVAL if on_terminal else _LOG_INTERVAL) if width else _QUIET_SECONDS):
            line = f"{state} ({time.monotonic() - started:.0f} s)"
            # Spaces erase the last line: Windows' console prints escape sequences as they are.
            width = max(width, len(line))
            print(f"\r{line:{width}}" if on_terminal else f"{line}\n", end="", file=stream, flush=True)
        if width and on_terminal:
            print(f"\r{'':{width}}\r", end="", file=stream, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield report
    finally:
        ended.set()
        thread.join()
