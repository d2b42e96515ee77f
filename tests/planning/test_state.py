import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import partita
from partita.analysis.summary import summary
from tests.support.decoders import LAYERS, decoder, recurrent, stages
from tests.support.onnx_models import CPU, model_from, npu, saved

STRATEGIES = ["greedy-first-support", "branch-parallel", "cost-based"]
LINK = {"gb_per_s": 1, "latency_ms": 0.5}


def by_name(plan):
    return {instance.name: instance for instance in plan.instances}


def homes(plan):
    return {op: subgraph.device for subgraph in plan.subgraphs for op in subgraph.ops}


@pytest.mark.slow
@pytest.mark.parametrize("partitioner", STRATEGIES)
def test_a_decoders_cache_stays_on_its_stages_and_never_moves(tmp_path, partitioner):
    model = saved(decoder(), tmp_path)
    plan = partita.partition(model, stages(model, max_subgraphs=None), partitioner=partitioner, state="auto")
    assert len(plan.state) == 2 * LAYERS
    for state in plan.state:
        assert (state.output, state.growing_axes) == (state.input.replace("past_key_values", "present"), [2])
        users = [
            each for each in plan.subgraphs if state.input in each.input_names or state.output in each.output_names
        ]
        assert {each.device for each in users} == {state.device}


def test_state_costs_no_move_and_counts_twice_against_memory():
    devices = [{"name": "npu", "ops": "*", "link": LINK}, CPU]
    plain, kept = (
        partita.partition(recurrent(), devices, dim={"batch": 1000}, state=state) for state in ([], ["h_out=h", "bias"])
    )
    assert [(each.output, each.input, each.device) for each in kept.state] == [
        ("h_out", "h", "npu"),
        (None, "bias", "npu"),
    ]
    before, after = by_name(plain)["npu"], by_name(kept)["npu"]
    assert after.state_bytes == before.moved_bytes - after.moved_bytes == 2 * 16_000 + 16
    assert plain.predicted.latency_ms - kept.predicted.latency_ms == pytest.approx(3 * 0.5 + 0.032016)
    assert after.peak_bytes > before.peak_bytes
    assert [each.input_indexes for each in kept.subgraphs] == [each.input_indexes for each in plain.subgraphs]


@pytest.mark.parametrize("partitioner", STRATEGIES)
def test_a_reader_follows_a_writer_that_the_accelerator_lacks(tmp_path, partitioner):
    bundle = tmp_path / "bundle"
    plan = partita.partition(recurrent(), npu("MatMul", "Add"), partitioner=partitioner, state="auto", out=bundle)
    assert homes(plan)["MatMul"] == homes(plan)["Sub"] == plan.state[0].device == "cpu"
    assert "state" in [group.cause for group in partita.explain(bundle).groups]


@pytest.mark.parametrize("partitioner", STRATEGIES)
def test_state_crosses_at_each_step_to_a_provider_without_memory(tmp_path, partitioner):
    def plan_on(provider, **options):
        device = {"name": "npu", "ops": "*", "link": LINK, "runtime": {"provider": provider}}
        options |= {"dim": {"batch": 1000}, "pin": {"*": "npu"}, "partitioner": partitioner}
        return partita.partition(recurrent(), [device, CPU], **options)

    state = ["h_out=h", "bias"]
    plain, kept = plan_on("qnn"), plan_on("cuda", state=state)
    crossing = plan_on("qnn", state=state, out=tmp_path / "b")
    assert [each.device for each in (*crossing.state, *kept.state)] == [None, None, "npu", "npu"]
    assert crossing.predicted.latency_ms == plain.predicted.latency_ms > kept.predicted.latency_ms + 1.5
    assert by_name(crossing)["npu"] == by_name(plain)["npu"]
    assert by_name(crossing)["cpu"].peak_bytes == by_name(crossing)["cpu"].state_bytes == 2 * 16_000 + 16
    words = '15.6 KiB of state crosses to npu, and 15.6 KiB comes back, since the provider "qnn" has no memory'
    assert words in summary(crossing)
    assert words in partita.explain(tmp_path / "b", advice=False).text()
    assert "state crosses" not in summary(kept)
    assert not crossing.warnings


