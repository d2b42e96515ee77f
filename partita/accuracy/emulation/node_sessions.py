"""Runs one planning node at a time. Nodes that differ only in their tensors' names, sizes and values share a session.

Weights are fed like any other input, so a session holds none, and a model needs only a few dozen sessions.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, helper

from partita.accuracy.emulation.approximations import OVERFLOWING_INSIDE, is_approximated
from partita.accuracy.emulation.modes import Mode
from partita.accuracy.emulation.narrowing import narrowed_inside
from partita.accuracy.emulation.rounding import dtype_of
from partita.modelgraph.graph import Node
from partita.modelgraph.model import Piece, Target
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.files.weight_store import is_stored, tensors_in
from partita.modelgraph.onnx_model.formal_parameters import data_positions
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.piece_builder import build_piece
from partita.modelgraph.onnx_model.protos import nested_nodes, renamed, use_full_precision
from partita.modelgraph.onnx_model.random_operators import give_seed, may_be_random
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo
from partita.runtime.reference import ReferenceModel, SessionError
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import open_session, usable_cores
from partita.runtime.values import BLOCK, Array

# Each session has its own threads, so these trade speed for the number of threads. Few quantized units share a session.
_MOST_THREADS = 8
_FLOPS_FOR_THREADS = 1e8
_FLOPS_FOR_A_UNITS_THREADS = 1e9
_ACTIVATIONS = ("Erf", "Gelu", "Sigmoid", "Softmax", "Tanh")
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_Proto = TypeVar("_Proto", bound=ir.Constant)


class NodeSession:
    """Runs one planning node. `sessions` is shared by all the nodes of a model."""

    def __init__(self, model: OnnxModel, node: Node, sessions: dict[object, ReferenceModel]) -> None:
        self._model = model.ir
        self._infos = model.ir.shapes.infos
        self._sessions = sessions
        self._is_unit = bool(node.members)
        is_large = node.flops >= (_FLOPS_FOR_A_UNITS_THREADS if self._is_unit else _FLOPS_FOR_THREADS)
        self._threads = min(_MOST_THREADS, usable_cores()) if is_large else 1
        self._members = [model.ir.nodes_by_name[name] for name in [each.name for each in node.members] or [node.name]]
        protos = [member.proto for member in self._members]
        functions = model.ir.called_functions(protos)
        self._has_bodies = bool(functions or self._members[0].bodies)
        self.may_overflow_inside = self._has_bodies or (not self._is_unit and node.op in OVERFLOWING_INSIDE)
        self._is_plain = not self._has_bodies and all(":" not in member.op for member in self._members)
        self._is_random = any(map(may_be_random, _all_nodes(protos, functions)))
        plain = () if self._has_bodies else self._members
        self._data = {each.inputs[at] for each in plain for at in data_positions(each, model.ir.opsets) or ()}
        constants = {name: model.ir.graph.constants[name] for name in node.weights if self._stays_constant(name)}
        self.inputs = (*node.inputs, *(name for name in node.weights if name not in constants))
        self.outputs = node.outputs
        self._takes_float32 = self._is_plain and not (
            self._is_random  # The CPU draws float16 only if the node's operand is float16 too.
            or any(self._infos[name].dtype in _HALVES for name in constants)
            or any(self._infos[name].container for name in (*self.inputs, *self.outputs))
        )
        # A body's own names could clash with new ones.
        tensors = (*self.inputs, *constants, *(name for member in self._members for name in member.outputs if name))
        self._names = {name: name if self._has_bodies else f"partita:{at}" for at, name in enumerate(tensors)}
        self._fed = [self._names[name] for name in self.inputs]
        self._last: dict[Mode | None, tuple[list[Any], ReferenceModel]] = {}
        self._nodes = [_nameless(renamed(proto, self._names)) for proto in protos]
        self._constants = {self._names[name]: constant for name, constant in constants.items()}
        parts = (*self._nodes, *map(_nameless, constants.values()))
        self._key = node.name if self._has_bodies else tuple(part.SerializeToString() for part in parts)

    def run(self, operands: Sequence[Any], mode: Mode | None) -> list[Any]:
        """Return the node's results. A mode narrows what lies inside the node, and not its operands or results.

        Floats of 16 bits come back as float32, since the CPU doesn't round them between the nodes of a model.
        """
        if mode and not (self._is_unit or self._has_bodies or is_approximated(self._members[0].op, mode)):
            mode = None
        if not self._takes_float32:
            operands = [
                as_declared(value, self._infos[name]) for name, value in zip(self.inputs, operands, strict=True)
            ]
        session, feed = self._session(operands, mode), dict(zip(self._fed, operands, strict=True))
        if len(feed) == 1 and self._takes_float32 and self._is_by_rows(operands[0]):
            return [_by_rows(session, self._fed[0], operands[0])]
        return list(map(widened, session.run(feed).values()))

    def _session(self, operands: Sequence[Any], mode: Mode | None) -> ReferenceModel:
        """Finding it takes longer than a small node does to run, so it is kept while the operands stay alike."""
        form = [(value.dtype, value.shape) if isinstance(value, np.ndarray) else None for value in operands]
        last = self._last.get(mode)
        # A session that is run again draws other numbers.
        if last is None or last[0] != form or self._is_random:
            types = [
                self._type_of(name, value)._replace(constant=self._infos[name].constant)
                for name, value in zip(self.inputs, operands, strict=True)
            ]
            try:
                session = self._shared_session(types, mode)
            except SessionError:
                # The inference of some operators, such as StringNormalizer, refuses open sizes.
                sized = [each._replace(shape=own[1]) if own else each for each, own in zip(types, form, strict=True)]
                session = self._shared_session(sized, mode)
            last = self._last[mode] = (form, session)
        return last[1]

    def _shared_session(self, types: Sequence[TensorInfo], mode: Mode | None) -> ReferenceModel:
        key = (self._key, tuple(types), mode, self._threads)
        if key not in self._sessions or self._is_random:
            self._sessions[key] = self._open(dict(zip(self._fed, types, strict=True)), mode)
        return self._sessions[key]

    def _is_by_rows(self, operand: Any) -> bool:
        """Whether the node is an activation, whose operand is large and can be cut into runs of whole rows."""
        node = self._members[0]
        if node.op not in _ACTIVATIONS or operand.ndim < 2 or operand.size <= 4 * BLOCK:
            return False
        default_axis = -1 if self._model.opsets[""] >= 13 else 1
        return node.op != "Softmax" or node.attribute("axis", default_axis) in (-1, operand.ndim - 1)

    def _stays_constant(self, weight: str) -> bool:
        """Whether a weight is in the session, and isn't fed.

        A sparse one has no array. onnxruntime may need a setting, such as a scale or the axes, to pick a kernel.
        """
        constant = self._model.graph.constants.get(weight)
        if not isinstance(constant, TensorProto):
            return constant is not None
        return weight not in self._data and (self._is_unit or not is_stored(constant))

    def _type_of(self, name: str, value: Any) -> TensorInfo:
        """What the session declares of an operand. The fewer sizes, the more nodes share it."""
        declared = self._infos[name]
        if declared.container or not isinstance(value, np.ndarray):
            return TensorInfo(declared.dtype, container=declared.container)
        # ONNX's inference refuses these nodes once it knows their operands' shapes.
        if self._members[0].name in self._model.shapes.nonconforming:
            return TensorInfo(dtype_of(value))
        if self._is_plain and name in self._data:
            return TensorInfo(dtype_of(value), (1 if value.size == 1 else None,) * value.ndim)
        sizes = declared.shape and tuple(size if isinstance(size, int) else None for size in declared.shape)
        return TensorInfo(dtype_of(value), sizes)

    def _open(self, inputs: Mapping[str, TensorInfo], mode: Mode | None) -> ReferenceModel:
        proto = self._proto(inputs)
        if mode:
            proto = narrowed_inside(proto, mode, [name for name, info in inputs.items() if info.constant])
        # The CPU's fused kernels for quantized units have errors of their own, which a device doesn't share.
        runtime = Runtime(threads=self._threads, fuser="default" if self._is_unit and not mode else "none")
        return ReferenceModel(lambda: open_session(proto.SerializeToString(), runtime))

    def _proto(self, inputs: Mapping[str, TensorInfo]) -> ModelProto:
        piece = Piece("node", (), tuple(inputs), tuple(self._names[name] for name in self.outputs), Target())
        nodes = [ir.read_node(proto, member.name) for proto, member in zip(self._nodes, self._members, strict=True)]
        infos = {**dict.fromkeys(piece.outputs, UNKNOWN), **inputs}
        proto = build_piece(self._model, infos, piece, nodes, self._constants)
        for tensor in tensors_in(proto):
            if isinstance(tensor, TensorProto) and is_stored(tensor):
                self._model.store.embed(tensor)
        for node in _all_nodes(proto.graph.node, proto.functions):
            use_full_precision(node)
            if may_be_random(node):
                give_seed(node)
        return proto


def _by_rows(session: ReferenceModel, name: str, operand: Array) -> Array:
    """Run an activation on a few rows at a time. Its approximation has several steps, and fresh memory is slow."""
    result = np.empty(operand.shape, operand.dtype)
    width = operand.shape[-1]
    source, target = (each.reshape((1,) * (operand.ndim - 2) + (-1, width)) for each in (operand, result))
    count = max(1, BLOCK // width)
    for start in range(0, source.shape[-2], count):
        rows = np.s_[..., start : start + count, :]
        (target[rows],) = session.run({name: source[rows]}).values()
    return result


def _nameless(proto: _Proto) -> _Proto:
    """Return a copy without what tells equal nodes or constants apart."""
    copy = deepcopy(proto)
    for field in set(proto.DESCRIPTOR.fields_by_name) & {"name", "doc_string", "metadata_props"}:
        copy.ClearField(field)
    return copy


def _all_nodes(nodes: Iterable[NodeProto], functions: Iterable[FunctionProto]) -> Iterator[NodeProto]:
    return nested_nodes([*nodes, *(node for function in functions for node in function.node)])


def widened(value: Any) -> Any:
    """Return an array of 16-bit floats as float32, and any other value as it is."""
    is_half = isinstance(value, np.ndarray) and value.itemsize == 2 and dtype_of(value) in _HALVES
    return value.astype(np.float32) if is_half else value


def as_declared(value: Any, info: TensorInfo) -> Any:
    """The reverse of `widened`."""
    if info.dtype not in _HALVES or info.container or not isinstance(value, np.ndarray):
        return value
    with np.errstate(over="ignore"):
        return value.astype(helper.tensor_dtype_to_np_dtype(info.dtype))
