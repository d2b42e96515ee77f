"""Builds planning nodes and tensors from ONNX nodes and their shapes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Literal

from onnx import SparseTensorProto, TensorProto, TypeProto

from partita.modelgraph.graph import Dimension, Node, Tensor
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import NAMES, byte_size
from partita.modelgraph.onnx_model.formal_parameters import data_positions, formals_of
from partita.modelgraph.onnx_model.op_schemas import attribute_weight_bytes, attributes_of
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.symbolic import Symbolic
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, Shape, TensorInfo
from partita.modelgraph.onnx_model.work import accessed_bytes, flops

_KINDS: dict[str | None, Literal["sequence", "optional", "map"]] = {
    "sequence_type": "sequence",
    "optional_type": "optional",
    "map_type": "map",
}
_MAX_ELEMENTS = 2**44  # More than any machine holds, and few enough for 64-bit sums.
_MAX_SETTING_SIZE = 8  # A setting, such as a Slice's steps, has an element for each axis at most.
_NOT_DATA = ("int64", "int32", "bool")


class NodeBuilder:
    """Builds the planning nodes and tensors of one graph.

    Shapes come from `inferred`, which holds for every input. Sizes and costs come from `assumed`, and what counts
    against a memory limit from `largest`. A body's builder has that of the graph around it as `outer`.
    """

    def __init__(
        self, inferred: Scope, assumed: Scope, outer: "NodeBuilder | None" = None, largest: Scope | None = None
    ) -> None:
        self._inferred = inferred
        self._assumed = assumed
        self._builder_at_limits = None if largest is None or largest is assumed else NodeBuilder(inferred, largest)
        self.tensors = {name: outer.tensor(name) for name in inferred.graph.captures} if outer else {}

    def tensor(self, name: str, operands: Sequence[str] = ()) -> Tensor:
        """Return the planning tensor. One of unknown shape counts as large as the largest of `operands`."""
        if name not in self.tensors:
            info, assumed = self._inferred.infos[name], self._assumed.infos.get(name, UNKNOWN).static_shape
            if assumed is None:
                size = max([each.bytes for each in map(self.tensor, operands) if not each.constant], default=0)
            elif math.prod(size or 1 for size in assumed) > _MAX_ELEMENTS:
                assumed, size = None, _MAX_ELEMENTS
            else:
                size = byte_size(info.dtype, assumed)
            largest = (
                self._builder_at_limits.tensor(name, operands).bytes
                if self._builder_at_limits and not info.constant
                else 0
            )
            self.tensors[name] = Tensor(
                name=name,
                dtype=NAMES.get(info.dtype),
                shape=None if info.shape is None else _dimensions(info.shape),
                assumed_shape=assumed,
                bytes=_stored_bytes(self._inferred.graph.constants.get(name), size),
                constant=info.constant,
                kind=_kind(info),
                largest_bytes=largest if largest > size else 0,
                value=_single_value(info) if info.constant else None,
            )
        return self.tensors[name]

    def node(self, node: ir.Node) -> Node:
        """Return the planning node. With bodies, it costs its dearest body's work and all of their weights."""
        reads = [self.tensor(name) for name in node.reads]
        operands = tuple([self.tensors[name] if name else None for name in node.inputs])
        results = tuple([self.tensor(name, node.reads) if name else None for name in node.outputs])
        attributes = attributes_of(node, self._inferred.opsets)
        positions = data_positions(node, self._inferred.opsets)
        formals = formals_of(node, self._inferred.opsets)
        weight_bytes = attribute_weight_bytes(node)
        work = flops(node.op, formals.input_names if formals else (), operands, results, attributes)
        accessed = accessed_bytes(node.op, operands, results, attributes) + weight_bytes
        body: tuple[Node, ...] = ()
        if node in self._inferred.inner:
            inner = [
                (list(builder._all_nodes()), builder._own_weight_bytes()) for builder in self._inner_builders(node)
            ]
            repeats = self._repeats(node)
            work = repeats * max(sum(node.flops for node in nodes) for nodes, _ in inner)
            accessed = max(accessed, repeats * max(sum(node.accessed_bytes for node in nodes) for nodes, _ in inner))
            weight_bytes = sum(own + sum(node.weight_bytes for node in nodes) for nodes, own in inner)
            if node.bodies:
                body = tuple(deep for nodes, _ in inner for node in nodes for deep in (node, *node.body))
        if node.name in self._inferred.nonconforming:
            # A piece can't declare these shapes, so devices must not count on them.
            operands = tuple(t if t is None or t.constant else replace(t, shape=None) for t in operands)
        return Node(
            name=node.name,
            op=node.op,
            inputs=tuple([tensor.name for tensor in reads if not tensor.constant]),
            outputs=tuple(filter(None, node.outputs)),
            weights=tuple([tensor.name for tensor in reads if tensor.constant]),
            weight_bytes=weight_bytes,
            operands=operands,
            results=results,
            data_operands=_guess_data_positions(operands) if positions is None else positions,
            attributes=attributes,
            body=body,
            flops=work,
            accessed_bytes=accessed,
            origins=node.origins,
            opset=self._inferred.opsets.get(node.op.rpartition(":")[0]),
        )

    def _inner_builders(self, node: ir.Node) -> Iterator["NodeBuilder"]:
        for inferred, assumed in zip(self._inferred.inner[node], self._assumed.inner[node], strict=True):
            yield NodeBuilder(inferred, assumed, self if node.bodies else None)

    def _all_nodes(self) -> Iterator[Node]:
        return map(self.node, self._inferred.graph.nodes)

    def _own_weight_bytes(self) -> int:
        return sum(self.tensor(name).bytes for name in self._inferred.graph.constants)

    def _repeats(self, node: ir.Node) -> int:
        """Return how often a body runs. A Loop whose count is not known is priced as one iteration."""
        operands = self._assumed.operands(node)
        if node.op == "Loop" and operands and operands[0] and (count := operands[0].numbers) is not None:
            return int(count.item()) if count.size == 1 and 0 < count.item() < 2**31 - 1 else 1
        if node.op == "Scan" and operands and operands[-1] and (shape := operands[-1].static_shape):
            return int(shape[(node.attribute("scan_input_axes", []) or [0])[-1] % len(shape)])
        return 1