def test_state_of_a_type_that_io_binding_lacks_crosses_too():
    model = model_from("g (bfloat16[2] x, bfloat16[2] h) => (bfloat16[2] h_out) { h_out = Add(x, h) }")
    plan = partita.partition(model, [{"name": "gpu", "ops": "*", "runtime": {"provider": "cuda"}}, CPU], state="auto")
    assert (plan.state[0].device, plan.state[0].reason) == (None, "IO binding takes no bfloat16")


def test_crossing_state_without_a_link_is_not_silently_free():
    device = {"name": "npu", "ops": "*", "gflops": 9, "memory_gb_per_s": 9, "runtime": {"provider": "qnn"}}
    plan = partita.partition(recurrent(), [device, CPU], state="auto")
    assert any("priced as free. Give npu a link" in warning for warning in plan.warnings)


def test_state_that_pins_keep_apart_is_priced_and_explained():
    devices, pins = npu("MatMul", link=LINK), {"MatMul": "npu"}
    plan = partita.partition(recurrent(), devices, pin=pins, state={"h_out": "h"})
    assert plan.predicted == partita.partition(recurrent(), devices, pin=pins).predicted
    assert plan.state[0].device is None
    assert '(MatMul) may run only on "npu"' in plan.state[0].reason
    assert any("moves at every step" in warning for warning in plan.warnings)


@pytest.mark.slow
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.sets(st.sampled_from(["MatMul", "Add", "Tanh", "Sub", "Sin", "Gather"]), min_size=1),
    st.integers(200, 1500),
    st.sampled_from(["latency", "throughput"]),
)
def test_every_strategy_keeps_the_limit_with_state_and_the_search_is_best(ops, limit, objective):
    devices = npu(*sorted(ops), count=2, max_memory_bytes=limit, gflops=1, link={"gb_per_s": 1})
    devices[1] = {**CPU, "gflops": 0.001}
    options = {"dim": {"batch": 8}, "state": ["auto", "bias"], "objective": objective}
    plans = [partita.partition(recurrent(), devices, partitioner=name, **options) for name in STRATEGIES]
    times = [plan.predicted.latency_ms if objective == "latency" else plan.predicted.period_ms for plan in plans]
    assert max(plan.predicted.lower_bound_ms for plan in plans) <= times[-1] <= min(times) * (1 + 1e-6)
    for plan in plans:
        is_moved = plan is plans[-1] and plan.state[0].device is None
        assert is_moved or homes(plan)["MatMul"] == homes(plan)["Sub"] == plan.state[0].device
        assert all(each.state_bytes <= each.peak_bytes <= limit for each in plan.instances[:2])


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ("h=h_out", "wrong way round"),
        ("h_ou=h", 'no output "h_ou"'),
        ("h_out=hh", 'no input "hh"'),
        ("y=h", "rank 1"),
        ("y=pick", "float32"),
        ("h*=h", "Can't read"),
        ("=h", "Can't read"),
        ("q*=r*", "matches no input"),
        (["h_out=h", "h"], "Two different"),
        (["h_out=h", "h_out=x"], "renew only one"),
    ],
)
def test_bad_state_is_named(state, words):
    with pytest.raises(partita.PartitaError, match=words) as caught:
        partita.partition(recurrent(), [CPU], state=state)
    assert caught.value.field == "state"


def test_a_growing_cache_of_a_fixed_size_is_refused():
    with pytest.raises(partita.PartitaError, match="would not fit after one step"):
        partita.partition(decoder(), [CPU], state="auto", dim={"past_key_values": 4, "length": 1})


def test_auto_takes_no_image_for_state():
    model = model_from("g (float[2] image) => (float[2] image_out) { image_out = Sin(image) }")
    with pytest.raises(partita.PartitaError, match="found no output"):
        partita.partition(model, [CPU], state="auto")
