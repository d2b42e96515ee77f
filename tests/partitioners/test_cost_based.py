import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from partita.basics.errors import NoPlanError
from partita.partitioners import cost_based
from partita.partitioners.branch_parallel import BranchParallel
from partita.partitioners.cost_based import CostBased
from partita.partitioners.greedy import GreedyFirstSupport
from partita.planning.limits.violations import violations
from partita.planning.planner import solve
from partita.planning.warnings import fallback_alone
from tests.support.command import partita_process, partition, write_json
from tests.support.search_problems import CPU, MB, Sketch, instances_by_node, make_plan, random_problem
from tests.support.tight_memory import tight_problem

OBJECTIVES = pytest.mark.parametrize("objective", ["latency", "throughput"])
LIMITS = ("group", "max_weight_bytes", "max_memory_bytes", "min_subgraph_size", "max_subgraphs")
LINKED = {"name": "npu", "ops": "*", "link": {"gb_per_s": 1}}
LAST_RESORT = {**CPU, "last_resort": True}
FAST = {"npu": 1, "cpu": 10}


def planned(sketch, devices, **options):
    return make_plan(sketch.problem(devices, **{"effort": 0.1, **options}), CostBased())


def decoder(layers):
    """Attention with past and present tensors, then a gated feed-forward block, and a tied embedding."""
    pasts = [f"past{layer}.{kind}" for layer in range(layers) for kind in "kv"]
    sketch = Sketch("ids", *pasts, input_bytes=50_000)
    narrow = {"size": 2000, "ms": 0.002}
    top, mask = sketch.add("embed", "ids", weights={"table": 20 * MB}, **narrow), sketch.add("mask", "ids", **narrow)

    def product(name, source, megabytes):
        return sketch.add(name, source, size=3000, ms=megabytes / 10, weight_bytes=megabytes * MB)

    for layer in range(layers):
        norm = sketch.add(f"norm{layer}", top, **narrow)
        cached = [
            sketch.add(
                f"present{layer}.{kind}",
                f"past{layer}.{kind}",
                product(f"{kind}{layer}", norm, 1),
                size=51_000,
                ms=0.01,
            )
            for kind in "kv"
        ]
        mixed = sketch.add(f"attend{layer}", product(f"q{layer}", norm, 1), mask, *cached, **narrow)
        top = sketch.add(f"middle{layer}", top, product(f"o{layer}", mixed, 1), **narrow)
        gated = sketch.add(f"gated{layer}", product(f"gate{layer}", top, 2), product(f"up{layer}", top, 2), **narrow)
        top = sketch.add(f"out{layer}", top, product(f"down{layer}", gated, 2), **narrow)
    sketch.add("logits", top, weights={"table": 20 * MB}, size=100_000, ms=2)
    return sketch, ["logits", *[name.replace("past", "present") for name in pasts]]


@pytest.mark.slow
def test_a_lone_relu_is_not_sent_across_a_slow_link():
    sketch, top = Sketch(), "x"
    for block in range(8):
        top = sketch.add(
            f"relu{block}", sketch.add(f"odd{block}", top, op="odd", size=5 * MB), ms=FAST | {"cpu": 2}, size=5 * MB
        )
    sketch.chain("conv", top, 4, ms=FAST)
    plan = planned(sketch, [{**LINKED, "ops": ["op"]}, CPU])
    assert [each.nodes for each in plan.subgraphs if each.device == "npu"] == [
        ["relu7", "conv0", "conv1", "conv2", "conv3"]
    ]


@pytest.mark.slow
def test_an_instance_takes_several_stages_where_one_each_is_uneven():
    sketch, top = Sketch(), "x"
    for stage, ms in enumerate((1, 2, 1)):
        top = sketch.chain(f"stage{stage}_", top, 6, ms=ms, group=str(stage))
    plan = planned(sketch, [{**CPU, "count": 2}], objective="throughput")
    assert (plan.predicted.period_ms, len(plan.subgraphs)) == (12, 3)


