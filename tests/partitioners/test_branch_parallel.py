import subprocess
import sys

import pytest

from partita.basics.errors import NoPlanError
from partita.partitioners.branch_parallel import BranchParallel
from partita.partitioners.greedy import GreedyFirstSupport
from tests.support.search_problems import CPU, MB, Sketch, instances_by_node, make_plan, random_problem

NPUS = {"name": "npu", "count": 2, "ops": ["op"]}
LIMITS = ("group", "max_weight_bytes", "max_memory_bytes", "min_subgraph_size", "max_subgraphs")


def planned(sketch, *devices, **options):
    return make_plan(sketch.problem([*devices, CPU], **options), BranchParallel())


def homes(plan, prefix):
    return {instance for node, instance in instances_by_node(plan).items() if node.startswith(prefix)}


def two_branches():
    sketch = Sketch("x0", "x1")
    sketch.add("join", sketch.chain("a", "x0", 3), sketch.chain("b", "x1", 3), op="concat")
    return sketch


def test_each_branch_lands_whole_on_its_own_instance():
    plan = planned(two_branches(), NPUS)
    assert [(each.device, each.nodes) for each in plan.subgraphs] == [
        ("npu:0", ["a0", "a1", "a2"]),
        ("npu:1", ["b0", "b1", "b2"]),
        ("cpu", ["join"]),
    ]
    assert plan.predicted.latency_ms == 4


def test_devices_listed_apart_with_support_by_name():
    devices = [{"name": f"npu_{side}", "nodes": [f"{side}{index}" for index in range(3)]} for side in "ab"]
    plan = planned(two_branches(), *devices)
    assert (homes(plan, "a"), homes(plan, "b"), plan.predicted.latency_ms) == ({"npu_a"}, {"npu_b"}, 4)


def test_a_shared_stem_is_cut_at_the_fork_and_the_join():
    sketch = Sketch()
    stem = sketch.chain("stem", "x", 2)
    sketch.chain("head", sketch.add("join", sketch.chain("a", stem, 5), sketch.chain("b", stem, 5)), 2)
    plan = planned(sketch, NPUS)
    assert (plan.predicted.latency_ms, len(plan.subgraphs)) == (10, 4)


def test_more_branches_than_instances_are_balanced():
    sketch = Sketch()
    sketch.add("join", *[sketch.chain(f"t{tower}_", "x", length) for tower, length in enumerate((2, 3, 6, 1, 4))])
    plan = make_plan(sketch.problem([NPUS, {**CPU, "last_resort": True}]), BranchParallel())
    assert plan.predicted.latency_ms == 9
    assert all(len(homes(plan, f"t{tower}_")) == 1 for tower in range(5))


def test_nested_forks_use_every_instance():
    sketch = Sketch()
    inner = sketch.add("fork", "x")
    left = sketch.add("inner_join", sketch.chain("a", inner, 6), sketch.chain("b", inner, 6))
    sketch.add("join", left, sketch.chain("c", "x", 8))
    assert planned(sketch, {**NPUS, "count": 3}).predicted.latency_ms == 9


def test_an_unsupported_node_inside_a_branch_leaves_the_rest_of_it_in_place():
    sketch = Sketch()
    towers = [
        sketch.chain(f"{side}_", sketch.add(f"odd_{side}", sketch.chain(side, "x", 4), op="odd"), 4) for side in "ab"
    ]
    sketch.add("join", *towers)
    plan = planned(sketch, NPUS)
    assert (homes(plan, "a"), homes(plan, "b"), homes(plan, "odd")) == ({"npu:0"}, {"npu:1"}, {"cpu"})
    assert plan.predicted.latency_ms == 11


def test_towers_with_forks_of_their_own_stay_whole():
    sketch = Sketch()
    tops = []
    for side in "ab":
        top = "x"
        for block in range(10):
            wide, narrow = sketch.add(f"{side}{block}w", top, ms=2), sketch.add(f"{side}{block}n", top, ms=0.5)
            top = sketch.add(f"{side}{block}", wide, narrow, top, ms=0.1)
        tops.append(top)
    sketch.add("join", *tops)
    plan = make_plan(sketch.problem([{**CPU, "count": 2}], runnable=True), BranchParallel())
    assert (len(homes(plan, "a")), len(homes(plan, "b")), len(plan.subgraphs)) == (1, 1, 3)


def test_a_negligible_gain_is_not_worth_a_cut():
    sketch, top = Sketch(), "x"
    for block in range(20):
        top = sketch.add(f"sum{block}", sketch.add(f"big{block}", top, ms=5), sketch.add(f"shape{block}", top, ms=0.01))
    assert len(planned(sketch, NPUS, runnable=True).subgraphs) == 1


def test_a_slow_link_keeps_branches_together():
    sketch = Sketch()
    stem = sketch.add("stem", "x", size=50 * MB)
    sketch.add("join", sketch.chain("a", stem, 3, size=50 * MB), sketch.chain("b", stem, 3, size=50 * MB))
    assert len(planned(sketch, {**NPUS, "link": {"gb_per_s": 1}}).subgraphs) == 1


def test_a_chain_stays_on_the_first_device_even_if_another_is_faster():
    sketch = Sketch()
    sketch.chain("a", "x", 4, ms={"npu": 2, "cpu": 1})
    assert homes(planned(sketch, NPUS), "a") == {"npu:0"}


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["latency", "throughput"])
def test_never_worse_than_greedy(objective):
    key, gains = ("latency_ms" if objective == "latency" else "period_ms"), 0
    for seed in range(40):
        problem = random_problem(seed, 30, objective, LIMITS[seed % 5 :: 3], most_instances=5)
        try:
            greedy = getattr(make_plan(problem, GreedyFirstSupport()).predicted, key)
        except NoPlanError:
            continue
        spread = getattr(make_plan(problem, BranchParallel()).predicted, key)
        assert spread <= greedy * (1 + 1e-11), seed
        gains += spread < greedy
    assert gains >= 10


@pytest.mark.slow
def test_a_long_graph_needs_no_recursion():
    sketch = Sketch()
    sketch.add("join", sketch.chain("a", "x", 3000), sketch.chain("b", "x", 3000))
    assert planned(sketch, NPUS).predicted.latency_ms == 3001


@pytest.mark.slow
def test_importing_the_strategies_loads_no_compiler_or_solver():
    code = "import sys, partita.partitioners.cost_based; sys.exit('numpy' in sys.modules or 'highspy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
