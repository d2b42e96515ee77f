"""Tells whether two pieces are the same to a provider."""

from collections.abc import Iterable

from partita.modelgraph.graph import Node
from partita.modelgraph.model import Piece
from partita.modelgraph.onnx_model.node_signatures import short_hash


def fingerprint(piece: Piece, nodes: Iterable[Node]) -> str:
    """Among the pieces of one model and of its rewrites. `nodes` are the piece's."""
    forms = sorted((node.name, node.signature, node.inputs) for node in nodes)
    return f"subgraph-{short_hash([forms, sorted(piece.inputs), sorted(piece.outputs), piece.target.key])}"
