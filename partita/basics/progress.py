"""How long work tells a door where it is."""

from collections.abc import Callable

Progress = Callable[[str, float | None], None]
"""Takes a stage ("reading", "planning", "writing"...) and the share of it that is done, if that is known."""


def no_progress(stage: str, done: float | None) -> None:
    """The `Progress` of callers that show none."""
