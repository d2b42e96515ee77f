"""Identifies a piece by everything that a provider sees of it."""

from collections.abc import Iterable

from partita.modelgraph.graph import Node
from partita.modelgraph.model import Piece
from partita.modelgraph.onnx_model.node_signatures import short_hash


def fingerprint(piece: Piece, nodes: Iterable[Node]) -> str:
    """A hash of a piece and its `nodes`. It tells pieces apart only within one model and its rewrites."""
    forms = sorted((node.name, node.signature, node.inputs) for node in nodes)
    return f"subgraph-{short_hash([forms, sorted(piece.inputs), sorted(piece.outputs), piece.target.key])}"
