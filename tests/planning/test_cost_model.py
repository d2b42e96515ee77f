"""Holds everything that prices a plan to the simulator, on devices of which every field is drawn.

A new field fails here until `drawn_devices` draws it. It must then change some plan's price or validity, or be listed
as unpriced and change none.
"""

import math
import random
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pytest

from partita.analysis.advice import proposals
from partita.analysis.advice.support_gaps import changed_devices
from partita.analysis.reasons import what_if
from partita.analysis.relocation import Relocator
from partita.basics.errors import NoPlanError
from partita.bundles.problem_file import dump_problem, load_problem
from partita.devices.cost_tables import KindCosts
from partita.devices.spec import Device, DeviceList, Link
from partita.partitioners.branch_parallel import BranchParallel
from partita.partitioners.cost_based import CostBased
from partita.partitioners.greedy import GreedyFirstSupport
from partita.partitioners.search import exact
from partita.partitioners.search.annealer import pipelines
from partita.partitioners.search.annealer.candidate import usage_of
from partita.partitioners.search.annealer.cluster_graph import WEIGHTS, capacity_of
from partita.partitioners.search.annealer.levels import Level
from partita.partitioners.search.annealer.runs import Run
from partita.partitioners.search.annealer.settings import Settings
from partita.partitioners.search.list_scheduler import ListScheduler
from partita.partitioners.search.node_sets import NodeSets
from partita.partitioners.search.ranking import Ranking
from partita.partitioners.search.timetable import joined, reordered
from partita.partitioners.search.weight_packer import packed
from partita.planning.bounds.budget import Budget
from partita.planning.bounds.latency_bound import latency_bound
from partita.planning.bounds.period_bound import period_bound
from partita.planning.bounds.search_bounds import first_bound
from partita.planning.bounds.work_bound import work_bound
from partita.planning.clock import Clock
from partita.planning.layout import Subgraph, assignment_of
from partita.planning.limits.violations import LIMITS, Limit, peak_usage, violations
from partita.planning.limits.weight_ledger import WeightLedger
from partita.planning.objective import Objective
from partita.planning.planner import solve
from partita.planning.problem import Problem
from partita.planning.simulation.memory import plan_memory, weight_bytes
from partita.planning.simulation.overlap import core_work_ms
from partita.planning.simulation.simulator import simulate
from tests.support.brute_force import every_layout
from tests.support.drawn_devices import DRAWS, PRICED, SUPPORT, UNPRICED, Case, drawn_case, random_layout
from tests.support.search_problems import CPU, Sketch

# In the last, a plan is found only if schedules with equal times are told apart by their memory.
SEEDS = [*range(150), 411]


@cache
def case_of(seed):
    case = drawn_case(seed, list(Objective)[seed % 2])
    if seed % 5 < 2:
        # A drawn limit is seldom so tight that the grouping and the order decide what fits.
        problem = case.problem()
        for device in range(len(case.devices)):
            peaks = [peak_usage(problem, layout, device, "max_memory_bytes") for layout in layouts_of(problem)]
            case = case.with_field(device, "max_memory_bytes", min(filter(None, peaks), default=None))
    return case


@cache
def problem_of(seed):
    return case_of(seed).problem()


@cache
def best_ms(seed):
    """The simulator's time for the best valid layout, of all that there are."""
    problem = problem_of(seed)
    timed = [(simulate(problem, layout).of(problem.objective), layout) for layout in every_layout(problem)]
    timed.sort(key=lambda each: each[0])
    return next((ms for ms, layout in timed if not violations(problem, layout)), math.inf)


def layouts_of(problem, count=4):
    dice = random.Random(0)
    return [random_layout(problem, dice, problem.allowed) for _ in range(count)]


@cache
def drawn_layouts():
    return [(seed, problem_of(seed), layout) for seed in SEEDS for layout in layouts_of(problem_of(seed))]


def without(problem, *terms):
    costs = [replace(cost, **dict.fromkeys(terms, 0.0)) for cost in problem.costs]
    return Problem(problem.graph, problem.devices, costs, problem.options)


def without_overlap(problem):
    return without(problem, "core_share", "wake_ms")


def results(problem):
    """All that planning could see of the devices: where each node may run, and what some layouts would take."""
    dice = random.Random(0)
    layouts = [random_layout(problem, dice) for _ in range(6)]
    return problem.allowed, [(simulate(problem, layout), violations(problem, layout)) for layout in layouts]