@pytest.mark.slow
def test_a_decoder_under_memory_limits_becomes_balanced_stages_with_narrow_cuts():
    sketch, outputs = decoder(13)
    devices = [{"name": "npu", "ops": "*", "count": 3, "max_memory_bytes": 80 * MB}, LAST_RESORT]
    plan = planned(sketch, devices, outputs=outputs, runnable=True, objective="throughput")
    where = instances_by_node(plan)
    assert (len(plan.subgraphs), plan.in_flight) == (3, 4)
    assert all(
        where[f"present{layer}.k"] == where[f"present{layer}.v"] == where[f"attend{layer}"] for layer in range(13)
    )
    assert all(sum(index >= 0 for index in each.input_indexes) == 2 for each in plan.subgraphs[1:])
    assert plan.predicted.period_ms < 1.06 * plan.predicted.latency_ms / 3


def test_free_launches_and_links_still_give_a_clean_pipeline():
    sketch, outputs = decoder(6)
    plan = planned(sketch, [{**CPU, "count": 2}], outputs=outputs, runnable=True, objective="throughput")
    assert (len(plan.subgraphs), plan.in_flight) == (2, 3)


@pytest.mark.slow
def test_many_small_offloads_that_add_up_are_taken():
    sketch, top = Sketch(), "x"
    for block in range(60):
        top = sketch.add(f"odd{block}", sketch.add(f"a{block}", top, ms={"npu": 0.1, "cpu": 0.3}), op="odd", ms=2)
    sketch.add("slow", top, ms={"npu": 20, "cpu": 1})
    plan = planned(sketch, [{"name": "npu", "ops": ["op"]}, CPU], runnable=True)
    assert plan.predicted.latency_ms == pytest.approx(60 * 2.1 + 1)


def weights_in_a_row(sizes):
    sketch, top = Sketch(), "x"
    for index, size in enumerate(sizes):
        top = sketch.chain(f"light{index}_", sketch.add(f"heavy{index}", top, weight_bytes=size * MB), 3)
    return sketch


def test_weights_are_packed_where_first_fit_fails():
    sketch = weights_in_a_row([3, 3, 3, 3, 7, 7, 7, 7])
    devices = [{"name": "npu", "ops": "*", "count": 4, "max_weight_bytes": 10 * MB}, LAST_RESORT]
    with pytest.raises(NoPlanError, match="found no plan"):
        make_plan(sketch.problem(devices), GreedyFirstSupport())
    assert [each.weight_bytes for each in planned(sketch, devices).instances[:4]] == [10 * MB] * 4


def test_the_solver_proves_that_weights_cannot_be_packed():
    devices = [{"name": "npu", "ops": "*", "count": 4, "max_weight_bytes": 10 * MB}, LAST_RESORT]
    with pytest.raises(NoPlanError, match=r"No plan exists\. The solver proved") as caught:
        planned(weights_in_a_row([6] * 5), devices)
    assert caught.value.code == "no-plan-exists"


