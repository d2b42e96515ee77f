"""Replaces calls of model-local functions by their nodes, so that those can be placed one by one."""

import hashlib
from dataclasses import replace

from onnx import FunctionProto, helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.op_schemas import schema_of, standard_operators
from partita.modelgraph.onnx_model.protos import renamed
from partita.modelgraph.onnx_model.shapes.runtime_inference import is_runtime_operator
from partita.modelgraph.onnx_model.shapes.scope import FunctionBodies
from partita.modelgraph.onnx_model.typed_model import TypedModel

_LONGEST_PREFIX = 200
"""A longer name of a call is shortened in its nodes' names, or those would grow with each level of calls."""


def inline_functions(model: TypedModel) -> TypedModel:
    """Inline the calls in the main graph that `options.should_inline` picks, at any depth of calls.

    It takes time in proportion to the new nodes, which reading has counted against the node limit.

    Ensures: the node `n` and the tensor `t` of the call `c` are named `c/n` and `c/t`. Its results keep their names.
    """
    should_inline = model.options.should_inline
    if not (model.functions and should_inline):
        return model
    inliner, nodes = _Inliner(model), []
    pending = model.graph.nodes[::-1]
    while pending:
        node = pending.pop()
        operators = inliner.operators_of(node)
        if operators is not None and should_inline(node.name, node.op, operators):
            pending += reversed(inliner.nodes_of(node))
        else:
            nodes.append(node)
    return replace(model.with_nodes(nodes, inliner.constants, inliner.removed), opsets=inliner.opsets)


class _Inliner:
    def __init__(self, model: TypedModel) -> None:
        self._model, self._bodies = model, FunctionBodies()
        self._node_names = ir.Names([*(node.name for node in model.graph.nodes), *model.removed])
        self._tensor_names = ir.Names(ir.tensor_names(model.graph))
        self._operators: dict[ir.FunctionKey, frozenset[str] | None] = {}
        self._shared: dict[tuple[ir.Graph, str], str] = {}
        self.constants, self.opsets = dict(model.graph.constants), dict(model.opsets)
        self.removed: dict[str, str] = {}

    def operators_of(self, call: ir.Node) -> frozenset[str] | None:
        """Return the operators that the call comes down to, or None if the node can't be inlined."""
        function, key = self._model.function_of(call), (call.op, call.proto.overload)
        if function is None or call.bodies:
            return None
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            return None
        if key not in self._operators:
            # onnxruntime runs an operator that it knows by its own kernel, whatever function has that name.
            self._operators[key] = None if _is_known(call.op) else self._find_operators(function, call)
        return self._operators[key]

    def _find_operators(self, function: FunctionProto, call: ir.Node) -> frozenset[str] | None:
        body, opsets = self._bodies.bind(function, call, self.opsets)
        for domain, version in opsets.items():
            self.opsets.setdefault(domain, version)
        found: set[str] = set()
        for node in (inner for outer in body.nodes for inner in outer.nested()):
            if self._model.function_of(node):
                found |= self.operators_of(node) or {node.op}
                continue
            # The result of a custom operator has no known type, so it couldn't cross a cut.
            own, models = schema_of(node.op, opsets), schema_of(node.op, self.opsets)
            if not _is_known(node.op) or (own and own.since_version) != (models and models.since_version):
                return None
            found.add(node.op)
        return frozenset(found)

    def nodes_of(self, call: ir.Node) -> list[ir.Node]:
        function = self._model.functions[call.op, call.proto.overload]
        body, _ = self._bodies.bind(function, call, self._model.opsets)
        prefix = _shortened(call.name)
        names = {formal: actual for formal, actual in zip(body.inputs, call.inputs, strict=False) if actual}
        for name, constant in body.constants.items():
            # Calls with the same attributes share the function's weights.
            if (body, name) not in self._shared:
                self._shared[body, name] = self._tensor_names.fresh(f"{prefix}/{name}")
            names[name] = self._shared[body, name]
            self.constants[names[name]] = constant
        copies = []
        for formal, actual in zip(body.outputs, call.outputs, strict=False):
            if actual and formal in names:
                copies.append(helper.make_node("Identity", [names[formal]], [actual]))
            elif actual:
                names[formal] = actual
        for name in ir.tensor_names(body):
            if name and name not in names:
                names[name] = self._tensor_names.fresh(f"{prefix}/{name}")
        protos = [(renamed(node.proto, names), node.name) for node in body.nodes]
        protos += [(copy, "Identity") for copy in copies]
        self.removed[call.name] = "inlined"
        return [ir.read_node(proto, self._node_names.fresh(f"{prefix}/{name}")) for proto, name in protos]


def _is_known(op: str) -> bool:
    return op in standard_operators() or is_runtime_operator(op)


def _shortened(name: str) -> str:
    if len(name) <= _LONGEST_PREFIX:
        return name
    return f"{name[: _LONGEST_PREFIX // 2]}...{hashlib.sha256(name.encode()).hexdigest()[:12]}"