def changes_a_result(case, name, seed):
    value = DRAWS[name](random.Random(seed), case.plain.nodes)
    return results(case.with_field(0, name, value).problem()) != results(case.with_field(0, name, None).problem())


def with_speeds(case):
    return case.with_field(0, "gflops", 70).with_field(0, "memory_gb_per_s", 7)


def test_every_field_is_drawn():
    owners = {"": Device, "link.": Link, "table.": KindCosts}
    assert {prefix + name for prefix, owner in owners.items() for name in owner.model_fields} == DRAWS.keys()


@pytest.mark.parametrize("name", [*SUPPORT, *PRICED])
def test_a_priced_field_changes_some_result(name):
    # Without speeds, a field could pass only by changing which ones are assumed.
    assert any(changes_a_result(with_speeds(case_of(seed)), name, seed) for seed in range(500))


def test_narrowing_changes_only_which_speeds_are_assumed():
    assert any(changes_a_result(case_of(seed), "computes_in", seed) for seed in SEEDS[:20])
    assert not any(changes_a_result(with_speeds(case_of(seed)), "computes_in", seed) for seed in SEEDS[:20])


@pytest.mark.parametrize("name", sorted(UNPRICED.keys() - {"computes_in"}))
def test_an_unpriced_field_changes_none(name):
    assert not any(changes_a_result(case_of(seed), name, seed) for seed in SEEDS[:20])


def test_a_stored_problem_is_priced_as_it_was():
    for seed in SEEDS:
        assert results(load_problem(dump_problem(problem_of(seed)))) == results(problem_of(seed)), seed


def test_the_figures_that_plug_ins_get_add_up_to_the_simulators():
    for seed, problem, layout in drawn_layouts():
        names = problem.topology.tensor_names
        for (at, nodes), step in zip(layout, simulate(problem, layout).steps, strict=True):
            name = problem.instance_names[at]
            nodes_ms = sum(problem.time_ms(problem.nodes[node], name) for node in nodes)
            moves_ms = sum(problem.move_ms(names[tensor], name) for tensor in step.moved_in + step.moved_out)
            assert problem.launch_ms(name) + nodes_ms + moves_ms == pytest.approx(step.duration_ms), seed


def test_overlapping_makes_no_plan_faster():
    for seed, problem, layout in drawn_layouts():
        shared, apart = simulate(problem, layout), simulate(without_overlap(problem), layout)
        assert min(shared.latency_ms - apart.latency_ms, shared.period_ms - apart.period_ms) > -1e-9, seed


def test_the_exact_search_finds_the_best_plan_and_proves_it():
    for seed in SEEDS:
        problem, best = problem_of(seed), best_ms(seed)
        if best == math.inf:
            with pytest.raises(NoPlanError, match="No plan exists"):
                solve(problem, CostBased())
        else:
            solution = solve(problem, CostBased())
            assert solution.timing.of(problem.objective) == pytest.approx(best, rel=1e-8), seed
            assert best * (1 - 1e-8) <= solution.proved_bound_ms <= best, seed


def test_no_bound_is_above_the_best_plan():
    for seed in SEEDS:
        problem, best = problem_of(seed), best_ms(seed)
        if 0 < best < math.inf:
            budgets = [Budget(2e4, Clock(None)) for _ in range(3)]
            bounds = [first_bound(problem), work_bound(problem, 1.2 * best, budgets[0])]
            bounds.append(period_bound(problem, 0.0, 1.2 * best, budgets[1]))
            if not problem.objective.is_streamed:
                bounds.append(latency_bound(problem, 1.2 * best, budgets[2]))
            assert max(bounds) <= best, seed


@pytest.mark.parametrize("strategy", [GreedyFirstSupport, BranchParallel])
def test_repair_keeps_every_limit_and_says_that_no_plan_exists_only_if_so(strategy):
    def outcome(problem):
        try:
            return violations(problem, solve(problem, strategy()).layout) or "valid"
        except NoPlanError as error:
            return error.code

    for seed in SEEDS:
        possible = "valid" if best_ms(seed) < math.inf else "no-plan-exists"
        assert outcome(problem_of(seed)) in (possible, "no-plan-found"), seed


def test_the_weight_packer_refuses_no_problem_that_has_a_plan():
    for seed in SEEDS:
        problem = problem_of(seed)
        if best_ms(seed) < math.inf:
            assignment = packed(problem, Clock(None))
            assert assignment, seed
            ledger = WeightLedger(problem, [Subgraph(at, [node]) for node, at in enumerate(assignment)])
            assert min(ledger.left) >= 0, seed


