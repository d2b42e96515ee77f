"""The figures by which strategies are compared."""

from partita.analysis.offloading import bytes_at_cuts
from partita.basics.records import Record
from partita.planning.objective import Objective
from partita.planning.plan import Accuracy, Basis, Plan


class Figures(Record):
    latency_ms: float
    period_ms: float
    subgraphs: int
    fallback_nodes: int
    moved_bytes: int
    """The bytes that pass between subgraphs on different instances in one request."""


class StrategyResult(Record):
    partitioner: str
    figures: Figures | None = None
    accuracy: Accuracy | None = None
    """That of the strategy's plan."""
    error: str | None = None
    """Why the strategy found no plan, and so has no figures."""
    planning_s: float = 0.0


class Comparison(Record):
    objective: Objective
    results: list[StrategyResult]
    best: str
    """The partitioner with the least objective, and then the fewest subgraphs."""
    lower_bound_ms: float
    """The highest lower bound that any of the partitioners proved."""
    fallback_alone: Figures | None = None
    """The figures with every node on the fallback. It is null where that is no valid plan."""
    basis: Basis | None = None
    """What the best plan's times rest on."""


def figures_of(plan: Plan) -> Figures:
    """A plan's figures, summed over its variants."""
    plans = plan.by_variant().values()
    return Figures(
        latency_ms=sum(each.predicted.latency_ms for each in plans),
        period_ms=sum(each.predicted.period_ms for each in plans),
        subgraphs=sum(len(each.subgraphs) for each in plans),
        fallback_nodes=sum(instance.nodes for each in plans for instance in each.instances if instance.fallback),
        moved_bytes=sum(map(bytes_at_cuts, plans)),
    )
