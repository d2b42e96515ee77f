"""A plan says what its times rest on, and nothing states a time that rests on assumed speeds."""

import re

import pytest

import partita
from tests.support import command
from tests.support.json_graphs import chain
from tests.support.onnx_models import floats, model_from, npu
from tests.support.report_text import words_of

MODEL = model_from(
    "g (float[8, 64] x) => (float[8, 64] y) { a = MatMul(x, w)  b = Sin(a)  y = MatMul(b, w) }", w=floats(64, 64)
)
SPEEDS = {"gflops": 100, "memory_gb_per_s": 10}
A_TIME = re.compile(r"\d (ms|ns)\b|\u00d7|faster")


def devices(on_npu, on_cpu):
    return [{"name": "npu", "ops": ["MatMul"], **on_npu}, {"name": "cpu", "ops": "*", **on_cpu}]


def table(**ops_by_kind):
    square = {"inputs": ["float32[8x64]", "const float32[64x64]"], "outputs": ["float32[8x64]"]}
    nodes = {"MatMul": square, "Sin": {"inputs": ["float32[8x64]"], "outputs": ["float32[8x64]"]}}
    kinds = [
        {"kind": kind, "nodes": [{"op": op, "ms": 1, **nodes[op]} for op in ops.split()]}
        for kind, ops in ops_by_kind.items()
    ]
    return {"format_version": 1, "kinds": kinds}


@pytest.mark.parametrize(
    ("on_npu", "on_cpu", "costs", "basis"),
    [
        ({}, {}, [], "assumed"),
        (SPEEDS, {}, [], "assumed"),
        ({"gflops": 100}, SPEEDS, [], "assumed"),
        (SPEEDS, SPEEDS, [], "stated"),
        ({}, {}, table(npu="MatMul", cpu="MatMul Sin"), "measured"),
        ({"launch_ms": 1}, {}, table(npu="MatMul", cpu="MatMul Sin"), "stated"),
        (SPEEDS, {}, table(cpu="MatMul Sin"), "stated"),
        ({}, {}, table(cpu="MatMul Sin"), "assumed"),
        # The time of the fallback alone is one of the plan's times.
        ({}, {}, table(npu="MatMul", cpu="Sin"), "assumed"),
    ],
)
def test_the_basis_is_the_weakest_source(on_npu, on_cpu, costs, basis):
    plan = partita.partition(MODEL, devices(on_npu, on_cpu), costs=costs)
    assert plan.predicted.basis == basis
    assert bool(A_TIME.search(str(plan))) == (basis != "assumed")


@pytest.mark.parametrize(("stand_in", "basis"), [("cpu", "measured"), ("simulator", "assumed")])
def test_a_table_from_a_stand_in_warns(stand_in, basis):
    costs = table(npu="MatMul", cpu="MatMul Sin")
    costs["kinds"][0]["stand_in"] = stand_in
    plan = partita.partition(MODEL, devices({}, {}), costs=costs)
    assert plan.predicted.basis == basis
    assert sum("in its place" in warning for warning in plan.warnings) == 1


@pytest.mark.parametrize(("cost_ms", "basis"), [({"npu": 1, "cpu": 2}, "stated"), ({"npu": 1}, "assumed")])
def test_a_json_graphs_basis_is_its_cost_ms(cost_ms, basis):
    assert partita.partition(chain("a", "b", cost_ms=cost_ms), npu("a")).predicted.basis == basis


def test_assumed_speeds_give_counts_and_no_times(tmp_path):
    plan = partita.partition(MODEL, npu("MatMul"), out=tmp_path / "bundle", markdown=tmp_path / "summary.md")
    advice = str(partita.explain(tmp_path / "bundle")).partition("Advice")[2]
    report = words_of(partita.report(tmp_path / "bundle").content.decode()).partition("Timeline One request")[0]
    assert "Offloaded: >99% of the arithmetic, in 2 subgraphs. 4.0 KiB crosses the cuts." in str(plan)
    assert "Leaves 1 subgraph and 0 nodes on the fallback" in advice
    assert "Offloads >99% of the arithmetic, in 3 subgraphs" in report
    for text in (str(plan), advice, report, (tmp_path / "summary.md").read_text()):
        assert "partita profile" in text
        assert not A_TIME.search(text), text


@pytest.mark.parametrize(("speeds", "is_assumed"), [({}, True), (SPEEDS, False)])
def test_a_limit_on_time_fails_on_assumed_speeds(speeds, is_assumed):
    baseline = partita.partition(MODEL, devices(speeds, speeds))
    plan = partita.partition(MODEL, devices(speeds, speeds), max_latency_ms=9, max_subgraphs=9, baseline=baseline)
    warned = [gate.gate for gate in plan.gates if "assumed speeds" in gate.message]
    assert [gate.gate for gate in plan.gates if not gate.passed] == ["max-latency-ms"] * is_assumed
    assert warned == ["max-latency-ms", "baseline-time"] * is_assumed


@pytest.mark.parametrize(("before", "after"), [({}, SPEEDS), (SPEEDS, {})])
def test_an_assumed_time_is_not_compared_with_a_stated_one(before, after):
    baseline = partita.partition(MODEL, devices(before, before))
    plan = partita.partition(MODEL, devices(after, after), baseline=baseline, baseline_tolerance=1000)
    (failed,) = [gate for gate in plan.gates if not gate.passed]
    assert failed.gate == "baseline-time"
    assert "times rest on assumed speeds" in failed.message


def test_a_baseline_for_larger_inputs_hides_no_slower_plan():
    model = model_from("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    baseline = partita.partition(model, devices(SPEEDS, SPEEDS), dim={"N": 512})
    plan = partita.partition(model, devices(SPEEDS | {"gflops": 1}, SPEEDS), dim={"N": 1}, baseline=baseline)
    assert plan.predicted.latency_ms < baseline.predicted.latency_ms
    assert [gate.gate for gate in plan.gates if not gate.passed] == ["baseline-time"]


@pytest.mark.parametrize(
    ("pieces", "fields", "warns"),
    [(5, {}, True), (4, {}, False), (5, {"launch_ms": 0}, False), (5, {"link": {"gb_per_s": 8}}, False)],
)
def test_many_cuts_that_cost_nothing_get_a_warning(tmp_path, pieces, fields, warns):
    plan = command.partition(chain(*"ab" * pieces), npu("a", **fields), tmp_path / "bundle")
    assert any("priced as free" in warning for warning in plan["warnings"]) == warns
