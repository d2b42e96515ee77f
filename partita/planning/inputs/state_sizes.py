"""How a state starts: the axes along which it is empty at first, and those whose size no feed tells."""

import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from partita.modelgraph.graph import Dimension, Graph, SizeSources
from partita.modelgraph.open_sizes import open_axes
from partita.planning.inputs.plan_options import StatePair

_BATCH = re.compile(r"(?!.*(seq|len|time)).*batch.*", re.IGNORECASE)


class StateAxes(NamedTuple):
    growing: list[int]
    unsized: list[int]


def state_axes(graph: Graph, pairs: Sequence[StatePair]) -> dict[str, StateAxes]:
    """Sort each state's open axes by what the graph does along them. The result is by input name."""
    fed = set(graph.inputs) - {pair.input for pair in pairs}
    fed_sizes = {size for name in fed for size in graph.tensors[name].shape or ()}
    like_a_feed = {axis for axes in graph.growth.matched if any(name in fed for name, _ in axes) for axis in axes}
    found = {}
    for output, name in pairs:
        axes = found[name] = StateAxes([], [])
        for axis, label in open_axes(name, graph.tensors[name].shape) if output else ():
            all_sources = graph.growth.outputs.get(output or "")
            # An output of unknown rank may have any size.
            sources = all_sources[axis] if all_sources else SizeSources(unknown=frozenset({(name, axis)}))
            is_batch = bool(_BATCH.fullmatch(label))
            if (name, axis) in sources.extended:
                axes.growing.append(axis)
            elif (name, axis) in sources.unknown:
                if not is_batch and _is_named_as_growing(graph, name, output or name, axis, fed_sizes):
                    axes.growing.append(axis)
            elif not (is_batch or (name, axis) in like_a_feed or any(each in fed for each, _ in sources.same)):
                axes.unsized.append(axis)
    return found


def _is_named_as_growing(graph: Graph, name: str, output: str, axis: int, fed_sizes: Container[Dimension]) -> bool:
    """Guess where inference knows nothing of the operator that appends. A sequence checks that the state does grow."""
    old, new = graph.tensors[name], graph.tensors[output]
    size = old.shape[axis] if old.shape else None
    before, after = (each.assumed_shape[axis] if each.assumed_shape else None for each in (old, new))
    if before is not None and after is not None and after > before:
        return True
    return isinstance(size, str) and ("past" in size or (size not in fed_sizes and not before == after == 1))
