"""What the rest of Partita asks of a model, whatever its format."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Protocol

from partita.basics.options.declaration import default_options
from partita.modelgraph.graph import Graph
from partita.modelgraph.input_options import InputOptions

MAX_NODES = 1_000_000


@dataclass(frozen=True, slots=True)
class Target:
    """What a device's compiler demands of its pieces."""

    opset: int | None = None
    max_ir_version: int | None = None
    declare_shapes: bool = False

    @property
    def key(self) -> str:
        return f"opset={self.opset},ir={self.max_ir_version}"


@dataclass(frozen=True, slots=True)
class ReadOptions:
    inputs: InputOptions = field(default_factory=lambda: default_options(InputOptions))
    """What the user says of the model: its inputs' sizes and values, and its tensors' types."""
    targets: tuple[Target, ...] = ()
    max_nodes: int = MAX_NODES
    follow_links: bool = True
    """Whether external data may be a symbolic link. Never for uploads."""
    with_signatures: bool = False
    should_inline: Callable[[str, str, Set[str]], bool] | None = None
    """Whether to inline a function's call, given its name, its operator and those inside it. By default, none is."""


@dataclass(frozen=True, slots=True)
class Piece:
    """One file to write. An output that none of its nodes makes is one of its `inputs`, or a constant."""

    file: str
    nodes: tuple[str, ...]
    """Planning nodes and copies of weight nodes, in topological order. Other weight nodes are computed."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    target: Target


@dataclass(frozen=True, slots=True)
class Written:
    """The files that `write_pieces` wrote."""

    sha256: Mapping[str, str]
    """The hash of each piece and each data file, by file name."""
    data_files: Mapping[str, tuple[str, ...]]
    """The external data that each piece reads, by the piece's file name."""
    warnings: tuple[str, ...] = ()
    faulty_optimizers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The optimizers of onnxruntime that would break each piece, by the piece's file name."""


class Model(Protocol):
    @property
    def graph(self) -> Graph: ...

    @property
    def digest(self) -> str:
        """The SHA-256 of the file and of any external data. Asking for it may wait for the thread that hashes."""

    def known_operators(self) -> frozenset[str] | None:
        """Return the operator names that a devices file may use, as in `Node.op`, or None if any will do."""

    def with_dims(self, dims: Mapping[str, int]) -> "Model":
        """Return the model as it would have been read with these dimensions fixed too."""
