"""The annealer's loop, compiled and as Python."""

import inspect
import sys
import threading

import numpy as np
import pytest

import partita
from partita.partitioners.cost_based import CostBased
from partita.partitioners.search.annealer import loop, runs
from partita.partitioners.search.annealer.candidate import usage_of
from partita.partitioners.search.annealer.cluster_graph import capacity_of
from partita.partitioners.search.annealer.levels import Level
from partita.partitioners.search.annealer.loader import markov_chain_class
from partita.partitioners.search.annealer.pipelines import pipeline
from partita.partitioners.search.annealer.settings import Settings
from partita.partitioners.search.coarse_graphs import coarsened
from partita.partitioners.search.ranking import Ranking
from tests.support.search_problems import CPU, Sketch, make_plan, random_problem

OBJECTIVES = pytest.mark.parametrize("objective", ["latency", "throughput"])
LIMITS = ("group", "max_weight_bytes", "max_memory_bytes", "min_subgraph_size", "max_subgraphs")


class CheckedView:
    """A memoryview checks only the upper bound of an index, but in C a negative one is out of bounds too."""

    def __init__(self, array):
        self.view = array.data

    def __len__(self):
        return len(self.view)

    def __getitem__(self, index):
        assert (min(index) if isinstance(index, tuple) else index) >= 0
        return self.view[index]

    def __setitem__(self, index, value):
        self[index]
        self.view[index] = value


@pytest.fixture
def checked_python(monkeypatch):
    monkeypatch.setattr(loop, "_view", CheckedView)
    return loop.MarkovChain


@pytest.fixture
def compiled():
    found = markov_chain_class()
    assert not inspect.isfunction(found.__init__), "The loop is not compiled. Run ./check --install."
    return found


def walk(chain_class, level, capacity, settings, temperatures, work):
    """Anneal from all clusters on their first instance. Gives the best cost and candidate, and the last one's state."""
    order = np.arange(len(level.clusters))
    current = level.candidate(np.zeros_like(order), order)
    best, usage = current.copy(), usage_of(level.graph, current)
    chain = chain_class(level.graph, capacity, settings, current, usage, best, seed=2**62 - 1)
    return chain.anneal(np.array(temperatures), work), best, current, usage


@OBJECTIVES
@pytest.mark.parametrize("seed", range(4))
def test_the_loop_prices_as_the_simulator_does_after_many_moves(compiled, objective, seed):
    problem = random_problem(seed, 80, objective, ("group", "max_weight_bytes"), most_instances=5)
    ranking = Ranking(problem)
    level = Level(ranking, coarsened(problem)[seed % 2])
    settings = Settings(objective == "latency", True, 50.0, 0.0, 0.0, 1.0, 0.4)
    cost, best, last, usage = walk(compiled, level, capacity_of(problem) + 1e12, settings, [1.0], 3e5)
    assert ranking.judge(level.layout(best)).ms == pytest.approx(cost)
    recounted = usage_of(level.graph, last)
    for name in ("readers_on", "users_on", "load_ms", "used_bytes", "handovers"):
        assert getattr(usage, name) == pytest.approx(getattr(recounted, name), abs=1e-6)


@OBJECTIVES
@pytest.mark.parametrize("is_scheduled", [True, False])
@pytest.mark.parametrize(("seed", "nodes"), [(0, 1), (1, 2), (2, 7), (5, 20), (6, 33), (7, 70)])
def test_compiled_the_loop_gives_the_bits_of_python_with_checked_indexes(
    compiled, checked_python, objective, is_scheduled, seed, nodes
):
    problem = random_problem(seed, nodes, objective, LIMITS if nodes > 2 else (), most_instances=4)
    level = Level(Ranking(problem), coarsened(problem)[0])
    settings = Settings(objective == "latency", is_scheduled, 50.0, 0.01, 0.01, 1.0, 0.4)
    results = []
    for chain_class in (compiled, checked_python):
        cost, best, last, usage = walk(chain_class, level, capacity_of(problem), settings, [5.0, 0.5], 5e3)
        results.append([cost, *[array.tolist() for array in (*best, *last, *usage)]])
    assert results[0] == results[1]
    assert nodes < 20 or len(set(best.instance)) > 1


