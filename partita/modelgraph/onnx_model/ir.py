"""The in-memory form of an ONNX model: thin wrappers around its protobuf messages.

Import the module and write `ir.Node` and `ir.Graph`, which keeps these apart from the planning graph's classes.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self, TypeAlias

from numpy.typing import NDArray
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    helper,
)

from partita.basics.errors import InputError, quoted
from partita.modelgraph.onnx_model.expanded_size import expanded_node_count
from partita.modelgraph.onnx_model.files.weight_store import WeightStore
from partita.modelgraph.onnx_model.protos import nested_nodes
from partita.modelgraph.running_order import running_order

Constant: TypeAlias = TensorProto | SparseTensorProto | NodeProto
"""A weight. Only a Constant node with a sparse value stays a node, since it makes a dense tensor."""
FunctionKey: TypeAlias = tuple[str, str]

_CONSTANT_TYPES = {
    **dict.fromkeys((AttributeProto.FLOAT, AttributeProto.FLOATS), TensorProto.FLOAT),
    **dict.fromkeys((AttributeProto.INT, AttributeProto.INTS), TensorProto.INT64),
    **dict.fromkeys((AttributeProto.STRING, AttributeProto.STRINGS), TensorProto.STRING),
}


def domain_of(written: str) -> str:
    """Return a domain's canonical name. ONNX's own has two spellings."""
    return "" if written == "ai.onnx" else written


def qualified(domain: str, op_type: str) -> str:
    """Return the operator's name as devices files write it: "Conv", or "com.microsoft:Gelu"."""
    return f"{domain}:{op_type}" if domain_of(domain) else op_type


@dataclass(slots=True, eq=False)
class Node:
    """An ONNX node. Reading a protobuf field is slow, so the fields that are used most are read once."""

    proto: NodeProto
    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reads: tuple[str, ...]
    """The node's inputs and the tensors that its bodies capture. Each is listed once, and the empty name never."""
    bodies: Mapping[str, "Graph"]
    """The graphs in its attributes, such as an If's branches, by attribute name."""
    origins: tuple[str, ...] = ()
    """The user's nodes that a rewrite or a pass replaced by this one. Empty if it is the user's own."""

    @property
    def user_names(self) -> tuple[str, ...]:
        """The names of the user's nodes that this one stands for."""
        return self.origins or (self.name,)

    def attribute(self, name: str, default: Any = None) -> Any:
        """Return an attribute's value. One of another type than `default` counts as absent."""
        for attribute in self.proto.attribute:
            if attribute.name == name and not attribute.ref_attr_name:
                value = helper.get_attribute_value(attribute)
                value = value.decode(errors="replace") if isinstance(value, bytes) else value
                return value if default is None or isinstance(value, type(default)) else default
        return default

    def nested(self) -> Iterator["Node"]:
        """Yield this node, and the nodes of its bodies at any depth."""
        yield self
        for body in self.bodies.values():
            for node in body.nodes:
                yield from node.nested()


