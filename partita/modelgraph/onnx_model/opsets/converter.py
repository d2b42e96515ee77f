"""Decides, node by node, whether a target's opset and IR version can hold it, and in what form."""

from collections.abc import Iterable, Iterator

from onnx import NodeProto, SparseTensorProto, TensorProto

from partita.modelgraph.model import Target
from partita.modelgraph.onnx_model.dtypes import NAMES, ir_version_for
from partita.modelgraph.onnx_model.opsets.conversion_check import ConversionCheck
from partita.modelgraph.onnx_model.opsets.draft_node import DraftNode, ObstacleError, require
from partita.modelgraph.onnx_model.opsets.versions import convert, versions_between
from partita.modelgraph.onnx_model.piece_builder import called_functions, nested_nodes
from partita.modelgraph.onnx_model.program import (
    Constant,
    Names,
    Program,
    Step,
    domain_of,
    graphs_of,
    read_step,
    tensor_names,
)
from partita.modelgraph.onnx_model.shapes.body_inference import BRANCHES_MAY_DIFFER, branches_differ
from partita.modelgraph.onnx_model.shapes.facts import to_type
from partita.modelgraph.onnx_model.shapes.scope import Scope


class Converter:
    """A node is only ever converted to the same operator, since that is what the device was asked about."""

    def __init__(self, program: Program, truth: Scope, target: Target) -> None:
        self._program = program
        self._truth = truth
        self._target = target
        self._source = program.opsets.get("", target.opset or 0)
        self._check = ConversionCheck(program.opsets, target.opset or self._source)
        self._names = Names(tensor_names(program.main))
        self._outcomes: dict[str, tuple[Step, dict[str, TensorProto]] | str] = {}

    def obstacle(self, steps: Iterable[Step]) -> str | None:
        return next((outcome for outcome in map(self._outcome, steps) if isinstance(outcome, str)), None)

    def converted(self, steps: Iterable[Step]) -> tuple[list[Step], dict[str, Constant]]:
        """The steps in the target's opset, and the constants that they now read."""
        result, constants = [], dict[str, Constant]()
        for outcome in map(self._outcome, steps):
            assert not isinstance(outcome, str), outcome
            result.append(outcome[0])
            constants |= outcome[1]
        return result, constants

    def _outcome(self, step: Step) -> tuple[Step, dict[str, TensorProto]] | str:
        if step.name not in self._outcomes:
            constants: dict[str, TensorProto] = {}
            try:
                for version, feature in self._ir_needs(step, self._truth) if self._target.max_ir_version else ():
                    require(version <= (self._target.max_ir_version or 0), f"{feature} needs IR version {version}")
                node = self._node(step, self._truth, constants)
                self._outcomes[step.name] = (step if node is step.proto else read_step(node, step.name), constants)
            except ObstacleError as error:
                self._outcomes[step.name] = str(error)
        return self._outcomes[step.name]

    def _ir_needs(self, step: Step, scope: Scope) -> Iterator[tuple[int, str]]:
        if self._program.function_of(step):
            yield (10, "an overloaded function") if step.proto.overload else (8, "a model-local function")
        for name in filter(None, (*step.reads, *step.outputs)):
            fact = scope.facts[name]
            yield ir_version_for(fact.dtype), NAMES.get(fact.dtype, "")
            if fact.container:
                yield (8, "an optional") if to_type(fact).HasField("optional_type") else (3, "")
            if isinstance(scope.body.constants.get(name), SparseTensorProto | NodeProto):
                yield 6, "a sparse weight"
        for inner in scope.inner.get(step, ()):
            yield from ((4, "a body") for _ in step.bodies)
            for inner_step in inner.body.steps:
                yield from self._ir_needs(inner_step, inner)

    def _node(self, step: Step, scope: Scope, constants: dict[str, TensorProto]) -> NodeProto:
        target = self._target.opset
        if target is None or target == self._source:
            return step.proto
        try:
            for function in called_functions(self._program, [step.proto]):
                for op in {node.op_type for node in nested_nodes(function.node) if not domain_of(node.domain)}:
                    changes = len(versions_between(op, self._source, target)) > 1
                    require(not changes, f"{op}, in the function that it calls, is different there")
            is_changed = ":" not in step.op and len(versions_between(step.op, self._source, target)) > 1
            if not is_changed and not step.bodies:
                self._check.require_same(step.proto, scope.facts, None)
                return step.proto
            if step.op == "If" and target < BRANCHES_MAY_DIFFER <= self._source:
                require(not branches_differ(scope.inner[step]), "its branches would have to give one shape")
            draft = DraftNode(step.proto, scope.facts, self._names)
            if is_changed:
                convert(draft, self._source, target, bool(step.bodies))
            # Control flow has kernels in every opset, and its bodies are judged node by node.
            if not step.bodies:
                self._check.require_same(step.proto, scope.facts, draft)
        except ObstacleError as error:
            raise ObstacleError(f"{step.op} can't be written for opset {target}: {error}") from None
        except (LookupError, ValueError, TypeError, ArithmeticError):
            raise ObstacleError(f"{step.op} can't be written for opset {target}: the node is malformed") from None
        constants |= draft.constants
        for graph, inner in zip(graphs_of(draft.node), scope.inner[step] if step.bodies else (), strict=False):
            # Constant nodes become initializers, which every opset has for every type.
            local = {name: value for name, value in inner.body.constants.items() if isinstance(value, TensorProto)}
            nodes = [value for value in inner.body.constants.values() if isinstance(value, NodeProto)]
            nodes += [self._node(inner_step, inner, local) for inner_step in inner.body.steps]
            del graph.node[:], graph.initializer[:]
            graph.node.extend(nodes)
            for name, tensor in local.items():
                graph.initializer.append(tensor)
                graph.initializer[-1].name = name
        return draft.node
