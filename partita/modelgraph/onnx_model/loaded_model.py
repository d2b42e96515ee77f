"""An ONNX model, ready to be planned, rewritten and cut."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from onnx import FunctionProto, ModelProto, NodeProto, TypeProto

from partita.basics.progress import Progress
from partita.modelgraph.graph import Graph, Node
from partita.modelgraph.model import Piece, ReadOptions, VariantPieces, Written
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.diagnoses import reading_warnings
from partita.modelgraph.onnx_model.files.piece_files import check_space, write_models
from partita.modelgraph.onnx_model.files.weight_store import WeightStore
from partita.modelgraph.onnx_model.node_signatures import operators_in, signature_of
from partita.modelgraph.onnx_model.op_schemas import standard_operators
from partita.modelgraph.onnx_model.opsets.converter import Converter
from partita.modelgraph.onnx_model.piece_builder import build_piece, declare_bodies
from partita.modelgraph.onnx_model.planning_graph import PlanningGraphBuilder
from partita.modelgraph.onnx_model.quantized_units import Quantization, unit_node, without_repeats
from partita.modelgraph.onnx_model.replacements import Replacement, with_replacements
from partita.modelgraph.onnx_model.shapes.assumptions import assume
from partita.modelgraph.onnx_model.shapes.declarations import Declarations
from partita.modelgraph.onnx_model.shapes.inference import Inference
from partita.modelgraph.onnx_model.shapes.schema_inference import SchemaInference
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo, to_type
from partita.modelgraph.onnx_model.simplifier import simplify, without_unused
from partita.modelgraph.onnx_model.tensor_scales import annotate_scales
from partita.modelgraph.onnx_model.weights.quantized_layouts import dequantized_last
from partita.modelgraph.onnx_model.weights.weight_nodes import mark_weights
from partita.modelgraph.onnx_model.weights.weight_sizes import measured_weights
from partita.modelgraph.onnx_model.weights.weight_values import Scratch, WeightValues

_MEASURING_ROUNDS = 4
"""Inference is repeated after weights were measured. Another round is for those whose size depends on theirs."""


@dataclass(frozen=True, slots=True)
class Context:
    """What a model and those derived from it share."""

    options: ReadOptions
    inputs: Mapping[str, TensorInfo]
    given: Mapping[str, TensorInfo]
    schemas: SchemaInference
    digest: Callable[[], str]
    read: Callable[[ReadOptions], "OnnxModel"] | None = None
    """Reads the same file under other options, without parsing or hashing it again."""

    def simplify(self, model: ir.Model) -> tuple[ir.Model, Scope]:
        inference = Inference(without_unused(model), self.options.max_nodes, self.given, self.schemas)
        return simplify(inference, self.inputs, bool(self.options.shapes or self.options.dims or self.options.values))


class OnnxModel:
    def __init__(self, model: ir.Model, context: Context) -> None:
        for rounds_left in range(_MEASURING_ROUNDS, -1, -1):
            simplified, self._inferred = context.simplify(model)
            self._weight_nodes = mark_weights(self._inferred)
            sizes = measured_weights(simplified, self._inferred, self._weight_nodes) if rounds_left else {}
            if sizes.keys() <= context.given.keys():
                break
            context = replace(context, given={**sizes, **context.given})
        self._context = context
        self._model = dequantized_last(simplified, self._inferred, self._weight_nodes)
        self._values = self._weight_values()
        self._nodes = {node.name: node for node in self._model.graph.nodes}
        self._quantization = Quantization(self._model, self._inferred.infos)
        self._converters = {t.key: Converter(self._model, self._inferred, t) for t in context.options.targets}
        self._declarations = Declarations(model.source, self._inferred)
        self.graph = self._planning_graph()

    @property
    def digest(self) -> str:
        return self._context.digest()

    @property
    def failures(self) -> Mapping[str, str]:
        """By node: why its operands don't fit it."""
        return {name: why for name, why in self._inferred.failures.items() if name in self._nodes}

    def known_operators(self) -> frozenset[str]:
        own = {inner.op for node in self._nodes.values() for inner in node.nested()}
        return standard_operators() | own | {op for op, _ in self._model.functions}

    def with_dims(self, dims: Mapping[str, int]) -> "OnnxModel":
        options, read = self._context.options, self._context.read
        assert read
        return read(replace(options, dims={**options.dims, **dims}))

    def write_pieces(
        self, pieces: Sequence[Piece], folder: Path, progress: Progress, variants: VariantPieces = ()
    ) -> Written:
        models: dict[str, ModelProto] = {}
        with tempfile.TemporaryFile(dir=folder) as file:
            scratch = Scratch(file)
            for model, own in ((self, pieces), *variants):
                assert isinstance(model, OnnxModel)
                values = model._weight_values()
                models |= model._built(own, values, scratch, folder, progress)
            return write_models(models, self._model.store, values.chunks, folder, progress)

    @property
    def opsets(self) -> Mapping[str, int]:
        return self._model.opsets

    @property
    def ir_version(self) -> int:
        return self._model.source.ir_version

    @property
    def functions(self) -> Mapping[tuple[str, str], FunctionProto]:
        """By operator name, as in `Node.op`, and overload."""
        return self._model.functions

    @property
    def store(self) -> WeightStore:
        return self._model.store

    def node_proto(self, name: str) -> NodeProto:
        """A planning node, or a member of a quantized unit. Not to be changed."""
        return self._nodes[name].proto

    def operators_in(self, name: str) -> set[str]:
        """A planning node's own, and those in its bodies and its functions."""
        return set(operators_in([self.node_proto(name)], self._model))

    def type_of(self, tensor: str) -> TypeProto:
        """What holds for every input."""
        return to_type(self._inferred.infos[tensor])

    def value_of(self, tensor: str) -> NDArray[Any] | None:
        """A dense weight's value, read from the disk or computed if need be, or one that inference found."""
        if tensor in self._values:
            return None if self._inferred.infos[tensor].container else self._values.array(tensor)
        value = self._inferred.infos[tensor].numbers
        return self._model.value_of(tensor) if value is None else value

    def replaced(self, replacements: Sequence[Replacement]) -> "OnnxModel":
        """A model with fresh inference and the same digest. It reads no large weight."""
        return OnnxModel(with_replacements(self._model, replacements), self._context)

    @cached_property
    def _tensor_names(self) -> frozenset[str]:
        return frozenset(ir.tensor_names(self._model.graph))

    def _members(self, name: str) -> tuple[ir.Node, ...]:
        unit = self._quantization.units.get(name)
        return unit.nodes if unit else (self._nodes[name],)

    def _weight_values(self) -> WeightValues:
        nodes = filter(self._weight_nodes.__contains__, self._model.graph.nodes)
        return WeightValues(self._model, self._inferred.infos, nodes)

    def _to_compute(self, piece: Piece) -> set[str]:
        """The computed weights that the piece reads, and has no copy of a node for."""
        nodes = [self._quantization.units.get(name) or self._nodes[name] for name in piece.nodes]
        read = {*piece.outputs, *(name for node in nodes for name in node.reads)}
        made = {name for node in piece.nodes for name in self._nodes[node].outputs}
        return {name for name in read - made if name in self._values}

    def _built(
        self, pieces: Sequence[Piece], values: WeightValues, scratch: Scratch, folder: Path, progress: Progress
    ) -> dict[str, ModelProto]:
        names = ir.Names(self._tensor_names) if self._quantization.units else ir.Names(())
        wanted = [self._to_compute(piece) for piece in pieces]
        every = set[str]().union(*wanted)
        check_space(folder, sum(self.graph.tensors[name].bytes for name in every))
        computed = {}
        for name, tensor in values.tensors(every, scratch):
            progress("writing", None)
            computed[name] = tensor
        return {
            piece.file: self._build(piece, names, {name: computed[name] for name in own})
            for piece, own in zip(pieces, wanted, strict=True)
        }

    def _build(self, piece: Piece, names: ir.Names, computed: Mapping[str, ir.Constant]) -> ModelProto:
        nodes = [node for name in piece.nodes for node in self._members(name)]
        infos, extra = self._declarations.for_piece(nodes), dict[str, ir.Constant]()
        if piece.target.opset or piece.target.max_ir_version:
            if piece.target.key not in self._converters:
                self._converters[piece.target.key] = Converter(self._model, self._inferred, piece.target)
            nodes, extra = self._converters[piece.target.key].converted(nodes)
        if self._quantization.units:
            units = filter(None, map(self._quantization.units.get, piece.nodes))
            nodes, renames = without_repeats(nodes, units, {*piece.inputs, *computed}, names)
            infos = {**infos, **{new: infos[old] for old, new in renames.items()}} if renames else infos
        proto = build_piece(self._model, infos, piece, nodes, {**extra, **computed})
        if piece.target.declare_shapes and any(node.bodies for node in nodes):
            declare_bodies(proto.graph, self._inferred)
        return proto

    def _planning_graph(self) -> Graph:
        model, context, main = self._model, self._context, self._model.graph
        assumed = assume(model, self._inferred, context.options, context.schemas)
        builder = PlanningGraphBuilder(self._inferred, assumed.priced, largest=assumed.largest)
        annotate_scales(model, self._inferred.infos, self.value_of, builder)
        planned = {node: self._node(node, builder) for node in self._quantization.planned}
        nodes = tuple(each for node, each in planned.items() if node not in self._weight_nodes)
        weight_nodes = tuple(each for node, each in planned.items() if node in self._weight_nodes)
        ends = {name: builder.tensor(name) for name in (*main.inputs, *main.outputs)}
        present = {name for node in main.nodes for name in node.origins}
        removed = {name: why for name, why in model.removed.items() if name not in present}
        placed = {name for each in nodes for name in each.user_names} if weight_nodes else set()
        unplaced = (name for each in weight_nodes for name in each.user_names if name not in placed)
        return Graph(
            nodes=nodes,
            tensors=builder.tensors | ends,
            inputs=main.inputs,
            outputs=main.outputs,
            input_tree=list(main.inputs),
            output_tree=list(main.outputs),
            runnable=True,
            frozen_inputs=model.frozen_inputs,
            fixed_values=dict(context.options.values),
            assumed_dimensions=assumed.dimensions,
            stated_dimensions=tuple({**context.options.assume, **context.options.up_to}),
            size_limits=assumed.limits,
            removed_nodes=removed | dict.fromkeys(unplaced, "computed from weights"),
            metadata={ir.as_text(entry.key): ir.as_text(entry.value) for entry in model.source.metadata_props},
            warnings=reading_warnings(nodes, self.failures),
            weight_nodes=weight_nodes,
        )

    def _node(self, node: ir.Node, builder: PlanningGraphBuilder) -> Node:
        unit = self._quantization.units.get(node.name)
        planned = unit_node(unit, builder) if unit else builder.node(node)
        if self._context.options.with_signatures:
            planned = replace(planned, signature=signature_of(planned, node.proto, self._model, self._inferred.infos))
        if not self._converters:
            return planned
        found = {key: converter.obstacle(self._members(node.name)) for key, converter in self._converters.items()}
        obstacles = {key: obstacle for key, obstacle in found.items() if obstacle}
        return replace(planned, obstacles=obstacles) if obstacles else planned
