"""How each node on a device that narrows is computed."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from partita.accuracy.emulation.fusions import Fusion
from partita.accuracy.emulation.rounding import Precision


class Mode(NamedTuple):
    precision: Precision
    wide: frozenset[str] = frozenset()
    """The node's tensors that aren't narrowed, since it is fused with its neighbours."""
    uses_table: bool = False
    """Whether it is an activation that is fused with the product before it."""


def node_modes(precisions: Mapping[str, Precision], fusions: Iterable[Fusion]) -> dict[str, Mode]:
    """Return each node's mode, by its name. Nodes are fused if they all have one precision."""
    unfused = {precision: Mode(precision) for precision in set(precisions.values())}
    modes = {name: unfused[precision] for name, precision in precisions.items()}
    for fusion in fusions:
        first, *others = (precisions.get(node.name) for node in fusion.nodes)
        if first is None or any(other != first for other in others):
            continue
        if fusion.has_table:
            modes[fusion.nodes[-1].name] = Mode(first, uses_table=first.has_tables)
        else:
            modes |= {node.name: Mode(first, fusion.wide) for node in fusion.nodes}
    return modes