@dataclass(slots=True, eq=False)
class Graph:
    """The main graph, a control-flow body or a function's body.

    Its nodes are in topological order and have unique names. Initializers and Constant nodes are both in `constants`.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: list[Node]
    constants: dict[str, Constant]
    declared: dict[str, TypeProto]
    """The types that the file declares for inputs, outputs and other tensors. Their sizes may be false."""
    captures: tuple[str, ...] = ()
    """The tensors that a body reads from the graphs around it."""


@dataclass(frozen=True, eq=False)
class Model:
    """A model's main graph, with the opsets, functions and weight files that it needs."""

    proto: ModelProto
    """The model as it was parsed. Passes change `graph`, and leave this as it is."""
    graph: Graph
    opsets: Mapping[str, int]
    functions: Mapping[FunctionKey, FunctionProto]
    """The model-local functions, by operator name and overload."""
    store: WeightStore
    frozen_inputs: tuple[str, ...]
    """The inputs that have an initializer, and so count as weights."""
    removed: Mapping[str, str] = field(default_factory=dict)
    """The user's nodes that are gone from `graph`, each with the reason."""

    def function_of(self, node: Node) -> FunctionProto | None:
        return self.functions.get((node.op, node.proto.overload)) if self.functions else None

    def called_functions(self, nodes: Iterable[NodeProto]) -> list[FunctionProto]:
        """Return the functions that the nodes call, directly or not, in the model's order."""
        called: set[FunctionKey] = set()
        pending = [nodes] if self.functions else []
        while pending:
            for node in nested_nodes(pending.pop()):
                key = _called_key(node)
                if key in self.functions and key not in called:
                    called.add(key)
                    pending.append(self.functions[key].node)
        return [function for key, function in self.functions.items() if key in called] if called else []

    def constant_value(self, name: str) -> NDArray[Any] | None:
        """Return a dense constant's value, from the disk if need be. None for any other tensor."""
        constant = self.graph.constants.get(name)
        return self.store.array(constant) if isinstance(constant, TensorProto) else None

    def with_nodes(self, nodes: list[Node], constants: dict[str, Constant], removed: Mapping[str, str]) -> Self:
        """Return a copy with other nodes and constants. `removed` is added to the nodes removed before."""
        main = replace(self.graph, nodes=nodes, constants=constants)
        return replace(self, graph=main, removed={**self.removed, **removed})


class Names:
    """Hands out names that are not in use. The same requests give the same names."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


def read_model(proto: ModelProto, store: WeightStore, max_nodes: int) -> Model:
    """Convert a parsed model, and refuse one whose nodes don't form a valid graph."""
    graph = proto.graph
    check_node_count(len(graph.node), max_nodes)
    functions = {(qualified(f.domain, f.name), f.overload): f for f in proto.functions}
    if functions:
        check_node_count(expanded_node_count(graph.node, lambda node: functions.get(_called_key(node))), max_nodes)
    _require_text(opset.domain for opset in proto.opset_import)
    main, constant_nodes = _read_graph(graph, is_main=True)
    return Model(
        proto=proto,
        graph=main,
        opsets=opsets_of(proto),
        functions=functions,
        store=store,
        frozen_inputs=tuple(value.name for value in graph.input if value.name in main.constants),
        removed=dict.fromkeys(constant_nodes, "constant"),
    )


def _called_key(node: NodeProto) -> FunctionKey:
    return qualified(node.domain, node.op_type), node.overload


def check_node_count(count: int, max_nodes: int) -> None:
    if count > max_nodes:
        message = f"The model has over {max_nodes:,} nodes, which is the limit. Split it first."
        raise InputError("too-many-nodes", message, "model")


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(opset.domain): opset.version for opset in owner.opset_import}


def read_body(graph: GraphProto) -> Graph:
    return _read_graph(graph, is_main=False)[0]


def read_node(proto: NodeProto, name: str, origins: tuple[str, ...] = ()) -> Node:
    """Wrap a node, and read its bodies."""
    inputs, outputs = tuple(proto.input), tuple(proto.output)
    domain, op_type = proto.domain, proto.op_type
    _require_text((domain, op_type, *inputs, *outputs))
    bodies = {}
    for attribute in proto.attribute:
        _require_text((attribute.name,))
        if attribute.HasField("g"):
            bodies[attribute.name] = read_body(attribute.g)
        elif attribute.type == AttributeProto.GRAPHS:
            bodies |= {f"{attribute.name}[{index}]": read_body(graph) for index, graph in enumerate(attribute.graphs)}
    reads = dict.fromkeys(inputs)
    for body in bodies.values():
        reads.update(dict.fromkeys(body.captures))
    reads.pop("", None)
    return Node(proto, name, qualified(domain, op_type), inputs, outputs, tuple(reads), bodies, origins)


