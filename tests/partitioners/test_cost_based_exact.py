import math

import pytest

from modelgraph.errors import NoPlanError
from partitioners.cost_based import CostBased
from partitioners.planning import solve
from tests.support.brute_force import least_ms
from tests.support.search_problems import random_problem

OBJECTIVES = pytest.mark.parametrize("objective", ["latency", "throughput"])


def assert_equals_brute_force(problem):
    best = least_ms(problem)
    if best == math.inf:
        with pytest.raises(NoPlanError, match="No plan exists"):
            solve(problem, CostBased())
    else:
        solution = solve(problem, CostBased())
        assert solution.timing.of(problem.objective) == pytest.approx(best, rel=1e-8)
        assert best * (1 - 1e-8) <= solution.proved_bound_ms <= best


@OBJECTIVES
@pytest.mark.parametrize(("size", "seed"), [(1, 0), (3, 1), (6, 2), (6, 3), (7, 4), (7, 6), (8, 4), (8, 15), (8, 16)])
def test_launches_and_links(objective, size, seed):
    assert_equals_brute_force(random_problem(seed, size, objective))


@OBJECTIVES
@pytest.mark.parametrize(("size", "seed"), [(5, 10), (6, 11), (6, 12), (7, 14), (7, 15), (8, 16)])
def test_groups_weights_and_counts(objective, size, seed):
    assert_equals_brute_force(random_problem(seed, size, objective, ("group", "max_weight_bytes", "max_subgraphs")))


@OBJECTIVES
@pytest.mark.parametrize("seed", range(20, 32))
def test_peak_memory_and_minimum_size(objective, seed):
    assert_equals_brute_force(random_problem(seed, 5, objective, ("max_memory_bytes", "min_subgraph_size")))
