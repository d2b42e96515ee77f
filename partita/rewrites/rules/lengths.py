"""Gives rules the length of an axis, whether it is fixed or not. Lengths are int32, which NPUs prefer."""

import numpy as np
from onnx import TensorProto

from partita.modelgraph.graph import Tensor
from partita.rewrites.rule_types import NotCoveredError, Value
from partita.rewrites.site import Site


def fixed_size(s: Site, tensor: Tensor, axis: int) -> int:
    size = s.shape(tensor)[axis]
    if not isinstance(size, int):
        raise NotCoveredError("the number of its features is not fixed")
    return size


def length_of(s: Site, tensor: Tensor, axis: int) -> Value:
    """Return the length as a scalar."""
    shape = s.shape(tensor)
    if isinstance(size := shape[axis], int):
        return np.array(size, np.int32)
    return s.op("Cast", s.op("Gather", s.op("Shape", tensor), np.array(axis % len(shape))), to=TensorProto.INT32)


def indexes(s: Site, length: Value) -> Value:
    """Return the vector 0, 1, ... of that length."""
    if isinstance(length, np.ndarray):
        return np.arange(length.item(), dtype=np.int32)
    return s.op("Range", np.array(0, np.int32), length, np.array(1, np.int32))
