"""`--rewrite` together with `--variant`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import partita
from tests.support.asked_devices import asking, use_mock
from tests.support.onnx_models import CPU, floats, model_from, saved
from tests.support.onnx_oracle import assert_same, run_whole
from tests.support.variants import STEPS, generated, generated_whole, static_decoder

STRATEGIES = ["greedy-first-support", "branch-parallel", "cost-based"]
WIDTH = 64
LAYER_BYTES = 4 * WIDTH * WIDTH
ARITHMETIC = ["MatMul", "Gemm", "Add", "Sub", "Mul", "Div", "Clip", "Sigmoid", "Tanh"]
MOVING = ["Reshape", "Transpose", "Concat", "Split", "Slice", "Squeeze", "Unsqueeze", "Gather"]


def devices(ops=(*ARITHMETIC, *MOVING), **fields):
    npu = {"name": "npu", "static_shapes_only": True, "gflops": 1e4, "memory_gb_per_s": 1e4, "launch_ms": 1e-4}
    return [{**npu, "ops": ops if ops == "*" else list(ops), **fields}, {**CPU, "gflops": 1, "memory_gb_per_s": 1}]


def of_lengths(*lengths):
    return {f"t{length}": {"length": length} for length in lengths}


def layers():
    """Flatten becomes a Reshape whose shape differs in each variant."""
    text = """g (float[length, 8, 8] x) => (float[length, 64] y) {
        [flat] f = Flatten(x) a = MatMul(f, w) [swish] b = HardSwish(a) y = MatMul(b, v) }"""
    return model_from(text, w=floats(WIDTH, WIDTH) / 8, v=floats(WIDTH, WIDTH, seed=1) / 8)


def lstm(direction="bidirectional"):
    sides = 2 if direction == "bidirectional" else 1
    text = f"""g (float[length, 1, 64] x) => (float[?, ?, ?, ?] y) {{
        [lstm] h = LSTM<hidden_size=16, direction="{direction}">(x, w, r) y = Tanh(h) }}"""
    return model_from(text, w=floats(sides, 64, WIDTH) / 8, r=floats(sides, 64, 16, seed=1) / 4)


def assert_each_is_right(bundle, model, shapes):
    with partita.Executor.open(bundle) as executor:
        for shape in shapes:
            feed = {"x": floats(*shape)}
            assert_same(executor.run(feed), run_whole(model, feed))


def on_the_cpu(plan):
    return [[op for each in v.subgraphs if each.device == "cpu" for op in each.ops] for v in plan.variants]


@pytest.mark.parametrize("partitioner", STRATEGIES)
def test_every_variant_is_rewritten_over_one_copy_of_the_weights(tmp_path, partitioner):
    model, bundle = saved(layers(), tmp_path), tmp_path / "b"
    options = {"variant": of_lengths(1, 7, 16), "partitioner": partitioner}
    limited = devices(max_weight_bytes=2 * LAYER_BYTES + 500)
    assert all(on_the_cpu(partita.partition(model, limited, **options)))
    plan = partita.partition(model, limited, rewrite=True, out=bundle, **options)
    assert on_the_cpu(plan) == [[]] * 3
    assert [[each.nodes for each in variant.rewrites] for variant in plan.variants] == [[["flat"], ["swish"]]] * 3
    assert sum(path.stat().st_size for path in bundle.iterdir() if path.suffix != ".json") < 2.5 * LAYER_BYTES
    assert_each_is_right(bundle, model, [(length, 8, 8) for length in (1, 7, 16)])
    assert partita.verify(bundle, model).ok


@pytest.mark.slow
@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 6), min_size=2, max_size=3, unique=True),
    direction=st.sampled_from(["forward", "reverse", "bidirectional"]),
    partitioner=st.sampled_from(STRATEGIES),
    count=st.integers(1, 2),
)
def test_variants_may_get_different_new_nodes(tmp_path_factory, lengths, direction, partitioner, count):
    folder = tmp_path_factory.mktemp("unrolled")
    model, options = saved(lstm(direction), folder), {"partitioner": partitioner, "effort": 0.02, "rewrite": True}
    plan = partita.partition(model, devices(count=count), variant=of_lengths(*lengths), out=folder / "b", **options)
    assert on_the_cpu(plan) == [[]] * len(lengths)
    assert len({len(variant.rewrites[0].new_nodes) for variant in plan.variants}) == len(lengths)
    assert_each_is_right(folder / "b", model, [(length, 1, WIDTH) for length in lengths])


def test_a_weight_that_differently_rewritten_variants_share_counts_once():
    def weight_bytes(*lengths):
        plan = partita.partition(lstm(), devices(), variant=of_lengths(*lengths), rewrite=True)
        return plan.instances[0].weight_bytes

    assert weight_bytes(2, 3, 4) < 1.1 * weight_bytes(2)


def test_a_node_is_rewritten_only_in_the_variants_in_which_it_is_refused(tmp_path):
    model = saved(layers(), tmp_path)
    picky = devices([*ARITHMETIC, "Flatten", {"op": "HardSwish", "max_dim": 64}])
    plan = partita.partition(model, picky, variant=of_lengths(4, 100), rewrite=True, out=tmp_path / "b")
    assert on_the_cpu(plan) == [[], []]
    assert [[each.nodes for each in variant.rewrites] for variant in plan.variants] == [[], [["swish"]]]
    assert_each_is_right(tmp_path / "b", model, [(4, 8, 8), (100, 8, 8)])


def test_a_node_that_one_variant_cannot_rewrite_stays_in_all_and_the_plan_names_that_variant():
    picky = devices(["MatMul", "Flatten", "Add", "Div", "Clip", {"op": "Mul", "max_dim": 64}])
    assert partita.partition(layers(), picky, variant=of_lengths(4, 8), rewrite=True).rewrites
    plan = partita.partition(layers(), picky, variant=of_lengths(4, 100), rewrite=True)
    assert on_the_cpu(plan) == [["HardSwish"]] * 2
    assert all("in the variant t100" in variant.skipped_rewrites[0].reason for variant in plan.variants)


def test_rewrites_are_judged_by_the_times_that_the_variants_really_take():
    """In the joint graph, the branches seem to run side by side, so a rewrite in the shorter one seems to be free."""
    text = """g (float[length, 64] x) => (float[length, 64] y) {
        n = Size(x)
        is_one = Equal(n, width)
        y = If(is_one) <
            then_branch = token () => (float[?, 64] b) { a = Tanh(x) s = HardSwish(a) b = Tanh(s) },
            else_branch = prompt () => (float[?, 64] c) { c = MatMul(x, w) }>
    }"""
    model = model_from(text, w=floats(WIDTH, WIDTH), width=np.array(WIDTH))
    slow = {"name": "slow", "ops": ["Tanh", "Add", "Mul", "Div", "Clip"], "gflops": 0.01, "launch_ms": 0}

    def total_ms(**options):
        plan = partita.partition(model, [slow, {**CPU, "gflops": 1}], variant=of_lengths(1, 64), **options)
        return sum(variant.predicted.latency_ms for variant in plan.variants)

    assert total_ms(rewrite=True) <= total_ms()


def test_a_pin_holds_for_the_new_nodes_of_every_variant():
    options = {"variant": of_lengths(2, 3), "rewrite": True, "pin": {"LSTM": "npu:1"}}
    plan = partita.partition(lstm("forward"), devices(count=2), **options)
    for variant in plan.variants:
        new = set(variant.rewrites[0].new_nodes)
        assert {each.device for each in variant.subgraphs if new & set(each.nodes)} == {"npu:1"}
    assert not [warning for warning in plan.warnings if "pin" in warning]


def test_a_rewritten_decoder_keeps_its_state_and_gives_the_same_tokens(tmp_path):
    model = saved(static_decoder(), tmp_path)
    lacking = devices("*", except_ops=["Gemm"])
    plan = partita.partition(model, lacking, variant=STEPS, state="auto", rewrite=True, out=tmp_path / "b")
    assert on_the_cpu(plan) == [[], []]
    assert {each.device for each in plan.state} == {"npu"}
    with partita.Executor.open(tmp_path / "b") as executor, executor.sequence() as sequence:
        for got, wanted in zip(generated(sequence.run), generated_whole(model), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_the_other_jobs_cover_rewritten_variants(tmp_path):
    model, options = saved(layers(), tmp_path), {"variant": of_lengths(2, 8)}
    plain = partita.partition(model, devices(), out=tmp_path / "plain", **options)
    advice = partita.explain(tmp_path / "plain", variant="t8").advice
    assert any("--rewrite" in each.flags for each in advice.suggestions)
    partita.partition(model, devices(), rewrite=True, out=tmp_path / "b", **options)
    assert list(partita.explain(tmp_path / "b").variants) == list(
        partita.diff(tmp_path / "plain", tmp_path / "b").variants
    )
    assert b"HardSwish" in partita.report(tmp_path / "b", variant="t8").content
    compared = partita.compare(model, devices(), rewrite=True, **options)
    assert compared.fallback_alone.latency_ms == pytest.approx(
        sum(v.predicted.fallback_alone_ms for v in plain.variants)
    )
    rows = partita.sweep(model, devices(), vary={"npu.count": [1, 2]}, rewrite=True, **options).rows
    assert [row.fallback_nodes for row in rows] == [0, 0]


@pytest.mark.slow
def test_a_provider_is_asked_about_the_new_nodes_of_every_variant(monkeypatch):
    use_mock(monkeypatch, lacks=["HardSwish", "HardSigmoid", "Flatten"])
    options = {"variant": of_lengths(2, 8), "rewrite": True}
    probed = partita.probe(layers(), asking(), **options)
    plan = partita.partition(layers(), probed.devices, **options)
    assert on_the_cpu(plan) == [[], []]
    assert not [warning for warning in plan.warnings if "probe" in warning]
