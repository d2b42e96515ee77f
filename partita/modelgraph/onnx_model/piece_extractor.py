"""Cuts pieces out of a model: picks their nodes, computes their weights, and converts them for their targets."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from onnx import ModelProto

from partita.basics.progress import Progress
from partita.modelgraph.model import Piece, Target
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.opsets.converter import OpsetConverter
from partita.modelgraph.onnx_model.piece_builder import build_piece, declare_bodies
from partita.modelgraph.onnx_model.quantized_units import Unit, without_repeats
from partita.modelgraph.onnx_model.shapes.declarations import Declarations
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.modelgraph.onnx_model.weights.weight_values import Scratch, WeightValues


class PieceExtractor:
    """Extracts the pieces of one model. It keeps what they share, since asking a provider writes them one by one."""

    def __init__(self, model: TypedModel, units: Mapping[str, Unit], converters: Mapping[str, OpsetConverter]) -> None:
        self._model = model
        self._units = units
        self._converters = dict(converters)
        self._declarations = Declarations(model.proto, model.shapes)

    def weights_to_compute(self, piece: Piece) -> set[str]:
        """Return the computed weights that the piece reads, but for those that a node of its own makes."""
        nodes = self._model.nodes_by_name
        read = {*piece.outputs, *(name for node in piece.nodes for name in self._units.get(node, nodes[node]).reads)}
        made = {name for node in piece.nodes for name in nodes[node].outputs}
        return (read - made) & self._computed_weights

    def extract(self, pieces: Sequence[Piece], scratch: Scratch, progress: Progress) -> dict[str, ModelProto]:
        """Return each piece by its file name. Large weights point into the model's files, or into `scratch`."""
        wanted = [self.weights_to_compute(piece) for piece in pieces]
        computed = {}
        for name, tensor in WeightValues(self._model, self._model.shapes).tensors(set[str]().union(*wanted), scratch):
            progress("writing", None)
            computed[name] = tensor
        names = ir.Names(self._tensor_names if self._units else ())
        return {
            piece.file: self._extract(piece, names, {name: computed[name] for name in own})
            for piece, own in zip(pieces, wanted, strict=True)
        }

    def _extract(self, piece: Piece, names: ir.Names, computed: Mapping[str, ir.Constant]) -> ModelProto:
        nodes = [node for name in piece.nodes for node in self._members(name)]
        infos, extra = self._declarations.for_piece(nodes), dict[str, ir.Constant]()
        if piece.target.opset or piece.target.max_ir_version:
            nodes, extra = self._converter(piece.target).converted(nodes)
        if self._units:
            units = filter(None, map(self._units.get, piece.nodes))
            nodes, renames = without_repeats(nodes, units, {*piece.inputs, *computed}, names)
            infos = {**infos, **{new: infos[old] for old, new in renames.items()}} if renames else infos
        proto = build_piece(self._model, infos, piece, nodes, {**extra, **computed})
        if piece.target.declare_shapes and any(node.bodies for node in nodes):
            declare_bodies(proto.graph, self._model.shapes)
        return proto

    def _members(self, name: str) -> tuple[ir.Node, ...]:
        unit = self._units.get(name)
        return unit.nodes if unit else (self._model.nodes_by_name[name],)

    def _converter(self, target: Target) -> OpsetConverter:
        if target.key not in self._converters:
            self._converters[target.key] = OpsetConverter(self._model, self._model.shapes, target)
        return self._converters[target.key]

    @cached_property
    def _computed_weights(self) -> frozenset[str]:
        return frozenset(name for node in self._model.shapes.weight_nodes for name in node.outputs)

    @cached_property
    def _tensor_names(self) -> frozenset[str]:
        return frozenset(ir.tensor_names(self._model.graph))
