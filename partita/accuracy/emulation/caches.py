"""What an emulator keeps between runs, within a budget of memory."""

import hashlib
import pickle
import sys
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from partita.accuracy.emulation.node_sessions import widened
from partita.accuracy.emulation.rounding import Precision, may_saturate, narrowed_value
from partita.modelgraph.onnx_model.loaded_model import OnnxModel

Key: TypeAlias = tuple[Hashable, ...]
"""All that the tensors at a checkpoint depend on."""
_ENTRY_BYTES = 200
"""About what Python takes for an array besides its elements."""


class Weights:
    """A model's weights, each in the one form in which it was last used. If they don't all fit, none is kept."""

    def __init__(self, model: OnnxModel, max_bytes: int) -> None:
        self._model = model
        tensors = [model.graph.tensors[name] for name in {name for node in model.graph.nodes for name in node.weights}]
        self._keeps = sum(t.bytes * (2 if t.dtype in ("float16", "bfloat16") else 1) for t in tensors) <= max_bytes
        self._kept: dict[str, tuple[Precision | None, Any]] = {}
        self._saturating: dict[tuple[str, Precision], bool] = {}

    def get(self, name: str, precision: Precision | None = None) -> Any:
        """Return a weight, narrowed if there is a precision. Don't change it."""
        form, value = self._kept.get(name, (None, None))
        if precision and precision != form and not precision.narrows(self._model.ir.shapes.infos[name].dtype):
            precision = None
        if value is None or form not in (None, precision):
            form, value = None, widened(self._model.value_of(name))
        if precision and not form:
            value = narrowed_value(value, precision)
        if self._keeps:
            self._kept[name] = (precision, value)
        return value

    def may_saturate(self, name: str, value: Any, precision: Precision) -> bool:
        """Whether a weight reaches the precision's limit. Its `value` is looked at only once."""
        if (key := (name, precision)) not in self._saturating:
            self._saturating[key] = may_saturate(value, precision)
        return self._saturating[key]


class Checkpoints:
    """The live tensors at some points of earlier runs. Those that were used longest ago make room."""

    def __init__(self, max_bytes: int) -> None:
        self._free = max_bytes
        self._kept: OrderedDict[Key, tuple[dict[str, Any], int]] = OrderedDict()

    def find(self, key: Key) -> dict[str, Any] | None:
        if key not in self._kept:
            return None
        self._kept.move_to_end(key)
        return dict(self._kept[key][0])

    def add(self, key: Key, values: Mapping[str, Any]) -> None:
        size = sum(map(_bytes_of, values.values())) + _ENTRY_BYTES * (len(values) + 1) + sys.getsizeof(key)
        self._kept[key] = (dict(values), size)
        self._free -= size
        while self._free < 0:
            self._free += self._kept.popitem(last=False)[1][1]


def digest_of(feeds: Mapping[str, Any]) -> bytes:
    """Return a hash of the values."""
    digest = hashlib.blake2b()
    pickle.Pickler(SimpleNamespace(write=digest.update), protocol=5).dump(feeds)
    return digest.digest()


def _bytes_of(value: Any) -> int:
    return (
        sum(map(_bytes_of, value)) if isinstance(value, list) else value.nbytes if isinstance(value, np.ndarray) else 0
    )