@pytest.mark.slow
def test_a_shared_weight_counts_once_an_instance():
    sketch = Sketch()
    sketch.chain("a", "x", 20, ms=FAST, weights={"tied": 8 * MB}, weight_bytes=MB // 5)
    plan = planned(sketch, [{**LINKED, "max_weight_bytes": 10 * MB}, CPU])
    assert plan.predicted.latency_ms == 10 * 1 + 10 * 10


@pytest.mark.slow
def test_live_tensors_that_pile_up_are_kept_within_memory():
    sketch, top = Sketch(), "x"
    for index in range(24):
        top = sketch.add(f"n{index}", top, ms={"npu": 1, "gpu": 2, "cpu": 50}, size=MB, weight_bytes=MB // 10)
    devices = [{"name": name, "ops": "*", "max_memory_bytes": 18 * MB} for name in ("npu", "gpu")]
    plan = planned(sketch, [*devices, LAST_RESORT], outputs=[f"n{index}" for index in range(24)])
    assert [each.nodes for each in plan.instances] == [16, 8, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "objective"), [(0, "latency"), (1, "throughput")])
def test_a_plan_is_found_where_memory_has_no_byte_to_spare(seed, objective):
    problem = tight_problem(seed, 20, objective, effort=0.2)
    assert not violations(problem, solve(problem, CostBased()).layout)


@pytest.mark.slow
def test_the_subgraphs_that_are_allowed_go_to_the_most_work():
    sketch, top = Sketch(), "x"
    for block, length in enumerate((2, 6, 3, 5, 1)):
        top = sketch.add(f"odd{block}", sketch.chain(f"b{block}_", top, length, ms=FAST), op="odd")
    plan = planned(sketch, [{"name": "npu", "ops": ["op"], "max_subgraphs": 2}, CPU])
    assert [len(each.nodes) for each in plan.subgraphs if each.device == "npu"] == [6, 5]


@pytest.mark.slow
@OBJECTIVES
@pytest.mark.parametrize("seed", range(8))
def test_never_worse_than_the_other_strategies_or_the_fallback(objective, seed):
    problem = random_problem(seed, 40, objective, LIMITS[seed % 5 :: 2], most_instances=5, effort=0.01)
    rivals = [alone.of(problem.objective)] if (alone := fallback_alone(problem)) else []
    for strategy in (GreedyFirstSupport(), BranchParallel()):
        try:
            rivals.append(solve(problem, strategy).timing.of(problem.objective))
        except NoPlanError:
            continue
    if rivals:
        solution = solve(problem, CostBased())
        assert solution.proved_bound_ms <= solution.timing.of(problem.objective) <= min(rivals) * (1 + 1e-11)


@pytest.mark.slow
@OBJECTIVES
def test_the_heuristic_comes_close_to_the_exact_search(objective, monkeypatch):
    problems = [random_problem(seed, 8, objective, ("group", "max_subgraphs"), effort=0.05) for seed in range(40, 46)]
    exact = [solve(problem, CostBased()).timing.of(problem.objective) for problem in problems]
    monkeypatch.setattr(cost_based, "MOST_NODES", 0)
    found = [solve(problem, CostBased()).timing.of(problem.objective) for problem in problems]
    assert 1 - 1e-9 <= np.mean(np.divide(found, exact)) <= 1.02


@pytest.mark.slow
@OBJECTIVES
def test_the_plan_does_not_depend_on_the_threads(objective, monkeypatch):
    problem = random_problem(3, 70, objective, ("max_memory_bytes",), most_instances=5, effort=0.02)
    plans = set()
    for count in (1, 5):
        monkeypatch.setattr(cost_based, "ThreadPoolExecutor", lambda *_, count=count: ThreadPoolExecutor(count))
        plans.add(make_plan(problem, CostBased()).to_json())
    assert len(plans) == 1


@pytest.mark.slow
def test_another_process_gives_the_same_bytes(tmp_path):
    nodes = [
        {
            "name": f"n{n}",
            "op": "op",
            "inputs": [f"t{n}", f"t{n // 2}"],
            "outputs": [f"t{n + 1}"],
            "cost_ms": {"npu": 1 + n % 7 / 9},
        }
        for n in range(30)
    ]
    model = write_json(tmp_path / "graph.json", {"inputs": ["t0"], "outputs": ["t30"], "nodes": nodes})
    devices = write_json(tmp_path / "devices.json", {"devices": [{**LINKED, "count": 3, "launch_ms": 0.1}, CPU]})
    flags = ["--partitioner", "cost-based", "--objective", "throughput", "--effort", "0.03"]
    here = partition(model, devices, tmp_path / "here", *flags)
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    partita_process("partition", model, "--devices", devices, "--out", tmp_path / "there", *flags, env=environment)
    assert json.loads((tmp_path / "there/plan.json").read_text()) == here
    assert (tmp_path / "there/plan.json").read_bytes() == (tmp_path / "here/plan.json").read_bytes()


@pytest.mark.slow
def test_a_deadline_ends_a_long_search_with_a_valid_plan():
    problem = random_problem(1, 200, "latency", most_instances=5, effort=1000, deadline_s=0.3)
    assert solve(problem, CostBased()).timing.latency_ms <= solve(problem, BranchParallel()).timing.latency_ms


@pytest.mark.slow
def test_an_interrupt_ends_a_long_search_and_its_threads():
    problem = random_problem(1, 200, "latency", most_instances=5, effort=1000)
    alarm = threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
    problem.progress = lambda stage, done: done or alarm.start()
    # A shell starts a background job with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            solve(problem, CostBased())
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("search")]


@OBJECTIVES
def test_graphs_with_nothing_to_do(objective):
    free = Sketch()
    free.chain("a", "x", 20, ms=0)
    assert len(planned(free, [LINKED, CPU], objective=objective).subgraphs) == 1
    assert planned(Sketch(), [LINKED, CPU], outputs=["x"], objective=objective).predicted.latency_ms == 0