def sort_nodes(nodes: Sequence[Node], given: Collection[str], outputs: Collection[str]) -> list[Node]:
    """Sort nodes topologically. `given` has the tensors that exist from the start."""
    writes = [[name for name in node.outputs if name] for node in nodes]
    order = running_order([node.name for node in nodes], [node.reads for node in nodes], writes, given, outputs)
    return [nodes[position] for position in order]


def tensor_names(graph: Graph) -> Iterator[str]:
    """Yield every tensor name that the graph, or a body inside it, defines."""
    yield from graph.inputs
    yield from graph.constants
    for node in graph.nodes:
        yield from node.outputs
        for inner in node.bodies.values():
            yield from tensor_names(inner)


def constant_of(node: Node) -> Constant | None:
    """Return the value of a Constant node, or None for any other node."""
    if node.op != "Constant" or len(node.proto.attribute) != 1 or len(node.outputs) != 1:
        return None
    attribute = node.proto.attribute[0]
    if attribute.ref_attr_name:
        return None
    if attribute.HasField("t"):
        return attribute.t
    if attribute.HasField("sparse_tensor"):
        return node.proto
    dtype = _CONSTANT_TYPES.get(attribute.type)
    if dtype is None:
        return None
    value = helper.get_attribute_value(attribute)
    return helper.make_tensor("", dtype, *(([len(value)], value) if isinstance(value, list) else ([], [value])))


def _read_graph(graph: GraphProto, is_main: bool) -> tuple[Graph, list[str]]:
    """Return the graph, and the names of the Constant nodes that became its constants."""
    constants: dict[str, Constant] = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {sparse.values.name: sparse for sparse in graph.sparse_initializer}
    inputs = tuple(value.name for value in graph.input if value.name not in constants)
    outputs = tuple(value.name for value in graph.output)
    _require_text((*constants, *inputs, *outputs))
    if len(constants) < len(graph.initializer) + len(graph.sparse_initializer) or len(set(inputs)) < len(inputs):
        raise _declared_twice(
            [*inputs, *(t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer)))]
        )
    protos = list(graph.node)
    nodes = [read_node(proto, name) for proto, name in zip(protos, _unique_names(protos), strict=True)]
    given = dict.fromkeys((*inputs, *constants))
    captures: tuple[str, ...] = ()
    if not is_main:
        local = {*given, *(name for node in nodes for name in node.outputs)}
        read = (*(name for node in nodes for name in node.reads), *outputs)
        captures = tuple(dict.fromkeys(name for name in read if name not in local))
    kept, constant_nodes = [], []
    for node in sort_nodes(nodes, given | dict.fromkeys(captures), outputs):
        if (constant := constant_of(node)) is None:
            kept.append(node)
        else:
            constants[node.outputs[0]] = constant
            constant_nodes.append(node.name)
    declared = {v.name: v.type for v in (*graph.value_info, *graph.output, *graph.input) if v.HasField("type")}
    return Graph(inputs, outputs, kept, constants, declared, captures), constant_nodes


def _unique_names(nodes: Sequence[NodeProto]) -> list[str]:
    """Name the nodes uniquely.

    The first node with a name keeps it. One without a name is named for its operator and its position in the file.
    """
    written = [as_text(node.name) for node in nodes]
    names, seen, unique = Names(written), {""}, []
    for position, name in enumerate(written):
        unique.append(names.fresh(name or f"{as_text(nodes[position].op_type)}_{position}") if name in seen else name)
        seen.add(name)
    return unique


def as_text(value: str | bytes) -> str:
    """Decode a string field. Protobuf hands out bytes where one is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def _require_text(names: Iterable[str]) -> None:
    try:
        "".join(names)
    except TypeError:
        message = "The model has a tensor or operator name that is not UTF-8. The file is damaged: export it again."
        raise InputError("bad-model", message, "model") from None


def _declared_twice(names: list[str]) -> InputError:
    names.sort()
    name = next(name for name, following in pairwise(names) if name == following)
    message = f"Tensor {quoted(name)} has two writers: it is declared twice as an input or weight. Remove one."
    return InputError("two-writers", message, "model")
