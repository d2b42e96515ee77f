"""Reads a bundle's pieces so that they can be joined: in one opset, and with their large weights left on disk."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto

from partita.basics.errors import InputError, quoted
from partita.execution.context_nodes import CONTEXT_OP
from partita.exporting.providers import CPU
from partita.modelgraph.model import MAX_NODES, ReadOptions, Target
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.files.model_parser import load
from partita.modelgraph.onnx_model.files.weight_store import Extent, WeightStore, extent_of, is_stored, tensors_in
from partita.modelgraph.onnx_model.files.wire import OWN_FILE, refer
from partita.modelgraph.onnx_model.opsets.converter import OpsetConverter
from partita.modelgraph.onnx_model.passes.fix_inputs import fix_inputs
from partita.modelgraph.onnx_model.protos import all_graphs, all_nodes
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.planning.plan import PlannedSubgraph


@dataclass(frozen=True)
class ReadPiece:
    subgraph: PlannedSubgraph
    model: ModelProto
    provider: str
    """onnxruntime's name for the provider of its instance."""

    @property
    def is_compiled(self) -> bool:
        return any(node.op_type == CONTEXT_OP for node in self.model.graph.node)

    @property
    def opset(self) -> int | None:
        """The version of ONNX's own operators, if it has any."""
        is_one_context = all(node.op_type == CONTEXT_OP for node in self.model.graph.node)
        return None if is_one_context else ir.opsets_of(self.model).get("")


class PieceReader:
    """Reads the pieces of one bundle. Weights of the same name and content all point to one place in `store`."""

    def __init__(self, any_piece: Path) -> None:
        self._folder = any_piece.parent
        self.store = WeightStore(any_piece, follow_links=True)
        self._places: dict[tuple[str, int], list[Extent]] = {}
        self._digests: dict[Extent, bytes] = {}

    def read(self, subgraph: PlannedSubgraph, provider: str) -> ReadPiece:
        file = str(subgraph.file)
        model, _ = load(self._folder / file, follow_links=True)
        _clear_notes(model)
        for tensor in tensors_in(model):
            if isinstance(tensor, TensorProto) and is_stored(tensor):
                location, offset, length = extent_of(tensor)
                refer(tensor, file if location == OWN_FILE else location, offset, length)
                self.store.adopt(tensor)
                refer(tensor, *self._first_place(tensor.name, extent_of(tensor)))
        return ReadPiece(subgraph, model, provider)

    def _first_place(self, name: str, extent: Extent) -> Extent:
        """Where an equal weight of this name was first read. Compiling copies the weights of declined nodes."""
        places = self._places.setdefault((name, extent.length), [])
        for place in places:
            if place == extent or self._digest(place) == self._digest(extent):
                return place
        places.append(extent)
        return extent

    def _digest(self, extent: Extent) -> bytes:
        if extent not in self._digests:
            digest = hashlib.sha256()
            for chunk in self.store.chunks(extent):
                digest.update(chunk)
            self._digests[extent] = digest.digest()
        return self._digests[extent]


def _clear_notes(model: ModelProto) -> None:
    """Clears doc strings and metadata, but for the model's own metadata, which apps read.

    Exporters leave stack traces there, with their machine's paths. A layer annotation would override the plan.
    """
    graphs = all_graphs(model)
    values = [each for graph in graphs for each in (*graph.input, *graph.output, *graph.value_info, *graph.initializer)]
    for part in (*all_nodes(model), *graphs, *values, *model.functions):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    model.ClearField("doc_string")


def in_one_opset(pieces: Sequence[ReadPiece], store: WeightStore) -> list[ReadPiece]:
    """The pieces, converted to the first of their opsets that can hold them all.

    An accelerator's comes first, since its device asked for that one, and then the newest.
    """
    ranked = sorted((each.provider == CPU, -each.opset) for each in pieces if each.opset)
    obstacles = []
    for opset in dict.fromkeys(-negated for _, negated in ranked):
        converted = [_converted(each, store, opset) for each in pieces]
        if not (found := [each for each in converted if isinstance(each, str)]):
            return [each for each in converted if isinstance(each, ReadPiece)]
        obstacles.append(found[0])
    if not obstacles:
        return list(pieces)
    message = (
        f"One model has one opset, and none of the pieces' opsets holds them all. {' '.join(obstacles)} "
        "Give the devices the same `opset`, and partition again."
    )
    raise InputError("not-exportable", message, "bundle")


def _converted(piece: ReadPiece, store: WeightStore, opset: int) -> ReadPiece | str:
    """The piece in this opset, or the reason why it can't be written so."""
    if piece.opset in (None, opset):
        return piece
    model = fix_inputs(TypedModel.of(ir.read_model(piece.model, store, MAX_NODES), ReadOptions()))
    converter = OpsetConverter(model, model.shapes, Target(opset=opset))
    if obstacle := converter.obstacle(model.graph.nodes):
        return f"In {quoted(str(piece.subgraph.file))}, {obstacle}."
    nodes, constants = converter.converted(model.graph.nodes)
    proto = ModelProto()
    proto.CopyFrom(piece.model)
    kept: list[NodeProto] = [node for node in piece.model.graph.node if node.op_type == "Constant"]
    del proto.graph.node[:]
    proto.graph.node.extend([*kept, *(node.proto for node in nodes)])
    for name, tensor in constants.items():
        assert isinstance(tensor, TensorProto)
        proto.graph.initializer.append(tensor)
        proto.graph.initializer[-1].name = name
    for entry in (*proto.opset_import, *(each for function in proto.functions for each in function.opset_import)):
        if not ir.domain_of(entry.domain):
            entry.version = opset
    return ReadPiece(piece.subgraph, proto, piece.provider)
