"""Runs one planning node at a time. Nodes that differ only in their tensors' names, sizes and values share a session.

Weights are fed like any other input, so a session holds none, and a model needs only a few dozen sessions.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, helper

from partita.accuracy.emulation.narrowing import narrowed_inside
from partita.accuracy.emulation.operators import IN_STEPS
from partita.accuracy.emulation.rounding import Precision, dtype_of
from partita.modelgraph.graph import Node
from partita.modelgraph.model import Piece, Target
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.files.weight_store import is_stored, tensors_in
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, schema_of
from partita.modelgraph.onnx_model.piece_builder import build_piece
from partita.modelgraph.onnx_model.protos import nested_nodes, renamed
from partita.modelgraph.onnx_model.random_operators import give_seed, may_be_random
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo
from partita.runtime.reference import ReferenceModel
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import open_session

_WORK_FOR_THREADS = 1e7
"""A node with fewer operations runs on one thread. A lower limit would start a pool of threads for more sessions."""
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class NodeSession:
    """Runs one planning node. `sessions` is shared by all the nodes of a model."""

    def __init__(self, model: OnnxModel, node: Node, sessions: dict[object, ReferenceModel]) -> None:
        self._model = model
        self._sessions = sessions
        self._threads = None if node.flops >= _WORK_FOR_THREADS else 1
        self._is_unit = bool(node.members)
        self.members = [model.ir.nodes_by_name[each.name] for each in node.members or [node]]
        protos = [member.proto for member in self.members]
        functions = model.ir.called_functions(protos)
        self._is_random = any(map(may_be_random, _all_nodes(protos, functions)))
        self._has_bodies = bool(functions or self.members[0].bodies)
        self._takes_any_float = not self._has_bodies and all(
            schema_of(n.op, model.ir.opsets) and ":" not in n.op for n in self.members
        )
        self.inputs = (*node.inputs, *filter(self._is_fed, node.weights))
        self.outputs = node.outputs
        # A body reads tensors by name, and a constant that isn't fed is found by name.
        tensors = (*self.inputs, *(name for member in self.members for name in member.outputs if name))
        self._names = {} if self._has_bodies else {name: f"partita:{index}" for index, name in enumerate(tensors)}
        self._nodes = [renamed(proto, self._names) for proto in protos]
        for proto in self._nodes:
            for field in ("name", "doc_string", "metadata_props"):
                proto.ClearField(field)
        self._key = node.name if self._has_bodies else tuple(proto.SerializeToString() for proto in self._nodes)

    def run(self, operands: Sequence[Any], precision: Precision | None) -> list[Any]:
        """Return the node's results. A precision narrows what lies inside the node, and not its operands or results.

        Floats of 16 bits come back as float32, since the CPU doesn't round them between the nodes of a model.
        """
        if not (self._is_unit or self._has_bodies or self.members[0].op in IN_STEPS):
            precision = None
        if not self._takes_any_float:
            infos = self._model.ir.shapes.infos
            operands = [as_declared(value, infos[name]) for name, value in zip(self.inputs, operands, strict=True)]
        types = tuple(map(self._info_of, self.inputs, operands))
        key = (self._key, types, precision, self._threads)
        # A session that is run again draws other numbers.
        if key not in self._sessions or self._is_random:
            self._sessions[key] = self._open(types, precision)
        feed = {self._names.get(name, name): value for name, value in zip(self.inputs, operands, strict=True)}
        return list(map(widened, self._sessions[key].run(feed).values()))

    def _is_fed(self, weight: str) -> bool:
        """Whether a weight is an input of the session.

        A sparse one has no array, and an empty one may stand for an operand that is left out. The CPU fuses a quantized
        unit only if its scales are constants.
        """
        constant = self._model.ir.graph.constants.get(weight)
        if not isinstance(constant, TensorProto):
            return constant is None
        is_data = any(member.op in DEQUANTIZE and member.inputs[0] == weight for member in self.members)
        return 0 not in constant.dims and (is_data or not self._is_unit)

    def _info_of(self, name: str, value: Any) -> TensorInfo:
        declared = self._model.ir.shapes.infos[name]
        if declared.container or not isinstance(value, np.ndarray):
            return TensorInfo(declared.dtype, container=declared.container)
        # ONNX's inference may refuse a branch that isn't taken, once it knows the ranks.
        if self._has_bodies or self.members[0].name in self._model.ir.shapes.nonconforming:
            return TensorInfo(dtype_of(value))
        return TensorInfo(dtype_of(value), (1 if value.size == 1 else None,) * value.ndim)

    def _open(self, types: Sequence[TensorInfo], precision: Precision | None) -> ReferenceModel:
        proto = self._proto(types)
        if precision and not self._is_unit:
            proto = narrowed_inside(proto, precision)
        # A device rounds a quantized unit's exact result, as the nodes do one by one. The CPU's fused kernels may not.
        runtime = Runtime(threads=self._threads, fuser="default" if self._is_unit and not precision else "none")
        return ReferenceModel(lambda: open_session(proto.SerializeToString(), runtime))

    def _proto(self, types: Sequence[TensorInfo]) -> ModelProto:
        inputs, outputs = (
            tuple(self._names.get(name, name) for name in names) for names in (self.inputs, self.outputs)
        )
        infos: Mapping[str, TensorInfo] = dict.fromkeys(outputs, UNKNOWN) | dict(zip(inputs, types, strict=True))
        nodes = [ir.read_node(proto, member.name) for proto, member in zip(self._nodes, self.members, strict=True)]
        proto = build_piece(self._model.ir, infos, Piece("node", (), inputs, outputs, Target()), nodes, {})
        for tensor in tensors_in(proto):
            if isinstance(tensor, TensorProto) and is_stored(tensor):
                self._model.ir.store.embed(tensor)
        for node in _all_nodes(proto.graph.node, proto.functions):
            if may_be_random(node):
                give_seed(node)
        return proto


def _all_nodes(nodes: Iterable[NodeProto], functions: Iterable[FunctionProto]) -> Iterator[NodeProto]:
    return nested_nodes([*nodes, *(node for function in functions for node in function.node)])


def widened(value: Any) -> Any:
    """Return an array of 16-bit floats as float32, and any other value as it is."""
    is_half = isinstance(value, np.ndarray) and value.itemsize == 2 and dtype_of(value) in _HALVES
    return value.astype(np.float32) if is_half else value


def as_declared(value: Any, info: TensorInfo) -> Any:
    """The reverse of `widened`."""
    if info.dtype not in _HALVES or not isinstance(value, np.ndarray):
        return value
    with np.errstate(over="ignore"):
        return value.astype(helper.tensor_dtype_to_np_dtype(info.dtype))
