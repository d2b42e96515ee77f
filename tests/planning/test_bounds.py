import itertools
import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partita.planning.bounds.budget import Budget
from partita.planning.bounds.busy_terms import busy_relaxation
from partita.planning.bounds.latency_bound import latency_bound
from partita.planning.bounds.latency_terms import LatencyTerms
from partita.planning.bounds.path_bound import long_paths, path_bound
from partita.planning.bounds.period_bound import period_bound
from partita.planning.bounds.quick_bound import quick_bound
from partita.planning.bounds.relaxation import relaxation_of
from partita.planning.bounds.search_bounds import first_bound, proved_bound
from partita.planning.bounds.set_search import SetSearch
from partita.planning.bounds.work_bound import work_bound
from partita.planning.clock import Clock
from partita.planning.simulation.simulator import simulate
from tests.support.brute_force import least_ms
from tests.support.drawn_devices import random_layout
from tests.support.search_problems import CPU, MB, Sketch, random_problem

NPU = {"name": "npu", "ops": "*", "link": {"gb_per_s": 1}}
LAST_RESORT = {**CPU, "last_resort": True}
SEEDS = st.integers(0, 10**6)
LIMITS = st.sampled_from([(), ("max_weight_bytes",), ("group", "max_weight_bytes"), ("group", "max_memory_bytes")])


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


def chain(length, **fields):
    sketch = Sketch()
    sketch.chain("n", "x", length, **fields)
    return sketch


def budget(work=1e6):
    return Budget(work, Clock(None))


def proved(problem, plan_ms):
    return proved_bound(problem, first_bound(problem), plan_ms, Clock(None))


def solver_bounds(problem, plan_ms, work):
    bounds = [work_bound(problem, plan_ms, budget(work)), period_bound(problem, 0.0, plan_ms, budget(work))]
    return bounds + [latency_bound(problem, plan_ms, budget(work))] * (problem.objective == "latency")


def meets(condition, nodes):
    has_any, lacks_any, has_all, lacks_all = map(set, condition)
    return has_any & nodes and (not lacks_any or lacks_any - nodes) and has_all <= nodes and not lacks_all & nodes


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["latency", "throughput"])
@examples(24)
@given(seed=SEEDS, limits=LIMITS, work=st.sampled_from([1e4, 6e4]), slack=st.sampled_from([1.01, 1.5]))
def test_no_bound_is_above_the_best_plan(objective, seed, limits, work, slack):
    problem = random_problem(seed, 5, objective, limits)
    if 0 < (best := least_ms(problem)) < math.inf:
        assert max(first_bound(problem), *solver_bounds(problem, slack * best, work)) <= best


@pytest.mark.slow
@examples(60)
@given(seed=SEEDS, size=st.integers(4, 12))
def test_the_sums_of_any_plan_add_up_to_no_more_than_its_latency(seed, size):
    problem, dice = random_problem(seed, size, "latency", most_instances=4), random.Random(seed)
    sums = LatencyTerms(problem, dice.choice(long_paths(problem)))
    used = sorted({problem.instances[index].device_index for allowed in problem.allowed for index in allowed})
    for _ in range(10):
        layout, totals = random_layout(problem, dice), np.zeros(len(sums.stages))
        for index, instance in enumerate(problem.instances):
            nodes = {node for subgraph in layout if subgraph.instance == index for node in subgraph.nodes}
            for condition, ms, sum_index in sums.terms if instance.device_index in used else ():
                totals[sum_index] += ms[used.index(instance.device_index)] if meets(condition, nodes) else 0
        largest = [totals[np.equal(sums.stages, stage)].max() for stage in set(sums.stages)]
        assert sum(largest) <= simulate(problem, layout).latency_ms + 1e-9


