"""The callback by which long work reports its progress to the command, the server or a program."""

from collections.abc import Callable

Progress = Callable[[str, float | None], None]
"""A function of a stage ("reading", "planning", "writing"...) and the share of it that is done, if that is known."""


def no_progress(stage: str, done: float | None) -> None:
    """The `Progress` for callers that don't show any."""
