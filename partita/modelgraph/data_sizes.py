"""The tensors whose sizes the data decides, as after a NonZero, so that fixing the inputs leaves them open."""

from typing import NamedTuple

from partita.modelgraph.graph import Graph, Node, Tensor
from partita.modelgraph.open_sizes import sizes_from_data

READ_ONLY_SHAPES = ("Shape", "Size")
_MOST_SHAPE_BYTES = 256
"""A larger tensor is taken for data, though a size went into it. Shapes and paddings have a few numbers an axis."""


class DataSize(NamedTuple):
    label: str
    """Its name among the assumed sizes, "tensor[axis]"."""
    node: Node
    """The node whose result first has it."""


def sized_by_data(graph: Graph) -> dict[str, DataSize]:
    """Return each tensor that has such a size, with the last of those sizes that it follows from.

    One walk follows them through tensors of open size, and through the arithmetic on their shapes.
    """
    labels = {label.rpartition("[")[0]: label for label in sizes_from_data(graph)}
    sizes: list[DataSize] = []
    reached: dict[str, int] = {}  # Positions in `sizes`, also for the shapes of such tensors.
    for node in graph.nodes if labels else ():
        read = [name for name in node.inputs if name in reached]
        is_on_shapes = node.op in READ_ONLY_SHAPES or not any(_is_open(graph.tensors[name]) for name in read)
        for tensor in map(graph.tensors.__getitem__, node.outputs):
            if tensor.name in labels:
                reached[tensor.name] = len(sizes)
                sizes.append(DataSize(labels[tensor.name], node))
            elif read and (_is_open(tensor) or (is_on_shapes and tensor.bytes <= _MOST_SHAPE_BYTES)):
                reached[tensor.name] = max(map(reached.__getitem__, read))
    return {name: sizes[position] for name, position in reached.items() if _is_open(graph.tensors[name])}


def _is_open(tensor: Tensor) -> bool:
    """Whether it has a size that is not known to follow from the inputs' sizes."""
    return tensor.shape is None or None in tensor.shape
