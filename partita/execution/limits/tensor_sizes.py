"""Each tensor's bytes as a function of a request's open dimensions, from the planning graph that a bundle stores.

An axis for which shape inference has a formula is exact. Any other has the size that the plan assumed for it, and grows
with the operands' axes that it comes from. So what NonZero selects stays the most that it can select. An input that is
a shape or a count is followed to the operator that takes it. A size that is computed from values stays an estimate.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import count, takewhile

from partita.execution.limits.size_table import SizeTable
from partita.modelgraph.graph import Graph, Node, Tensor
from partita.modelgraph.open_sizes import open_axes
from partita.runtime.values import numpy_dtype

# Their results grow with the number of their operand's elements, whatever its axes.
_REGROUPING = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "NonZero", "Compress", "Unique"})
# They hand on their first operand's values.
_KEEPING_VALUES = frozenset({"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# The operand whose values give the result's shape.
_SHAPE_OPERANDS = {"ConstantOfShape": 0, "Expand": 1, "Range": 1, "Resize": 3, "Tile": 1}
_Axes = list[int]
"""A tensor's axes, as numbers in the `SizeTable`. A tensor of unknown rank has one, which is its bytes."""


def value_label(name: str, position: int) -> str:
    """The label of one element of an input, whose value may be a size."""
    return f"{name}, value {position}"


