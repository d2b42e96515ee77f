"""The only thing that may stop a search before its work is done."""

import math
import time


class Clock:
    """Runs out at the user's deadline, or when the search is interrupted. Any thread may ask."""

    def __init__(self, seconds: float | None) -> None:
        self._end = math.inf if seconds is None else time.monotonic() + seconds

    @property
    def is_out(self) -> bool:
        return time.monotonic() >= self._end

    def stop(self) -> None:
        self._end = -math.inf

    def share(self, searches: int) -> float | None:
        """The seconds for the next of that many searches. What it leaves goes to the others."""
        return None if self._end == math.inf else max(1e-6, (self._end - time.monotonic()) / searches)
