"""Draws the random tensors on which models and nodes are tried."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.runtime.values import Array, is_float

# Digits, so that a Cast can read them.
_NUMERALS = tuple(map(str, range(1, 100)))


def random_tensor(
    random: np.random.Generator,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    *,
    spread: float = 1.0,
    integers: Sequence[int] = (0, 1),
    texts: Sequence[str] = _NUMERALS,
    precision: type[np.float32 | np.float64] = np.float64,
) -> Array:
    """Floats are normal around 0, with the standard deviation `spread`, and are drawn in `precision`.

    Integers are drawn from `integers`, and strings from `texts`. A boolean says whether such an integer is odd.
    """
    values: Any
    if is_float(dtype):
        values = random.standard_normal(shape, precision) * spread
    elif dtype.kind == "O":
        values = random.choice(texts, shape)
    else:
        values = random.choice(integers, shape)
    return np.asarray(values % 2 if dtype.kind == "b" else values).astype(dtype, copy=False)