def test_the_list_scheduler_times_one_branch_on_one_instance_as_the_simulator_does():
    checked = 0
    for seed in SEEDS:
        problem, nodes = problem_of(seed), range(len(problem_of(seed).nodes))
        scheduler = ListScheduler(problem, [nodes])
        if scheduler.schedule() and len(set(scheduler.assignment)) == 1:
            (step,) = simulate(problem, [Subgraph(scheduler.assignment[0], nodes)]).steps
            # It counts a move out with the branch that reads the tensor, and the model's outputs have none.
            outputs_ms = sum(problem.instances[step.instance].move_ms[tensor] for tensor in step.moved_out)
            assert scheduler.latency_ms + outputs_ms == pytest.approx(step.end_ms), seed
            checked += 1
    assert checked >= len(SEEDS) / 4


def test_joining_subgraphs_adds_no_latency_where_overlap_is_free():
    for seed, problem, layout in drawn_layouts():
        apart = without_overlap(problem)
        ordered = reordered(apart, layout)
        assert simulate(apart, joined(apart, ordered)).latency_ms <= simulate(apart, ordered).latency_ms + 1e-9, seed


def test_the_times_that_a_move_changes_are_exact_but_for_launches():
    for seed, problem, layout in drawn_layouts():
        dice, free = random.Random(seed), without(problem, "launch_ms")
        nodes, target = dice.sample(range(len(free.nodes)), dice.randint(1, 3)), dice.randrange(len(free.instances))
        relocator = Relocator(free, layout)
        changes = relocator.time_changes(nodes, target)
        expected = [ms + changes.get(at, 0) for at, ms in enumerate(relocator.busy_ms)]
        for moved in relocator.layouts(dict.fromkeys(nodes, target)):
            assert simulate(free, moved).busy_ms == pytest.approx(expected), seed


def test_an_estimated_move_changes_the_period_as_a_simulated_one_does_but_for_launches(monkeypatch):
    checked = 0
    for seed, problem, layout in drawn_layouts():
        free, node = without(problem, "launch_ms"), seed % len(problem.nodes)
        simulating = what_if.WhatIf(free, layout)
        with monkeypatch.context() as patch:
            patch.setattr(what_if, "_SIMULATED_NODES", 0)
            patch.setattr(what_if, "_FEWEST_SIMULATED", 0)
            estimating = what_if.WhatIf(free, layout)
        others = set(problem.allowed[node]).difference(problem.twins[assignment_of(layout)[node]])
        for target in others if problem.objective.is_streamed else ():
            simulated, estimated = (each.moved(node, [target]) for each in (simulating, estimating))
            if estimated.estimated and not simulated.limit and simulated.nodes == estimated.nodes:
                assert estimated.cost_ms == pytest.approx(simulated.cost_ms, abs=1e-9), seed
                checked += 1
    assert checked >= len(SEEDS) / 4


def test_advice_prices_a_change_as_the_changed_devices_file_would():
    checked = 0
    for seed in SEEDS:
        problem = problem_of(seed)
        with suppress(NoPlanError):
            layout = solve(problem, GreedyFirstSupport(), with_remedies=False).layout
            for proposal in (*proposals.raised_limits(problem), *proposals.more_hardware(problem, layout)):
                written = changed_devices(problem.devices, proposal.change).model_dump(warnings=False)
                edited = case_of(seed).problem(DeviceList.model_validate(written))
                assert results(proposal.problem()) == results(edited), (seed, proposal.title)
                checked += 1
    assert checked >= len(SEEDS)


def test_the_ledger_counts_the_weights_that_the_limits_do():
    for seed, problem, layout in drawn_layouts():
        left = [room - held for room, held in zip(problem.weight_room, weight_bytes(problem, layout), strict=True)]
        assert WeightLedger(problem, layout).left == left, seed


def test_no_least_memory_is_above_the_simulators_peak():
    for seed, problem, layout in drawn_layouts():
        topology, sets = problem.topology, NodeSets(problem, lambda steps: None)
        memory = plan_memory(problem, layout, simulate(problem, layout), 1)
        for node, at in enumerate(assignment_of(layout)):
            assert topology.working_bytes(node) <= memory.live_at_node[node], seed
            assert topology.state_bytes([node]) <= memory.tensor_bytes[at], seed
        for at, nodes in layout:
            leanest = sets.of(sum(1 << node for node in nodes), at)
            assert leanest.peak_bytes <= memory.tensor_bytes[at], seed


def node_level(problem):
    return Level(Ranking(problem), [[node] for node in range(len(problem.nodes))])


