"""Forms in which a node's operands are constant, have other types, or need no broadcasting."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from partita.modelgraph.graph import Node, Tensor
from partita.modelgraph.onnx_model.shapes.shape_rules import ELEMENTWISE
from partita.rewrites.forms.form import MOVING, WIDER_TYPES, padded, shapes_of, with_shapes

_TAKE_INDICES = ("Gather", "GatherElements", "ScatterElements")
_HALVES = ("float16", "bfloat16")
# The type is part of what these compute.
_TYPED = ("Cast", "Bit", "Quantize", "Dequantize", "Random", "Bernoulli", "Multinomial", "Dropout")
_LARGEST_WIDENED_TABLE = 1 << 20
"""The most bytes of a weight that is widened only to be moved. More would swell the bundle for little work."""


def with_constants(node: Node, known: Collection[str]) -> Iterator[tuple[str, Node]]:
    """Make constants of the inputs whose values inference found, such as a shape that is computed from fixed ones."""
    operands = tuple(replace(t, constant=True) if t and t.name in known else t for t in node.operands)
    if operands != node.operands:
        yield f"{_short(node)}-with-constants", replace(node, operands=operands)


def with_int32_indices(node: Node) -> Iterator[tuple[str, Node]]:
    """Narrow the indices into an axis of fixed size. Any that is in range fits."""
    indices = node.operands[1] if node.op in _TAKE_INDICES and len(node.operands) > 1 else None
    if indices is None or indices.dtype != "int64":
        return
    data, axis = shapes_of(node.operands)[0], node.attributes.get("axis", 0)
    size = data[axis] if isinstance(axis, int) and -len(data) <= axis < len(data) else None
    if isinstance(size, int) and size < 2**31:
        operands = (node.operands[0], replace(indices, dtype="int32"), *node.operands[2:])
        yield f"{_short(node)}-with-int32-indices", replace(node, operands=operands)


def in_wider_types(node: Node) -> Iterator[tuple[str, Node]]:
    """Move data in any type that holds it, and compute on 16-bit floats in float32."""
    data = [tensor for at in node.data_operands if (tensor := node.operands[at])]
    if not data or any(word in node.op for word in _TYPED):
        return
    narrow = data[0].dtype
    if node.op in MOVING:
        positions: Collection[int] = node.data_operands
        if narrow not in _HALVES and any(each.constant and each.bytes > _LARGEST_WIDENED_TABLE for each in data):
            return
    elif narrow in _HALVES:
        positions = range(len(node.operands))
    else:
        return
    for wide in WIDER_TYPES.get(narrow, ()):

        def widened(tensor: Tensor | None, wide: str = wide) -> Tensor | None:
            return replace(tensor, dtype=wide) if tensor and tensor.dtype == narrow else tensor

        operands = tuple(widened(tensor) if at in positions else tensor for at, tensor in enumerate(node.operands))
        yield f"{_short(node)}-in-{wide}", replace(node, operands=operands, results=tuple(map(widened, node.results)))


def without_broadcast(node: Node) -> Iterator[tuple[str, Node]]:
    """Give the operands the result's rank, and then its sizes too. A MatMul broadcasts only its batch."""
    if node.op not in (*ELEMENTWISE, "MatMul") or not all(t and t.is_static for t in (*node.operands, *node.results)):
        return
    operands, [result] = shapes_of(node.operands), shapes_of(node.results)
    own = 2 if node.op == "MatMul" else 0
    if 0 in result or min(map(len, operands)) < own:
        return
    ranked = [padded(shape, len(result)) for shape in operands]
    expanded = [result[: len(result) - own] + shape[len(result) - own :] for shape in ranked]
    for name, before, after in (("with-equal-ranks", operands, ranked), ("with-expand", ranked, expanded)):
        if after != before:
            yield f"{_short(node)}-{name}", with_shapes(node, dict(enumerate(after)), [result])


def _short(node: Node) -> str:
    return node.op.rpartition(":")[2].lower()
