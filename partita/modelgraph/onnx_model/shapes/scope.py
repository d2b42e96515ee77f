"""What inference knows of one graph or body, and the bodies of the functions that it calls."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo, from_type


class FunctionBodies:
    """A cache of function bodies that are bound to their calls."""

    def __init__(self) -> None:
        self._bound: dict[Hashable, tuple[ir.Graph, Mapping[str, int]]] = {}

    def bind(
        self, function: FunctionProto, call: ir.Node, opsets: Mapping[str, int]
    ) -> tuple[ir.Graph, Mapping[str, int]]:
        """Return the body and its opsets, with the call's attributes put in and its omitted inputs left out."""
        attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.proto.attribute)}
        omitted = frozenset(function.input) - {f for f, name in zip(function.input, call.inputs, strict=False) if name}
        key = (call.op, function.overload, omitted, tuple(a.SerializeToString() for a in attributes.values()))
        if key not in self._bound:
            graph = GraphProto(
                node=function.node,
                input=[ValueInfoProto(name=name) for name in function.input],
                output=[ValueInfoProto(name=name) for name in function.output],
            )
            _substitute(graph.node, attributes, omitted)
            self._bound[key] = ir.read_body(graph), {**opsets, **ir.opsets_of(function)}
        return self._bound[key]


def _substitute(nodes: Iterable[NodeProto], attributes: Mapping[str, AttributeProto], omitted: frozenset[str]) -> None:
    """Put a call's attributes into a function's nodes, and blank the inputs that the call omits."""
    for node in nodes:
        node.input[:] = ["" if name in omitted else name for name in node.input]
        for position in reversed(range(len(node.attribute))):
            attribute = node.attribute[position]
            if not attribute.ref_attr_name:
                for graph in (attribute.g, *attribute.graphs):
                    _substitute(graph.node, attributes, omitted)
            elif attribute.ref_attr_name in attributes:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            else:
                del node.attribute[position]


@dataclass(slots=True, eq=False)
class Scope:
    """The result of shape inference on one graph."""

    graph: ir.Graph
    opsets: Mapping[str, int]
    infos: dict[str, TensorInfo]
    """The graph's own tensors and those that it captures, by name."""
    functions: FunctionBodies
    """The bound function bodies. Another inference on the model must use these, to meet the same nodes."""
    depth: int = 0
    inner: dict[ir.Node, list["Scope"]] = field(default_factory=dict)
    """The scopes of each control-flow node's bodies, in order, and of each function call's body."""
    failures: dict[str, str] = field(default_factory=dict)
    """The nodes whose inputs don't fit them, each with the reason."""
    nonconforming: set[str] = field(default_factory=set)
    """The nodes that ONNX's inference refuses or gets wrong once it knows their inputs' shapes.

    onnxruntime may still run them. A node is listed too if one in its bodies is.
    """
    conflicting: set[str] = field(default_factory=set)
    """The nonconforming nodes that ONNX's inference accepts, but gives another shape than onnxruntime does."""
    shape_sensitive: set[str] = field(default_factory=set)
    """The nodes whose results change with what onnxruntime can infer of their inputs: Loops that may run no trips.

    A node is listed too if one in its bodies is.
    """
    any_rank: set[str] = field(default_factory=set)
    """The tensors whose rank depends on the inputs, whatever the model declares."""
    weight_nodes: set[ir.Node] = field(default_factory=set)
    """The nodes that compute weights from other weights. `mark_weights` finds them, in the main graph only."""

    def failing_nodes(self) -> set[str]:
        """Return the names in `failures`, and those of the scopes inside this one."""
        return set(self.failures).union(*(each.failing_nodes() for inner in self.inner.values() for each in inner))

    def operands(self, node: ir.Node) -> list[TensorInfo | None]:
        return [self.infos[name] if name else None for name in node.inputs]

    def results(self, node: ir.Node) -> list[TensorInfo | None]:
        return [self.infos[name] if name else None for name in node.outputs]

    @property
    def outputs(self) -> list[TensorInfo]:
        return [self.infos[name] for name in self.graph.outputs]


class BodyRunner(Protocol):
    """What inference through a body needs of the inference around it."""

    model: ir.Model

    def run(self, body: ir.Graph, opsets: Mapping[str, int], known: Mapping[str, TensorInfo], depth: int) -> Scope: ...

    def run_inner(self, body: ir.Graph, inputs: Sequence[TensorInfo], outer: Scope) -> Scope: ...


def declared_info(body: ir.Graph, name: str) -> TensorInfo:
    """Return the type that the file declares for a tensor."""
    return from_type(body.declared[name]) if name in body.declared else UNKNOWN