def test_the_annealer_prices_as_the_simulator_does_and_never_above_it_under_overlap():
    checked = 0
    for seed, drawn, start in drawn_layouts():
        for problem in (drawn, without_overlap(drawn)):
            level = node_level(problem)
            settings = Settings(not problem.objective.is_streamed, True, 1.0, 0.0, 0.0, 1.0)
            run = Run(level, level.adopt(start), capacity_of(problem) + math.inf).priced(settings)
            layout = run.layout(settings)
            held = usage_of(level.graph, run.candidate).used_bytes[:, WEIGHTS]
            for room, own, expected in zip(problem.weight_room, held, weight_bytes(problem, layout), strict=True):
                assert room == math.inf or own == expected, seed
            if {each.limit for each in violations(problem, layout)}.isdisjoint(["min_subgraph_size", "max_subgraphs"]):
                apart = simulate(without_overlap(problem), layout)
                shares = [instance.core_share for instance in problem.instances]
                least = max(apart.of(problem.objective), core_work_ms(shares, apart.busy_ms))
                if problem.objective.is_streamed and len(set(shares) - {0}) <= 1:
                    least = simulate(problem, layout).period_ms
                assert least - 1e-9 <= run.cost <= simulate(problem, layout).of(problem.objective) + 1e-9, seed
                checked += 1
    assert checked >= len(SEEDS)


def test_a_pipelines_stage_takes_what_the_simulator_says():
    checked = 0
    for seed in SEEDS:
        problem = problem_of(seed)
        level, count = node_level(problem), len(problem.nodes)
        for at in np.flatnonzero(level.graph.allowed.all(axis=0) & (level.graph.max_subgraphs > 0)).tolist():
            times = pipelines._stage_costs(level, np.arange(count), at, np.full(2, math.inf), 0.0)
            other = (at + 1) % len(problem.instances)
            for start, end in combinations(range(count + 1), 2):
                stages = [(other, range(start)), (at, range(start, end)), (other, range(end, count))]
                busy_ms = simulate(problem, [Subgraph(*stage) for stage in stages]).busy_ms
                assert times[end, start] == pytest.approx(busy_ms[at], abs=1e-9), seed
                checked += 1
    assert checked >= len(SEEDS)


def test_a_new_cap_needs_only_an_entry_in_the_table_of_limits(monkeypatch):
    def largest_subgraphs(problem, layout):
        return {at: len(nodes) for at, nodes in sorted(layout, key=lambda subgraph: len(subgraph.nodes))}

    # The field stands in for a new one, which caps the nodes in a subgraph.
    monkeypatch.setitem(LIMITS, "opset", Limit("out-of-memory", usage=largest_subgraphs))
    sketch = Sketch()
    sketch.chain("n", "x", 5, ms={"npu": 1, "cpu": 10})
    problem = sketch.problem([{"name": "npu", "ops": "*", "opset": 2, "launch_ms": 0.5}, CPU])
    greedy, best = (solve(problem, strategy()) for strategy in (GreedyFirstSupport, CostBased))
    assert [(at, len(nodes)) for at, nodes in greedy.layout] == [(0, 2), (1, 3)]
    assert best.timing.latency_ms == pytest.approx(best.proved_bound_ms) == 5 + 3 * 0.5
    assert [each.title for each in proposals.raised_limits(problem)] == ["Raise opset to 5 on npu"]


def test_the_exact_search_claims_nothing_if_it_could_not_try_every_order(monkeypatch):
    sketch = Sketch()
    for index in range(4):
        sketch.add(f"n{index}", "x", ms=index + 1)
    plain = sketch.problem([{**CPU, "count": 2}])
    problem = Problem(plain.graph, plain.devices, [replace(plain.costs[0], wake_ms=0.5)], plain.options)
    assert solve(problem, CostBased()).proved_bound_ms == pytest.approx(5.5)
    monkeypatch.setattr(exact, "_STEPS_FOR_OVERLAP", 0)
    solution = solve(problem, CostBased())
    assert (solution.timing.latency_ms, solution.proved_bound_ms) == (5.5, pytest.approx(5))


def test_no_advice_would_change_the_assumed_speeds_of_another_device():
    case = Case(problem_of(0), [{}, {"table.link": {"gb_per_s": 1}}])
    assert not list(proposals.more_hardware(case.problem(), []))
    stated = case.with_field(0, "gflops", 50).with_field(0, "memory_gb_per_s", 10)
    assert len(list(proposals.more_hardware(stated.problem(), []))) == 1
