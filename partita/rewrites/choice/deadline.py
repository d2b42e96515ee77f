"""One --deadline-s, shared by all the searches that choosing rewrites takes."""

import time

_SHORTEST_S = 1e-6


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._end = None if seconds is None else time.monotonic() + seconds

    def share(self, searches: int) -> float | None:
        """The seconds for the next of that many searches. What it leaves goes to the others."""
        return None if self._end is None else max(_SHORTEST_S, (self._end - time.monotonic()) / searches)
