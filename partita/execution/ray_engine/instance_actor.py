"""The actor of one device instance."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray

from partita.basics.errors import PartitaError, RunError, quoted
from partita.basics.heap import trim_heap
from partita.execution.declined_nodes import Declined
from partita.execution.loaded_piece import LoadedPiece, load_pieces
from partita.execution.piece_bindings import Bindings
from partita.execution.piece_settings import PieceSettings
from partita.execution.run_settings import check_compiled
from partita.planning.plan import PlannedInstance, PlannedSubgraph
from partita.runtime.device_values import on_host, shape_of
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import run_options
from partita.runtime.values import for_python, for_session


@dataclass(frozen=True)
class ActorSpec:
    """All that an instance needs. Its node shares no files with the driver."""

    instance: PlannedInstance
    runtime: Runtime
    settings: Sequence[PieceSettings]
    """The settings of every subgraph of the plan, by its number."""
    subgraphs: Mapping[int, PlannedSubgraph]
    """The instance's own subgraphs, by number."""
    batches: Mapping[int, Sequence[tuple[int, ...]]]
    """The tensor indexes in each Ray object that a subgraph returns."""
    files: Mapping[str, Sequence[Any]]
    """The references to each file's chunks, by the file's name."""
    custom_ops: Sequence[str]
    """Which of `files` are libraries of custom operators."""
    bindings: Mapping[int, Bindings]
    state: Mapping[int, int]
    """The input index of each state that the instance keeps, by its index in `state_indexes`."""
    unchanging: frozenset[int]
    """The keys of `state` that no output renews."""


@dataclass(frozen=True)
class StateHandle:
    """What travels in place of state that is in an actor's memory."""

    instance: str
    step: int
    state_index: int
    shape: tuple[int, ...]


class InstanceActor:
    """Loads and runs one instance's pieces.

    Ray may restart it and repeat a call. So each call brings `spec_ref`, a reference to the `ActorSpec`, in a list,
    which Ray leaves unfetched. An error is returned in place of each value, and handed on, since Ray would wrap a
    raised one in every actor that it passes.
    """

    def __init__(self) -> None:
        self._options = run_options()
        self._pieces: dict[int, LoadedPiece] = {}
        self._spec: ActorSpec
        self._state: dict[int, dict[int, Any]] = {}
        """The state, by the step that made it and by its index. A restart loses it."""

    def actor_id(self) -> str:
        """The id by which Ray's errors name this actor. A restart keeps it."""
        return str(ray.get_runtime_context().get_actor_id())

    def load(self, spec_ref: list[Any]) -> PartitaError | None:
        if self._pieces:
            return None
        self._spec = ray.get(spec_ref[0])
        try:
            self._pieces = _loaded(self._spec)
        except PartitaError as error:
            return error
        except OSError as error:
            name = quoted(self._spec.instance.name)
            message = f"Can't store the pieces of {name} on its Ray node: {error.strerror}."
            return RunError("piece-load-failed", message)
        trim_heap()
        return None

    def declined(self) -> list[Declined]:
        return [each for piece in self._pieces.values() for each in piece.declined]

    def copied(self, state: Mapping[str, StateHandle]) -> dict[str, Any] | PartitaError:
        try:
            return {name: for_python(on_host(self._value(handle))) for name, handle in state.items()}
        except PartitaError as error:
            return error

    def release(self, step: int, *spans: Any) -> None:
        """Frees a step's state. Ray holds the call back until the subgraphs of `spans` have ended."""
        self._state.pop(step, None)

    def run(self, spec_ref: list[Any], number: int, step: int | None, releases_memory: bool, *received: Any) -> Any:
        """Runs a subgraph, and returns its span, which is its start and end time, and then its tensor batches.

        It receives the batches that it reads, and the spans of the subgraphs that must end first.
        In a sequence's `step`, it keeps the state that it makes.
        """
        fault = self.load(spec_ref)
        subgraph, batches = self._spec.subgraphs[number], self._spec.batches[number]
        returned: list[object]
        try:
            for item in (fault, *received):
                if isinstance(item, PartitaError):
                    raise item
            values = {index: value for item in received if isinstance(item, dict) for index, value in item.items()}
            start = time.time()
            given = {index: self._value(values[index]) for index in subgraph.input_indexes}
            run = self._pieces[number].run_and_shrink if releases_memory else self._pieces[number].run
            results = run([given[index] for index in subgraph.input_indexes], self._options)
            if releases_memory:
                trim_heap()
            made = dict(zip(self._spec.bindings[number].writes, results, strict=True))
            if step is not None:
                made |= self._kept(step, given, made)
            sent = ({index: for_python(on_host(made[index])) for index in indexes} for indexes in batches)
            returned = [(start, time.time()), *sent]
        except PartitaError as error:
            returned = [error] * (1 + len(batches))
        return returned if batches else returned[0]

    def _value(self, value: Any) -> Any:
        if not isinstance(value, StateHandle):
            return for_session(value)
        if value.state_index not in self._state.get(value.step, ()):
            message = (
                f"The sequence's state on {quoted(value.instance)} is lost, since its Ray actor was restarted. "
                "Start a new sequence."
            )
            raise RunError("sequence-lost", message)
        return self._state[value.step][value.state_index]

    def _kept(self, step: int, given: Mapping[int, Any], made: Mapping[int, Any]) -> dict[int, StateHandle]:
        spec, handles = self._spec, {}
        for state_index, index in spec.state.items():
            if state_index in made or (state_index in spec.unchanging and index in given):
                value = made[state_index] if state_index in made else given[index]
                # An array that came in is a view of the object store.
                value = value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value
                self._state.setdefault(step, {}).setdefault(state_index, value)
                handles[state_index] = StateHandle(spec.instance.name, step, state_index, shape_of(value))
        return handles


def _loaded(spec: ActorSpec) -> dict[int, LoadedPiece]:
    check_compiled([spec.instance], {spec.instance.name: spec.runtime})
    # The files go once they are loaded or mapped, so a killed actor leaves none behind.
    with tempfile.TemporaryDirectory(prefix="partita-") as name:
        folder = Path(name)
        for file_name, chunks in spec.files.items():
            (folder / file_name).parent.mkdir(exist_ok=True)
            with (folder / file_name).open("wb") as file:
                for chunk in chunks:
                    file.write(ray.get(chunk))
        libraries = [folder / library for library in spec.custom_ops]
        return load_pieces(spec.instance, spec.subgraphs, folder, spec.runtime, spec.settings, libraries, spec.bindings)
