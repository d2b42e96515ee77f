"""What the timeline, the graph and DOT say about each subgraph."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx

from partita.basics.quantities import counted, duration
from partita.bundles.opened_plan import OpenedPlan
from partita.planning.inputs.instances import Instance
from partita.planning.simulation.simulator import Timing

_MAX_OPS = 4
_START = -1
_MICROSECOND_MS = 0.001


@dataclass(frozen=True, slots=True)
class SubgraphDetails:
    number: int
    instance: int
    device: str
    """The name of the instance that runs the subgraph."""
    colour: str
    nodes: int
    """The number of nodes. A quantized unit counts once, as in the plan's instances."""
    ops: str
    """The subgraph's main operators as text, those that take the most time first."""
    start_ms: float
    phases_ms: tuple[float, float, float, float]
    """The times of the launch, the transfers in, the nodes and the transfers out."""
    sources: dict[int, int]
    """The bytes that the subgraph reads from each earlier one, by that one's number."""
    critical: bool

    @property
    def ms(self) -> float:
        return sum(self.phases_ms)


def subgraph_details(opened: OpenedPlan) -> list[SubgraphDetails]:
    problem = opened.problem
    colours = colours_of(problem.instances)
    critical = critical_path(opened.timing)
    made_by: dict[str, int] = {}
    details = []
    for number, ((where, nodes), step) in enumerate(zip(opened.layout, opened.timing.steps, strict=False)):
        instance = problem.instances[where]
        sources = Counter[int]()
        for tensor in dict.fromkeys(tensor for node in nodes for tensor in problem.nodes[node].inputs):
            if tensor in made_by:
                sources[made_by[tensor]] += problem.graph.tensors[tensor].bytes
        made_by.update((tensor, number) for node in nodes for tensor in problem.nodes[node].outputs)
        by_op: dict[str, float] = {}
        for node in nodes:
            by_op[problem.nodes[node].op] = by_op.get(problem.nodes[node].op, 0.0) + instance.node_ms[node]
        moves_in, moves_out = (
            sum(instance.move_ms[tensor] for tensor in moved) for moved in (step.moved_in, step.moved_out)
        )
        details.append(
            SubgraphDetails(
                number=number,
                instance=where,
                device=instance.name,
                colour=colours[where],
                nodes=len(nodes),
                ops=_some_ops(sorted(by_op, key=lambda op: -by_op[op])),
                start_ms=step.start_ms,
                phases_ms=(instance.launch_ms, moves_in, sum(by_op.values()), moves_out),
                sources=dict(sources),
                critical=number in critical,
            )
        )
    return details


def critical_path(timing: Timing) -> set[int]:
    """The subgraphs that set the latency: the longest chain in which each waits for the one before.

    A subgraph waits for those that write its inputs, and for the previous one on its instance.
    """
    waits: nx.DiGraph[int] = nx.DiGraph()
    latest: dict[int, int] = {}
    for number, step in enumerate(timing.steps):
        earlier = (*step.after, latest.get(step.instance, _START))
        waits.add_edges_from([(each, number) for each in earlier], weight=step.end_ms - step.start_ms)
        latest[step.instance] = number
    return set(nx.dag_longest_path(waits)) - {_START}


def brief_duration(milliseconds: float) -> str:
    """Like `duration`, but in nanoseconds below a microsecond. shared.js formats times the same way."""
    return f"{milliseconds * 1e6:.4g} ns" if 0 < milliseconds < _MICROSECOND_MS else duration(milliseconds)


def _some_ops(ops: list[str]) -> str:
    more = f" and {counted(len(ops) - _MAX_OPS, 'other')}" if len(ops) > _MAX_OPS else ""
    return ", ".join(ops[:_MAX_OPS]) + more


# The Okabe-Ito palette, whose colours stay distinct for colour-blind readers.
_FALLBACK = "#e69f00"
_ACCELERATORS = ("#0072b2", "#56b4e9", "#009e73", "#cc79a7", "#d55e00", "#f0e442")


def colours_of(instances: Sequence[Instance]) -> list[str]:
    """A colour for each instance. If there are too few colours, the instances of a device share one."""
    enough = sum(not instance.is_fallback for instance in instances) <= len(_ACCELERATORS)
    return [
        _FALLBACK if each.is_fallback else _ACCELERATORS[(index if enough else each.device_index) % len(_ACCELERATORS)]
        for index, each in enumerate(instances)
    ]
