"""Defines `Form`, and what the functions that make forms share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from partita.modelgraph.graph import Dimension, Node, Tensor
from partita.modelgraph.onnx_model.passes.dequantize_last import REARRANGING

Shape: TypeAlias = tuple[Dimension, ...]

RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
CONVERSIONS = RESHAPES | {"Cast"}
"""The operators that take a tensor into a form and back."""
MOVING = frozenset({*REARRANGING, "Concat", "Identity"})
"""The operators whose results hold only values of their data inputs."""

WIDER_TYPES: Mapping[str | None, tuple[str, ...]] = {
    "bool": ("float32", "int32", "uint8", "int64", "float16"),
    "int8": ("float32", "int32", "int64", "float16"),
    "uint8": ("float32", "int32", "int64", "float16"),
    "int32": ("int64",),
    "float16": ("float32",),
    "bfloat16": ("float32",),
}
"""For a type, others that hold each of its values exactly, also on a device that computes floats in float16."""


@dataclass(frozen=True, slots=True)
class Form:
    """A node, and the changes that lead from it to an equivalent one."""

    steps: tuple[Node, ...]
    """The node as it is, and then after each change. Axes and the like are attributes, whatever the opset says."""
    names: tuple[str, ...] = ()
    """The name of each change, for the plan's `rewrites`."""

    @property
    def node(self) -> Node:
        return self.steps[-1]

    def then(self, name: str, node: Node) -> "Form":
        # A provider's answer and an obstacle were about the node as it was.
        return Form((*self.steps, replace(node, signature="", obstacles={})), (*self.names, name))


def with_shapes(node: Node, operands: Mapping[int, Shape], results: Sequence[Shape], **settings: Any) -> Node:
    """Return the node with these shapes for the operands at these positions, and for its results in turn."""
    return replace(
        node,
        operands=tuple(_shaped(tensor, operands.get(at)) for at, tensor in enumerate(node.operands)),
        results=tuple(_shaped(tensor, shape) for tensor, shape in zip(node.results, results, strict=True)),
        attributes={**node.attributes, **settings},
    )


def _shaped(tensor: Tensor | None, shape: Shape | None) -> Tensor | None:
    return tensor if tensor is None or shape is None else replace(tensor, shape=shape)


def shapes_of(tensors: Iterable[Tensor | None]) -> list[Shape]:
    """Return the tensors' shapes. A tensor that is left out, or whose rank is unknown, counts as a scalar."""
    return [tensor.shape or () if tensor else () for tensor in tensors]


def padded(shape: Shape, rank: int) -> Shape:
    """Return the shape with the leading sizes of 1 that broadcasting would give it."""
    return (1,) * (rank - len(shape)) + shape


def product(sizes: Iterable[Dimension]) -> Dimension:
    """Return the size of merged axes. It is None if an open size is multiplied."""
    factors = [size for size in sizes if size != 1]
    if len(factors) == 1:
        return factors[0]
    fixed = [size for size in factors if isinstance(size, int)]
    return math.prod(fixed) if len(fixed) == len(factors) else None
