"""Folds constants and inlines decided Ifs in the main graph.

Folding and shape inference need each other: a known shape makes a Shape node constant, whose value decides a Reshape's
shape or an If's branch. So both happen in one walk in topological order. Each node is dropped as a needless copy,
replaced by the nodes of its branch, which are then walked in turn, or inferred. If inference found the values of all
its results, the node may be folded into constants. The walk is linear in the nodes.
"""

from collections.abc import Sequence
from dataclasses import replace

from onnx import helper, numpy_helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.branch_inliner import BranchInliner
from partita.modelgraph.onnx_model.dtypes import FLOATS
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.passes.remove_unused import remove_unused
from partita.modelgraph.onnx_model.protos import renamed
from partita.modelgraph.onnx_model.shapes.body_inference import chosen_branch
from partita.modelgraph.onnx_model.shapes.inference import Inference
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.tensor_info import constant_info
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.modelgraph.onnx_model.weights.weight_nodes import mark_weights
from partita.modelgraph.onnx_model.weights.weight_sizes import measured_weights

_MEASURING_ROUNDS = 4
"""How often weights are measured. A round costs an inference, and finds the sizes that depend on the last one's."""


def simplify(model: TypedModel) -> TypedModel:
    """Simplify the graph, and infer its shapes on the way.

    Shape arithmetic and Ifs are folded only if the user fixed an input, or in nodes that a rewrite made. Otherwise the
    model stays as it was written, but for the copies and computed scales that would hide a weight or a quantized unit
    from the devices. A computed weight whose size depends on values is measured, and the walk is repeated with its
    size.

    Requires: `fix_inputs` has run. So has `remove_unused`, or dead nodes would be inferred and could be refused.
    Ensures: the outputs are the same for all inputs that the options allow, and nothing is unused. The shapes are up to
    date.
    """
    for rounds_left in range(_MEASURING_ROUNDS, -1, -1):
        simplified = _simplify_once(model)
        sizes = measured_weights(simplified, simplified.shapes) if rounds_left else {}
        if sizes.keys() <= model.stated_infos.keys():
            break
        model = replace(model, stated_infos={**sizes, **model.stated_infos})
    return simplified


def _simplify_once(model: TypedModel) -> TypedModel:
    """Walk the graph. If folding would change what a node does, walk it again without folding what leads there."""
    inference, nodes = model.new_inference(), model.graph.nodes
    simplified, scope = _fold(model, inference, set())
    sensitive = scope.shape_sensitive | scope.failures.keys()
    if sensitive and (model.has_fixed_inputs or any(node.origins for node in nodes)):
        # onnxruntime loads a node that ONNX's inference refuses only while that can't see its inputs' values.
        # A Loop that runs no trips gives the sizes that onnxruntime can infer, and 0 for the others.
        unfoldable: set[str] = set()
        for node in reversed(nodes):
            if node.name in sensitive or not unfoldable.isdisjoint(node.outputs):
                unfoldable.update(node.reads)
        simplified, scope = _fold(model, inference, unfoldable)
    mark_weights(scope)
    return simplified.with_shapes(scope)


