import math
from dataclasses import replace

import pytest

from partita.basics.errors import NoPlanError
from partita.modelgraph.graph import Node, Tensor
from partita.partitioners.cost_based import CostBased
from partita.partitioners.search import exact, node_sets
from partita.partitioners.search.ranking import Ranking
from partita.planning.clock import Clock
from partita.planning.planner import solve
from partita.planning.problem import Problem
from tests.support.brute_force import least_ms
from tests.support.search_problems import CPU, MB, Sketch, random_problem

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


@pytest.mark.slow
@OBJECTIVES
@pytest.mark.parametrize(("size", "seed"), [(1, 0), (3, 1), (6, 2), (6, 3), (7, 4), (7, 6), (8, 4), (8, 15), (8, 16)])
def test_launches_and_links(objective, size, seed):
    assert_equals_brute_force(random_problem(seed, size, objective))


@pytest.mark.slow
@OBJECTIVES
@pytest.mark.parametrize(("size", "seed"), [(5, 10), (6, 11), (6, 12), (7, 14), (7, 15), (8, 16)])
def test_groups_weights_and_counts(objective, size, seed):
    assert_equals_brute_force(random_problem(seed, size, objective, ("group", "max_weight_bytes", "max_subgraphs")))


@pytest.mark.slow
@OBJECTIVES
@pytest.mark.parametrize("seed", range(20, 32))
def test_peak_memory_and_minimum_size(objective, seed):
    assert_equals_brute_force(random_problem(seed, 5, objective, ("max_memory_bytes", "min_subgraph_size")))


@pytest.mark.parametrize("is_state", [False, True], ids=["computed weight", "state"])
def test_the_only_order_that_fits_is_found(is_state):
    sketch = Sketch("x", "old")
    if is_state:
        # The new state takes its room whenever it is made, so making it early frees `wide` for nothing.
        wide = sketch.add("wide", "x", size=MB)
        sketch.add("last", sketch.add("other", sketch.add("first", wide, "old"), size=MB + 1))
        sketch.add("new", wide, size=3 * MB)
    else:
        sketch.add("early", "x", size=2 * MB)
        sketch.add("late", "x", weights={"dequantized": 2 * MB})
    device = {**CPU, "max_memory_bytes": (4 if is_state else 2) * MB + 1, "max_subgraphs": 1}
    problem = sketch.problem([device], state=["new=old"] * is_state)
    if not is_state:
        tensors = {**problem.graph.tensors, "stored": Tensor("stored", bytes=1, constant=True)}
        maker = Node("dequantize", "op", (), ("dequantized",), ("stored",))
        graph = replace(problem.graph, tensors=tensors, weight_nodes=(maker,))
        problem = Problem(graph, problem.devices, problem.costs, problem.options)
    assert least_ms(problem) < math.inf
    assert_equals_brute_force(problem)


@pytest.mark.parametrize("limit", [{"max_memory_bytes": MB}, {"min_subgraph_size": 15}])
def test_the_subsets_of_a_wide_graph_count_as_steps(limit, monkeypatch):
    sketch = Sketch()
    for index in range(exact.MOST_NODES):
        sketch.add(f"n{index}", "x", size=MB)
    looked_at, original = [], node_sets.NodeSets.of

    def counted(self, nodes, instance):
        looked_at.append(nodes)
        assert len(looked_at) < 10_000
        assert len(looked_at) < 10 or "max_memory_bytes" not in limit
        return original(self, nodes, instance)

    monkeypatch.setattr(node_sets.NodeSets, "of", counted)
    devices = [{"name": "npu", "ops": "*", **limit}, {**CPU, **limit, "launch_ms": 100}]
    assert exact.solve_exactly(Ranking(sketch.problem(devices)), 500, Clock(None)) is None


def test_a_tie_leaves_no_accelerator_idle():
    sketch = Sketch("x", "y")
    sketch.add("join", sketch.chain("a", "x", 3), sketch.chain("b", "y", 3), op="concat")
    layout = solve(sketch.problem([{"name": "npu", "count": 2, "ops": ["op"]}, CPU]), CostBased()).layout
    assert sorted((instance, len(nodes)) for instance, nodes in layout) == [(0, 3), (1, 3), (2, 1)]


@pytest.mark.slow
def test_a_stream_under_tight_memory_is_solved_within_few_steps():
    # Most ways to list its subgraphs differ only in how the instances take turns.
    ranking = Ranking(random_problem(746, 8, "throughput", ("max_weight_bytes", "max_memory_bytes")))
    assert exact.solve_exactly(ranking, 250_000, Clock(None))
    assert ranking.fastest.ms == pytest.approx(4.518754)
