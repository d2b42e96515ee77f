"""Decides, node by node, whether a target's opset and IR version can hold it, and in what form."""

from collections.abc import Iterable, Iterator

from onnx import NodeProto, SparseTensorProto, TensorProto

from partita.modelgraph.model import Target
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import NAMES, ir_version_for
from partita.modelgraph.onnx_model.opsets.conversion_check import ConversionCheck
from partita.modelgraph.onnx_model.opsets.draft_node import DraftNode, ObstacleError, require
from partita.modelgraph.onnx_model.opsets.versions import convert, versions_between
from partita.modelgraph.onnx_model.protos import graphs_of, nested_nodes
from partita.modelgraph.onnx_model.shapes.body_inference import BRANCHES_MAY_DIFFER, branches_differ
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.tensor_info import to_type


class OpsetConverter:
    """Converts one model's nodes for one target, each of them once.

    A node is only ever converted to the same operator, since that is what the device was asked about.
    """

    def __init__(self, model: ir.Model, inferred: Scope, target: Target) -> None:
        self._model = model
        self._inferred = inferred
        self._target = target
        self._source = model.opsets.get("", target.opset or 0)
        self._check = ConversionCheck(model.opsets, target.opset or self._source)
        self._names = ir.Names(ir.tensor_names(model.graph))
        self._outcomes: dict[str, tuple[ir.Node, dict[str, TensorProto]] | str] = {}

    def obstacle(self, nodes: Iterable[ir.Node]) -> str | None:
        """Return why one of the nodes can't be written for the target, or None if all can."""
        return next((outcome for outcome in map(self._outcome, nodes) if isinstance(outcome, str)), None)

    def converted(self, nodes: Iterable[ir.Node]) -> tuple[list[ir.Node], dict[str, ir.Constant]]:
        """Return the nodes in the target's opset, and the new constants that they read."""
        result, constants = [], dict[str, ir.Constant]()
        for outcome in map(self._outcome, nodes):
            assert not isinstance(outcome, str), outcome
            result.append(outcome[0])
            constants |= outcome[1]
        return result, constants

    def _outcome(self, node: ir.Node) -> tuple[ir.Node, dict[str, TensorProto]] | str:
        """Return the converted node with its new constants, or the reason why there is none."""
        if node.name not in self._outcomes:
            constants: dict[str, TensorProto] = {}
            try:
                for version, feature in self._ir_needs(node, self._inferred) if self._target.max_ir_version else ():
                    require(version <= (self._target.max_ir_version or 0), f"{feature} needs IR version {version}")
                proto = self._convert(node, self._inferred, constants)
                self._outcomes[node.name] = (node if proto is node.proto else ir.read_node(proto, node.name), constants)
            except ObstacleError as error:
                self._outcomes[node.name] = str(error)
        return self._outcomes[node.name]

    def _ir_needs(self, node: ir.Node, scope: Scope) -> Iterator[tuple[int, str]]:
        """Yield each feature that the node uses, with the first IR version that has it."""
        if self._model.function_of(node):
            yield (10, "an overloaded function") if node.proto.overload else (8, "a model-local function")
        for name in filter(None, (*node.reads, *node.outputs)):
            info = scope.infos[name]
            yield ir_version_for(info.dtype), NAMES.get(info.dtype, "")
            if info.container:
                yield (8, "an optional") if to_type(info).HasField("optional_type") else (3, "")
            if isinstance(scope.graph.constants.get(name), SparseTensorProto | NodeProto):
                yield 6, "a sparse weight"
        for inner in scope.inner.get(node, ()):
            yield from ((4, "a body") for _ in node.bodies)
            for inner_node in inner.graph.nodes:
                yield from self._ir_needs(inner_node, inner)

    def _convert(self, node: ir.Node, scope: Scope, constants: dict[str, TensorProto]) -> NodeProto:
        """Convert a node and its bodies. New constants are added to `constants`."""
        target = self._target.opset
        if target is None or target == self._source:
            return node.proto
        try:
            for function in self._model.called_functions([node.proto]):
                for op in {each.op_type for each in nested_nodes(function.node) if not ir.domain_of(each.domain)}:
                    changes = len(versions_between(op, self._source, target)) > 1
                    require(not changes, f"{op}, in the function that it calls, is different there")
            is_changed = ":" not in node.op and len(versions_between(node.op, self._source, target)) > 1
            if not is_changed and not node.bodies:
                self._check.require_same(node.proto, scope.infos, None)
                return node.proto
            if node.op == "If" and target < BRANCHES_MAY_DIFFER <= self._source:
                require(not branches_differ(scope.inner[node]), "its branches would have to give one shape")
            draft = DraftNode(node.proto, scope.infos, self._names)
            if is_changed:
                convert(draft, self._source, target, bool(node.bodies))
            # Control flow has kernels in every opset, and its bodies are judged node by node.
            if not node.bodies:
                self._check.require_same(node.proto, scope.infos, draft)
        except ObstacleError as error:
            raise ObstacleError(f"{node.op} can't be written for opset {target}: {error}") from None
        except (LookupError, ValueError, TypeError, ArithmeticError):
            raise ObstacleError(f"{node.op} can't be written for opset {target}: the node is malformed") from None
        constants |= draft.constants
        for graph, inner in zip(graphs_of(draft.node), scope.inner[node] if node.bodies else (), strict=False):
            # Constant nodes become initializers, which every opset has for every type.
            local = {name: value for name, value in inner.graph.constants.items() if isinstance(value, TensorProto)}
            nodes = [value for value in inner.graph.constants.values() if isinstance(value, NodeProto)]
            nodes += [self._convert(inner_node, inner, local) for inner_node in inner.graph.nodes]
            del graph.node[:], graph.initializer[:]
            graph.node.extend(nodes)
            for name, tensor in local.items():
                graph.initializer.append(tensor)
                graph.initializer[-1].name = name
        return draft.node
