"""Predicts the times of a layout. Everything else that prices a plan is tested against this.

The model is that of Tarnawski et al., "Efficient Algorithms for Device Placement of DNN Graph Operators"
(NeurIPS 2020), plus launch cost, link latency and the costs of overlapping.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.topology import NO_WRITER
from partita.planning.layout import Layout, Subgraph, assignment_of
from partita.planning.objective import Objective
from partita.planning.simulation.overlap import Demand, overlapped_spans, shared_period_ms


@dataclass(frozen=True, slots=True)
class TimedSubgraph:
    """One subgraph in one request. Its time is launch, moves in, nodes and moves out, in that order."""

    instance: int
    start_ms: float
    duration_ms: float
    """Its time with nothing else on its cores."""
    moved_in: list[int]
    """Tensors that it reads and that its instance didn't hold yet."""
    moved_out: list[int]
    """Tensors that it writes and that another instance reads, or that are outputs of the model."""
    after: list[int]
    """The subgraphs that make its inputs."""
    end_ms: float


@dataclass(frozen=True, slots=True)
class Timing:
    latency_ms: float
    period_ms: float
    steps: list[TimedSubgraph]
    busy_ms: list[float]
    """The sum of the durations on each instance."""

    def of(self, objective: Objective) -> float:
        return objective.ms(self)


def completed(problem: IndexedProblem, layout: Layout) -> Layout:
    """`layout`, with an empty subgraph on the fallback if outputs that no node makes need one to carry them."""
    if layout:
        carried = problem.topology.passed_inputs or problem.topology.constant_outputs
        # A vendor's compiler shouldn't meet a piece whose input is its output.
        if not (carried and problem.graph.runnable) or any(problem.instances[at].is_fallback for at, _ in layout):
            return layout
    return [*layout, Subgraph(problem.fallback, ())]


def simulate(problem: IndexedProblem, layout: Layout, own_cores: bool = False) -> Timing:
    """Run one request through `layout`, in O(N + E). With `own_cores`, as if no two instances shared any."""
    apart = _independent(problem, layout)
    if not problem.overlap_costs:
        return apart
    shares = [0.0 if own_cores else instance.core_share for instance in problem.instances]
    demands = [
        Demand(step.instance, step.duration_ms, shares[step.instance], problem.instances[step.instance].wake_ms)
        for step in apart.steps
    ]
    spans = overlapped_spans(demands, *dependencies(apart.steps))
    steps = [replace(step, start_ms=start, end_ms=end) for step, (start, end) in zip(apart.steps, spans, strict=True)]
    return Timing(max([end for _, end in spans]), shared_period_ms(shares, apart.busy_ms), steps, apart.busy_ms)


def _independent(problem: IndexedProblem, layout: Layout) -> Timing:
    """The times if overlapping were free. A subgraph starts once its instance is free and its inputs are made."""
    topology = problem.topology
    writer, readers = topology.writer, topology.readers
    assignment = assignment_of(layout)
    home = [0] * len(assignment)
    held: list[set[int]] = [set() for _ in problem.instances]
    free = [0.0] * len(problem.instances)
    busy = [0.0] * len(problem.instances)
    ends: list[float] = []
    steps = []
    for position, (where, nodes) in enumerate(completed(problem, layout)):
        instance, resident = problem.instances[where], held[where]
        duration = instance.launch_ms
        moved_in, moved_out = [], []
        after: dict[int, None] = {}
        for node in nodes:
            home[node] = position
            duration += instance.node_ms[node]
            for tensor in topology.reads[node]:
                source = writer[tensor]
                if source != NO_WRITER and home[source] != position:
                    after[home[source]] = None
                if (source == NO_WRITER or assignment[source] != where) and tensor not in resident:
                    resident.add(tensor)
                    moved_in.append(tensor)
            for tensor in topology.writes[node]:
                leaves = topology.is_output[tensor]
                for reader in readers[tensor]:
                    leaves = leaves or assignment[reader] != where
                if leaves:
                    moved_out.append(tensor)
        duration += sum([instance.move_ms[tensor] for tensor in moved_in + moved_out])
        start = max([free[where], *[ends[earlier] for earlier in after]])
        free[where] = start + duration
        busy[where] += duration
        ends.append(free[where])
        steps.append(TimedSubgraph(where, start, duration, moved_in, moved_out, list(after), free[where]))
    return Timing(max(free), max(busy), steps, busy)


def dependencies(steps: Sequence[TimedSubgraph]) -> tuple[list[int], list[list[int]]]:
    """How many subgraphs each one waits for, and which subgraphs wait for each."""
    needs = []
    followers: list[list[int]] = [[] for _ in steps]
    previous: dict[int, int] = {}
    for position, step in enumerate(steps):
        before = {*step.after, previous[step.instance]} if step.instance in previous else set(step.after)
        previous[step.instance] = position
        needs.append(len(before))
        for earlier in before:
            followers[earlier].append(position)
    return needs, followers