@lru_cache(maxsize=1024)
def _dimensions(shape: Shape) -> tuple[Dimension, ...]:
    return tuple((str(size) if size.is_named else None) if isinstance(size, Symbolic) else size for size in shape)


def _single_value(info: TensorInfo) -> float | None:
    numbers = info.numbers
    values = set() if numbers is None or numbers.size > _MAX_SETTING_SIZE else set(numbers.ravel().tolist())
    return float(value) if len(values) == 1 and math.isfinite(value := values.pop()) else None


def _kind(info: TensorInfo) -> Literal["tensor", "sequence", "optional", "map"]:
    return (
        _KINDS.get(TypeProto.FromString(info.container).WhichOneof("value"), "tensor") if info.container else "tensor"
    )


def _stored_bytes(constant: ir.Constant | None, dense: int) -> int:
    if isinstance(constant, TensorProto) and constant.data_type == TensorProto.STRING:
        return sum(map(len, constant.string_data))
    # A sparse weight counts as dense, since onnxruntime expands it on loading.
    return max(dense, constant.ByteSize()) if isinstance(constant, SparseTensorProto) else dense


def _guess_data_positions(operands: tuple[Tensor | None, ...]) -> tuple[int, ...]:
    """Without a schema, take every input as data, but for integers and booleans after the first."""
    return tuple(p for p, tensor in enumerate(operands) if tensor and (p == 0 or tensor.dtype not in _NOT_DATA))
