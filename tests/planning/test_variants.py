"""`--variant`: planning, storing and explaining."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import partita
from tests.support.asked_devices import asking, use_mock
from tests.support.command import partition
from tests.support.decoders import decoder, recurrent
from tests.support.onnx_models import CPU, floats, model_from, refusal, saved
from tests.support.onnx_oracle import assert_same, run_bundle, run_whole
from tests.support.variants import LAYER_BYTES, LENGTHS, VARIANTS, encoder, static_npu

STRATEGIES = ["greedy-first-support", "branch-parallel", "cost-based"]


class Alternating(partita.ModelPartitioner):
    name = "alternating"

    def place(self, problem):
        choices = {node.name: problem.candidates(node) for node in problem.nodes}
        return partita.Placement({name: each[at % len(each)] for at, (name, each) in enumerate(choices.items())})


def homes(variant):
    return {node: subgraph.device for subgraph in variant.subgraphs for node in subgraph.nodes}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    model = saved(encoder(), folder)
    flags = [word for length in LENGTHS for word in ("--variant", f"t{length}:length={length}")]
    partition(model, static_npu(except_ops=["Tanh"]), folder / "bundle", *flags)
    return model, folder / "bundle"


def test_each_variant_has_static_pieces_over_one_copy_of_the_weights(made):
    model, bundle = made
    plan = partita.load_plan(bundle)
    assert [(each.name, each.dims) for each in plan.variants] == list(VARIANTS.items())
    assert plan.subgraphs == plan.variants[0].subgraphs
    assert [each.tensors[0].shape for each in plan.variants] == [[length, 128] for length in LENGTHS]
    assert all(each.instances[0].nodes for each in plan.variants)
    weights = sum(path.stat().st_size for path in bundle.iterdir() if path.suffix != ".json")
    assert weights < 1.1 * model.stat().st_size
    feed = {"x": floats(LENGTHS[0], 128)}
    assert_same(run_bundle(bundle, feed), run_whole(model, feed))
    assert plan == partita.partition(model, static_npu(except_ops=["Tanh"]), variant=VARIANTS, out=bundle.parent / "b")


@pytest.mark.parametrize("partitioner", [*STRATEGIES, Alternating])
def test_weights_count_once_and_are_on_one_instance_in_all_variants(partitioner):
    devices = static_npu(count=2, max_weight_bytes=2 * LAYER_BYTES + 1000, gflops=1000, memory_gb_per_s=1000)
    plan = partita.partition(encoder(), devices, variant=VARIANTS, partitioner=partitioner)
    assert all(homes(each) == homes(plan) for each in plan.variants)
    assert all(each.weight_bytes <= 2 * LAYER_BYTES + 1000 for each in plan.instances[:2])
    if partitioner is not Alternating:
        assert plan.instances[-1].weight_bytes < LAYER_BYTES


def test_the_objective_is_the_sum():
    speeds = {"memory_gb_per_s": 1e6}
    devices = [{"name": "npu", "ops": "*", "gflops": 1e4, "launch_ms": 1, **speeds}, {**CPU, "gflops": 1, **speeds}]

    def device(*lengths):
        variant = {f"t{length}": {"length": length} for length in lengths}
        plan = partita.partition(encoder(), devices, variant=variant, partitioner="cost-based")
        return {subgraph.device for subgraph in plan.all_subgraphs}

    # A token takes 0.13 ms on the CPU, and each variant pays the NPU's launch.
    assert [device(1), device(12), device(1, 12), device(1, 16)] == [{"cpu"}, {"npu"}, {"cpu"}, {"npu"}]


@pytest.mark.slow
@settings(max_examples=10, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 200), min_size=2, max_size=3, unique=True),
    st.integers(60_000, 600_000),
    st.sampled_from(["latency", "throughput"]),
    st.sampled_from(STRATEGIES),
)
def test_memory_limits_hold_in_every_variant(lengths, limit, objective, partitioner):
    variant = {f"t{length}": {"length": length} for length in lengths}
    options = {"variant": variant, "objective": objective, "partitioner": partitioner, "effort": 0.05}
    plan = partita.partition(encoder(), static_npu(count=2, max_memory_bytes=limit), **options)
    assert all(instance.peak_bytes <= limit for each in plan.variants for instance in each.instances[:2])


def test_a_node_that_a_device_refuses_in_one_variant_is_off_it_in_all(tmp_path):
    devices = static_npu(require=[{"op": "Tanh", "max_dim": 128}])
    variant = {"short": "length=4", "long": "length=200"}
    plan = partita.partition(encoder(), devices, variant=variant, out=tmp_path / "b")
    assert [each.instances[1].nodes for each in plan.variants] == [4, 4]
    explained = partita.explain(tmp_path / "b", "Tanh").variants
    assert [each.nodes[0].reasons[0].rule for each in explained.values()] == ["variant", "size"]
    assert "in the variant long" in explained["short"].text()
    assert partita.explain(tmp_path / "b", variant="short").advice


@pytest.mark.parametrize("partitioner", [*STRATEGIES, Alternating])
def test_variants_that_take_different_branches_keep_their_weight_together(tmp_path, partitioner):
    text = """g (float[length, 64] x) => (float[length, 64] y) {
        n = Size(x)
        is_one = Equal(n, width)
        h = If(is_one) <
            then_branch = token () => (float[?, 64] a) { a = MatMul(x, w) },
            else_branch = prompt () => (float[?, 64] b) { s = Sin(x) t = Gemm(s, w) b = Neg(t) }>
        y = Relu(h)
    }"""
    model = saved(model_from(text, w=floats(64, 64), width=np.array(64)), tmp_path)
    variant = {"token": {"length": 1}, "prompt": {"length": 5}}
    plan = partita.partition(model, static_npu(count=2), variant=variant, partitioner=partitioner, out=tmp_path / "b")
    assert len({each.device for each in plan.all_subgraphs if {"MatMul", "Gemm"} & set(each.ops)}) == 1
    assert partita.verify(tmp_path / "b", model).ok
    assert list(partita.explain(tmp_path / "b", "Gemm").variants) == ["prompt"]


@pytest.mark.parametrize("partitioner", [*STRATEGIES, Alternating])
def test_branches_may_have_the_same_node_names_in_another_order(tmp_path, partitioner):
    text = """g (float[length, 64] x) => (float[length, 64] y) {
        n = Size(x)
        is_one = Equal(n, width)
        h = If(is_one) <
            then_branch = token () => (float[?, 64] b) { [dense] a = MatMul(x, w) [wave] b = Sin(a) },
            else_branch = prompt () => (float[?, 64] d) { [wave] c = Sin(x) [dense] d = MatMul(c, w) }>
        y = Relu(h)
    }"""
    model = saved(model_from(text, w=floats(64, 64), width=np.array(64)), tmp_path)
    options = {"variant": ["token:length=1", "prompt:length=5"], "partitioner": partitioner, "pin": {"wave": "cpu"}}
    plan = partita.partition(model, static_npu(count=2), out=tmp_path / "b", **options)
    assert homes(plan.variants[0]) == homes(plan.variants[1])
    assert homes(plan)["wave"] == "cpu"
    with partita.Executor.open(tmp_path / "b") as executor:
        for length in (1, 5):
            feed = {"x": floats(length, 64)}
            assert_same(executor.run(feed), run_whole(model, feed))


@pytest.mark.slow
def test_a_provider_is_asked_about_every_variant_and_its_answers_are_saved(tmp_path, monkeypatch):
    use_mock(monkeypatch, lacks=["Erf"], lacks_at_a_cut=["Neg"])
    model = model_from("g (float[length] x) => (float[length] y) { a = Relu(x) b = Erf(a) c = Neg(b) y = Abs(c) }")
    plan = partita.partition(model, asking(), variant=VARIANTS, out=tmp_path / "b")
    assert [[each.ops for each in v.subgraphs] for v in plan.variants] == [[["Relu"], ["Erf", "Neg"], ["Abs"]]] * 3
    assert len(partita.explain(tmp_path / "b", advice=False).variants) == 3
    probed = partita.probe(model, asking(), variant=VARIANTS)
    again = partita.partition(model, probed.devices, variant=VARIANTS)
    assert (homes(again), probed.answers["npu"].pieces) == (homes(plan), 6)
    assert not [warning for warning in again.warnings if "probe" in warning]


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        (["prompt:length=4,past_key_values=0", "token:length=1,past_key_values=4"], "no variant after one step"),
        (["prompt:length=4", "token:length=1"], "A cache that grows would fit no variant"),
    ],
)
def test_a_growing_cache_is_refused(variant, cause):
    with pytest.raises(partita.PartitaError, match=cause):
        partita.partition(decoder(), static_npu(), variant=variant, state="auto")


def test_state_of_two_sizes_is_refused():
    with pytest.raises(partita.PartitaError, match=r"\[1, 4\] in one, but \[2, 4\] in two"):
        partita.partition(recurrent(), static_npu(), variant=["one:batch=1", "two:batch=2"], state="auto")


def test_image_sizes_without_names(tmp_path):
    model = model_from("g (float[1, 1, ?, ?] x) => (float[1, 1, ?, ?] y) { y = Conv(x, w) }", w=floats(1, 1, 3, 3))
    variant = ["small:x[2]=8,x[3]=8", "wide: x[2]=8, x[3]=16"]
    plan = partita.partition(model, static_npu(), variant=variant)
    assert [each.tensors[-1].shape for each in plan.variants] == [[1, 1, 6, 6], [1, 1, 6, 14]]
    assert {each.device for each in plan.all_subgraphs} == {"npu"}


def test_verify_finds_a_wrong_piece_in_any_variant(made, tmp_path):
    model = made[0]
    plan = partita.partition(model, static_npu(), variant=VARIANTS, out=tmp_path / "b")
    given = partita.verify(tmp_path / "b", model, {"x": floats(LENGTHS[1], 128)})
    assert [(each.ok, each.made_up_inputs) for each in given.variants.values()] == [(True, n != 1) for n in range(3)]
    piece = tmp_path / "b" / plan.variants[2].subgraphs[0].file
    piece.write_bytes(piece.read_bytes().replace(b"\x04Tanh", b"\x04Relu"))
    result = partita.verify(tmp_path / "b", model)
    assert (result.ok, [each.ok for each in result.variants.values()]) == (False, [True, True, False])
    assert result.culprit.file == piece.name


@pytest.mark.slow
def test_explain_report_diff_compare_and_gates_cover_every_variant(made, tmp_path):
    model, bundle = made
    assert list(partita.explain(bundle).variants) == list(VARIANTS)
    for format_ in ("html", "dot"):
        assert all(f"length={n}".encode() in partita.report(bundle, format=format_).content for n in LENGTHS)
    assert partita.report(bundle, variant="t16").content != partita.report(bundle).content
    with pytest.raises(partita.PartitaError, match='It has "t2"'):
        partita.report(bundle, variant="t3")
    devices = [each | {"gflops": 1, "memory_gb_per_s": 1} for each in static_npu()]
    plan = partita.partition(model, devices, variant=VARIANTS, out=tmp_path / "b")
    assert [len(each.moved) for each in partita.diff(bundle, tmp_path / "b").variants.values()] == [4, 4, 4]
    times = [each.predicted.latency_ms for each in plan.variants]
    rows = {each.partitioner: each for each in partita.compare(model, devices, variant=VARIANTS).results}
    assert rows["greedy-first-support"].figures.latency_ms == pytest.approx(sum(times))
    gated = partita.partition(model, devices, variant=VARIANTS, max_latency_ms=times[1], baseline=plan)
    assert [each.message[:12] for each in gated.gates if not each.passed] == ["Variant t16:"]


def test_damaged_wiring_in_a_later_variant_is_refused(made, tmp_path):
    plan = json.loads((made[1] / "plan.json").read_text())
    plan["variants"][1]["subgraphs"][0]["input_indexes"] = [99]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(partita.PartitaError, match='in the variant "t8", subgraph 0 reads index 99'):
        partita.load_plan(tmp_path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--variant length=4", "Write it like"),
        ("--variant a:", "Write it like"),
        ("--variant ../a:length=4", "Write it like"),
        ("--variant a:length=x", "Write it like"),
        ("--variant a:lenght=4", 'Variant "a": The model has no dimension named "lenght"'),
        ("--variant a:length=4 --variant a:length=5", "Two variants are named"),
        ("--variant a:length=4 --variant b:length=4", "could fit both"),
        ("--variant a:length=4 --dim length=5", "for all variants"),
        ("--variant a:length=4 --up-to length=5", "is fixed"),
    ],
)
def test_bad_variants_are_named(tmp_path, flags, cause):
    assert cause in refusal(tmp_path, encoder(), *flags.split())
