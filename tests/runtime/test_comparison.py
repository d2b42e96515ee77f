"""The one comparer, as verify and the checks of rewrites and conversions use it."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from partita.modelgraph.onnx_model.agreement import agree
from partita.runtime.comparison.differences import Tolerance, compare

LOOSE = Tolerance(1e3, 1e3)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_a_nan_passes_only_where_the_reference_has_one(dtype):
    with_nan, without = np.array([1, np.nan], dtype), np.array([1, 2], dtype)
    for passes in (lambda got, wanted: compare(got, wanted, LOOSE).passed, agree):
        assert [passes(with_nan, without), passes(without, with_nan), passes(with_nan, with_nan)] == [
            False,
            False,
            True,
        ]


@pytest.mark.parametrize(
    ("got", "wanted"),
    [
        (np.int64([2**53]), np.int64([2**53 + 1])),
        (np.float32([1]), np.float64([1])),
        (np.float32([1]), np.float32([1, 1])),
        (np.array(["a"], object), np.array(["b"], object)),
        ([np.float32([1])], [np.float32([1])] * 2),
        ({"a": 1.0}, {"b": 1.0}),
        (None, np.float32([1])),
    ],
)
def test_no_tolerance_covers_a_difference_that_is_not_rounding(got, wanted):
    assert not compare(got, wanted, LOOSE).passed
    assert compare(wanted, wanted, Tolerance(0, 0)).passed


@settings(max_examples=50, derandomize=True, deadline=None)
@given(arrays(np.float32, (2, 6)), st.sampled_from([0, 1e-3, 1]), st.sampled_from([None, 2]))
def test_it_counts_what_numpy_would(values, bound, top_k):
    got, wanted = values
    with np.errstate(all="ignore"):
        close = np.isclose(got.astype(float), wanted.astype(float), bound, bound, equal_nan=True)
    assert compare(got, wanted, Tolerance(bound, bound), top_k).wrong == np.count_nonzero(~close)
