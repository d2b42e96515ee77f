"""The input sizes that a model leaves open, and what `--assume` and `--up-to` say of them."""

from collections.abc import Iterable, Iterator

from partita.basics.errors import InputError, did_you_mean, listed, quoted
from partita.modelgraph.graph import Dimension, Graph
from partita.modelgraph.model import ReadOptions


def open_axes(tensor: str, shape: Iterable[Dimension] | None) -> Iterator[tuple[int, str]]:
    """Each axis without a fixed size, and what it is called: its dimension's name, or else "tensor[axis]"."""
    return ((axis, size or f"{tensor}[{axis}]") for axis, size in enumerate(shape or ()) if not isinstance(size, int))


def open_sizes(graph: Graph) -> list[str]:
    inputs = (name for name in graph.inputs if name not in graph.fixed_values)
    return list(dict.fromkeys(label for name in inputs for _, label in open_axes(name, graph.tensors[name].shape)))


def check_stated_sizes(graph: Graph, options: ReadOptions) -> None:
    known = open_sizes(graph)
    for field, stated in (("assume", options.assume), ("up_to", options.up_to)):
        for name in stated:
            if name in known:
                continue
            if name in options.dims:
                message = f"The dimension {quoted(name)} is fixed, so it can't be left open too. Remove one setting."
            else:
                hint = f" Those left open are {listed(known, 10)}." if known else " None is open: remove the setting."
                message = f"No input has an open dimension named {quoted(name)}.{did_you_mean(name, known) or hint}"
            raise InputError("bad-dim", message, field)
    for name, size in graph.size_limits.items():
        if (assumed := graph.assumed_dimensions[name]) > size:
            message = f"{quoted(name)} is assumed to be {assumed:,}, over its limit of {size:,}. Change one of them."
            raise InputError("bad-dim", message, "assume")
