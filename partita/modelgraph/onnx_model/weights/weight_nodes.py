"""Finds the nodes that depend on weights alone. It reads no weight."""

from collections.abc import Collection

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes.lone_node import is_random
from partita.modelgraph.onnx_model.shapes.runtime_inference import has_kernel
from partita.modelgraph.onnx_model.shapes.scope import Scope


def mark_weights(scope: Scope) -> None:
    """Find the main graph's `weight_nodes`, which depend on weights alone, and mark their results as `constant`.

    One walk finds them. If a sequence among them reaches an ordinary node, its writer is ruled out and the walk
    repeated.
    """
    nodes, infos = scope.graph.nodes, scope.infos
    checked = _checked_on_loading(scope)
    ordinary = {node for node in nodes if not checked.isdisjoint(node.outputs)}
    while True:
        found, made = set[ir.Node](), set[str]()
        for node in nodes:
            is_fixed = node not in ordinary and all(infos[name].constant or name in made for name in node.reads)
            if is_fixed and _can_be_computed(node, scope):
                found.add(node)
                made.update(filter(None, node.outputs))
        if not (escaping := _escaping_sequences(found, scope)):
            break
        ordinary |= escaping
    for name in made:
        infos[name] = infos[name]._replace(constant=True)
    scope.weight_nodes = found


def _checked_on_loading(scope: Scope) -> set[str]:
    """Return the tensors that must not become constants, since ONNX's inference may then refuse a node."""
    refused = {name for node in scope.graph.nodes if node.name in scope.failures for name in node.reads}
    # Before opset 11 it refuses negative indices, and a weight's values aren't known here.
    is_old = scope.opsets.get("", 0) < 11
    return refused | {name for node in scope.graph.nodes if is_old and node.op == "OneHot" for name in node.inputs[:1]}


def _escaping_sequences(found: Collection[ir.Node], scope: Scope) -> set[ir.Node]:
    """Return the nodes in `found` that make a sequence for an ordinary node or for an output.

    An initializer can't hold a sequence, so one can be a weight only on the way to a tensor.
    """
    writers = {name: node for node in found for name in node.outputs if name and scope.infos[name].container}
    if not writers:
        return set()
    escaping, needed = set[ir.Node](), set(scope.graph.outputs)
    for node in reversed(scope.graph.nodes):
        if any(name in needed and name in writers for name in node.outputs):
            escaping.add(node)
        if node in escaping or node not in found:
            needed.update(node.reads)
    return escaping


def _can_be_computed(node: ir.Node, scope: Scope) -> bool:
    """Whether onnxruntime runs the node on the CPU, with the same result each time."""
    results = [info for info in scope.results(node) if info]
    if node.name in scope.failures or is_random(node.proto, scope.operands(node)):
        return False
    if not all(info.is_typed for info in results):
        return False
    if node in scope.inner:
        return all(_can_be_computed(each, inner) for inner in scope.inner[node] for each in inner.graph.nodes)
    if node.bodies:
        return False
    if all(info.numbers is not None for info in results):
        return True
    return has_kernel(node.proto, scope.infos, scope.opsets.get(node.op.rpartition(":")[0], 1))
