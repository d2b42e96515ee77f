"""Random models from the operators' schemas. `python -m benchmarks.differential --show SEED` prints one."""

import pytest

from partita.modelgraph.onnx_model.shapes.shape_rules import RULED
from partita.modelgraph.onnx_model.shapes.tested_operators import TESTED
from tests.support.differential.cases import check, check_sizes_of, draw_case

pytestmark = pytest.mark.slow
ONCE_FAILED = (957, 2052, 4342)


def test_random_models_devices_and_flags():
    cases = {seed: case for seed in (*range(150), *ONCE_FAILED) if (case := draw_case(seed))}
    assert len(cases) > 130
    for seed, case in cases.items():
        print("seed", seed)
        check(case)


def test_each_operator_whose_sizes_are_believed_has_onnxruntimes():
    assert [op for op in sorted(TESTED | RULED) if ":" not in op and not check_sizes_of(op, 2)] == []
