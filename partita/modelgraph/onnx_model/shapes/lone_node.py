"""Runs one node by itself on onnxruntime, and makes up values to try it on."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import NAMES
from partita.modelgraph.onnx_model.files.weight_store import is_stored, tensors_in
from partita.modelgraph.onnx_model.node_runner import IR_VERSION, Runner, loaded
from partita.modelgraph.onnx_model.random_operators import may_be_random
from partita.modelgraph.onnx_model.shapes.tensor_info import Array, Operands, Shape, TensorInfo, to_type
from partita.runtime.random_tensors import random_tensor
from partita.runtime.reference import SessionError

MAX_TRIED_ELEMENTS = 1 << 22
"""A node whose tensors have more elements is not run on made-up values. More would check more, slowly."""
CRASH_ON_EMPTY = ("Einsum", "GRU", "InstanceNormalization", "LSTM", "STFT")
TRIED_EMPTY = ("Flatten", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")
"""Only these are tried on empty tensors, where their forms can differ. Others may never get one from the model."""
# These hold a vendor's program, which loading would look for.
COMPILED = ("EPContext", "Snpe")
# Made-up values repeat after this many, which saves drawing them. A prime lines up with no row.
_PERIOD = 1009
# They differ in their number of words, so that a size which depends on the text shows.
_TEXTS = ("a", "b c")
_Type: TypeAlias = tuple[int, bytes | None, Shape | None]


class LoneNode:
    """A node in a session of its own. It is loaded without its names and sizes, so that equal nodes share one."""

    def __init__(
        self, node: NodeProto, operands: Operands, opsets: Mapping[str, int], with_shapes: bool = False
    ) -> None:
        """Load the node, which must have no bodies. Raises SessionError if onnxruntime refuses it.

        `with_shapes` keeps the sizes, from which onnxruntime builds the function bodies of some operators.
        """
        self._node = node
        domain = ir.domain_of(node.domain)
        self._runner = _runner(
            NodeProto(op_type=node.op_type, domain=domain, attribute=node.attribute).SerializeToString(),
            tuple(
                [
                    (info.dtype, info.container, info.shape if with_shapes else None) if info else None
                    for info in operands
                ]
            ),
            tuple(map(bool, node.output)),
            ((domain, opsets.get(domain, 1)), *([("", opsets[""])] if domain and "" in opsets else [])),
        )
        if isinstance(self._runner, str):
            raise SessionError(self._runner)

    def run(self, values: Sequence[Array | None]) -> list[Any]:
        """Return the node's results by position, with None for those left out. Raises SessionError."""
        assert not isinstance(self._runner, str)
        if _would_crash(self._node.op_type, values):
            raise SessionError("onnxruntime would crash on these operands.")
        results = iter(self._runner({f"in{n}": value for n, value in enumerate(values) if value is not None}))
        return [next(results) if name else None for name in self._node.output]


@lru_cache(maxsize=512)
def _runner(
    head: bytes, operands: tuple[_Type | None, ...], outputs: tuple[bool, ...], opsets: tuple[tuple[str, int], ...]
) -> Runner | str:
    """Load a node whose operator and attributes are serialized in `head`, or return why that failed."""
    model = ModelProto(ir_version=IR_VERSION, opset_import=[helper.make_opsetid(*opset) for opset in opsets])
    node = model.graph.node.add()
    node.MergeFromString(head)
    node.input.extend(f"in{position}" if info else "" for position, info in enumerate(operands))
    node.output.extend(f"out{position}" if is_wanted else "" for position, is_wanted in enumerate(outputs))
    model.graph.input.extend(
        helper.make_value_info(n, to_type(TensorInfo(f[0], shape=f[2], container=f[1])))
        for n, f in zip(node.input, operands, strict=True)
        if f
    )
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in node.output if name)
    if node.op_type in COMPILED or any(isinstance(t, TensorProto) and is_stored(t) for t in tensors_in(model)):
        return "Part of it is in another file."
    try:
        return loaded(model)
    except SessionError as error:
        return str(error)


def _would_crash(op: str, values: Sequence[Array | None]) -> bool:
    """Whether onnxruntime would kill the process on these operands, as it does on an integer division by 0."""
    given = [value for value in values if value is not None]
    if op in ("Div", "Mod") and given[-1].dtype.kind in "iu":
        left, right = given
        return not right.all() or bool((right == -1).any() and (left == np.iinfo(right.dtype).min).any())
    if op in ("RoiAlign", "MaxRoiPool") and given[0].ndim != 4:
        return True
    must_be_filled = given if op in CRASH_ON_EMPTY else given[1:][-1:] if op in ("Resize", "Upsample") else []
    return not all(value.size for value in must_be_filled)


def is_random(node: NodeProto, operands: Operands) -> bool:
    return may_be_random(node, [info.numbers if info else None for info in operands])


def made_up(dtype: int, shape: Sequence[int], integers: Sequence[int], seed: int) -> Array:
    """Make up a tensor, with the same values on every call. Integers and booleans are drawn from `integers`."""
    if dtype not in NAMES:
        raise SessionError("An operand's type is unknown.")
    random, count = np.random.default_rng(seed), min(math.prod(shape), _PERIOD)
    array_type = helper.tensor_dtype_to_np_dtype(dtype)
    return np.resize(random_tensor(random, array_type, [count], integers=integers, texts=_TEXTS), shape)
