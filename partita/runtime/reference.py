"""Runs a model in one session, as the reference for what Partita makes of it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from partita.basics.errors import PartitaError
from partita.runtime.sessions import cause_of, run_options
from partita.runtime.values import SessionRunner, for_python, for_session


class SessionError(Exception):
    """onnxruntime can't load or run a model. The message is its reason, as a sentence."""


class ReferenceModel:
    """Takes and gives Python values by name. Loading and running raise `SessionError`."""

    def __init__(self, open_it: Callable[[], Any]) -> None:
        """`open_it` makes the session."""
        with _as_session_error():
            self.runner = SessionRunner(open_it())
        self._options = run_options()

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        with _as_session_error():
            made = self.runner({name: for_session(value) for name, value in feed.items()}, self._options)
            return {name: for_python(value) for name, value in zip(self.runner.outputs, made, strict=True)}


@contextmanager
def _as_session_error() -> Iterator[None]:
    try:
        yield
    except (MemoryError, PartitaError):
        raise
    except Exception as error:  # onnxruntime's errors share no narrower class.
        raise SessionError(cause_of(error)) from None
