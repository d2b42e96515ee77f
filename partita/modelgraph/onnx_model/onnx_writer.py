"""Writes the pieces of ONNX models into a folder."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from partita.basics.progress import Progress
from partita.modelgraph.model import Model, Piece, Written
from partita.modelgraph.onnx_model.faulty_optimizers import faulty_optimizers
from partita.modelgraph.onnx_model.files.piece_files import check_space, write_models
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.weights.weight_values import Scratch


def write_onnx(models: Sequence[tuple[Model, Sequence[Piece]]], folder: Path, progress: Progress) -> Written:
    """Write each model's pieces. The models must come from one reading of one file."""
    loaded = [(model, pieces) for model, pieces in models if isinstance(model, OnnxModel)]
    (store,) = {model.ir.store for model, _ in loaded}
    protos: dict[str, ModelProto] = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        scratch = Scratch(file, store)
        for model, pieces in loaded:
            # Computed weights pass through the scratch file, so they need room before the pieces do.
            computed = {name for piece in pieces for name in model.extractor.weights_to_compute(piece)}
            check_space(folder, sum(model.graph.tensors[name].bytes for name in computed))
            protos |= model.extractor.extract(pieces, scratch, progress)
        faulty = {name: faulty_optimizers(proto) for name, proto in protos.items()}
        return replace(write_models(protos, store, scratch.chunks, folder, progress), faulty_optimizers=faulty)
