"""What the executor asks of the thing that runs the pieces, in this process or on a cluster."""

from collections.abc import Sequence
from typing import Any, Protocol

from modelgraph.errors import RunError


class Ticket(Protocol):
    """One request under way."""

    def done(self) -> bool: ...

    def result(self) -> Sequence[Any]:
        """Waits for the model's outputs, in declared order."""

    def cancel(self) -> None:
        """Gives the request up. Harmless once it is done."""


class Engine(Protocol):
    def run(self, inputs: Sequence[Any], in_flight: int) -> Sequence[Any]:
        """Submits a request and waits for its result."""

    def submit(self, inputs: Sequence[Any], in_flight: int) -> Ticket:
        """Queues a request, which starts once fewer than `in_flight` are running."""

    def close(self) -> None: ...


def closed_error() -> RunError:
    return RunError("executor-closed", "The executor was closed. Open it again.")
