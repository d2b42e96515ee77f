"""Finds the nodes at fault in pieces that give wrong results on a device.

A difference in a tensor proves nothing: a mask may be far off and do no harm, and a norm cancels a wrong gain. So the
device runs each piece once with its nodes disconnected, each on its right operands, which gives every node's own
error. Trials on the CPU then put groups of those errors into the model, and see whether its outputs still pass.

Disconnected nodes can't be fused. If their errors don't explain the failure, the device runs ever shorter or longer
starts of the piece as they are, and the CPU the rest. That takes log2(nodes) more runs, and finds one node.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from partita.accuracy.diagnosis.blame import blame
from partita.accuracy.diagnosis.checked_piece import CheckedPiece
from partita.accuracy.diagnosis.checked_tensors import PieceGraph, measure, within_budget
from partita.accuracy.diagnosis.piece import Piece, Values
from partita.accuracy.diagnosis.trials import Error, Trials, replacement
from partita.basics.progress import Progress, no_progress
from partita.devices.findings import Finding
from partita.runtime.reference import SessionError

_STAGE = "finding the cause"


@dataclass(frozen=True)
class Fault:
    piece: int
    """The position of its piece among those given."""
    node: str
    op: str
    finding: Finding
    max_error: float | None = None
    """The largest error of its own."""


@dataclass(frozen=True)
class Diagnosis:
    faults: list[Fault] = field(default_factory=list)
    """Those that fail alone, in running order, and then those that fail together, from the worst."""
    is_complete: bool = False
    """Whether the outputs were seen to pass without the errors of these nodes."""
    values: Values = field(default_factory=dict)
    """The feed, and the pieces' outputs on the CPU. It is empty if they don't run there."""


def diagnose(
    pieces: Sequence[Piece],
    feed: Values,
    margin: Callable[[Values], float],
    observed: float,
    progress: Progress = no_progress,
    limit: int | None = None,
) -> Diagnosis:
    """The first `limit` nodes at fault. There are none if the pieces fail on the CPU too, or don't run there.

    The pieces are in running order, and `feed` has the right values of their inputs. `margin` takes their outputs, and
    says by how many dB the model's outputs then pass. `observed` is the margin that the device gave, below 0.
    """
    progress(_STAGE, None)
    try:
        case = _Case(pieces, feed, margin, progress)
        if margin(case.values) < 0:
            return Diagnosis(values=case.values)
        diagnosis, unchecked = case.diagnosis(observed, limit, first=[])
        return case.diagnosis(observed, limit, first=unchecked)[0] if unchecked else diagnosis
    except SessionError:
        return Diagnosis()


class _Case:
    """The pieces, with the right values between them."""

    def __init__(
        self, pieces: Sequence[Piece], feed: Values, margin: Callable[[Values], float], progress: Progress
    ) -> None:
        self._pieces, self._margin, self._progress = pieces, margin, progress
        self._graphs = {at: PieceGraph(piece) for at, piece in enumerate(pieces) if piece.device}
        self._sizes: dict[str, int] = {}
        self.values = dict(feed)
        for at, piece in enumerate(pieces):
            sizes, outputs = measure(piece, self._graphs[at].checkable if piece.device else (), self.values)
            self._sizes |= sizes
            self.values |= outputs

    def diagnosis(self, observed: float, limit: int | None, first: Sequence[str]) -> tuple[Diagnosis, list[str]]:
        """Checks the tensors in `first`, and others while they fit in memory.

        Where a node at fault is behind tensors that didn't fit, it also returns the tensors to check first next time.
        """
        ends = [name for graph in self._graphs.values() for name in graph.graph.outputs if name in self._sizes]
        checked = within_budget(self._sizes, [*ends, *first]).union(ends)
        pieces = {}
        for at, graph in self._graphs.items():
            self._progress(_STAGE, at / len(self._pieces))
            pieces[at] = CheckedPiece(self._pieces[at], graph, checked, self.values)
        right = [pieces[at].right if at in pieces else {} for at in range(len(self._pieces))]
        trials = Trials(self._pieces, right, self.values)
        owners = {name: at for at, piece in pieces.items() for name in piece.errors}
        errors = {name: pieces[at].errors[name] for name, at in owners.items()}
        found = blame(
            list(errors), lambda names: self._tried(trials, {name: errors[name] for name in names}), observed, limit
        )
        faults, around = [], []
        for name in found.faults:
            piece = pieces[owners[name]]
            finding = piece.finding(name)
            if finding.cause == "rounding":
                own = {each: errors[each] for each in (*found.harmless, name)}
                if flipped := trials.first_flip(own, found.harmless):
                    finding = finding.model_copy(update={"cause": "flipped-comparison", "tensor": flipped})
            node = piece.graph.operator_of(name)
            faults.append(Fault(owners[name], node.name, node.op, finding, piece.max_error(name)))
            behind = [each for each in piece.graph.behind(name, checked) if each in self._sizes]
            if not checked.issuperset(behind):
                around += [name, *behind]
        if not faults:
            return Diagnosis(self._fault_of_a_fusion(pieces, trials), values=self.values), []
        once_each: dict[tuple[int, str], Fault] = {}
        for fault in faults:
            once_each.setdefault((fault.piece, fault.node), fault)
        return Diagnosis(list(once_each.values()), found.is_complete, self.values), around

    def _fault_of_a_fusion(self, pieces: dict[int, CheckedPiece], trials: Trials) -> list[Fault]:
        """The node with which the device's part of the model, from its start, becomes too long to be right."""
        before: dict[str, Any] = {}
        for at, piece in pieces.items():
            values = self.values | trials.run(_replacing(before))[0]
            tensors = list(piece.right)
            made = piece.run_start(len(tensors), values)
            if tensors and self._tried(trials, _replacing(before | made)) < 0:
                fails = partial(self._start_fails, piece, values, before, trials)
                name = tensors[bisect_left(range(1, len(tensors)), True, key=fails)]
                node = piece.graph.operator_of(name)
                return [Fault(at, node.name, node.op, Finding(cause="wrong-result", tensor=name, basis="device"))]
            before |= made
        return []

    def _start_fails(self, piece: CheckedPiece, values: Values, before: Values, trials: Trials, count: int) -> bool:
        try:
            made = piece.run_start(count, values)
        except SessionError:
            # A provider may refuse half of a pattern that it fuses.
            return False
        return self._tried(trials, _replacing({**before, **made})) < 0

    def _tried(self, trials: Trials, errors: dict[str, Error | None]) -> float:
        self._progress(_STAGE, None)
        outputs, has_run = trials.run(errors)
        return self._margin(outputs) if has_run else -math.inf


def _replacing(values: Values) -> dict[str, Error | None]:
    return {name: replacement(value) for name, value in values.items()}
