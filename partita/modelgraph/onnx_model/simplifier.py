"""Simplifies the main graph during inference: folds what became constant, inlines decided Ifs, drops the unused."""

from collections.abc import Mapping, Sequence

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import FLOATS
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.shapes.body_inference import chosen_branch
from partita.modelgraph.onnx_model.shapes.inference import Inference
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo, constant_info


def without_unused(model: ir.Model) -> ir.Model:
    main = model.graph
    needed, kept, removed = set(main.outputs), [], dict[str, str]()
    for node in reversed(main.nodes):
        if needed.isdisjoint(node.outputs):
            removed |= dict.fromkeys(node.origins or (node.name,), "unused")
        else:
            needed.update(node.reads)
            kept.append(node)
    constants = {name: constant for name, constant in main.constants.items() if name in needed}
    return model.with_nodes(kept[::-1], constants, dict(reversed(removed.items())))


def simplify(inference: Inference, inputs: Mapping[str, TensorInfo], fold: bool) -> tuple[ir.Model, Scope]:
    """The program and its facts.

    Without `fold`, only what rewrites made is folded, and what hides a weight or a quantized unit from the devices.
    """
    model, scope = _simplified(inference, inputs, fold, set())
    if not scope.failures or not (fold or any(node.origins for node in inference.model.graph.nodes)):
        return model, scope
    # onnxruntime loads a node that ONNX's inference refuses only while that can't see its operands.
    hidden: set[str] = set()
    for node in reversed(inference.model.graph.nodes):
        if node.name in scope.failures or not hidden.isdisjoint(node.outputs):
            hidden.update(node.reads)
    return _simplified(inference, inputs, fold, hidden)


def _simplified(
    inference: Inference, inputs: Mapping[str, TensorInfo], fold: bool, hidden: set[str]
) -> tuple[ir.Model, Scope]:
    model = inference.model
    main = model.graph
    constants, removed, kept = dict(main.constants), dict[str, str](), []
    scope = inference.enter(main, model.opsets, {n: info for n, info in inputs.items() if n not in constants})
    inliner = None
    computed = {name for name in main.inputs if name in constants}
    parameters, outputs = _quantization_parameters(main.nodes), frozenset(main.outputs)
    aliases, quantized, inlined, from_weights = dict[str, str](), set[str](), set[str](), set[str]()
    pending = main.nodes[::-1]
    while pending:
        node = pending.pop()
        if aliases and not aliases.keys().isdisjoint(node.reads):
            node = ir.read_node(renamed(node.proto, aliases), node.name, node.origins)
        node = _as_cast(node, scope, from_weights)
        if all(scope.infos[name].constant or name in from_weights for name in node.reads):
            from_weights.update(node.outputs)
        if (
            _is_idle_copy(node, scope, (quantized, from_weights), node.name in inlined)
            and node.outputs[0] not in outputs
        ):
            aliases[node.outputs[0]] = node.inputs[0]
            removed |= dict.fromkeys(node.origins or (node.name,), "folded")
            continue
        if node.op in QUANTIZE:
            quantized.update(node.outputs)
        foldable = (fold or bool(node.origins)) and hidden.isdisjoint(node.outputs)
        if foldable and (branch := _decided_branch(node, scope)):
            inliner = inliner or _Inliner(model)
            nodes, own_constants = inliner.inline(node, branch)
            constants |= own_constants
            scope.infos |= {name: constant_info(value, model.store) for name, value in own_constants.items()}
            parameters |= _quantization_parameters(nodes)
            inlined.update(inner.name for inner in nodes)
            pending += reversed(nodes)
            removed |= dict.fromkeys(node.origins or (node.name,), "inlined")
            continue
        inference.visit(node, scope)
        is_parameter = not parameters.isdisjoint(node.outputs) and all(scope.infos[n].constant for n in node.reads)
        if (is_parameter or (foldable and _is_shape_arithmetic(node, scope, computed))) and _is_known(node, scope):
            for name in filter(None, node.outputs):
                info = scope.infos[name] = scope.infos[name]._replace(constant=True)
                assert info.value is not None
                constants[name] = numpy_helper.from_array(info.value, name)
                computed.add(name)
            removed |= dict.fromkeys(node.origins or (node.name,), "folded")
        else:
            kept.append(node)
    simplified = without_unused(model.with_nodes(kept, constants, removed))
    scope.graph = simplified.graph
    return simplified, scope


def _as_cast(node: ir.Node, scope: Scope, from_weights: set[str]) -> ir.Node:
    """A CastLike reads only the type of its second operand, so that of a weight is a weight too."""
    if node.op != "CastLike" or len(node.inputs) != 2 or not all(node.inputs):
        return node
    source, like = (scope.infos[name] for name in node.inputs)
    if not (source.constant or node.inputs[0] in from_weights) or like.constant or like.container or not like.dtype:
        return node
    cast = helper.make_node("Cast", node.inputs[:1], node.outputs, to=like.dtype)
    cast.attribute.extend(node.proto.attribute)
    return ir.read_node(cast, node.name, node.origins)


