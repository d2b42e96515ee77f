"""Builds one piece as a ModelProto. Its large weights still point into the model's files."""

from collections.abc import Mapping, Sequence

from onnx import (
    GraphProto,
    ModelProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
    helper,
)

from partita.basics.errors import InputError, quoted
from partita.modelgraph.model import Piece, Target
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.protos import graphs_of, nested_nodes
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo, to_type

_IR_WITH_SEPARATE_INITIALIZERS = 4
"""Before this IR version, every initializer must be listed as an input too."""
_IR_WITH_NODE_METADATA = 10


def build_piece(
    model: ir.Model,
    infos: Mapping[str, TensorInfo],
    piece: Piece,
    nodes: Sequence[ir.Node],
    extra: Mapping[str, ir.Constant],
) -> ModelProto:
    """Build the model of a piece from `nodes`, which are already in the target's opset.

    `infos` has the types to declare. `extra` has the constants that the model lacks: computed weights, and those that
    converting the nodes made.
    """
    source = model.proto
    proto = ModelProto(ir_version=source.ir_version, producer_name="partita", metadata_props=source.metadata_props)
    graph = proto.graph
    graph.name = piece.file.removesuffix(".onnx")
    inputs, outputs = dict.fromkeys(piece.inputs), dict.fromkeys(piece.outputs)
    for name in inputs:
        if not infos[name].is_typed:
            raise _untyped_error(model, name)
        graph.input.add(name=name, type=to_type(infos[name]))
    graph.output.extend(_output(model, name, infos[name]) for name in outputs)
    for name in dict.fromkeys((*(name for node in nodes for name in node.reads), *outputs)):
        constant = extra[name] if name in extra else model.graph.constants.get(name)
        if constant is not None and name not in inputs:
            _add_constant(proto, name, constant)
    for node in nodes:
        copy = graph.node.add()
        copy.CopyFrom(node.proto)
        copy.name = node.name
        for name in node.outputs:
            is_wanted = piece.target.declare_shapes or name in model.graph.declared or ":" in node.op
            if is_wanted and name in infos and name not in outputs and infos[name].is_typed:
                graph.value_info.add(name=name, type=to_type(infos[name]))
    _add_imports(proto, model, piece.target)
    if source.configuration:
        _drop_device_configurations(proto)
    set_ir_version(proto, piece.target)
    return proto


def declare_bodies(graph: GraphProto, scope: Scope) -> None:
    """Declare every tensor inside the bodies of the graph's nodes."""
    scopes = {max(owner.outputs): inner for owner, inner in scope.inner.items() if owner.bodies and owner.outputs}
    for node in graph.node if scopes else ():
        for body, inner in zip(graphs_of(node), scopes.get(max(node.output, default=""), ()), strict=False):
            for value in (*body.input, *body.output):
                if inner.infos[value.name].shape is not None:
                    value.type.CopyFrom(to_type(inner.infos[value.name]))
            del body.value_info[:]
            for name in (name for made in body.node for name in made.output):
                if name not in inner.graph.outputs and inner.infos.get(name, UNKNOWN).is_typed:
                    body.value_info.add(name=name, type=to_type(inner.infos[name]))
            declare_bodies(body, inner)


def _output(model: ir.Model, name: str, info: TensorInfo) -> ValueInfoProto:
    if info.shape is None and not info.container and name in model.graph.outputs and name in model.graph.declared:
        return ValueInfoProto(name=name, type=model.graph.declared[name])
    return ValueInfoProto(name=name, type=to_type(info) if info.is_typed else None)


def _untyped_error(model: ir.Model, name: str) -> InputError:
    writer = next(node for node in model.graph.nodes if name in node.outputs)
    message = (
        f"Tensor {quoted(name)} passes between subgraphs, but its type is unknown: it comes from node "
        f"{quoted(writer.name)} ({quoted(writer.op)[1:-1]}). Add it to the model's value_info, or give its type, "
        f"like --tensor-type {quoted(name + '=float32[1x3]')}."
    )
    return InputError("unknown-type", message, "tensor_type")


def _add_constant(proto: ModelProto, name: str, constant: ir.Constant) -> None:
    if isinstance(constant, TensorProto):
        tensor = proto.graph.initializer.add()
        tensor.CopyFrom(constant)
        tensor.name = name
    elif isinstance(constant, SparseTensorProto):
        sparse = proto.graph.sparse_initializer.add()
        sparse.CopyFrom(constant)
        sparse.values.name = name
    else:
        proto.graph.node.add(op_type="Constant", output=[name], attribute=constant.attribute)


def _drop_device_configurations(proto: ModelProto) -> None:
    """Remove the nodes' annotations of sharding and pipeline stages, since a piece runs whole on one device."""
    for nodes in (proto.graph.node, *(function.node for function in proto.functions)):
        for node in nested_nodes(nodes):
            node.ClearField("device_configurations")


def _add_imports(proto: ModelProto, model: ir.Model, target: Target) -> None:
    """Add the functions that the piece calls, and the opsets that it uses."""
    proto.functions.extend(model.called_functions(proto.graph.node))
    versions = dict(model.opsets)
    for function in proto.functions:
        for opset in function.opset_import:
            if target.opset and not ir.domain_of(opset.domain):
                opset.version = target.opset
            versions.setdefault(ir.domain_of(opset.domain), opset.version)
    if target.opset:
        versions[""] = target.opset
    used = set()
    for nodes in (proto.graph.node, *(function.node for function in proto.functions)):
        for node in nested_nodes(nodes):
            if node.domain == "ai.onnx":
                node.domain = ""
            used.add(node.domain)
    # A model must import something.
    for domain in sorted(used or ([""] if "" in versions else versions)):
        proto.opset_import.add(domain=domain, version=versions.get(domain, 1))


def set_ir_version(proto: ModelProto, target: Target) -> None:
    """Raise the IR version to what the piece needs, or lower it to the target's and adapt the piece."""
    version = proto.ir_version
    if proto.graph.initializer:
        version = max(version, _IR_WITH_SEPARATE_INITIALIZERS)
    if target.opset:
        version = max(version, helper.find_min_ir_version_for([helper.make_opsetid("", target.opset)], True))
    proto.ir_version = min(version, target.max_ir_version or version)
    if proto.ir_version < _IR_WITH_SEPARATE_INITIALIZERS:
        listed = {value.name for value in proto.graph.input}
        weights = [weight for weight in proto.graph.initializer if weight.name not in listed]
        proto.graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights)
    if proto.ir_version < _IR_WITH_NODE_METADATA <= version:
        for node in nested_nodes(proto.graph.node):
            node.ClearField("metadata_props")
