"""Builds one piece as a ModelProto. Its large weights still point into the model's files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
    helper,
)

from partita.basics.errors import InputError, quoted
from partita.modelgraph.model import Piece, Target
from partita.modelgraph.onnx_model.program import Constant, FunctionKey, Program, Step, domain_of, graphs_of, qualified
from partita.modelgraph.onnx_model.shapes.facts import UNKNOWN, Fact, to_type
from partita.modelgraph.onnx_model.shapes.scope import Scope

_INITIALIZERS_APART_FROM_INPUTS = 4
_NODE_METADATA = 10


def build_piece(
    program: Program, facts: Mapping[str, Fact], piece: Piece, steps: Sequence[Step], extra: Mapping[str, Constant]
) -> ModelProto:
    """`steps` are in the target's opset, and `extra` has the constants that converting them made."""
    source = program.source
    model = ModelProto(ir_version=source.ir_version, producer_name="partita", metadata_props=source.metadata_props)
    graph = model.graph
    graph.name = piece.file.removesuffix(".onnx")
    inputs, outputs = dict.fromkeys(piece.inputs), dict.fromkeys(piece.outputs)
    for name in inputs:
        if not facts[name].is_typed:
            raise _untyped(program, name)
        graph.input.add(name=name, type=to_type(facts[name]))
    graph.output.extend(_output(program, name, facts[name]) for name in outputs)
    for name in dict.fromkeys((*(name for step in steps for name in step.reads), *outputs)):
        constant = extra[name] if name in extra else program.main.constants.get(name)
        if constant is not None and name not in inputs:
            _add_constant(model, name, constant)
    for step in steps:
        node = graph.node.add()
        node.CopyFrom(step.proto)
        node.name = step.name
        for name in step.outputs:
            is_wanted = piece.target.declare_shapes or name in program.main.declared or ":" in step.op
            if is_wanted and name in facts and name not in outputs and facts[name].is_typed:
                graph.value_info.add(name=name, type=to_type(facts[name]))
    _add_imports(model, program, piece.target)
    _set_ir_version(model, piece.target)
    return model


def declare_bodies(graph: GraphProto, scope: Scope) -> None:
    """Declare every tensor inside the bodies of the graph's nodes."""
    scopes = {max(step.outputs): inner for step, inner in scope.inner.items() if step.bodies and step.outputs}
    for node in graph.node if scopes else ():
        for body, inner in zip(graphs_of(node), scopes.get(max(node.output, default=""), ()), strict=False):
            for value in (*body.input, *body.output):
                if inner.facts[value.name].shape is not None:
                    value.type.CopyFrom(to_type(inner.facts[value.name]))
            del body.value_info[:]
            for name in (name for made in body.node for name in made.output):
                if name not in inner.body.outputs and inner.facts.get(name, UNKNOWN).is_typed:
                    body.value_info.add(name=name, type=to_type(inner.facts[name]))
            declare_bodies(body, inner)


def _output(program: Program, name: str, fact: Fact) -> ValueInfoProto:
    if fact.shape is None and not fact.container and name in program.main.outputs and name in program.main.declared:
        return ValueInfoProto(name=name, type=program.main.declared[name])
    return ValueInfoProto(name=name, type=to_type(fact) if fact.is_typed else None)


def _untyped(program: Program, name: str) -> InputError:
    writer = next(step for step in program.main.steps if name in step.outputs)
    message = (
        f"Tensor {quoted(name)} passes between subgraphs, but its type is unknown: it comes from node "
        f"{quoted(writer.name)} ({quoted(writer.op)[1:-1]}). Add it to the model's value_info, or give its type, "
        f"like --tensor-type {quoted(name + '=float32[1x3]')}."
    )
    return InputError("unknown-type", message, "tensor_type")


def _add_constant(model: ModelProto, name: str, constant: Constant) -> None:
    if isinstance(constant, TensorProto):
        tensor = model.graph.initializer.add()
        tensor.CopyFrom(constant)
        tensor.name = name
    elif isinstance(constant, SparseTensorProto):
        sparse = model.graph.sparse_initializer.add()
        sparse.CopyFrom(constant)
        sparse.values.name = name
    else:
        model.graph.node.add(op_type="Constant", output=[name], attribute=constant.attribute)


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in graphs_of(node):
            yield from nested_nodes(graph.node)


def called_functions(program: Program, nodes: Iterable[NodeProto]) -> list[FunctionProto]:
    """Directly or not, in the model's order."""
    called: set[FunctionKey] = set()
    pending = [nodes] if program.functions else []
    while pending:
        for node in nested_nodes(pending.pop()):
            key = (qualified(node.domain, node.op_type), node.overload)
            if key in program.functions and key not in called:
                called.add(key)
                pending.append(program.functions[key].node)
    return [function for key, function in program.functions.items() if key in called] if called else []


def _add_imports(model: ModelProto, program: Program, target: Target) -> None:
    model.functions.extend(called_functions(program, model.graph.node))
    versions = dict(program.opsets)
    for function in model.functions:
        for opset in function.opset_import:
            if target.opset and not domain_of(opset.domain):
                opset.version = target.opset
            versions.setdefault(domain_of(opset.domain), opset.version)
    if target.opset:
        versions[""] = target.opset
    used = set()
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in nested_nodes(nodes):
            if node.domain == "ai.onnx":
                node.domain = ""
            used.add(node.domain)
    # A model must import something.
    for domain in sorted(used or ([""] if "" in versions else versions)):
        model.opset_import.add(domain=domain, version=versions.get(domain, 1))


def _set_ir_version(model: ModelProto, target: Target) -> None:
    version = model.ir_version
    if model.graph.initializer:
        version = max(version, _INITIALIZERS_APART_FROM_INPUTS)
    if target.opset:
        version = max(version, helper.find_min_ir_version_for([helper.make_opsetid("", target.opset)], True))
    model.ir_version = min(version, target.max_ir_version or version)
    if model.ir_version < _INITIALIZERS_APART_FROM_INPUTS:
        weights = model.graph.initializer
        model.graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights)
    if model.ir_version < _NODE_METADATA <= version:
        for node in nested_nodes(model.graph.node):
            node.ClearField("metadata_props")
