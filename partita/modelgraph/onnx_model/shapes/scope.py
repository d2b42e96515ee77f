"""What inference knows of one graph or body, and the bodies of the functions that it calls."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo, from_type


class FunctionBodies:
    """Functions with a call's attributes put in, and its omitted inputs left out."""

    def __init__(self) -> None:
        self._bound: dict[Hashable, tuple[ir.Graph, Mapping[str, int]]] = {}

    def bind(
        self, function: FunctionProto, call: ir.Node, opsets: Mapping[str, int]
    ) -> tuple[ir.Graph, Mapping[str, int]]:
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
    graph: ir.Graph
    opsets: Mapping[str, int]
    infos: dict[str, TensorInfo]
    """Its own tensors, and those that it captures."""
    functions: FunctionBodies
    """Another pass over the same program must use these, to meet the same steps."""
    depth: int = 0
    inner: dict[ir.Node, list["Scope"]] = field(default_factory=dict)
    """The bodies of its control-flow nodes, in order, and those of its function calls."""
    failures: dict[str, str] = field(default_factory=dict)
    """By node: why its operands don't fit it."""
    nonconforming: set[str] = field(default_factory=set)
    """Nodes that ONNX's inference refuses once it knows their operands' shapes, in a body too."""
    conflicting: set[str] = field(default_factory=set)
    """Those of them that it doesn't refuse, but gives another shape than onnxruntime does."""
    any_rank: set[str] = field(default_factory=set)
    """Tensors whose rank depends on the inputs, whatever the model declares."""

    def failing_nodes(self) -> set[str]:
        """Those of its bodies too."""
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
    return from_type(body.declared[name]) if name in body.declared else UNKNOWN
