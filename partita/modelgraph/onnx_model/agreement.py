"""Whether two forms of a node, a rewrite or a conversion beside its original, gave the same result."""

from typing import Any

import numpy as np

from partita.modelgraph.onnx_model.dtypes import CODES, FLOATS

_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
_TOLERANCE = 1e-4
# An approximation's error may grow in the nodes after it.
_APPROXIMATION_MARGIN = 2


def agree(got: Any, want: Any, is_extreme: bool = False, max_error: float = 0) -> bool:
    if isinstance(want, list):
        return len(got) == len(want) and all(agree(*p, is_extreme, max_error) for p in zip(got, want, strict=True))
    got, want = np.asarray(got), np.asarray(want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if CODES.get(want.dtype.name) not in FLOATS:
        return bool(np.array_equal(got, want))
    tolerance = _TOLERANCES.get(want.dtype.name, _TOLERANCE)
    # A Clip with one bound turns infinity into the largest number, which is as good.
    largest = float(np.finfo(want.dtype if want.dtype.kind == "f" else np.float32).max)
    got, want = (np.clip(each.astype(np.float64), -largest, largest) for each in (got, want))
    # Rounding in a sum is in proportion to its terms, not to its result.
    scale = 0.1 if is_extreme else float(np.abs(want[np.abs(want) < largest]).max(initial=0.01))
    slack = tolerance * scale + _APPROXIMATION_MARGIN * max_error
    with np.errstate(all="ignore"):
        return bool(np.allclose(got, want, tolerance, slack, equal_nan=True))