@pytest.mark.slow
@OBJECTIVES
def test_the_search_gives_the_same_plan_as_python(compiled, checked_python, objective, monkeypatch):
    problem = random_problem(3, 24, objective, LIMITS, most_instances=4, effort=1e-4)
    plans = []
    for chain_class in (compiled, checked_python):
        asked = []
        monkeypatch.setattr(runs, "markov_chain_class", lambda found=chain_class, asked=asked: asked.append(1) or found)
        plans.append(make_plan(problem, CostBased()).to_json())
        assert asked
    assert plans[0] == plans[1]


def test_the_compiled_loop_releases_the_gil(compiled):
    problem = random_problem(0, 30, "latency", most_instances=4)
    level = Level(Ranking(problem), coarsened(problem)[0])
    order = np.arange(len(level.clusters))
    current = level.candidate(np.zeros_like(order), order)
    settings = Settings(True, True, 50.0, 0.0, 0.0, 1.0)
    usage = usage_of(level.graph, current)
    chain = compiled(level.graph, capacity_of(problem), settings, current, usage, current.copy(), 0)
    results = []
    thread = threading.Thread(target=lambda: results.append(chain.anneal(np.array([1.0]), 1e7)))
    interval = sys.getswitchinterval()
    # No thread is then made to give up the GIL, so `start` returns early only if the loop does so itself.
    sys.setswitchinterval(60)
    try:
        thread.start()
        was_running = not results
    finally:
        sys.setswitchinterval(interval)
    thread.join()
    assert was_running
    assert results


def test_groups_that_share_a_cluster_form_one_ring():
    sketch = Sketch()
    for index, name in enumerate("abcdbadeec"):
        sketch.add(f"n{index}", "x", group=name)
    graph = Level(Ranking(sketch.problem([CPU])), [[0], [1], [2, 3], [4, 5], [6], [7], [8], [9]]).graph
    assert graph.next_in_group.tolist() == [1, 3, 4, 0, 7, 6, 5, 2]


def test_a_pipeline_uses_a_device_that_is_like_one_that_may_have_no_subgraph():
    sketch = Sketch()
    sketch.chain("a", "x", 6, ms={"barred": 1, "npu": 1, "cpu": 100})
    problem = sketch.problem([{"name": "barred", "ops": "*", "max_subgraphs": 0}, {"name": "npu", "ops": "*"}, CPU])
    level = Level(Ranking(problem), [[node] for node in range(6)])
    found = pipeline(level, np.arange(6), capacity_of(problem), is_latency=True, handover_ms=0.0)
    assert found.instance.tolist() == [1] * 6


def test_the_search_gives_shared_cores_the_work_that_they_can_do():
    sketch = Sketch()
    sketch.chain("a", "x", 40, ms=1)
    devices = [{"name": "npu", "ops": "*"}, {**CPU, "count": 3, "core_share": 1}]
    plan = make_plan(sketch.problem(devices, objective="throughput", effort=0.1), CostBased())
    # The three CPUs can only do the work of one.
    assert plan.predicted.period_ms == pytest.approx(20)


def test_the_search_takes_tensors_whose_bytes_add_up_to_over_64_bits():
    inputs = [f"x{index}" for index in range(2100)]
    nodes = [
        {"name": f"n{index}", "op": "a", "inputs": [f"t{index - 1}"] if index else inputs, "outputs": [f"t{index}"]}
        for index in range(20)
    ]
    for index, node in enumerate(nodes):
        node["cost_ms"] = {"npu": 1 + index % 3, "cpu": 2}
    tensors = {name: {"bytes": 2**53} for name in inputs}
    graph = {"inputs": inputs, "outputs": ["t19"], "nodes": nodes, "tensors": tensors}
    devices = [{"name": "npu", "count": 2, "ops": "*", "launch_ms": 0.3}, CPU]
    plan = partita.partition(graph, devices, partitioner="cost-based", effort=0.01)
    # The NPU alone would take 39.3 ms.
    assert plan.predicted.latency_ms < 39
