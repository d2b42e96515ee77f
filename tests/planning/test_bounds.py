import math

import pytest

from partita.planning.bounds.loads import loads_of
from partita.planning.bounds.path_bound import path_bound
from partita.planning.bounds.quick_bound import quick_bound
from partita.planning.bounds.relaxations import counting_bound, relaxed_bound
from partita.planning.clock import Clock
from tests.support.brute_force import least_ms
from tests.support.search_problems import CPU, MB, Sketch, random_problem

NPU = {"name": "npu", "ops": "*", "link": {"gb_per_s": 1}}
LAST_RESORT = {**CPU, "last_resort": True}


def chain(length, **fields):
    sketch = Sketch()
    sketch.chain("n", "x", length, **fields)
    return sketch


@pytest.mark.slow
@pytest.mark.parametrize("coefficients", [30, 5000])
@pytest.mark.parametrize("objective", ["latency", "throughput"])
def test_no_bound_is_above_the_best_plan(objective, coefficients, monkeypatch):
    # With few coefficients, most nodes are in the program's pool.
    monkeypatch.setattr("partita.planning.bounds.busiest_bound._COEFFICIENTS", coefficients)
    for seed in range(coefficients, coefficients + 25):
        problem = random_problem(seed, 5, objective, ("group", "max_weight_bytes")[seed % 3 :])
        if 0 < (best := least_ms(problem)) < math.inf:
            assert relaxed_bound(problem, quick_bound(problem), 1.5 * best, Clock(None)) <= best, seed
            assert objective == "throughput" or path_bound(problem) <= best, seed


def test_the_critical_path_pays_for_each_change_of_device():
    sketch = Sketch(input_bytes=MB)
    sketch.add("b", sketch.add("a", "x", op="conv", size=2 * MB), op="nms")
    problem = sketch.problem([{**NPU, "ops": ["conv"], "launch_ms": 0.5}, LAST_RESORT])
    assert quick_bound(problem) == pytest.approx(0.5 + 1 + 1 + 2 + 1)


def test_work_is_shared_by_speed():
    problem = chain(100, ms={"npu": 1, "cpu": 2}).problem([{**NPU, "count": 2}, CPU], objective="throughput")
    assert quick_bound(problem) == pytest.approx(100 / 2.5)


def test_a_path_is_cut_as_often_as_its_weights_need():
    problem = chain(12, size=5 * MB, weight_bytes=MB).problem(
        [{**NPU, "count": 4, "max_weight_bytes": 4 * MB}, LAST_RESORT]
    )
    assert path_bound(problem) == pytest.approx(12 + 2 * 10 + 5)


def test_what_outweighs_all_accelerators_runs_on_the_fallback():
    problem = chain(12, ms={"npu": 1, "cpu": 10}, weight_bytes=MB).problem([{**NPU, "max_weight_bytes": 4 * MB}, CPU])
    assert path_bound(problem) == pytest.approx(4 * 1 + 8 * 10, rel=0.01)


@pytest.mark.parametrize("never_ms", [1e3, 1e9, 1e12])
@pytest.mark.parametrize("ms", [7e-5, 1e-4, 0.3])
def test_one_huge_time_does_not_round_a_path_up(never_ms, ms):
    sketch = Sketch()
    sketch.chain("n", sketch.add("a", "x", ms={"npu": never_ms, "cpu": ms}), 29, ms={"npu": ms, "cpu": 10 * ms})
    assert path_bound(sketch.problem([{**NPU, "max_weight_bytes": MB}, CPU])) <= 30 * ms


def test_whole_nodes_are_counted():
    problem = chain(25).problem([{**CPU, "count": 6}], objective="throughput")
    assert counting_bound(loads_of(problem, 1.0)) == pytest.approx(5)


def test_the_program_sees_the_moves_that_balance_needs():
    problem = chain(12, size=2 * MB).problem([{**NPU, "count": 2}, LAST_RESORT], objective="throughput")
    assert quick_bound(problem) == pytest.approx(6)
    assert relaxed_bound(problem, 6.0, 14.0, Clock(None)) == pytest.approx(7 + 2, rel=1e-3)


def test_the_solver_is_not_misled_by_times_of_many_magnitudes(monkeypatch):
    sketch = Sketch("x", "y", input_bytes=1647)
    for name, reads, op, times, size, weight_bytes in [
        ("n0", ["y"], "b", (7e6, 6.3e6, 3.083), 94595818, 111063),
        ("n1", ["x"], "b", (6.4e4, 8.6e-4, 0), 866835807, 1011555327),
        ("n2", ["y"], "b", (121, 1.97e-8, 0.271), 60252205, 29),
        ("n3", ["n2"], "a", (1130, 0, 5.82e7), 649435, 477886),
        ("n4", ["n3", "n1"], "a", (0, 0.0676, 0), 34, 4092441826),
        ("n5", ["n2", "n3"], "a", (1.48e-3, 16.3, 6.35e7), 8, 8204678),
    ]:
        ms, group = dict(zip(("npu", "gpu", "cpu"), times, strict=True)), "g" if name < "n2" else None
        weights = {"tied": 777} if name in ("n2", "n4") else None
        sketch.add(name, *reads, op=op, ms=ms, size=size, weight_bytes=weight_bytes, weights=weights, group=group)
    room = {"max_weight_bytes": 111840}
    npu = {**NPU, "ops": ["a"], "count": 2, "launch_ms": 1.13e-5, "link": {"gb_per_s": 304}, **room}
    problem = sketch.problem([npu, {**CPU, "name": "gpu", "launch_ms": 2.28e-4, **room}, CPU], objective="throughput")
    best = 5.82e7 + 6.35e7 + 3.083 + 0.271
    monkeypatch.setattr("partita.planning.bounds.busiest_bound._COEFFICIENTS", 30)
    assert best / 2 < relaxed_bound(problem, quick_bound(problem), 1.2 * best, Clock(None)) <= best
