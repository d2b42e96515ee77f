"""One tensor of a fixed cache, kept so that a step copies only its new rows.

The model wants the filled rows last, so each new row shifts all the others. But in memory, shifting every row by one
is the same as starting the array one row later. So the rows are written from the front of an array that has `length`
rows of zeros before it, and the model gets the window that ends with the last filled row.
"""

import math
from dataclasses import dataclass

import numpy as np

from partita.runtime.values import Array


class _Memory:
    def __init__(self, like: Array, axis: int, length: int) -> None:
        self.shape = (*like.shape[:axis], length, *like.shape[axis + 1 :])
        self.stride = math.prod(self.shape[axis + 1 :])
        self.size = math.prod(self.shape)
        self.flat = np.zeros(length * self.stride + self.size, like.dtype)
        self.rows = np.moveaxis(self.window(length), axis, 0)
        self.written = 0
        """How many rows may hold anything but zeros."""

    def window(self, count: int) -> Array:
        start = count * self.stride
        return self.flat[start : start + self.size].reshape(self.shape)


@dataclass(frozen=True, slots=True)
class CacheRows:
    """The first `count` rows of a cache. It stays valid when rows are added, and using it again discards those."""

    _memory: _Memory
    axis: int
    count: int

    @classmethod
    def of(cls, past: Array, axis: int, length: int) -> "CacheRows":
        """A cache with room for `length` rows, which holds a copy of `past`."""
        return cls(_Memory(past, axis, length), axis, 0).extended(past, past.shape[axis])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the original model's cache would have."""
        full = self._memory.shape
        return (*full[: self.axis], self.count, *full[self.axis + 1 :])

    @property
    def nbytes(self) -> int:
        """The size of the model's input, however few rows are filled."""
        return self._memory.size * self._memory.flat.itemsize

    def padded(self) -> Array:
        """The model's input, which is a view: zeros, and then the rows."""
        memory = self._memory
        if memory.written > self.count:
            # A step that was undone may have left a NaN, which no mask would hide.
            memory.rows[self.count : memory.written] = 0
            memory.written = self.count
        return memory.window(self.count)

    def extended(self, new: Array, count: int) -> "CacheRows":
        """These rows and the first `count` of `new`, which are written in place."""
        memory, end = self._memory, self.count + count
        memory.written = max(memory.written, end)
        memory.rows[self.count : end] = np.moveaxis(new, self.axis, 0)[:count]
        return CacheRows(memory, self.axis, end)

    def to_array(self) -> Array:
        """A copy of the rows, as the original model takes them."""
        return np.moveaxis(self._memory.rows[: self.count], 0, self.axis).copy()