class TensorSizes:
    """It is built in O(nodes + edges). An input of unknown rank has one open dimension, labelled with its name."""

    def __init__(self, graph: Graph, labels: Iterable[str]) -> None:
        """`labels` name what a request tells: its open dimensions, and the values of its small integer inputs."""
        assumed = {name: graph.tensors[name].bytes for name in graph.inputs if graph.tensors[name].shape is None}
        for tensor in map(graph.tensors.__getitem__, graph.inputs):
            for axis, label in open_axes(tensor.name, tensor.shape) if tensor.assumed_shape else ():
                assumed[label] = max(assumed.get(label, 0), (tensor.assumed_shape or ())[axis])
        self.table = SizeTable({label: assumed.get(label, 1) for label in labels})
        self.bytes: dict[str, tuple[float, int]] = {}
        """Each tensor's bytes: a factor, and the number of the size that it multiplies."""
        self.reads_values = False
        """Whether any size is given by an input's values."""
        self._axes: dict[str, _Axes] = {}
        self._measured: dict[str, set[int]] = {}
        """The open sizes that a tensor's values are computed from, as those of a Shape are."""
        self._values: dict[str, list[int]] = {}
        """The elements of each small integer input, and of the tensors that hand them on."""
        for name in graph.inputs:
            self._record(graph.tensors[name], self._input_axes(graph.tensors[name]))
            told = takewhile(self.table.labels.__contains__, (value_label(name, at) for at in count()))
            self._values[name] = [self.table.labels[label] for label in told]
        for node in graph.nodes:
            if node.op in _KEEPING_VALUES:
                self._values[node.outputs[0]] = self._values_of(node, 0)
            measured = set[int]().union(*(self._measured.get(name, ()) for name in node.inputs))
            if node.op in ("Shape", "Size"):
                measured = set(self._open(size for name in node.inputs for size in self._axes[name]))
            for tensor in map(graph.tensors.__getitem__, node.outputs):
                self._record(tensor, self._result_axes(node, tensor, sorted(measured)))
                if tensor.is_static:
                    self._measured[tensor.name] = measured

    def _record(self, tensor: Tensor, axes: _Axes) -> None:
        table, opened = self.table, self._open(axes)
        size = table.product(opened)
        if tensor.assumed_shape is None:
            factor = 1.0 if opened else tensor.bytes
        elif table.assumed[size]:
            factor = tensor.bytes / table.assumed[size]
        else:
            fixed = math.prod(table.assumed[each] for each in axes if not table.is_open[each])
            factor = fixed * _item_bytes(tensor)
        self._axes[tensor.name], self.bytes[tensor.name] = axes, (factor, size)

    def _input_axes(self, tensor: Tensor) -> _Axes:
        labels = self.table.labels
        if tensor.assumed_shape is None:
            return [labels[tensor.name]] if tensor.name in labels else []
        opened = {axis: labels[label] for axis, label in open_axes(tensor.name, tensor.shape) if label in labels}
        return [opened.get(axis, self.table.constant(size)) for axis, size in enumerate(tensor.assumed_shape)]

    def _result_axes(self, node: Node, tensor: Tensor, measured: Sequence[int]) -> _Axes:
        table, assumed = self.table, tensor.assumed_shape
        if assumed is None:
            # The planner takes it to be as large as its largest operand.
            return [table.largest(map(self._whole_bytes, node.inputs))]
        found: dict[int, int] = {}
        for axis, (written, size) in enumerate(zip(tensor.shape or (), assumed, strict=False)):
            exact = table.constant(written) if isinstance(written, int) else table.parsed(written) if written else None
            if exact is not None and table.assumed[exact] == size:
                found[axis] = exact
        found = self._from_values(node, assumed) | self._cut_axes(node, assumed) | found
        unknown = [axis for axis in range(len(assumed)) if axis not in found]
        operands = [self._operand_axes(each) for each in node.operands if each] if unknown else []
        source: int | None
        for axis in unknown:
            if node.op in _REGROUPING and axis == unknown[-1]:
                others = table.product(size for size in found.values() if table.assumed[size] or table.is_open[size])
                source = table.quotient(table.product(operands[0]), others)
            else:
                source = self._source(node, operands, assumed, axis, measured, found.values())
            found[axis] = (
                table.constant(assumed[axis]) if source is None else table.in_proportion(source, assumed[axis])
            )
        return [found[axis] for axis in range(len(assumed))]

    def _cut_axes(self, node: Node, shape: Sequence[int]) -> dict[int, int]:
        """The result's axes that follow from a Slice's or a TopK's constants. They needn't grow with the operand's."""
        data, *settings = node.operands or (None,)
        if node.op not in ("Slice", "TopK") or not data or len(data.assumed_shape or ()) != len(shape):
            return {}
        table, axes = self.table, dict(enumerate(self._operand_axes(data)))
        if node.op == "TopK":
            axis = int(str(node.attributes.get("axis", -1))) % len(shape)
            is_fixed = all(each and each.constant for each in settings)
            length = table.constant(shape[axis]) if is_fixed else table.in_proportion(axes[axis], shape[axis])
            return axes | {axis: length}
        if not settings or any(each and (each.value is None or each.assumed_shape != (1,)) for each in settings):
            return {}
        given = {position: int(each.value or 0) for position, each in enumerate(settings) if each}
        start, end, axis, step = given[0], given[1], given.get(2, 0) % len(shape), given.get(3, 1)
        if step < 1:
            return {}
        span = table.sum([self._clamped(end, axes[axis]), self._negated(self._clamped(start, axes[axis]))])
        length = table.largest([table.constant(0), self._steps(span, step)])
        return {axis: length} if table.assumed[length] == shape[axis] else {}

    def _clamped(self, index: int, size: int) -> int:
        """Where a Slice's index falls between 0 and `size`."""
        table = self.table
        if index < 0:
            return table.largest([table.constant(0), table.sum([size, table.constant(index)])])
        return self._negated(table.largest([table.constant(-index), self._negated(size)]))

    def _negated(self, size: int) -> int:
        return self.table.quotient(size, self.table.constant(-1))

    def _steps(self, span: int, step: int) -> int:
        """How many steps start within a span."""
        table = self.table
        return table.quotient(table.sum([span, table.constant(step - 1)]), table.constant(step))

    def _from_values(self, node: Node, shape: Sequence[int]) -> dict[int, int]:
        """The result's axes that an input's values give."""
        table, first = self.table, node.operands[0] if node.operands else None
        values = self._values_of(node, _SHAPE_OPERANDS[node.op]) if node.op in _SHAPE_OPERANDS else []
        if node.op == "Range":
            values = self._range_lengths(node, values)
        if not first or not values or len(values) > len(shape) or (node.op == "Resize" and len(values) < len(shape)):
            return {}
        data = self._operand_axes(first) if first.assumed_shape else []
        found, self.reads_values = {}, True
        for axis, size in enumerate(values, -len(values)):
            own = [data[axis]] if len(data) >= -axis else []
            combined = {"Tile": table.product, "Expand": table.largest}.get(node.op)
            found[len(shape) + axis] = table.guessed(combined([size, *own]) if combined else size, shape[axis])
        return found

    def _range_lengths(self, node: Node, limits: Sequence[int]) -> list[int]:
        """A Range's length at each limit. There is none unless it counts up by a whole constant from another."""
        start, _, step = (each.value if each else None for each in node.operands)
        if start is None or step is None or start % 1 or step % 1 or step < 1:
            return []
        return [self._steps(self.table.sum([limit, self.table.constant(-int(start))]), int(step)) for limit in limits]

    def _values_of(self, node: Node, position: int) -> list[int]:
        operand = node.operands[position] if position < len(node.operands) else None
        return self._values.get(operand.name, []) if operand else []

    def _source(
        self,
        node: Node,
        operands: Sequence[_Axes],
        shape: Sequence[int],
        axis: int,
        measured: Sequence[int],
        taken: Iterable[int],
    ) -> int | None:
        """The size with which an axis grows that has no formula. None if it stays as it is."""
        table, rank, assumed = self.table, len(shape), shape[axis]
        same_rank = [own for own in operands if len(own) == rank and node.op not in _REGROUPING]
        if same_rank and (by_operator := self._by_operator(node, same_rank, axis, assumed)) is not None:
            return by_operator
        # Broadcasting aligns axes from the right.
        aligned = [own[axis - rank] for own in operands if len(own) >= rank - axis and node.op not in _REGROUPING]
        if equal := [size for size in self._open(aligned) if table.assumed[size] == assumed]:
            return table.largest(equal)
        if resized := self._open(own[axis] for own in same_rank):
            return resized[0]
        unused = self._open(size for own in operands for size in own)
        for size in taken:
            if size in unused:
                unused.remove(size)
        candidates = [*unused, *measured]
        if equal := [size for size in candidates if table.assumed[size] == assumed]:
            return equal[0]
        if node.op in _REGROUPING or any(table.assumed[size] == assumed for size in aligned):
            return None
        return max(candidates, key=table.assumed.__getitem__, default=None)

    def _by_operator(self, node: Node, operands: Sequence[_Axes], axis: int, assumed: int) -> int | None:
        """The axis of the operators that move or add sizes, or slide a window. `operands` have the result's rank."""
        first, attributes = operands[0], node.attributes
        if node.op == "Transpose":
            perm = attributes.get("perm")
            return first[int(perm[axis]) if isinstance(perm, tuple) else -axis - 1]
        if node.op == "Concat" and attributes.get("axis") in (axis, axis - len(first)):
            return self.table.sum(own[axis] for own in operands)
        if node.op == "Pad":
            return self.table.line(first[axis], assumed, 1, 1)
        if axis >= 2 and ("Conv" in node.op or "kernel_shape" in attributes):
            strides = attributes.get("strides")
            stride = max(1, int(strides[axis - 2])) if isinstance(strides, tuple) and len(strides) > axis - 2 else 1
            rise, run = (stride, 1) if node.op in ("ConvTranspose", "MaxUnpool") else (1, stride)
            return self.table.line(first[axis], assumed, rise, run)
        return None

    def _operand_axes(self, tensor: Tensor) -> _Axes:
        """The operand's axes. One of unknown rank stands as a vector of its elements."""
        table = self.table
        if tensor.name not in self._axes:
            return list(map(table.constant, tensor.assumed_shape or ()))
        if tensor.assumed_shape is None:
            return [table.quotient(size, table.constant(_item_bytes(tensor))) for size in self._axes[tensor.name]]
        return self._axes[tensor.name]

    def _whole_bytes(self, name: str) -> int:
        factor, size = self.bytes[name]
        return self.table.product([self.table.constant(math.ceil(factor)), size])

    def _open(self, sizes: Iterable[int]) -> list[int]:
        return [size for size in sizes if self.table.is_open[size]]


def _item_bytes(tensor: Tensor) -> int:
    return numpy_dtype(tensor.dtype or "float32").itemsize
