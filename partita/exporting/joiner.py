"""Joins one variant's pieces into one model, and keeps track of the provider that each node is meant for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto, helper

from partita.execution.context_nodes import CONTEXT_OP
from partita.exporting.pieces import ReadPiece
from partita.exporting.providers import CPU
from partita.feeds.checker import input_specs
from partita.modelgraph.model import MAX_NODES, Target
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.body_names import without_shadowing
from partita.modelgraph.onnx_model.dtypes import CODES
from partita.modelgraph.onnx_model.files.weight_store import WeightStore
from partita.modelgraph.onnx_model.piece_builder import set_ir_version
from partita.modelgraph.onnx_model.protos import graphs_of, nested_nodes, renamed
from partita.planning.plan import Plan, PlannedTensor


@dataclass(frozen=True)
class JoinedModel:
    model: ModelProto
    providers: dict[str, str]
    """The provider of each node, by the node's name. Those in bodies have names of their own too."""
    cuts: set[str]
    """The tensors that pass from one provider to another."""


def join_pieces(plan: Plan, pieces: Sequence[ReadPiece], store: WeightStore) -> JoinedModel:
    """The model that computes what the pieces do, in O(nodes). They must be in the plan's order, and in one opset.

    Names stay the original model's, so that it optimizes and profiles as that does. What several pieces have a copy of
    is there once, but a node is there once for each provider.
    """
    joiner = _Joiner(plan, pieces)
    for piece in pieces:
        joiner.add(piece)
    model = joiner.finished()
    _add_imports(model, pieces)
    without_shadowing(ir.read_model(model, store, MAX_NODES))
    return JoinedModel(model, joiner.providers, joiner.cuts())


