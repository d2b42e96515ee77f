"""Random models from the operators' schemas. `python -m benchmarks.differential --show SEED` prints one."""

from collections import Counter

import numpy as np
import pytest

from partita.modelgraph.onnx_model.shapes.shape_rules import RULED
from partita.modelgraph.onnx_model.shapes.tested_operators import TESTED
from tests.support.differential.cases import SAME, check, check_sizes_of, draw_case
from tests.support.differential.rounding import is_among, noisy_results
from tests.support.onnx_models import model_from

pytestmark = pytest.mark.slow


def test_random_models_devices_and_flags():
    cases = {seed: case for seed in range(150) if (case := draw_case(seed))}
    assert len(cases) > 130
    outcomes = Counter()
    for seed, case in cases.items():
        print("seed", seed)
        outcomes[check(case)] += 1
    assert outcomes[SAME] > 130


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-3), ("float16", 2e-2)])
def test_rounding_explains_a_floor_that_tips_but_no_other_error(dtype, error):
    declared = dtype.removesuffix("32")
    model = model_from(f"g ({declared}[2] x) => (whole, twice) {{ twice = Add(x, x) whole = Floor(twice) }}")
    dtypes = dict.fromkeys(("x", "twice", "whole"), np.dtype(dtype))
    samples = noisy_results(model, dtypes, {"x": np.array([1.5, 1.75], dtype)})

    def passes(whole, twice):
        return is_among({"whole": np.array(whole, dtype), "twice": np.array(twice, dtype)}, samples)

    assert passes([3, 3], [3, 3.5])
    assert passes([2, 3], [3, 3.5])
    assert not passes([3, 2], [3, 3.5])
    assert not passes([3, 3], [3, 3.5 * (1 + error)])


def test_each_operator_whose_sizes_are_believed_has_onnxruntimes():
    assert [op for op in sorted(TESTED | RULED) if ":" not in op and not check_sizes_of(op, 2)] == []
