"""How close a rewritten or converted node's result must be to that of the original node."""

from typing import Any

import numpy as np

from partita.modelgraph.onnx_model.dtypes import CODES, FLOATS
from partita.runtime.comparison.differences import Tolerance, compare

# Tighter tolerances refuse right rewrites for their rounding. Changing one can change plans.
_RTOL = 1e-4
_RTOL_BY_DTYPE = {"float16": 1e-2, "bfloat16": 5e-2}
# An approximation's error may grow in the nodes after it.
_APPROXIMATION_MARGIN = 2


def agree(got: Any, want: Any, is_extreme: bool = False, max_error: float = 0) -> bool:
    """`is_extreme` says that the inputs were huge, and `max_error` is the stated error of an approximation."""
    if isinstance(want, list):
        return len(got) == len(want) and all(agree(*p, is_extreme, max_error) for p in zip(got, want, strict=True))
    got, want = np.asarray(got), np.asarray(want)
    if got.dtype != want.dtype or CODES.get(want.dtype.name) not in FLOATS:
        return compare(got, want, Tolerance(0, 0)).passed
    rtol = _RTOL_BY_DTYPE.get(want.dtype.name, _RTOL)
    # A Clip with one bound turns infinity into the largest number, which is as good.
    largest = float(np.finfo(want.dtype if want.dtype.kind == "f" else np.float32).max)
    got, want = (np.asarray(np.clip(each.astype(np.float64), -largest, largest)) for each in (got, want))
    # Rounding in a sum is in proportion to its terms, not to its result.
    scale = 0.1 if is_extreme else float(np.abs(want[np.abs(want) < largest]).max(initial=0.01))
    return compare(got, want, Tolerance(rtol, rtol * scale + _APPROXIMATION_MARGIN * max_error)).passed
