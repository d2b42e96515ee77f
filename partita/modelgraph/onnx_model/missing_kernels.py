"""Finds the nodes that onnxruntime's CPU provider can't run, since it has no kernel for their operator and types.

Its list of kernels clears most nodes at once. One node of each kind that is left is loaded by itself, because
onnxruntime may still run it, through casts that it inserts or through the operator's function body.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

from onnx import TensorProto

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import NAMES
from partita.modelgraph.onnx_model.formal_parameters import runtime_schema_of
from partita.modelgraph.onnx_model.op_schemas import schema_of
from partita.modelgraph.onnx_model.shapes.lone_node import LoneNode
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo
from partita.runtime.operator_schemas import cpu_kernels
from partita.runtime.reference import SessionError

_NO_KERNEL = re.compile("Could not find an implementation|Failed to find kernel|is not a registered function")
# The last version of a kernel that has no successor. Such a kernel is only for the version at which it starts.
_OPEN_END = 2**31 - 1


class MissingKernel(NamedTuple):
    node: str
    """The node of the main graph. The operator at fault may be in its body, or in the function that it calls."""
    op: str
    dtypes: tuple[str, ...]


def missing_kernels(scope: Scope, nodes: Iterable[ir.Node]) -> Iterator[MissingKernel]:
    """Yield the first missing kernel of each of these nodes. A custom operator, or an unknown type, has none."""
    verdicts: dict[tuple[object, ...], bool] = {}
    for outer in nodes:
        for node, own in _leaves(outer, scope):
            infos = [*own.operands(node), *own.results(node)]
            kind = (node.op, len(node.inputs), *[info and (info.dtype, info.container) for info in infos])
            if kind not in verdicts:
                verdicts[kind] = _lacks_kernel(node, own)
            if verdicts[kind]:
                dtypes = dict.fromkeys(NAMES[info.dtype] for info in infos if info and info.dtype in NAMES)
                yield MissingKernel(outer.name, node.op, tuple(dtypes))
                break


def is_for_lack_of_kernel(error: SessionError) -> bool:
    """Whether a session failed since onnxruntime lacks an operator, or a kernel for its types."""
    return bool(_NO_KERNEL.search(str(error)))


def _leaves(node: ir.Node, scope: Scope) -> Iterator[tuple[ir.Node, Scope]]:
    """Yield the node, or else the nodes in its bodies or its function, at any depth, each with its scope."""
    if node in scope.inner:
        for inner in scope.inner[node]:
            for each in inner.graph.nodes:
                yield from _leaves(each, inner)
    elif not node.bodies:
        yield node, scope


def _lacks_kernel(node: ir.Node, scope: Scope) -> bool:
    domain, _, op_type = node.op.rpartition(":")
    schema = schema_of(node.op, scope.opsets) or runtime_schema_of(node.op, scope.opsets.get(domain, 0))
    operands = scope.operands(node)
    if schema is None or not all(info.is_typed for info in operands if info):
        return False
    types = [*_bound_types(schema.inputs, operands), *_bound_types(schema.outputs, scope.results(node))]
    if any(_matches(kernel, schema.since_version, types) for kernel in cpu_kernels().get((domain, op_type), ())):
        return False
    try:
        LoneNode(node.proto, operands, scope.opsets, with_shapes=True)
    except SessionError as error:
        return is_for_lack_of_kernel(error)
    return False


def _bound_types(formals: Sequence[Any], infos: Sequence[TensorInfo | None]) -> Iterator[tuple[str, str]]:
    """Yield each tensor's type under both names by which a kernel may constrain it. A container matches no type."""
    for formal, info in zip(chain(formals, repeat(formals[-1])) if formals else (), infos, strict=False):
        if info:
            written = "" if info.container else f"tensor({TensorProto.DataType.Name(info.dtype).lower()})"
            yield formal.name, written
            yield formal.type_str if hasattr(formal, "type_str") else formal.typeStr, written


def _matches(kernel: Any, version: int, types: Iterable[tuple[str, str]]) -> bool:
    first, last = kernel.version_range
    if not (first == version or first < version <= last < _OPEN_END):
        return False
    constraints = kernel.type_constraints
    return all(written in constraints[name] for name, written in types if name in constraints)
