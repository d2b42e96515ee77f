"""What a plan's times rest on."""

from collections.abc import Iterator
from typing import get_args

from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.layout import Layout
from partita.planning.plan import Basis


def weakest_basis(problem: IndexedProblem, layout: Layout, with_fallback_alone: bool) -> Basis:
    """The least reliable source of any time in the plan, or on the fallback alone if the plan is compared with that."""
    placed: dict[int, set[int]] = {}
    for instance, nodes in layout:
        placed.setdefault(problem.instances[instance].device_index, set()).update(nodes)
    if with_fallback_alone:
        placed[len(problem.costs) - 1] = set(range(len(problem.nodes)))
    found = {basis for device, nodes in placed.items() for basis in _bases(problem, device, nodes)}
    weakest: Basis = min(found, key=get_args(Basis).index, default="stated")
    return weakest


def _bases(problem: IndexedProblem, index: int, nodes: set[int]) -> Iterator[Basis]:
    device, costs = problem.devices.devices[index], problem.costs[index]
    if device.launch_ms or device.link:
        yield "stated"
    if not nodes.isdisjoint(costs.measured):
        yield "assumed" if costs.simulated else "measured"
    for node in nodes.difference(costs.measured):
        stated = problem.nodes[node].cost_ms
        yield "stated" if (not costs.assumed if stated is None else device.name in stated) else "assumed"
