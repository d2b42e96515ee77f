"""A plan's subgraphs as tasks in lanes, with what each waits for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from partita.execution.loaded_piece import LoadedPiece
from partita.execution.piece_bindings import Bindings
from partita.planning.plan import Plan

# A caller runs a task itself if it is this short. That saves waking a thread, and delays Ctrl-C by as much.
BRIEF_SECONDS = 0.05
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})


@dataclass(slots=True)
class Task:
    """One subgraph, as the scheduler sees it. `reads` and `writes` are tensor indexes."""

    number: int
    piece: LoadedPiece
    lane: int
    reads: list[int]
    writes: list[int]
    waits: int
    """How many tasks it waits for: those that make its inputs, and the one before it in its lane."""
    is_steady: bool
    """Whether its last run says how long the next will take. A loop's doesn't."""
    followers: list["Task"] = field(default_factory=list)
    last_seconds: float = math.inf
    last_size: int = 0
    """How many elements the inputs had, in the request that it last ran for."""

    def is_brief(self, size: int) -> bool:
        return self.is_steady and self.last_seconds < BRIEF_SECONDS and size <= 2 * self.last_size


def tasks_of(
    plan: Plan, pieces: Sequence[LoadedPiece], all_bindings: Sequence[Bindings], lanes: Mapping[str, int]
) -> list[Task]:
    """The tasks of one variant, in the plan's order. `lanes` has each instance's lane."""
    last_in_lane: dict[int, int] = {}
    writers: dict[int, int] = {}
    tasks: list[Task] = []
    for number, (subgraph, piece, bindings) in enumerate(zip(plan.subgraphs, pieces, all_bindings, strict=True)):
        lane = lanes[subgraph.device]
        before = {writers[index] for index in bindings.reads if index >= 0}
        if lane in last_in_lane:
            before.add(last_in_lane[lane])
        is_steady = _CONTROL_FLOW.isdisjoint(subgraph.ops)
        tasks.append(Task(number, piece, lane, bindings.reads, bindings.writes, len(before), is_steady))
        for earlier in before:
            tasks[earlier].followers.append(tasks[number])
        last_in_lane[lane] = number
        writers.update(dict.fromkeys(bindings.writes, number))
    return tasks
