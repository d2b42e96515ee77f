"""Supplies the tokens' positions to a decoder that takes them from its cache's length.

In the fixed model, that length is too large by the number of free rows. Where a query's index meets the keys' indexes,
as in a causal mask or a relative bias, the excess cancels, since the valid rows come last. It matters only where an
index reaches the activations alone, as in a table of positions. So the nodes on the way there are copied, and the
copies read the true positions. The walks are linear in the nodes.
"""

import numpy as np
from onnx import NodeProto, TensorProto

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.cache.editor import Editor
from partita.modelgraph.onnx_model.cache.obstacles import in_the_way
from partita.modelgraph.onnx_model.cache.sizes import PAST, Sizes
from partita.modelgraph.onnx_model.dependencies import reached_from
from partita.modelgraph.onnx_model.protos import renamed
from partita.modelgraph.onnx_model.shapes.value_rules import InferenceContext
from partita.modelgraph.onnx_model.typed_model import TypedModel


def supply_positions(editor: Editor, model: TypedModel, sizes: Sizes, positions: str) -> bool:
    """Make the nodes that need true positions read the input `positions`, and return whether there are any."""
    nodes = model.graph.nodes
    computed = reached_from(model.graph, [*model.variable_inputs])
    moving = _moving_tensors(nodes, sizes, computed)
    users = [
        node
        for node in nodes
        if not moving.isdisjoint(node.reads) and not computed.isdisjoint(node.outputs)
        if not any(sizes.past_axes(name) for name in (*node.reads, *node.outputs) if name)
    ]
    needed = moving & {name for node in users for name in node.reads}
    for node in reversed(nodes):
        if any(name in needed and _offset(name, sizes) is None for name in node.outputs):
            needed |= moving.intersection(node.inputs[:1] if node.op == "Slice" else node.reads)
    true: dict[str, str] = {}
    for node in nodes:
        for name in needed.intersection(node.outputs):
            editor.at(node)
            true[name] = _true_value(editor, node, name, sizes, positions, true)
    for node in users:
        editor.redirect(node, true)
    return bool(users)


def _moving_tensors(nodes: list[ir.Node], sizes: Sizes, computed: set[str]) -> set[str]:
    """Return the tensors that follow from shapes alone, and whose values but not sizes change with the past."""
    moving: set[str] = set()
    for node in nodes:
        for name in node.outputs:
            if not name or name in computed or sizes.past_axes(name):
                continue
            old, new = sizes.infos[name].numbers, sizes.with_longer_past[name].numbers
            if not moving.isdisjoint(node.reads) if old is None or new is None else not np.array_equal(old, new):
                moving.add(name)
    return moving


def _offset(tensor: str, sizes: Sizes) -> int | None:
    """Return c if the tensor holds each new token's index plus c."""
    old, new = sizes.infos[tensor].numbers, sizes.with_longer_past[tensor].numbers
    if old is None or new is None or old.size != sizes.tokens or old.dtype.kind not in "if":
        return None
    offset = int(old.flat[0]) - PAST
    is_index = np.array_equal(old.ravel(), PAST + offset + np.arange(sizes.tokens)) and np.array_equal(new, old + 1)
    return offset if is_index else None


def _true_value(editor: Editor, node: ir.Node, name: str, sizes: Sizes, positions: str, true: dict[str, str]) -> str:
    """Return what one of the node's results is at the true positions. `true` has that for its operands."""

    def shifted(offset: int, shape: list[int]) -> str:
        return editor.op(
            "Reshape", editor.op("Add", positions, offset) if offset else positions, np.array(shape, np.int64)
        )

    info = sizes.infos[name]
    if (offset := _offset(name, sizes)) is not None:
        indexes = shifted(offset, [1 if size == 1 else -1 for size in info.shape or ()])
        return indexes if info.dtype == TensorProto.INT64 else editor.op("Cast", indexes, to=info.dtype)
    if node.op == "Slice" and (rows := _sliced_rows(node, sizes)):
        axis, offset = rows
        return editor.op("Gather", true.get(node.inputs[0], node.inputs[0]), shifted(offset, [-1]), axis=axis)
    if node.op in ("Shape", "Size", "Range") or node.bodies or len(node.outputs) > 1:
        raise in_the_way(
            node,
            "takes a number from the cache's length that is no token's position. Export the model with an input for "
            "the positions.",
        )
    copy = renamed(node.proto, true)
    proto = NodeProto(op_type=copy.op_type, domain=copy.domain, input=copy.input, attribute=copy.attribute)
    return editor.add(proto)[0]


def _sliced_rows(node: ir.Node, sizes: Sizes) -> tuple[int, int] | None:
    """Return the axis and c, if a Slice takes a table's row for each new token's index plus c."""
    try:
        old, new = (
            InferenceContext(node, [infos[name] if name else None for name in node.inputs]).slices()
            for infos in (sizes.infos, sizes.with_longer_past)
        )
    except (LookupError, ValueError):
        return None
    if len(old) != 1:
        return None
    ((axis, (start, _, step)),) = old.items()
    length = (sizes.infos[node.outputs[0]].shape or ())[axis:][:1]
    if isinstance(start, int) and (new[axis][0], step, length) == (start + 1, 1, (sizes.tokens,)):
        return axis, start - PAST
    return None
