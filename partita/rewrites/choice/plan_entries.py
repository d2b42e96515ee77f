"""What a plan says of its rewrites: those that were made, those that weren't, and their warnings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from partita.basics.errors import listed
from partita.basics.quantities import counted
from partita.devices.cost_tables import CostLayers
from partita.devices.node_prices import price_graph
from partita.modelgraph.graph import Graph
from partita.planning.plan import Rewrite, SkippedRewrite
from partita.planning.problem import Problem
from partita.planning.variants.variant import PlannedModel
from partita.rewrites.choice.node_rewrites import NodeRewrite
from partita.rewrites.choice.rewrite_planner import NodePlaces
from partita.rewrites.requantizer import ESTIMATED


def with_rewrites(
    planned: PlannedModel, original: Graph, made: Sequence[NodeRewrite], reasons: Mapping[str, str], has_tables: bool
) -> PlannedModel:
    """`reasons` says by node why it would not be rewritten. `has_tables` is whether any node's time was given."""
    positions = {node.name: position for position, node in enumerate(original.nodes)}
    made = sorted(made, key=lambda each: positions[each.nodes[0].name])
    places = NodePlaces(planned.problem, planned.solution.layout)
    rewrites = [
        Rewrite(
            rule="+".join(each.expansion.rules),
            nodes=[node.name for node in each.nodes],
            ops=[node.op for node in each.nodes],
            new_nodes=[planned.problem.nodes[node].name for _, node in places.of(each.nodes)],
            max_error=each.expansion.max_error,
        )
        for each in made
    ]
    done = {node.name for each in made for node in each.nodes}
    skipped = [
        SkippedRewrite(node=name, reason=reasons[name]) for name in positions if name in reasons and name not in done
    ]
    plan = planned.plan.model_copy(update={"rewrites": rewrites, "skipped_rewrites": skipped})
    unpriced = _priced_by_estimate(planned.problem, places, made) if has_tables else []
    return replace(planned, plan=plan).with_warnings(_warnings(made, unpriced))


def _warnings(made: Sequence[NodeRewrite], unpriced: Sequence[str]) -> Iterator[str]:
    if guessed := [each.nodes[0].name for each in made if ESTIMATED in each.expansion.rules]:
        yield (
            f"The new tensors of {counted(len(guessed), 'quantized operator')} ({listed(guessed)}) have scales from "
            "seeded inputs, not from calibration, so real data can give a larger error than max_error. "
            "Run partita verify with real inputs, or quantize the model after rewriting it."
        )
    if unpriced:
        yield (
            f"The cost tables lack the new nodes of {counted(len(unpriced), 'rewrite')} ({listed(unpriced)}), so an "
            "estimate was weighed against measured times, and the gain may not be real. Compare with partita bench."
        )


def _priced_by_estimate(problem: Problem, places: NodePlaces, made: Sequence[NodeRewrite]) -> list[str]:
    """The first node of each rewrite that has a new node which the roofline priced."""
    rooflines = price_graph(problem.graph, problem.devices, CostLayers())

    def is_estimated(instance: int, node: int) -> bool:
        device = problem.instances[instance].device_index
        return problem.costs[device].node_ms[node] == rooflines[device].node_ms[node]

    return sorted(each.nodes[0].name for each in made if any(is_estimated(*place) for place in places.of(each.nodes)))
