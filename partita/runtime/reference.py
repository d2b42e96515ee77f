"""Runs a model in one session, as the reference for what Partita makes of it."""

from collections.abc import Callable, Mapping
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
        try:
            self.runner = SessionRunner(open_it())
        except Exception as error:
            raise _as_session_error(error) from None
        self._options = run_options()

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        try:
            made = self.runner({name: for_session(value) for name, value in feed.items()}, self._options)
            return {name: for_python(value) for name, value in zip(self.runner.outputs, made, strict=True)}
        except Exception as error:
            raise _as_session_error(error) from None


def _as_session_error(error: Exception) -> Exception:
    """onnxruntime's errors share no class narrower than Exception."""
    return error if isinstance(error, MemoryError | PartitaError) else SessionError(cause_of(error))
