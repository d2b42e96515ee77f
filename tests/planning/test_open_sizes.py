"""`--assume` and `--up-to`."""

import numpy as np
import pytest

import partita
from tests.support.command import partition
from tests.support.onnx_models import CPU, floats, model_from, refusal, saved

MODEL = model_from(
    "g (float[batch, length, 8] x) => (float[batch, length, 8] y) { h = MatMul(x, w) y = Relu(h) }", w=floats(8, 8)
)
MASKED = model_from(
    """g (float[1, sequence_length] x, float[1, past_length] past, float[1, total_length] mask) => (float[1, ?] y)
    { both = Concat<axis=1>(past, x) y = Mul(both, mask) }"""
)


def devices(**limits):
    return [{"name": "npu", "ops": "*", "gflops": 1e6, "memory_gb_per_s": 1e6, **limits}, CPU]


def plan_for(model=MODEL, on=None, **options):
    return partita.partition(model, on or devices(), **options)


def test_time_is_that_of_the_assumed_size_and_memory_that_of_the_largest():
    plan = plan_for(dim={"batch": 1}, assume={"length": 4}, up_to={"length": 512})
    small, large = (plan_for(dim={"batch": 1, "length": length}) for length in (4, 512))
    assert plan.predicted.latency_ms == small.predicted.latency_ms != large.predicted.latency_ms
    assert plan.instances[0].peak_bytes == large.instances[0].peak_bytes != small.instances[0].peak_bytes
    assert plan.tensors[0].shape == [1, "length", 8]
    assert plan_for(dim={"batch": 1}, up_to={"length": 512}).predicted == large.predicted


@pytest.mark.parametrize("partitioner", ["greedy-first-support", "branch-parallel", "cost-based"])
def test_every_strategy_keeps_the_limit_at_the_largest_size(partitioner):
    options = {"on": devices(max_memory_bytes=8192), "assume": {"length": 4}, "partitioner": partitioner}
    assert plan_for(up_to={"batch": 1, "length": 16}, **options).instances[0].nodes == 2
    assert plan_for(up_to={"batch": 1, "length": 512}, **options).instances[0].nodes == 0


def test_a_larger_input_is_refused_and_made_up_ones_fit(tmp_path):
    model, bundle = saved(MODEL, tmp_path), tmp_path / "bundle"
    plan = partition(model, devices(), bundle, "--up-to", "length=5", "--assume", "length=3", "--assume", "batch=2")
    assert plan["up_to"] == {"length": 5}
    with partita.Executor.open(bundle) as executor:
        assert executor.run({"x": floats(7, 5, 8)})["y"].shape == (7, 5, 8)
        with pytest.raises(partita.PartitaError, match='"length" up to 5'):
            executor.run({"x": floats(1, 6, 8)})
    verified = partita.verify(bundle, model)
    assert verified.ok
    assert "[2, 3, 8]" in verified.text()
    assert b"Largest sizes" in partita.report(bundle).content


def test_a_sum_follows_its_terms():
    plan = plan_for(MASKED, assume={"sequence_length": 1}, up_to={"sequence_length": 4, "past_length": 10})
    assert plan.up_to == {"sequence_length": 4, "past_length": 10, "total_length": 14}
    assert plan.assumptions.dimensions["total_length"] == 11
    assert plan_for(MASKED, up_to={"past_length": 10}).up_to == {"past_length": 10}
    assert plan_for(MASKED, assume={"past_length": 0, "sequence_length": 3}).tensors[2].bytes == 12


def test_memory_is_counted_at_the_limit_of_a_sum_that_is_assumed_smaller():
    up_to = {"sequence_length": 1, "past_length": 1000}
    plain, assumed = (plan_for(MASKED, up_to=up_to, assume=sizes) for sizes in ({}, {"total_length": 1}))
    assert assumed.up_to == plain.up_to
    assert assumed.instances[0].peak_bytes == plain.instances[0].peak_bytes


def test_a_dimension_without_a_name_goes_by_its_axis(tmp_path):
    plan_for(model_from("g (float[2, ?] x) => (float[2, ?] y) { y = Relu(x) }"), up_to={"x[1]": 3}, out=tmp_path / "b")
    with pytest.raises(partita.PartitaError, match="up to 3"):
        partita.run(tmp_path / "b", {"x": np.zeros((2, 4), np.float32)})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--assume lenght=4", 'mean "length"'),
        ("--up-to length=4 --dim length=4", "is fixed"),
        ("--up-to length=4 --assume length=5", "over its limit"),
        ("--up-to length=many", "Can't read"),
    ],
)
def test_bad_sizes_are_named(tmp_path, flags, cause):
    assert cause in refusal(tmp_path, MODEL, *flags.split())