def _fold(model: TypedModel, inference: Inference, unfoldable: set[str]) -> tuple[TypedModel, Scope]:
    """Infer and simplify in one walk. The nodes that write the tensors in `unfoldable` stay."""
    # Inlining adds declared types, which other variants must not see.
    main = replace(model.graph, declared=dict(model.graph.declared))
    constants, removed, kept = dict(main.constants), dict[str, str](), []
    scope = inference.enter(main, model.opsets, model.variable_inputs)
    inliner = None
    folded = {name for name in main.inputs if name in constants}
    parameters, outputs = _quantization_parameters(main.nodes), frozenset(main.outputs)
    aliases: dict[str, str] = {}  # The source of each copy that was dropped.
    quantized: set[str] = set()  # The results of QuantizeLinear nodes.
    from_weights: set[str] = set()  # The tensors that are computed from weights alone.
    inlined: set[str] = set()  # The nodes that came from a branch.
    pending = main.nodes[::-1]
    while pending:
        node = pending.pop()
        if aliases and not aliases.keys().isdisjoint(node.reads):
            node = ir.read_node(renamed(node.proto, aliases), node.name, node.origins)
        node = _as_cast(node, scope, from_weights)
        if all(scope.infos[name].constant or name in from_weights for name in node.reads):
            from_weights.update(node.outputs)
        if (
            _is_needless_copy(node, scope, (quantized, from_weights), node.name in inlined)
            and node.outputs[0] not in outputs
        ):
            aliases[node.outputs[0]] = node.inputs[0]
            removed |= dict.fromkeys(node.user_names, "folded")
            continue
        if node.op in QUANTIZE:
            quantized.update(node.outputs)
        foldable = (model.has_fixed_inputs or bool(node.origins)) and unfoldable.isdisjoint(node.outputs)
        if foldable and (branch := _decided_branch(node, scope)):
            inliner = inliner or BranchInliner(model, main.declared)
            nodes, own_constants = inliner.inline(node, branch)
            constants |= own_constants
            scope.infos |= {name: constant_info(value, model.store) for name, value in own_constants.items()}
            parameters |= _quantization_parameters(nodes)
            inlined.update(inner.name for inner in nodes)
            pending += reversed(nodes)
            removed |= dict.fromkeys(node.user_names, "inlined")
            continue
        inference.visit(node, scope)
        is_parameter = not parameters.isdisjoint(node.outputs) and all(scope.infos[n].constant for n in node.reads)
        if (is_parameter or (foldable and _is_shape_arithmetic(node, scope, folded))) and _is_known(node, scope):
            for name in filter(None, node.outputs):
                info = scope.infos[name] = scope.infos[name]._replace(constant=True)
                assert info.value is not None
                constants[name] = numpy_helper.from_array(info.value, name)
                folded.add(name)
            removed |= dict.fromkeys(node.user_names, "folded")
        else:
            kept.append(node)
    simplified = remove_unused(replace(model, graph=main).with_nodes(kept, constants, removed))
    scope.graph = simplified.graph
    return simplified, scope


def _as_cast(node: ir.Node, scope: Scope, from_weights: set[str]) -> ir.Node:
    """Turn a CastLike of a weight into a Cast, so that its result is a weight whatever the other input is."""
    if node.op != "CastLike" or len(node.inputs) != 2 or not all(node.inputs):
        return node
    source, like = (scope.infos[name] for name in node.inputs)
    if not (source.constant or node.inputs[0] in from_weights) or like.constant or like.container or not like.dtype:
        return node
    cast = helper.make_node("Cast", node.inputs[:1], node.outputs, to=like.dtype)
    cast.attribute.extend(node.proto.attribute)
    return ir.read_node(cast, node.name, node.origins)


def _decided_branch(node: ir.Node, scope: Scope) -> ir.Graph | None:
    """Return the branch that an If takes, if its condition is known."""
    if node.op != "If" or len(node.inputs) != 1 or not node.inputs[0]:
        return None
    branch = node.bodies.get(chosen_branch(scope.infos[node.inputs[0]]) or "")
    return branch if branch and not branch.inputs and len(branch.outputs) == len(node.outputs) else None


def _is_shape_arithmetic(node: ir.Node, scope: Scope, folded: set[str]) -> bool:
    """Whether a node with known results should be folded. Arithmetic on float weights alone is kept."""
    results = (scope.infos[name] for name in node.outputs if name)
    return bool(node.origins) or not folded.isdisjoint(node.reads) or all(info.dtype not in FLOATS for info in results)


def _is_known(node: ir.Node, scope: Scope) -> bool:
    """Whether inference found the values of all the node's results."""
    is_plain = not node.bodies and node not in scope.inner
    return is_plain and all(scope.infos[name].numbers is not None for name in node.outputs if name)


def _is_needless_copy(node: ir.Node, scope: Scope, often_copied: Sequence[set[str]], is_inlined: bool) -> bool:
    """Whether the node is a copy that only an exporter's habit or an inlined branch accounts for.

    PyTorch writes an Identity for each weight that equals another, and a Cast after each QuantizeLinear. `often_copied`
    has the sets of such tensors.
    """
    if node.op not in ("Identity", "Cast") or not len(node.reads) == len(node.inputs) == len(node.outputs) == 1:
        return False
    source = scope.infos[node.inputs[0]]
    is_exporter_copy = source.constant or any(node.inputs[0] in names for names in often_copied)
    if node.op == "Identity":
        return is_exporter_copy or is_inlined
    return is_exporter_copy and node.attribute("to") == source.dtype


def _quantization_parameters(nodes: Sequence[ir.Node]) -> set[str]:
    """Return the scales and zero points, and all the tensors that they are computed from."""
    found: set[str] = set()
    for node in reversed(nodes):
        if node.op in QUANTIZE + DEQUANTIZE:
            found.update(filter(None, node.inputs[1:]))
        elif found and not found.isdisjoint(node.outputs):
            found.update(node.reads)
    return found
