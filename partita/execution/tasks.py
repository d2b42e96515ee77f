"""A plan's subgraphs as steps in lanes, with what each waits for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from partita.execution.loaded_piece import LoadedPiece
from partita.execution.residence import Wiring
from partita.planning.plan import Plan

BRIEF_SECONDS = 0.05
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})


@dataclass(slots=True)
class Task:
    number: int
    piece: LoadedPiece
    lane: int
    reads: list[int]
    writes: list[int]
    waits: int
    """For how many steps: those that make its inputs, and the one before it in its lane."""
    steady: bool
    """Whether its last run says how long the next will take. A loop's doesn't."""
    followers: list["Task"] = field(default_factory=list)
    last_seconds: float = math.inf
    last_size: int = 0
    """The elements in the inputs of the request that it last ran for."""

    def is_brief(self, size: int) -> bool:
        return self.steady and self.last_seconds < BRIEF_SECONDS and size <= 2 * self.last_size


def tasks_of(
    plan: Plan, pieces: Sequence[LoadedPiece], wirings: Sequence[Wiring], lanes: Mapping[str, int]
) -> list[Task]:
    """`lanes` are by instance."""
    last_in_lane: dict[int, int] = {}
    writers: dict[int, int] = {}
    steps: list[Task] = []
    for number, (subgraph, piece, wiring) in enumerate(zip(plan.subgraphs, pieces, wirings, strict=True)):
        lane = lanes[subgraph.device]
        before = {writers[index] for index in wiring.reads if index >= 0}
        if lane in last_in_lane:
            before.add(last_in_lane[lane])
        steady = _CONTROL_FLOW.isdisjoint(subgraph.ops)
        steps.append(Task(number, piece, lane, wiring.reads, wiring.writes, len(before), steady))
        for earlier in before:
            steps[earlier].followers.append(steps[number])
        last_in_lane[lane] = number
        writers.update(dict.fromkeys(wiring.writes, number))
    return steps
