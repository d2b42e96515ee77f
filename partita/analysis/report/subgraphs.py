"""What the timeline, the graph and DOT say about each subgraph."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx

from partita.basics.quantities import counted, duration
from partita.bundles.opened_plan import OpenedPlan
from partita.planning.inputs.instances import Instance
from partita.planning.simulation.simulator import Timing

_MOST_OPS = 4
_START = -1
_MICROSECOND_MS = 0.001


@dataclass(frozen=True, slots=True)
class SubgraphFacts:
    number: int
    instance: int
    device: str
    """The instance's name."""
    colour: str
    nodes: int
    """A quantized unit counts once, as in the plan's instances."""
    ops: str
    """Its operators, those that take the most time first."""
    start_ms: float
    phases_ms: tuple[float, float, float, float]
    """Launch, moves in, nodes and moves out."""
    sources: dict[int, int]
    """The bytes that it reads from each earlier subgraph."""
    critical: bool

    @property
    def ms(self) -> float:
        return sum(self.phases_ms)


def subgraph_facts(opened: OpenedPlan) -> list[SubgraphFacts]:
    problem = opened.problem
    colours = colours_of(problem.instances)
    critical = critical_path(opened.timing)
    made_by: dict[str, int] = {}
    facts = []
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
        facts.append(
            SubgraphFacts(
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
    return facts


def critical_path(timing: Timing) -> set[int]:
    """A chain of subgraphs that ends last, each of which waits for the one before: for its tensors or its instance."""
    waits: nx.DiGraph[int] = nx.DiGraph()
    latest: dict[int, int] = {}
    for number, step in enumerate(timing.steps):
        earlier = (*step.after, latest.get(step.instance, _START))
        waits.add_edges_from([(each, number) for each in earlier], weight=step.end_ms - step.start_ms)
        latest[step.instance] = number
    return set(nx.dag_longest_path(waits)) - {_START}


def brief_duration(milliseconds: float) -> str:
    """Nanoseconds below a microsecond, where milliseconds would need an exponent. shared.js does the same."""
    return f"{milliseconds * 1e6:.4g} ns" if 0 < milliseconds < _MICROSECOND_MS else duration(milliseconds)


def _some_ops(ops: list[str]) -> str:
    more = f" and {counted(len(ops) - _MOST_OPS, 'other')}" if len(ops) > _MOST_OPS else ""
    return ", ".join(ops[:_MOST_OPS]) + more


_FALLBACK = "#e69f00"
_ACCELERATORS = ("#0072b2", "#56b4e9", "#009e73", "#cc79a7", "#d55e00", "#f0e442")


def colours_of(instances: Sequence[Instance]) -> list[str]:
    """One for each instance. Where there are too few to go round, a device's instances share one."""
    enough = sum(not instance.is_fallback for instance in instances) <= len(_ACCELERATORS)
    return [
        _FALLBACK if each.is_fallback else _ACCELERATORS[(index if enough else each.device_index) % len(_ACCELERATORS)]
        for index, each in enumerate(instances)
    ]
