"""One piece of a device, with the error that each of its nodes makes there."""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from partita.accuracy.diagnosis.causes import cause_of_error
from partita.accuracy.diagnosis.checked_tensors import PieceGraph
from partita.accuracy.diagnosis.edits import disconnect
from partita.accuracy.diagnosis.piece import Piece, Values, inputs_of, run_on
from partita.accuracy.diagnosis.trials import error_between
from partita.accuracy.emulation.narrowing import narrowed_model
from partita.devices.findings import Finding
from partita.modelgraph.onnx_model.editable_model import EditableModel, keep_only
from partita.runtime.comparison.differences import Tolerance, compare
from partita.runtime.reference import SessionError
from partita.runtime.values import Array


class CheckedPiece:
    def __init__(self, piece: Piece, graph: PieceGraph, checked: Collection[str], values: Values) -> None:
        """Runs the piece on the CPU, and then disconnected on its device. `values` has its right inputs."""
        assert piece.device
        self.graph, self._piece, self._device, self._values = graph, piece, piece.device, values
        names = [name for name in graph.checkable if name in checked]
        reference = piece.open_reference()
        reference.expose(set(names))
        made = run_on(piece.on_cpu(reference), values)
        del reference
        self.right: dict[str, Array] = {name: made[name] for name in names}
        """The checked tensors, in running order."""
        self._got: dict[str, Array] = {}
        # A provider may refuse a node without those that it fuses it with.
        with suppress(SessionError):
            self._got = self._device(*self._disconnected()) if names else {}
        self._got = {name: got for name, got in self._got.items() if not _are_equal(got, self.right[name])}
        self.errors = {name: error_between(got, self.right[name]) for name, got in self._got.items()}
        """The error of each tensor that has one, given the right operands."""

    def finding(self, tensor: str) -> Finding:
        known = {**self._values, **self.right}
        operands = [known.get(name) for name in self.graph.behind(tensor, self.right)]
        cause = cause_of_error(
            self.graph.operator_of(tensor),
            [each for each in operands if isinstance(each, np.ndarray)],
            self.right[tensor],
            self._got[tensor],
            self._emulated.get(tensor, self.right[tensor]),
            self._piece.computes_in,
        )
        return Finding(cause=cause, tensor=tensor, basis="device")

    def max_error(self, tensor: str) -> float:
        return compare(self._got[tensor], self.right[tensor], Tolerance(0, 0)).max_error

    def run_start(self, count: int, values: Values) -> dict[str, Any]:
        """Runs the nodes that make the first `count` checked tensors on the device, and gives those still needed."""
        start = dict.fromkeys(list(self.right)[:count])
        later = [name for name in self.right if name not in start]
        needed = {*self.graph.graph.outputs, *(each for name in later for each in self.graph.behind(name, self.right))}
        if not (outputs := [name for name in start if name in needed]):
            return {}
        model = self._piece.open_file()
        keep_only(model.proto, outputs)
        return self._device(model, inputs_of(model, values))

    def _disconnected(self) -> tuple[EditableModel, dict[str, Any]]:
        model = self._piece.open_file()
        feed = disconnect(model.proto, self.right)
        return model, feed | inputs_of(model, self._values)

    @cached_property
    def _emulated(self) -> dict[str, Any]:
        if self._piece.reference:
            # The file is in doubt, so what it would give on a right device explains nothing.
            return {}
        model, feed = self._disconnected()
        model.proto = narrowed_model(model.proto, self._piece.computes_in)
        return self._piece.on_cpu(model).run(feed)


def _are_equal(got: Array, right: Array) -> bool:
    return got.dtype == right.dtype and np.array_equal(got, right, equal_nan=got.dtype.kind == "f")
