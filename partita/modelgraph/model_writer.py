"""Writes the pieces of a model of either kind."""

from collections.abc import Sequence
from pathlib import Path

from partita.basics.progress import Progress
from partita.modelgraph.model import Model, Piece, Written


def write_pieces(models: Sequence[tuple[Model, Sequence[Piece]]], folder: Path, progress: Progress) -> Written:
    """Write each model's pieces into `folder`, with the same bytes on every call, and each large weight once.

    There is one model for each variant, and all are derived from one that was read. A JSON graph has no files.
    """
    if not all(model.graph.runnable for model, _ in models):
        return Written({}, {})
    from partita.modelgraph.onnx_model.onnx_writer import write_onnx

    return write_onnx(models, folder, progress)