@pytest.mark.slow
@examples(40)
@given(seed=SEEDS, objective=st.sampled_from(["latency", "throughput"]), work=st.sampled_from([0, 1e4, 1e7]))
def test_the_search_finds_the_cheapest_set_of_each_size(seed, objective, work):
    problem, dice = random_problem(seed, 8, objective, ["group"]), np.random.default_rng(seed)
    sums = LatencyTerms(problem, long_paths(problem)[0])
    relaxed = relaxation_of(problem, sums.terms, 50, sums.forks)
    relaxed = relaxed if objective == "latency" else busy_relaxation(problem, 50, math.inf)
    # With little work to spend, it forgets terms.
    search, units = SetSearch(relaxed, 0, budget(work)), relaxed.may_run.shape[1]
    sizes, gains = dice.integers(0, 3, units), dice.uniform(0, 0.05, units)
    sets = np.array(list(itertools.product(*[[False, True][: 1 + may] for may in relaxed.may_run[0].tolist()])))
    costs = relaxed.terms_met(sets) @ search.times - sets @ gains
    at_least = search.table(np.array([0, *[math.inf] * 4]), sizes, 1.0, gains)
    assert at_least.least == pytest.approx([costs[sets @ sizes >= size].min(initial=math.inf) for size in range(5)])
    below = search.table(np.array([math.inf, 0, 0, 0, 0]), sizes, 1.0, gains)
    assert below.least == pytest.approx([costs[sets @ sizes < size].min(initial=math.inf) for size in range(5)])
    assert costs[(sets == search.cheapest(1.0, gains)).all(axis=1)] == pytest.approx([costs.min()])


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
    assert proved(problem, 8.0) == pytest.approx(5)


def test_the_moves_that_balance_needs_are_counted():
    problem = chain(12, size=2 * MB).problem([{**NPU, "count": 2}, LAST_RESORT], objective="throughput")
    assert quick_bound(problem) == pytest.approx(6)
    assert proved(problem, 14.0) == pytest.approx(7 + 2, rel=1e-3)


def test_times_of_many_magnitudes_mislead_no_bound():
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
    assert best / 2 < proved(problem, 1.2 * best) <= best


def test_a_cut_inside_a_residual_block_moves_the_skipped_tensor_too():
    sketch, last = Sketch(), "x"
    for block in range(4):
        narrow = sketch.add(f"narrow{block}", last, size=MB, weight_bytes=MB)
        last = sketch.add(f"sum{block}", narrow, last, size=10 * MB * (block < 3), weight_bytes=MB)
    problem = sketch.problem([{**NPU, "count": 4, "max_weight_bytes": 4 * MB}, LAST_RESORT])
    assert first_bound(problem) < 13
    assert proved(problem, 40.0) == pytest.approx(8 + 2 * 10, rel=0.01)


def test_branches_on_one_instance_take_turns():
    sketch, last = Sketch(), "x"
    for block in range(3):
        fork = sketch.add(f"fork{block}", last, size=50 * MB)
        branches = [sketch.add(f"branch{block}{side}", fork, size=50 * MB) for side in "abc"]
        last = sketch.add(f"join{block}", *branches, size=50 * MB * (block < 2))
    problem = sketch.problem([{**NPU, "count": 8}, LAST_RESORT])
    assert first_bound(problem) == pytest.approx(9)
    assert proved(problem, 20.0) == pytest.approx(15, rel=1e-3)


def test_unsupported_nodes_force_moves():
    sketch, last = Sketch(), "x"
    for index in range(10):
        last = sketch.add(f"a{index}", last, op="conv", size=MB, ms={"npu": 1, "cpu": 1000})
        last = sketch.add(f"b{index}", last, op="nms", size=MB, ms=0.1)
    problem = sketch.problem([{**NPU, "ops": ["conv"]}, CPU], objective="throughput")
    assert work_bound(problem, 40.0, budget()) == pytest.approx(10 + 19, rel=0.03)


def test_only_whole_layers_fit():
    devices = [{**NPU, "count": 4, "max_weight_bytes": int(5.9 * MB)}, CPU]
    problem = chain(25, ms={"npu": 1, "cpu": 10}, weight_bytes=MB).problem(devices, objective="throughput")
    assert proved(problem, 70.0) == pytest.approx(5 * 10)


def test_a_deadline_that_has_passed_leaves_the_known_bound():
    problem = chain(25).problem([{**CPU, "count": 6}], objective="throughput")
    assert proved_bound(problem, 1.0, 8.0, Clock(0)) == 1.0
