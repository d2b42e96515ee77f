"""What the executor asks of the thing that runs the pieces, in this process or on a cluster."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any, Protocol

from partita.basics.errors import RunError
from partita.execution.declined_nodes import Declined
from partita.runtime.runtime_settings import Runtime

Recorder = Callable[[int, int, float, float], None]
"""It is called with a request's number, a subgraph's number, and that subgraph's start and end in seconds."""


@dataclass(frozen=True)
class EngineOptions:
    """How a bundle is run. `run_settings.engine_options` gives the defaults."""

    runtimes: dict[str, Runtime]
    """The settings of each instance that has a subgraph."""
    overlapped: bool
    """Whether a request's subgraphs may run side by side."""
    in_flight: int
    steps_in_flight: int
    """How many steps of different sequences run at once."""
    custom_ops: Sequence[str | os.PathLike[str]]
    record: Recorder | None = None
    is_seeded: bool = False
    """Whether random nodes are given the seed that `verify` gives those of the whole model."""
    keeps_limits: bool = False
    """Whether a request is refused that would break a `max_memory_bytes`."""


class PendingRequest(Protocol):
    """One request under way."""

    def done(self) -> bool: ...

    def result(self) -> Sequence[Any]:
        """Waits for the model's outputs, in declared order."""

    def cancel(self) -> None:
        """Gives the request up. Harmless once it is done."""


class Engine(Protocol):
    """`variant` is a position in `Plan.by_variant`. All variants share the instances and the limit `in_flight`."""

    declined: list[Declined]

    def run(self, inputs: Sequence[Any], variant: int, in_flight: int, cancel: Event | None) -> Sequence[Any]:
        """Submits a request and waits for its result, or until another thread sets `cancel`."""

    def submit(self, inputs: Sequence[Any], variant: int, in_flight: int) -> PendingRequest:
        """Queues a request, which never runs among more than `in_flight`, itself included."""

    def step(self, inputs: Sequence[Any], variant: int, in_flight: int, cancel: Event | None) -> Sequence[Any]:
        """Runs one step of a sequence. It is like `run`, but the state stays where it is made.

        Each state's place in `state_indexes` holds a handle, which has a shape and can be a later step's input. None
        there means that this step's input serves again.
        """

    def copied(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Copies the state that `step` gave into arrays that the caller owns."""

    def release(self, state: Mapping[str, Any]) -> None:
        """Frees the state that one `step` gave."""

    def close(self) -> None: ...


def check_wanted(cancel: Event | None) -> None:
    if cancel and cancel.is_set():
        raise cancelled_error()


def cancelled_error() -> RunError:
    return RunError("request-cancelled", "The request was cancelled by its caller.")


def closed_error() -> RunError:
    return RunError("executor-closed", "The executor was closed. Open it again.")