def _decided_branch(node: ir.Node, scope: Scope) -> ir.Graph | None:
    if node.op != "If" or len(node.inputs) != 1 or not node.inputs[0]:
        return None
    branch = node.bodies.get(chosen_branch(scope.infos[node.inputs[0]]) or "")
    return branch if branch and not branch.inputs and len(branch.outputs) == len(node.outputs) else None


def _is_shape_arithmetic(node: ir.Node, scope: Scope, computed: set[str]) -> bool:
    """Arithmetic on float weights alone is the model's own business."""
    results = (scope.infos[name] for name in node.outputs if name)
    return bool(node.origins) or not computed.isdisjoint(node.reads) or all(f.dtype not in FLOATS for f in results)


def _is_known(node: ir.Node, scope: Scope) -> bool:
    is_plain = not node.bodies and node not in scope.inner
    return is_plain and all(scope.infos[name].numbers is not None for name in node.outputs if name)


def _is_idle_copy(node: ir.Node, scope: Scope, habitual: Sequence[set[str]], is_inlined: bool) -> bool:
    """Copies that only an exporter's habits, or a branch's need for a result of its own, account for.

    PyTorch writes an Identity for each weight that equals another, and a Cast after each QuantizeLinear.
    """
    if node.op not in ("Identity", "Cast") or not len(node.reads) == len(node.inputs) == len(node.outputs) == 1:
        return False
    source = scope.infos[node.inputs[0]]
    is_habit = source.constant or any(node.inputs[0] in names for names in habitual)
    if node.op == "Identity":
        return is_habit or is_inlined
    return is_habit and node.attribute("to") == source.dtype


def _quantization_parameters(nodes: Sequence[ir.Node]) -> set[str]:
    """Scales and zero points, and all that they are computed from."""
    found: set[str] = set()
    for node in reversed(nodes):
        if node.op in QUANTIZE + DEQUANTIZE:
            found.update(filter(None, node.inputs[1:]))
        elif found and not found.isdisjoint(node.outputs):
            found.update(node.reads)
    return found


class _Inliner:
    """Moves a branch's nodes to the main graph. They keep their names, unless another graph has those too."""

    def __init__(self, model: ir.Model) -> None:
        main = model.graph
        self._declared = main.declared
        self._node_names = ir.Names([*(node.name for node in main.nodes), *model.removed])
        self._tensor_names = ir.Names(ir.tensor_names(main))
        self._uses: dict[str, int] = {}
        for name in ir.tensor_names(main):
            self._uses[name] = self._uses.get(name, 0) + 1

    def inline(self, node: ir.Node, branch: ir.Graph) -> tuple[list[ir.Node], dict[str, ir.Constant]]:
        made = dict.fromkeys(name for inner in branch.nodes for name in inner.outputs if name)
        renames = {
            name: self._tensor_names.fresh(name) for name in (*branch.constants, *made) if self._uses.get(name) != 1
        }
        copies = []
        for inner, outer in zip(branch.outputs, node.outputs, strict=True):
            if outer and inner in made:
                renames[inner] = outer
                del made[inner]
            elif outer:
                copies.append((inner, outer))
        protos = [(renamed(inner.proto, renames), inner.name) for inner in branch.nodes]
        protos += [(helper.make_node("Identity", [renames.get(a, a)], [b]), f"{node.name}_output") for a, b in copies]
        for name, declared in branch.declared.items():
            if name not in branch.captures:
                self._declared.setdefault(renames.get(name, name), declared)
        nodes = [ir.read_node(proto, self._node_names.fresh(name), node.origins) for proto, name in protos]
        return nodes, {renames.get(name, name): constant for name, constant in branch.constants.items()}


def renamed(node: NodeProto, names: Mapping[str, str]) -> NodeProto:
    """A copy with other tensor names, in its bodies too."""
    copy = NodeProto()
    copy.CopyFrom(node)
    _rename_node(copy, names)
    return copy


def _rename_node(node: NodeProto, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for graph in ir.graphs_of(node):
        rename_in(graph, names)


def rename_in(graph: GraphProto, names: Mapping[str, str]) -> None:
    # A local name that shadows a renamed one is renamed with it, and so still shadows it.
    values: list[ValueInfoProto | TensorProto] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for value in values + [tensor.values for tensor in graph.sparse_initializer]:
        if value.name in names:
            value.name = names[value.name]
    for node in graph.node:
        _rename_node(node, names)
