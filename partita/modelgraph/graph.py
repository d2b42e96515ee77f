"""The planning graph: all that planning knows of a model. It holds no weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from partita.modelgraph.fixed_cache import FixedCache

Dimension: TypeAlias = int | str | None
"""The size of an axis: a number, a name from the model's inputs, or None. Two sizes of one name may differ."""

Attribute: TypeAlias = int | float | str | tuple[int | float | str, ...]


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    dtype: str | None = None
    """NumPy's name for the element type ("float32", "bool", "string", "bfloat16", "int4"...), if known."""
    shape: tuple[Dimension, ...] | None = None
    """The shape that holds for every input. None if even the rank is unknown."""
    assumed_shape: tuple[int, ...] | None = None
    """The shape that sizes and costs use: `shape`, under the graph's `assumed_dimensions`."""
    bytes: int = 0
    constant: bool = False
    """Whether it is a weight, or is computed from weights alone. Constants never pass between subgraphs."""
    kind: Literal["tensor", "sequence", "optional", "map"] = "tensor"
    scale: float | tuple[float, ...] | None = None
    zero_point: int | tuple[int, ...] | None = None
    quantized_axis: int | None = None
    largest_bytes: int = 0
    """The tensor's size at the graph's `size_limits`, or 0 if that is no more than `bytes`."""
    value: float | None = None
    """The value of a small constant whose elements are all one finite number, such as a Clip's bound."""

    @property
    def memory_bytes(self) -> int:
        """The bytes that count against a memory limit."""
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
    """The tensors, other than constants, that the node or its bodies read from outside. Each is listed once."""
    outputs: tuple[str, ...]
    weights: tuple[str, ...] = ()
    """The constants that the node or its bodies read from outside. Each is listed once."""
    weight_bytes: int = 0
    """The size of weights that no other node can share: a JSON node's, or those in bodies or attributes."""
    operands: tuple[Tensor | None, ...] = ()
    """The operator's inputs by position, constants included. None where an optional one is left out."""
    results: tuple[Tensor | None, ...] = ()
    data_operands: tuple[int, ...] = ()
    """The positions in `operands` that hold data, and not indices, shapes or conditions."""
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    """The attributes that are numbers, strings or lists of them, with the schema's defaults filled in."""
    body: tuple["Node", ...] = ()
    """The nodes of its control-flow bodies, at any depth, in one flat list. Only support looks at them."""
    flops: float = 0.0
    accessed_bytes: int = 0
    """The bytes that the node reads and writes in memory. A Gather reads only part of its table."""
    cost_ms: Mapping[str, float] | None = None
    """A JSON node's times by device name; it takes 1 ms on the other devices. None for an ONNX node."""
    group: str | None = None
    members: tuple["Member", ...] = ()
    """The ONNX nodes of a quantized unit, in topological order. Empty for any other node."""
    origins: tuple[str, ...] = ()
    """The user's nodes that a quantized unit or a rewrite's node stands for. Empty for any other node."""
    obstacles: Mapping[str, str] = field(default_factory=dict)
    """Why the node can't be written for a `Target`, by its `key`; or why a device refuses it in another variant."""
    opset: int | None = None
    """The model's opset for its operator's domain. None in a JSON graph."""
    signature: str = ""
    """The key under which a provider's answer is stored. Empty unless the model was read `with_signatures`."""

    @property
    def user_names(self) -> tuple[str, ...]:
        return self.origins or (self.name,)

    @property
    def computed_ops(self) -> tuple[str, ...]:
        """The node's operator, and for a quantized unit the activation inside it too."""
        inner = (member.op for member in self.members if member.op in ("Relu", "Clip") and member.op != self.op)
        return (self.op, *inner)

    def with_variables(self, weights: Collection[str]) -> "Node":
        """Return the node as it would be if these weights weren't constant."""
        operands = tuple(replace(t, constant=False) if t and t.name in weights else t for t in self.operands)
        return replace(self, operands=operands, body=tuple(inner.with_variables(weights) for inner in self.body))


@dataclass(frozen=True, slots=True)
class Member:
    """One ONNX node of a quantized unit."""

    name: str
    op: str


Axis: TypeAlias = tuple[str, int]
"""A model input's name, and one of its open axes."""


@dataclass(frozen=True, slots=True)
class SizeSources:
    """The inputs' axes that a size comes from."""

    same: frozenset[Axis] = frozenset()
    extended: frozenset[Axis] = frozenset()
    """Those to which something is appended, up to any fixed window."""
    unknown: frozenset[Axis] = frozenset()
    """Those that reach it through an operator which inference can't follow."""


@dataclass(frozen=True, slots=True)
class Growth:
    """What the model does along its inputs' open axes."""

    outputs: Mapping[str, tuple[SizeSources, ...]] = field(default_factory=dict)
    """The sources of each size of each output whose rank is known."""
    appended: frozenset[Axis] = frozenset()
    """The axes along which some node appends to the input."""
    matched: tuple[frozenset[Axis], ...] = ()
    """Sets of axes that nodes line up with each other, directly or not."""


@dataclass(frozen=True, slots=True)
class Part:
    """Where a graph was cut out of its model."""

    start: tuple[str, ...]
    end: tuple[str, ...]
    model_inputs: tuple[Tensor, ...]
    """The whole model's inputs."""
    unneeded_inputs: tuple[str, ...]
    """Those that neither the part nor the nodes before it read."""
    fixed_values: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Graph:
    nodes: tuple[Node, ...]
    """The nodes to place, in topological order. Their names are unique."""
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
    """The names in `assumed_dimensions` whose sizes the user gave."""
    size_limits: Mapping[str, int] = field(default_factory=dict)
    """The largest size of open input dimensions, named as in `assumed_dimensions`."""
    removed_nodes: Mapping[str, str] = field(default_factory=dict)
    """The user's nodes that no planning node stands for, and why: "constant", "folded", "unused", "inlined"..."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    weight_nodes: tuple[Node, ...] = ()
    """The nodes that depend on weights alone, in topological order. They aren't placed: they make weights."""
    variant_counts: Mapping[str, int] = field(default_factory=dict)
    """In the joint graph of several variants, how many of them have each weight. It is empty in any other graph."""
    part: Part | None = field(default=None, compare=False)
    """None for a whole model. A bundle's plan has it, so its stored graph lacks it."""
    growth: Growth = field(default_factory=Growth, compare=False)
    """It tells how state starts. A bundle's plan has the result, so its stored graph lacks this."""
    cache: FixedCache | None = field(default=None, compare=False)
    """How its cache is fed, if `cache` fixed that. A bundle has it in the plan, and not in the stored graph."""
