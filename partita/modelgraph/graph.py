"""The planning graph: all that planning knows of a model. It holds no weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

Dimension: TypeAlias = int | str | None
"""A size; a name from the model's inputs, though two sizes of one name may differ; or None."""

Attribute: TypeAlias = int | float | str | tuple[int | float | str, ...]


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    dtype: str | None = None
    """NumPy's name for the element type ("float32", "bool", "string", "bfloat16", "int4"...), if known."""
    shape: tuple[Dimension, ...] | None = None
    """What holds for every input. None if even the rank is unknown."""
    assumed_shape: tuple[int, ...] | None = None
    """The shape that sizes and costs use: `shape`, under the graph's `assumed_dimensions`."""
    bytes: int = 0
    constant: bool = False
    """A weight, or what is computed from weights alone: never passed between subgraphs."""
    kind: Literal["tensor", "sequence", "optional", "map"] = "tensor"
    scale: float | tuple[float, ...] | None = None
    zero_point: int | tuple[int, ...] | None = None
    quantized_axis: int | None = None
    largest_bytes: int = 0
    """Its size at the graph's `size_limits`, where that is not `bytes`."""

    @property
    def memory_bytes(self) -> int:
        """What it counts against a memory limit."""
        return self.largest_bytes or self.bytes

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)


@dataclass(frozen=True, slots=True)
class Node:
    """One unit of placement."""

    name: str
    op: str
    """The operator type, after its domain unless that is ONNX's own: "Conv", "com.microsoft:Gelu"."""
    inputs: tuple[str, ...]
    """Each tensor, other than constants, that it or its bodies read from outside; once each."""
    outputs: tuple[str, ...]
    weights: tuple[str, ...] = ()
    """Each constant that it or its bodies read from outside; once each."""
    weight_bytes: int = 0
    """Weights that no other node can share: a JSON node's, or those in its bodies or attributes."""
    operands: tuple[Tensor | None, ...] = ()
    """The operator's inputs by position, constants included. None where an optional one is left out."""
    results: tuple[Tensor | None, ...] = ()
    data_operands: tuple[int, ...] = ()
    """The positions in `operands` that hold data, and not indices, shapes or conditions."""
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    """Numbers, strings and lists of them, with the schema's defaults filled in."""
    body: tuple["Node", ...] = ()
    """The nodes of its control-flow bodies, at any depth, in one flat list. Only support looks at them."""
    flops: float = 0.0
    accessed_bytes: int = 0
    """What it reads and writes in memory. A Gather reads only part of its table."""
    cost_ms: Mapping[str, float] | None = None
    """Times by device name. A JSON node has it, and takes 1 ms on the other devices; an ONNX node has None."""
    group: str | None = None
    members: tuple["Member", ...] = ()
    """The nodes written to a piece for it, in running order, where that is more than itself: a quantized unit."""
    origins: tuple[str, ...] = ()
    """The user's nodes that it stands for, where that is not just itself: a quantized unit, or a rewrite."""
    obstacles: Mapping[str, str] = field(default_factory=dict)
    """Why it can't be written for a `Target`, by the target's `key`; or why a device refuses it in another variant."""
    opset: int | None = None
    """The model's opset for its operator's domain. None in a JSON graph."""
    signature: str = ""
    """What a provider's answer is kept under. Only if the model was read `with_signatures`."""

    @property
    def user_names(self) -> tuple[str, ...]:
        return self.origins or (self.name,)

    @property
    def computed_ops(self) -> tuple[str, ...]:
        """Its operator, and for a quantized unit the activation inside it too."""
        inner = (member.op for member in self.members if member.op in ("Relu", "Clip") and member.op != self.op)
        return (self.op, *inner)

    def with_variables(self, weights: Collection[str]) -> "Node":
        """As it would be if these operands weren't constant."""
        operands = tuple(replace(t, constant=False) if t and t.name in weights else t for t in self.operands)
        return replace(self, operands=operands, body=tuple(inner.with_variables(weights) for inner in self.body))


@dataclass(frozen=True, slots=True)
class Member:
    name: str
    op: str


@dataclass(frozen=True, slots=True)
class Graph:
    nodes: tuple[Node, ...]
    """In an order that runs. Names are unique."""
    tensors: Mapping[str, Tensor]
    """Every tensor in `inputs`, `outputs`, and the nodes' `inputs`, `outputs` and `weights`."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    input_tree: Any
    output_tree: Any
    runnable: bool = False
    """True for ONNX, false for a JSON graph."""
    frozen_inputs: tuple[str, ...] = ()
    """ONNX inputs that have an initializer, and so count as weights."""
    fixed_values: Mapping[str, Any] = field(default_factory=dict)
    """Inputs whose value was fixed, as JSON. They keep their index, and no node reads them."""
    assumed_dimensions: Mapping[str, int] = field(default_factory=dict)
    """Sizes that had to be assumed: by dimension name, or as "tensor[axis]" where it has none."""
    stated_dimensions: tuple[str, ...] = ()
    """Those of `assumed_dimensions` that the user gave."""
    size_limits: Mapping[str, int] = field(default_factory=dict)
    """The largest size of open input dimensions, named as in `assumed_dimensions`."""
    removed_nodes: Mapping[str, str] = field(default_factory=dict)
    """The user's nodes that no planning node stands for, and why: "constant", "folded", "unused", "inlined"..."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    weight_nodes: tuple[Node, ...] = ()
    """Those that depend on weights alone, in an order that runs. They aren't placed: their results are weights."""
