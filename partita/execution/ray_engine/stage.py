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
from partita.execution.declined_nodes import Declined
from partita.execution.loaded_piece import LoadedPiece
from partita.execution.piece_settings import PieceSettings
from partita.execution.residence import Wiring
from partita.execution.run_settings import check_compiled
from partita.planning.plan import PlannedInstance, PlannedSubgraph
from partita.runtime.device_values import on_host, shape_of
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import run_options
from partita.runtime.values import for_python, for_session


@dataclass(frozen=True)
class Shipment:
    """All that an instance needs. Its node shares no files with the driver."""

    instance: PlannedInstance
    runtime: Runtime
    settings: Sequence[PieceSettings]
    """By subgraph."""
    subgraphs: Mapping[int, PlannedSubgraph]
    parcels: Mapping[int, Sequence[tuple[int, ...]]]
    """By subgraph: the indexes in each object that it returns."""
    files: Mapping[str, Sequence[Any]]
    """By name: references to its chunks."""
    custom_ops: Sequence[str]
    """Names in `files`."""
    wirings: Mapping[int, Wiring]
    state: Mapping[int, int]
    """For the state that it keeps: the input's index, by its slot."""
    staying: frozenset[int]
    """The slots that no output fills."""


@dataclass(frozen=True)
class Held:
    """What travels in place of state that is in an actor's memory."""

    instance: str
    step: int
    slot: int
    shape: tuple[int, ...]


class Stage:
    """Ray may restart it and repeat a call. So each call brings `shipped`, a reference to the `Shipment` in a list,
    which Ray leaves unfetched.

    A fault is returned in place of each value, and handed on: Ray would wrap a raised one at every stage.
    """

    def __init__(self) -> None:
        self._options = run_options()
        self._pieces: dict[int, LoadedPiece] = {}
        self._shipment: Shipment
        self._state: dict[int, dict[int, Any]] = {}
        """By the step that made it, and its slot. A restart loses it."""

    def actor_id(self) -> str:
        """What Ray's errors call it. A restart keeps it."""
        return str(ray.get_runtime_context().get_actor_id())

    def load(self, shipped: list[Any]) -> PartitaError | None:
        if self._pieces:
            return None
        self._shipment = ray.get(shipped[0])
        try:
            self._pieces = _loaded(self._shipment)
        except PartitaError as error:
            return error
        except OSError as error:
            name = quoted(self._shipment.instance.name)
            message = f"Can't store the pieces of {name} on its Ray node: {error.strerror}."
            return RunError("piece-load-failed", message)
        return None

    def declined(self) -> list[Declined]:
        return [each for piece in self._pieces.values() for each in piece.declined]

    def copied(self, state: Mapping[str, Held]) -> dict[str, Any] | PartitaError:
        try:
            return {name: for_python(on_host(self._value(held))) for name, held in state.items()}
        except PartitaError as error:
            return error

    def release(self, step: int, *receipts: Any) -> None:
        self._state.pop(step, None)

    def run(self, shipped: list[Any], number: int, step: int | None, *received: Any) -> Any:
        """Takes parcels, and receipts of subgraphs that must end first. Returns its receipt, then its parcels.

        In a sequence's `step`, it keeps the state that it makes.
        """
        fault = self.load(shipped)
        subgraph, parcels = self._shipment.subgraphs[number], self._shipment.parcels[number]
        returned: list[object]
        try:
            for item in (fault, *received):
                if isinstance(item, PartitaError):
                    raise item
            values = {index: value for item in received if isinstance(item, dict) for index, value in item.items()}
            start = time.time()
            given = {index: self._value(values[index]) for index in subgraph.input_indexes}
            results = self._pieces[number].run([given[index] for index in subgraph.input_indexes], self._options)
            made = dict(zip(self._shipment.wirings[number].writes, results, strict=True))
            if step is not None:
                made |= self._kept(step, given, made)
            sent = ({index: for_python(on_host(made[index])) for index in indexes} for indexes in parcels)
            returned = [(start, time.time()), *sent]
        except PartitaError as error:
            returned = [error] * (1 + len(parcels))
        return returned if parcels else returned[0]

    def _value(self, value: Any) -> Any:
        if not isinstance(value, Held):
            return for_session(value)
        if value.slot not in self._state.get(value.step, ()):
            message = (
                f"The sequence's state on {quoted(value.instance)} is lost, since its Ray actor was restarted. "
                "Start a new sequence."
            )
            raise RunError("sequence-lost", message)
        return self._state[value.step][value.slot]

    def _kept(self, step: int, given: Mapping[int, Any], made: Mapping[int, Any]) -> dict[int, Held]:
        shipment, held = self._shipment, {}
        for slot, index in shipment.state.items():
            if slot in made or (slot in shipment.staying and index in given):
                value = made[slot] if slot in made else given[index]
                # An array that came in is a view of the object store.
                value = value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value
                self._state.setdefault(step, {}).setdefault(slot, value)
                held[slot] = Held(shipment.instance.name, step, slot, shape_of(value))
        return held


def _loaded(shipment: Shipment) -> dict[int, LoadedPiece]:
    check_compiled([shipment.instance], {shipment.instance.name: shipment.runtime})
    # The files go once they are loaded or mapped, so a killed actor leaves none behind.
    with tempfile.TemporaryDirectory(prefix="partita-") as name:
        folder = Path(name)
        for file_name, chunks in shipment.files.items():
            (folder / file_name).parent.mkdir(exist_ok=True)
            with (folder / file_name).open("wb") as file:
                for chunk in chunks:
                    file.write(ray.get(chunk))
        libraries = [folder / library for library in shipment.custom_ops]
        return {
            number: LoadedPiece(
                number,
                subgraph,
                folder / str(subgraph.file),
                shipment.runtime,
                libraries,
                shipment.settings[number].adjust,
                shipment.wirings[number],
                shipment.settings[number].slow_fusions,
            )
            for number, subgraph in shipment.subgraphs.items()
        }
