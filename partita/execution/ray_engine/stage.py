"""The actor of one device instance."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from partita.basics.errors import PartitaError, RunError, quoted
from partita.execution.declined_nodes import Declined
from partita.execution.loaded_piece import LoadedPiece
from partita.execution.run_settings import check_compiled
from partita.planning.plan import PlannedInstance, PlannedSubgraph
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import keep_memory, run_options
from partita.runtime.values import for_python, for_session


@dataclass(frozen=True)
class Shipment:
    """All that an instance needs. Its node shares no files with the driver."""

    instance: PlannedInstance
    runtime: Runtime
    keeps_memory: bool
    subgraphs: Mapping[int, PlannedSubgraph]
    parcels: Mapping[int, Sequence[tuple[int, ...]]]
    """By subgraph: the indexes in each object that it returns."""
    files: Mapping[str, Sequence[Any]]
    """By name: references to its chunks."""
    custom_ops: Sequence[str]
    """Names in `files`."""


class Stage:
    """Ray may restart it and repeat a call. So each call brings `shipped`, a reference to the `Shipment` in a list,
    which Ray leaves unfetched.

    A fault is returned in place of each value, and handed on: Ray would wrap a raised one at every stage.
    """

    def __init__(self) -> None:
        self._options = run_options()
        self._pieces: dict[int, LoadedPiece] = {}
        self._shipment: Shipment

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

    def run(self, shipped: list[Any], number: int, *received: Any) -> Any:
        """Takes parcels, and receipts of subgraphs that must end first. Returns its receipt, then its parcels."""
        fault = self.load(shipped)
        subgraph, parcels = self._shipment.subgraphs[number], self._shipment.parcels[number]
        returned: list[object]
        try:
            for item in (fault, *received):
                if isinstance(item, PartitaError):
                    raise item
            values = {index: value for item in received if isinstance(item, dict) for index, value in item.items()}
            start = time.time()
            results = self._pieces[number].run([for_session(values[i]) for i in subgraph.input_indexes], self._options)
            made = dict(zip(subgraph.output_indexes, results, strict=True))
            returned = [(start, time.time()), *({i: for_python(made[i]) for i in indexes} for indexes in parcels)]
        except PartitaError as error:
            returned = [error] * (1 + len(parcels))
        return returned if parcels else returned[0]


def _loaded(shipment: Shipment) -> dict[int, LoadedPiece]:
    check_compiled([shipment.instance], {shipment.instance.name: shipment.runtime})
    adjust = keep_memory if shipment.keeps_memory else None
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
            number: LoadedPiece(number, subgraph, folder / str(subgraph.file), shipment.runtime, libraries, adjust)
            for number, subgraph in shipment.subgraphs.items()
        }
