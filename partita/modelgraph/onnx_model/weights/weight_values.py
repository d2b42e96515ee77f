"""Computes weights on onnxruntime, one at a time. Large results wait on disk until the pieces are written."""

import hashlib
import threading
from collections.abc import Collection, Iterator
from typing import IO

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from partita.basics.errors import InputError, printable, quoted
from partita.modelgraph.model import Piece, Target
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.files.weight_store import Extent, WeightStore, extent_of, is_stored, tensors_in
from partita.modelgraph.onnx_model.files.wire import LARGE, refer
from partita.modelgraph.onnx_model.node_runner import loaded
from partita.modelgraph.onnx_model.piece_builder import build_piece
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.tensor_info import Array, TensorInfo
from partita.runtime.reference import SessionError

_SCRATCH = "../computed"
"""The external data location that stands for the scratch file. No model's own data can have it."""
_CHUNK = 1 << 20


class Scratch:
    """A temporary file of computed weights. It holds a weight once, even if several variants compute it."""

    def __init__(self, file: IO[bytes], store: WeightStore) -> None:
        self._file = file
        self._store = store
        self._lock = threading.Lock()
        self._places: dict[tuple[str, bytes], tuple[int, int]] = {}

    def add(self, name: str, data: bytes | memoryview) -> tuple[int, int]:
        """Store the data, and return its offset and length."""
        key = (name, hashlib.sha256(data).digest())
        if key not in self._places:
            self._places[key] = self._file.seek(0, 2), self._file.write(data)
        return self._places[key]

    def chunks(self, extent: Extent) -> Iterator[bytes]:
        """Read a weight's data, from this file or from the model's own. Several threads may read at once."""
        if extent.location != _SCRATCH:
            yield from self._store.chunks(extent)
            return
        for start in range(0, extent.length, _CHUNK):
            with self._lock:
                self._file.seek(extent.offset + start)
                chunk = self._file.read(min(_CHUNK, extent.length - start))
            yield chunk


class WeightValues:
    """Computes the results of a model's weight nodes on demand."""

    def __init__(self, model: ir.Model, scope: Scope) -> None:
        self._model = model
        self._infos = scope.infos
        self.nodes = list(filter(scope.weight_nodes.__contains__, scope.graph.nodes))
        self._writers = {name: position for position, node in enumerate(self.nodes) for name in node.outputs if name}
        self._computed: dict[str, TensorProto] = {}
        self._chunks = model.store.chunks

    def find(self, name: str) -> Array | None:
        """Return any tensor's value, if it is a dense weight or inference found it. It may be read or computed."""
        info = self._infos[name]
        if name in self._writers:
            return None if info.container else self.array(name)
        return self._model.constant_value(name) if info.numbers is None else info.numbers

    def array(self, name: str) -> Array:
        """Compute one weight."""
        if (known := self._infos[name].numbers) is not None:
            return known
        proto, feed = self._model_for(name)
        try:
            value: Array = loaded(proto)(feed)[0]
        except SessionError as error:
            node = self.nodes[self._writers[name]]
            message = (
                f"Node {quoted(node.name)} ({printable(node.op)}) makes the weight {quoted(name)}, which onnxruntime "
                f"can't compute: {error} Check that the whole model runs."
            )
            raise InputError("bad-model", message, "model") from None
        return value

    def tensors(self, names: Collection[str], scratch: Scratch) -> Iterator[tuple[str, TensorProto]]:
        """Compute the weights in topological order, so that later ones start from earlier ones.

        The large ones point into `scratch`.
        """
        self._chunks = scratch.chunks
        for name in sorted(names, key=lambda name: (self._writers[name], name)):
            self._computed[name] = _as_initializer(name, self.array(name), scratch)
            yield name, self._computed[name]

    def _model_for(self, name: str) -> tuple[ModelProto, dict[str, Array]]:
        """Build a model that computes the weight, and its feed.

        The large sources are fed, since a model can't be over 2 GB.
        """
        positions, pending = {self._writers[name]}, [self._writers[name]]
        while pending:
            reads = (
                read for read in self.nodes[pending.pop()].reads if read in self._writers and read not in self._computed
            )
            pending += (earlier := {self._writers[read] for read in reads} - positions)
            positions |= earlier
        nodes = [self.nodes[position] for position in sorted(positions)]
        made = {output for node in nodes for output in node.outputs}
        reads_all = [read for node in nodes for read in node.reads if read not in made]
        sources = {read: self._computed.get(read) or self._model.graph.constants[read] for read in reads_all}
        feed = {
            read: self._read(tensor)
            for read, tensor in sources.items()
            if isinstance(tensor, TensorProto) and is_stored(tensor) and _is_native(tensor)
        }
        # Nothing is declared of the results, so that onnxruntime alone decides.
        infos = {**{read: self._infos[read] for read in feed}, name: TensorInfo(self._infos[name].dtype)}
        proto = build_piece(self._model, infos, Piece("weight", (), tuple(feed), (name,), Target()), nodes, sources)
        for tensor in tensors_in(proto):
            if isinstance(tensor, TensorProto) and is_stored(tensor):
                tensor.raw_data = b"".join(self._chunks(extent_of(tensor)))
                tensor.ClearField("data_location")
                del tensor.external_data[:]
        return proto, feed

    def _read(self, tensor: TensorProto) -> Array:
        data = bytearray()
        for chunk in self._chunks(extent_of(tensor)):
            data += chunk
        return np.frombuffer(data, helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)


def _as_initializer(name: str, value: Array, scratch: Scratch) -> TensorProto:
    """Return a computed weight as a tensor. A large one goes to the scratch file."""
    if value.nbytes < LARGE or value.dtype == object:
        return numpy_helper.from_array(value)
    tensor = TensorProto(data_type=helper.np_dtype_to_tensor_dtype(value.dtype), dims=value.shape)
    data = np.ascontiguousarray(value).data if _is_native(tensor) else numpy_helper.from_array(value).raw_data
    refer(tensor, _SCRATCH, *scratch.add(name, data))
    return tensor


def _is_native(tensor: TensorProto) -> bool:
    """Whether NumPy has the tensor's type, and lays it out as ONNX does."""
    return bool(helper.tensor_dtype_to_np_dtype(tensor.data_type).isbuiltin == 1)