class _Joiner:
    def __init__(self, plan: Plan, pieces: Sequence[ReadPiece]) -> None:
        self._plan = plan
        self._model = ModelProto(producer_name="partita", graph=GraphProto(name="partita"))
        self._graph = self._model.graph
        self._tensor_names = ir.Names(
            [*plan.inputs, *(name for each in pieces for name in _names_in(each.model.graph))]
        )
        self._node_names = ir.Names(())
        self._taken = {name for name in plan.inputs if name not in plan.fixed_values}
        # A copy of a node on another provider must not take the name of a piece's output.
        self._owners = {name: each.provider for each in pieces for name in each.subgraph.output_names}
        self._copies: dict[tuple[str, bytes], list[str]] = {}
        """The outputs of each node and weight so far, by its provider and its content."""
        self._passed: dict[int, str] = {}
        self._ends: dict[str, ValueInfoProto] = {}
        """The declarations of the pieces' inputs and outputs."""
        self._outputs: dict[str, ValueInfoProto] = {}
        """Those of their outputs, by the original names. An earlier copy of a node may have taken such a name."""
        self._inner: dict[str, ValueInfoProto] = {}
        self.providers: dict[str, str] = {}

    def add(self, piece: ReadPiece) -> None:
        graph, subgraph = piece.model.graph, piece.subgraph
        indexes = zip(subgraph.input_names, subgraph.input_indexes, strict=True)
        names = {name: self._passed[index] if index >= 0 else name for name, index in indexes}
        for weight in graph.initializer:
            names[weight.name] = self._add_weight(weight, weight)
        for sparse in graph.sparse_initializer:
            names[sparse.values.name] = self._add_weight(sparse, sparse.values)
        is_compiled = piece.is_compiled
        for node in graph.node:
            # What is left beside an EPContext node is what its provider declined.
            provider = CPU if is_compiled and node.op_type != CONTEXT_OP else piece.provider
            names.update(zip(node.output, self._add_node(node, names, provider, piece.provider), strict=True))
        for name, index in zip(subgraph.output_names, subgraph.output_indexes, strict=True):
            self._passed[index] = names[name]
        self._outputs |= {value.name: value for value in graph.output}
        for declared, values in ((self._ends, (*graph.output, *graph.input)), (self._inner, graph.value_info)):
            for value in values:
                if value.name in names:
                    declared.setdefault(names[value.name], ValueInfoProto(name=names[value.name], type=value.type))

    def _add_weight(self, weight: TensorProto | SparseTensorProto, named: TensorProto) -> str:
        key = ("", weight.SerializeToString(deterministic=True))
        if key not in self._copies:
            (name,) = self._copies[key] = [self._free(named.name, True)]
            if isinstance(weight, TensorProto):
                self._graph.initializer.append(weight)
                self._graph.initializer[-1].name = name
            else:
                self._graph.sparse_initializer.append(weight)
                self._graph.sparse_initializer[-1].values.name = name
        return self._copies[key][0]

    def _add_node(self, node: NodeProto, names: dict[str, str], provider: str, owner: str) -> list[str]:
        """Adds the node unless it is there, and returns the names of its outputs."""
        copy = renamed(node, names)
        key = (provider, copy.SerializeToString(deterministic=True))
        if key in self._copies:
            return self._copies[key]
        outputs = [name and self._free(name, self._owners.get(name, owner) == owner) for name in node.output]
        copy.output[:] = self._copies[key] = outputs
        for each in nested_nodes([copy]):
            each.name = self._node_names.fresh(each.name or each.op_type)
            if each.op_type != "Constant":
                self.providers[each.name] = provider
        self._graph.node.append(copy)
        return outputs

    def _free(self, name: str, may_keep: bool) -> str:
        if name in self._taken or not may_keep:
            return self._tensor_names.fresh(name)
        self._taken.add(name)
        return name

    def cuts(self) -> set[str]:
        nodes = [(node, self.providers[node.name]) for node in ir.read_body(self._graph).nodes]
        writers = {name: provider for node, provider in nodes for name in node.outputs}
        return {name for node, provider in nodes for name in node.reads if writers.get(name, provider) != provider}

    def finished(self) -> ModelProto:
        plan, graph = self._plan, self._graph
        for name, spec in input_specs(plan).items():
            if name not in plan.fixed_values and (declared := self._ends.get(name) or _unread_input(spec)):
                graph.input.append(declared)
        graph.output.extend(self._outputs[name] for name in dict.fromkeys(plan.outputs))
        graph.value_info.extend(self._value_info())
        return self._model

    def _value_info(self) -> Iterator[ValueInfoProto]:
        """The declarations that the original had, and those that onnxruntime can't infer.

        More would let it apply other fusions than it does to the original. Pieces declare all of their ends, so the
        original is taken to have declared those if it declared other results of ONNX's own operators.
        """
        made = {name: node for node in self._graph.node for name in node.output if name}
        declares_all = any(not made[name].domain for name in self._inner if name in made)
        for name in self._plan.outputs:
            made.pop(name, None)
        for name, node in made.items():
            if name in self._inner:
                yield self._inner[name]
            elif name in self._ends and (declares_all or node.domain) and self._ends[name].HasField("type"):
                yield self._ends[name]


def _unread_input(spec: PlannedTensor) -> ValueInfoProto | None:
    """An input that no piece reads stays an input, so that an app can feed what it fed the original."""
    if spec.kind != "tensor" or spec.dtype not in CODES:
        return None
    return helper.make_tensor_value_info(spec.name, CODES[str(spec.dtype)], spec.shape)


def _names_in(graph: GraphProto) -> Iterator[str]:
    for each in (graph, *(body for node in nested_nodes(graph.node) for body in graphs_of(node))):
        yield from (value.name for value in each.input)
        yield from (weight.name for weight in each.initializer)
        yield from (sparse.values.name for sparse in each.sparse_initializer)
        yield from (name for node in each.node for name in node.output)


def _add_imports(model: ModelProto, pieces: Sequence[ReadPiece]) -> None:
    """Adds the pieces' opsets, functions and metadata, and an IR version that holds them."""
    opsets: dict[str, int] = {}
    for piece in sorted(pieces, key=lambda each: each.opset is None):
        for domain, version in ir.opsets_of(piece.model).items():
            opsets.setdefault(domain, version)
    model.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in sorted(opsets.items()))
    functions = {(each.domain, each.name, each.overload): each for piece in pieces for each in piece.model.functions}
    model.functions.extend(functions.values())
    metadata = {entry.key: entry for piece in pieces for entry in piece.model.metadata_props}
    model.metadata_props.extend(metadata.values())
    model.ir_version = max(piece.model.ir_version for piece in pieces)
    set_ir_version(model, Target(opset=opsets.get("")))
