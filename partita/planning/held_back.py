"""Finds the size that depends on the data, and so keeps much of a model off devices that need static shapes."""

from collections import Counter
from typing import NamedTuple

from partita.basics.errors import printable, quoted
from partita.basics.quantities import percent
from partita.devices.support import Support
from partita.modelgraph.data_sizes import DataSize, sized_by_data
from partita.planning.layout import Layout
from partita.planning.problem import Problem

_MUCH = 0.25
"""The share of the arithmetic that is worth a bundle of its own. A lower one would advise that for smaller gains."""


class HeldBack(NamedTuple):
    size: DataSize
    share: float
    """Of the model's arithmetic."""

    def __str__(self) -> str:
        node = self.size.node
        return (
            f"Node {quoted(node.user_names[0])} ({printable(node.op)}) makes a size that depends on the data, "
            f"{quoted(self.size.label)}, which keeps {percent(self.share, 1)} of the arithmetic on the fallback."
        )


def held_nodes(problem: Problem, layout: Layout) -> dict[int, DataSize]:
    """The nodes on the fallback that an accelerator refuses for an open size which the data decides, with that size."""
    sized = sized_by_data(problem.graph)
    supports = [Support(device) for device in problem.devices.devices[:-1]] if sized else []
    held = {}
    for instance, members in layout if supports else ():
        for position in members if problem.instances[instance].is_fallback else ():
            node = problem.nodes[position]
            size = next((sized[name] for name in (*node.outputs, *node.inputs) if name in sized), None)
            if size and any((why := each.refusal(node)) and why.kind == "dynamic-shape" for each in supports):
                held[position] = size
    return held


def most_held_back(problem: Problem, held: dict[int, DataSize]) -> HeldBack | None:
    """The size that holds back the most of the work of `held_nodes`, if that is much."""
    sizes, work = {size.label: size for size in held.values()}, Counter[str]()
    for position, size in held.items():
        work[size.label] += round(problem.nodes[position].flops)
    total = sum(node.flops for node in problem.nodes)
    found = (HeldBack(sizes[label], flops / total) for label, flops in work.most_common(1) if flops > _MUCH * total)
    return next(found, None)
