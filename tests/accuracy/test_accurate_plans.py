"""The loop around planning, on small models with the faults of real ones."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest

import partita
from partita.accuracy import meter
from partita.accuracy.emulation.emulator import Emulator
from partita.accuracy.group_testing import needed_items
from partita.accuracy.scores import scores_of
from partita.basics.errors import InputError, NoPlanError, RunError
from tests.support.asked_devices import asking, use_mock
from tests.support.half_devices import half_provider
from tests.support.onnx_models import CPU, floats, model_from, saved
from tests.support.providers import QNN, require

NPU = {"name": "npu", "ops": "*", "computes_in": ["float16", "int32"], "gflops": 1000}
HALF = [NPU, CPU]


def number(value):
    return np.float32(value)


def norms(*gains, mask=False):
    """Layers of a MatMul with that gain and an RMS norm. From a gain of about 100, the squares overflow."""
    lines, weights, last = [], {"two": number(2), "eps": number(1e-6)}, "x"
    for i, gain in enumerate(gains):
        weights[f"w{i}"] = floats(32, 32, seed=i) * number(gain / 32**0.5)
        lines.append(
            f"""[matmul{i}] h{i} = MatMul({last}, w{i}) [pow{i}] p{i} = Pow(h{i}, two)
            [mean{i}] m{i} = ReduceMean<axes=[-1]>(p{i}) [add{i}] a{i} = Add(m{i}, eps) [sqrt{i}] s{i} = Sqrt(a{i})
            [div{i}] d{i} = Div(h{i}, s{i}) [skip{i}] n{i} = Add({last}, d{i})"""
        )
        last = f"n{i}"
    weights["mask"] = np.triu(np.full((32, 32), np.finfo(np.float32).min if mask else 0, np.float32), 1)
    lines.append(f"[masked] k = Add({last}, mask) [softmax] y = Softmax(k)")
    return model_from(f"g (float[32, 32] x) => (float[32, 32] y) {{ {' '.join(lines)} }}", opset=17, **weights)


def on(plan, device):
    return {node for each in plan.subgraphs if each.device.partition(":")[0] == device for node in each.nodes}


def norm(layer):
    return {f"{name}{layer}" for name in ("pow", "mean", "add", "sqrt")}


@pytest.fixture
def plan(tmp_path):
    return lambda model, devices=HALF, **options: partita.partition(saved(model, tmp_path), devices, **options)


@pytest.fixture
def runs(monkeypatch):
    """A list with an entry for each run of a whole model."""
    made = []
    for name in ("run", "run_twice", "survey"):
        method = getattr(Emulator, name)
        monkeypatch.setattr(Emulator, name, lambda *a, method=method, **k: made.append(1) or method(*a, **k))
    return made


def test_an_accurate_model_keeps_its_plan_for_a_few_runs(plan, runs):
    result = plan(norms(1, 1, mask=True), samples=[{"x": floats(32, 32, seed=seed)} for seed in range(3)])
    assert not on(result, "cpu")
    assert (result.accuracy.basis, result.accuracy.samples) == ("emulated", 3)
    assert 50 < result.accuracy.sqnr_db["y"] < 80
    assert len(runs) == 2 * 3


@pytest.mark.parametrize(
    ("devices", "options", "has_accuracy"),
    [
        (HALF, {"min_sqnr_db": "none"}, False),
        ([NPU | {"computes_in": []}, CPU], {}, False),
        ([NPU | {"ops": ["Conv"]}, CPU], {}, True),
    ],
)
def test_nothing_runs_where_nothing_is_to_be_measured(plan, runs, devices, options, has_accuracy):
    result = plan(norms(1000), devices, samples=[{"x": floats(32, 32)}], **options)
    assert not runs
    assert len(result.subgraphs) == 1
    assert (result.accuracy is not None) == has_accuracy
    assert has_accuracy or any("--samples did nothing" in each for each in result.warnings)


@pytest.mark.parametrize("partitioner", ["greedy-first-support", "branch-parallel", "cost-based"])
def test_an_overflow_leaves_with_its_readers_and_a_mask_stays(plan, partitioner):
    result = plan(norms(1, 1000, 1, mask=True), [NPU | {"count": 2}, CPU], partitioner=partitioner)
    assert on(result, "cpu") == norm(1)
    assert result.accuracy.sqnr_db["y"] > 33


def test_a_layer_that_comes_near_leaves_with_a_similar_one_that_overflows(plan):
    assert on(plan(norms(1000, 35, 1)), "cpu") >= norm(0) | {"pow1", "mean1"}
    assert not on(plan(norms(1, 35, 1)), "cpu")


def test_an_operator_that_loads_only_with_known_sizes_is_measured(plan):
    text = "g (float[8] x, string[1,2] s) => (float[8] y, string[1,?] t) { y = Exp(x) t = StringNormalizer(s) }"
    result = plan(model_from(text), samples=[{"x": floats(8), "s": np.array([["a", "b"]])}])
    assert 50 < result.accuracy.sqnr_db["y"] < 90


def test_an_accurate_plan_without_room_gets_a_warning(plan):
    model = model_from("g (float[8] x) => (float[8] y) { s = Mul(x, x) y = Sqrt(s) }")
    near, far = (plan(model, samples=[{"x": np.full(8, size, np.float32)}]) for size in (250, 25))
    assert not on(near, "cpu")
    assert [any("would overflow" in text for text in each.warnings) for each in (near, far)] == [True, False]


def test_rewriting_gives_an_accurate_plan_room(plan):
    samples = [{"x": np.tile(floats(1, 32), (32, 1))}]
    gain = 250 / np.abs(samples[0]["x"] @ (floats(32, 32) / 32**0.5)).max()
    plain, rewritten = (plan(norms(gain), samples=samples, rewrite=rewrite) for rewrite in (False, True))
    assert [any("would overflow" in text for text in each.warnings) for each in (plain, rewritten)] == [True, False]
    assert rewritten.rewrites
    assert len(rewritten.subgraphs) == 1


def test_an_underflow_is_found_and_named(plan, tmp_path):
    text = """g (float[64] x) => (float[64] y) { [first] a = Tanh(x) [down] b = Mul(a, small) [square] c = Mul(b, b)
        [root] d = Sqrt(c) [up] e = Div(d, small) [last] y = Sigmoid(e) }"""
    result = plan(model_from(text, small=number(1e-4)), out=tmp_path / "bundle")
    assert {"square", "root"} <= on(result, "cpu")
    assert {"first", "last"} <= on(result, "npu")
    assert '"c" is too small' in partita.explain(tmp_path / "bundle", node="square").text()


def test_rounding_that_a_later_node_amplifies_is_found(plan):
    text = """g (float[256] x) => (float[256] y) { [first] a = Tanh(x) [shift] b = Add(a, far) [cos] c = Cos(x)
        [back] d = Sub(b, far) [last] y = Mul(d, c) }"""
    assert on(plan(model_from(text, far=number(1000))), "cpu") == {"shift", "back"}


@pytest.mark.parametrize("heavy", ["p", "q"])
def test_of_two_cures_the_cheaper_is_taken(plan, heavy):
    """Either branch's noise is allowed, and not both. The branches are alike, but for their size."""
    sizes = {name: 4096 if name == heavy else 1024 for name in "pq"}
    text = f"""g (float[{sizes["p"]}] p, float[{sizes["q"]}] q) => (float[1024] y) {{
        [p0] a = Add(p, far) [p1] b = Sub(a, far) [p2] c = Slice(b, zero, end)
        [q0] d = Sub(q, far) [q1] e = Add(d, far) [q2] f = Slice(e, zero, end) y = Sum(c, f) }}"""
    model = model_from(text, far=number(100), zero=[0], end=[1024])
    both = plan(model, min_sqnr_db=0).accuracy.sqnr_db["y"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("partita.accuracy.emulated_search.MARGIN_DB", 0)
        left = on(plan(model, min_sqnr_db=both + 1), "cpu")
    assert {name[0] for name in left} == set("pq") - {heavy}


def test_a_piece_that_is_not_worth_its_cuts_leaves_too(plan):
    text = """g (float[64] x) => (float[256] y) { [up] a = Mul(x, big) [down] b = Div(a, big) [between] c = Neg(b)
        [up2] d = Mul(c, big) [down2] e = Div(d, big) [last] y = MatMul(e, w) }"""
    model = model_from(text, big=number(1e6), w=floats(64, 256))
    assert "between" in on(plan(model), "npu")
    assert on(plan(model, [NPU | {"launch_ms": 5e-5}, CPU]), "npu") == {"last"}


def test_a_higher_limit_ends_on_the_cpu_at_worst(plan):
    result = plan(norms(1), min_sqnr_db=150)
    assert not on(result, "npu")


def test_a_mask_is_not_blamed_where_rounding_adds_up(plan, tmp_path):
    model = norms(1, 1, 1, mask=True)
    limit = plan(model).accuracy.sqnr_db["y"] + 1
    result = plan(model, min_sqnr_db=limit, out=tmp_path / "bundle")
    assert on(result, "cpu")
    assert on(result, "npu")
    assert result.accuracy.sqnr_db["y"] >= limit + 2
    assert "overflow" not in partita.explain(tmp_path / "bundle").model_dump_json()


def test_the_same_request_gives_the_same_plan(plan):
    assert plan(norms(1, 1, 1), min_sqnr_db=66) == plan(norms(1, 1, 1), min_sqnr_db=66)


def test_every_sample_counts(plan):
    text = """g (float[8] p, float[8] q) => (float[8] y, float[8] z) {
        [square_p] a = Mul(p, p) [root_p] y = Sqrt(a) [exp_q] b = Exp(q) [log_q] z = Log(b) }"""
    small, large = np.full(8, 2, np.float32), np.full(8, 20, np.float32)
    samples = [{"p": small, "q": small}, {"p": large * 100, "q": small}, {"p": small, "q": large}]
    assert [len(on(plan(model_from(text), samples=samples[:count]), "cpu")) for count in (1, 2, 3)] == [0, 2, 4]


def test_every_variant_counts(plan):
    text = """g (float[n] x) => (float[1] y) {
        [abs] a = Abs(x) [up] b = Mul(a, gain) [sum] c = ReduceSum(b) [down] d = Div(c, gain) [last] y = Neg(d) }"""
    model = model_from(text, gain=number(100))
    assert not on(plan(model, variant={"short": {"n": 4}, "middle": {"n": 16}}), "cpu")
    result = plan(model, variant={"short": {"n": 4}, "long": {"n": 4096}})
    assert [on(each, "cpu") for each in result.by_variant().values()] == [{"sum", "down", "last"}] * 2


def test_state_is_followed_over_several_steps(plan):
    text = """g (float[4] x, float[4] h) => (float[4] y, float[4] next) {
        [grow] a = Mul(h, gain) [keep] next = Add(a, x) [show] y = Neg(x) }"""
    model, samples = model_from(text, gain=number(1000)), [{"x": np.ones(4, np.float32), "h": np.zeros(4, np.float32)}]
    assert not on(plan(model, samples=samples), "cpu")
    assert on(plan(model, samples=samples, state=["next=h"]), "cpu") == {"grow", "keep"}


def test_a_node_may_go_to_a_device_that_narrows_otherwise(plan):
    gpu = NPU | {"name": "gpu", "computes_in": ["bfloat16"]}
    loose, strict = (plan(norms(1000), [NPU, gpu, CPU], min_sqnr_db=limit) for limit in (30, 58))
    assert (on(loose, "gpu"), on(loose, "cpu")) == (norm(0), set())
    assert on(strict, "cpu") >= {"mean0", "sqrt0"}


@pytest.mark.parametrize(
    ("fields", "has_tables"),
    [
        ({"preset": "qnn-htp"}, True),
        ({"runtime": {"provider": "qnn"}}, True),
        ({"runtime": {"provider": "coreml"}}, False),
    ],
)
def test_only_qualcomms_npu_loses_an_activation_to_its_tables(plan, fields, has_tables):
    text = "g (float[8, 64] x) => (float[8, 64] y) { [product] p = MatMul(x, w) [tanh] y = Tanh(p) }"
    result = plan(model_from(text, 17, w=floats(64, 64) / 200), [NPU | fields, CPU], min_sqnr_db=45)
    assert on(result, "cpu") == ({"tanh"} if has_tables else set())


def test_the_outputs_of_many_samples_are_not_held_in_memory(plan, monkeypatch):
    model = model_from("g (float[64, 2] x) => (float[64, 2048] y) { y = MatMul(x, w) }", w=floats(2, 2048))
    samples = [{"x": floats(64, 2, seed=seed)} for seed in range(40)]
    wanted = plan(model, samples=samples).accuracy
    monkeypatch.setattr(meter, "_SAMPLE_BYTES", 2**20)
    tracemalloc.start()
    try:
        assert plan(model, samples=samples).accuracy == wanted
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40 * 64 * 2048 * 4 / 2


def test_random_operators_draw_the_same_noise_on_both_sides(plan):
    text = "g (float[64] x) => (float[64] y) { [draw] r = RandomNormalLike(x) [add] a = Add(x, r) [last] y = Tanh(a) }"
    assert on(plan(model_from(text)), "npu") == {"add", "last"}


def test_a_boolean_output_must_agree(plan):
    text = "g (float[512] x) => (bool[512] y) { [shift] a = Add(x, far) [test] y = Greater(a, far) }"
    assert not on(plan(model_from(text, far=number(2000))), "npu")


@pytest.mark.parametrize(
    ("got", "wanted", "decibels"),
    [
        ([1.1, 1.1], [1.0, 1.0], 20),
        ([1.0, np.inf], [1.0, 1.0], -np.inf),
        ([1.0, np.nan], [1.0, np.nan], np.inf),
        ([1.0], [1.0, 1.0], -np.inf),
        ([5000] * 99 + [5001], [5000] * 100, 20),
        ([True], [False], 0),
    ],
)
def test_all_kinds_of_values_have_one_scale(got, wanted, decibels):
    assert scores_of({"y": np.array(got)}, {"y": np.array(wanted)}) == {"y": pytest.approx(decibels)}


def test_rewriting_rescales_and_without_it_the_plan_says_so(plan):
    plain, rewritten = (plan(norms(1000, 1000), rewrite=rewrite) for rewrite in (False, True))
    assert not on(rewritten, "cpu")
    assert {each.rule for each in rewritten.rewrites} == {"rescale"}
    assert rewritten.accuracy.sqnr_db["y"] > 50
    assert (len(plain.subgraphs), plain.accuracy.with_rewrite.subgraphs) == (5, 1)


def test_an_approximation_is_measured_against_the_original(plan):
    model = model_from("g (float[256] x) => (float[256] y) { a = Neg(x) [erf] b = Erf(a) y = Neg(b) }")
    devices = [NPU | {"except_ops": ["Erf"], "launch_ms": 1}, CPU | {"launch_ms": 1}]
    loose, strict = (plan(model, devices, rewrite=True, approximate=True, min_sqnr_db=limit) for limit in (20, 130))
    assert loose.rewrites
    assert not strict.rewrites


def test_a_limit_that_no_right_plan_meets_names_accuracy(plan):
    with pytest.raises(NoPlanError, match=r"(?s)max_subgraphs.*because accuracy keeps.*--min-sqnr-db none"):
        plan(norms(1000, 1, 1000), [NPU, CPU | {"max_subgraphs": 1}])


def test_a_deadline_does_not_send_everything_to_the_cpu(plan):
    assert on(plan(norms(1000), deadline_s=0.001), "cpu") == norm(0)


def test_a_pin_that_makes_it_wrong_is_named(plan):
    with pytest.raises(NoPlanError, match=r"pow0.*remove their pins.*--min-sqnr-db none"):
        plan(norms(1000), pin={"pow0": "npu"})


@pytest.mark.parametrize(
    ("body", "said"),
    [("a = Relu(x) y = my.Op(a)", "--min-sqnr-db none"), ("a = Sub(x, far) y = Relu(a)", "empty, zero.*--samples")],
)
def test_a_check_that_cannot_tell_does_not_pass(plan, body, said):
    model = model_from(f"g (float[8] x) => (float[8] y) {{ {body} }}", domains=["my"], far=number(1e4))
    with pytest.raises(InputError, match=said) as caught:
        plan(model)
    assert caught.value.code == "accuracy-unknown"
    assert on(plan(model, min_sqnr_db="none"), "npu")


@pytest.mark.parametrize("samples", [[], [{"x": floats(8)}]])
def test_an_operator_that_the_cpu_lacks_asks_for_no_other_inputs(plan, samples):
    model = model_from("g (float[8] x) => (float[8] y) { a = Relu(x) y = my.Op(a) }", domains=["my"])
    with pytest.raises(InputError, match=r"(?s)CPU can't run the model.*my:Op.*--min-sqnr-db none") as caught:
        plan(model, samples=samples)
    assert caught.value.code == "accuracy-unknown"
    assert "--samples" not in caught.value.message


def test_a_plan_from_made_up_floats_says_how_large_they_were(plan):
    assert 'Made-up values of "x" are near 1' in str(plan(norms(1)))
    assert "Made-up" not in str(plan(norms(1), samples=[{"x": floats(32, 32)}]))


def test_samples_that_show_nothing_do_not_pass(plan):
    model = model_from("g (float[8] x) => (float[8] y, float[8] z) { y = Mul(x, x) z = Relu(x) }")
    with pytest.raises(InputError, match=r"the samples leave .y.*z. empty, zero"):
        plan(model, samples=[{"x": np.zeros(8, np.float32)}])
    negative = {"x": -np.ones(8, np.float32)}
    assert any('the samples leave "z" empty' in each for each in plan(model, samples=[negative]).warnings)
    assert not any("leave" in each for each in plan(model, samples=[negative, {"x": floats(8)}]).warnings)


def test_narrow_integers_need_no_run_unless_there_are_samples(plan, runs):
    devices = [NPU | {"computes_in": ["int32"]}, CPU]
    text = """g (float[8] x, int64[8] id) => (float[8] y, int64[8] z) {
        [relu] a = Relu(x) [own] y = my.Op(a) [square] z = Mul(id, id) }"""
    result = plan(model_from(text, domains=["my"]), devices)
    assert (on(result, "npu"), runs) == ({"relu", "own"}, [])
    assert "only integers are narrowed" in str(result)
    assert "emulated, on 1 sample" in str(plan(norms(1), devices, samples=[{"x": floats(32, 32)}]))
    assert runs


@pytest.mark.slow
def test_a_provider_that_narrows_only_integers_plans_a_model_that_the_cpu_cannot_run(plan):
    model = model_from("g (float[8] x) => (float[8] y) { [relu] a = Relu(x) y = my.Op(a) }", domains=["my"])
    devices = asking("cpu", computes_in=["int32"])
    result = plan(model, devices)
    assert (on(result, devices[0]["name"]), result.accuracy.basis) == ({"relu"}, "emulated")
    assert plan(norms(1), devices).accuracy.basis == "device"


@pytest.mark.parametrize(("largest", "warns"), [(5, False), (9, True)])
def test_an_exponential_needs_room_for_a_larger_operand(plan, largest, warns):
    model = model_from("g (float[8] x) => (float[8] y) { e = Exp(x) s = ReduceSum(e) y = Div(e, s) }")
    result = plan(model, samples=[{"x": np.linspace(-4, largest, 8, dtype=np.float32)}])
    assert any("would overflow" in each for each in result.warnings) == warns


def test_a_json_graph_says_that_it_was_not_measured():
    graph = {"inputs": ["x"], "outputs": ["y"], "nodes": [{"name": "a", "op": "A", "inputs": ["x"], "outputs": ["y"]}]}
    result = partita.partition(graph, HALF)
    assert result.accuracy is None
    assert any("accuracy" in each and "unknown" in each for each in result.warnings)


def test_a_sweep_and_a_comparison_measure_nothing_twice(plan, runs, tmp_path):
    model = saved(norms(1000), tmp_path)
    plan(model)
    once = len(runs)
    swept = partita.sweep(model, HALF, vary={"npu.gflops": [500, 1000, 2000]}, partitioner="greedy-first-support")
    assert len(runs) == 2 * once
    compared = partita.compare(model, HALF)
    assert len(runs) == 3 * once
    assert {each.fallback_nodes for each in (*swept.rows, *(row.figures for row in compared.results))} == {4}


@pytest.mark.slow
def test_a_provider_that_computes_better_than_the_emulation_keeps_its_plan(plan, tmp_path):
    model = saved(norms(1000), tmp_path)
    probed = partita.probe(model, asking("cpu", computes_in=["float16"]))
    result = plan(model, probed.devices)
    assert (result.accuracy.basis, on(result, "cpu")) == ("device", set())
    assert on(plan(model, probed.devices, min_sqnr_db=40), "cpu") == norm(0)


@pytest.mark.slow
def test_the_provider_shows_faults_that_the_emulation_lacks(plan, tmp_path):
    """Its Tanh loses gain, and the square overflows. A file from a probe gives the same plan without the provider."""
    text = """g (float[64] x) => (float[64] y) { [up] a = Mul(x, gain) [square] b = Mul(a, a) [root] c = Sqrt(b)
        [down] d = Div(c, gain) [tanh] e = Tanh(d) [last] y = MatMul(e, w) }"""
    model = saved(model_from(text, gain=number(1000), w=floats(64, 64)), tmp_path)
    assert on(plan(model, min_sqnr_db=50), "cpu") == {"square", "root"}
    with half_provider():
        probed = partita.probe(model, asking("half", computes_in=["float16"]), min_sqnr_db=50)
    result = plan(model, probed.devices, min_sqnr_db=50)
    assert (result.accuracy.basis, on(result, "cpu") - {"down"}) == ("device", {"square", "root", "tanh"})
    assert result.accuracy.sqnr_db["y"] > 50


@pytest.mark.slow
def test_a_wrong_kernel_takes_no_node_with_it_that_rounds_within_the_limit(plan):
    products = " ".join(f"[mul{i}] t{i + 1} = Mul(t{i}, gain)" for i in range(12))
    text = f"g (float[4096] x) => (float[4096] t12) {{ [tanh] t0 = Tanh(x) {products} }}"
    model, devices = model_from(text, gain=number(1.125)), asking("half", computes_in=["float16"])
    samples = [{"x": floats(4096)}]
    reached = plan(model, [NPU | {"except_ops": ["Tanh"]}, CPU], samples=samples).accuracy.sqnr_db["t12"]
    with half_provider():
        result = plan(model, devices, samples=samples, min_sqnr_db=reached - 1)
    assert on(result, "cpu") == {"tanh"}


@pytest.mark.slow
def test_a_provider_that_only_compiles_leaves_the_word_to_the_emulation(plan, monkeypatch):
    use_mock(monkeypatch)
    result = plan(norms(1000), asking(computes_in=["float16"]))
    assert (result.accuracy.basis, on(result, "cpu")) == ("emulated", norm(0))
    assert any("only on an emulation" in each for each in result.warnings)


@pytest.mark.slow
def test_a_piece_that_a_working_provider_cannot_run_is_an_error(plan):
    model = model_from("g (float[8] x) => (float[8] y) { y = Atan(x) }")
    with half_provider(), pytest.raises(RunError, match=r"Invalid tensor.*except_ops"):
        plan(model, asking("half", computes_in=["float16"]))


@pytest.mark.slow
def test_the_provider_runs_every_step_of_a_model_with_state(plan):
    text = """g (float[4] x, float[4] h) => (float[4] y, float[4] next) {
        [tanh] a = Tanh(h) [keep] next = Add(a, x) [show] y = Neg(x) }"""
    samples = [{"x": np.ones(4, np.float32), "h": np.zeros(4, np.float32)}]
    with half_provider():
        devices = asking("half", computes_in=["float16"])
        result = plan(model_from(text), devices, samples=samples, state=["next=h"], min_sqnr_db=50)
    assert on(result, "npu") == {"show"}


@pytest.mark.slow
def test_qnn_has_the_last_word_on_what_is_not_emulated(plan):
    require("qnn")
    model = model_from("g (float[1, 64, 64] x) => (float[1, 64, 64] y) { [neg] a = Neg(x) [coarse] y = Softplus(a) }")
    assert not on(plan(model, min_sqnr_db=55), "cpu")
    result = plan(model, asking(**QNN), min_sqnr_db=55)
    assert (result.accuracy.basis, on(result, "cpu")) == ("device", {"coarse"})


@pytest.mark.parametrize("seed", range(20))
def test_group_testing_finds_exactly_the_needed_items(seed):
    draw, tests = random.Random(seed), itertools.count()
    needed = set(draw.sample(range(500), draw.randrange(6)))

    def is_enough(some):
        next(tests)
        return needed <= set(some)

    assert needed_items(range(500), is_enough) == sorted(needed)
    assert next(tests) <= 1 + 19 * len(needed)
