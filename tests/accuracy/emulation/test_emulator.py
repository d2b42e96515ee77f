"""The emulation, against NumPy's own rounding and onnxruntime on the whole model."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from partita.accuracy.emulation import node_sessions
from partita.accuracy.emulation.emulator import Emulator
from partita.accuracy.emulation.narrowing import narrowed_model
from partita.accuracy.emulation.survey import noise_ratio
from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from partita.runtime.reference import SessionError
from tests.support.differential.cases import draw_case
from tests.support.emulated import NPU, everything, layer_norm, sqnr_db
from tests.support.onnx_models import floats, model_from, read_options, saved
from tests.support.onnx_oracle import assert_same, run_whole


@pytest.fixture
def load(tmp_path):
    return lambda proto: read_onnx(saved(proto, tmp_path), read_options())


@pytest.fixture
def on_device(load):
    """Gives `y` with every node narrowed, on which the emulator and the narrowed model must agree."""

    def run(proto, computes_in=NPU, **feed):
        model = load(proto)
        got = Emulator(model).run(feed, everything(model, computes_in))
        np.testing.assert_array_equal(run_whole(narrowed_model(proto, computes_in), feed)["y"], got["y"], strict=True)
        return got["y"]

    return run


@pytest.fixture
def node_runs(monkeypatch):
    runs, run = [], node_sessions.NodeSession.run
    monkeypatch.setattr(node_sessions.NodeSession, "run", lambda *given: runs.append(1) or run(*given))
    return runs


def halved(value):
    return np.clip(value, -65504, 65504).astype(np.float16).astype(value.dtype)


def chain(length, width=8):
    steps = " ".join(f"[n{at}] t{at + 1} = MatMul(t{at}, w{at})" for at in range(length))
    weights = {f"w{at}": floats(width, width, seed=at) / np.float32(width**0.5) for at in range(length)}
    return model_from(f"g (float[1, {width}] t0) => (float[1, {width}] t{length}) {{ {steps} }}", **weights)


@pytest.mark.parametrize("opset", [7, 11, 21])
@pytest.mark.parametrize("element", ["float", "double"])
def test_floats_are_rounded_to_the_nearest_and_saturate(on_device, opset, element):
    x = np.append(floats(70_000) * 10.0 ** np.linspace(-9, 6, 70_000), [np.inf, -3.4e38]).astype(np.float32)
    x = x.astype({"float": np.float32, "double": np.float64}[element])
    model = model_from(f"g ({element}[n] x) => ({element}[n] y) {{ y = Abs(x) }}", opset)
    np.testing.assert_array_equal(on_device(model, x=x), np.abs(halved(x)), strict=True)


@pytest.mark.parametrize("opset", [7, 21])
def test_bfloat16_keeps_the_range_and_fewer_digits(on_device, opset):
    x = (floats(500) * 10.0 ** np.linspace(-20, 20, 500)).astype(np.float32)
    got = on_device(model_from("g (float[n] x) => (float[n] y) { y = Abs(x) }", opset), ["bfloat16"], x=x)
    np.testing.assert_array_equal(got, np.abs(x).astype(ml_dtypes.bfloat16).astype(np.float32))


def test_weights_and_inputs_are_rounded_and_sums_are_not(on_device):
    x, w = floats(4, 2048), floats(2048, 3)
    got = on_device(model_from("g (float[4, 2048] x) => (float[4, 3] y) { y = MatMul(x, w) }", w=w), x=x)
    assert sqnr_db(got, halved(halved(x) @ halved(w))) > 80 > sqnr_db(got, halved(x @ w))


def test_a_huge_mask_is_harmless(on_device):
    text = "g (float[2, 4] x, float[4] hidden) => (float[2, 4] y) { m = Mul(hidden, low) s = Add(x, m) y = Softmax(s) }"
    model, feed = model_from(text, low=np.float32(-3.4e38)), {"x": floats(2, 4), "hidden": np.float32([0, 0, 1, 1])}
    assert sqnr_db(on_device(model, **feed), run_whole(model, feed)["y"]) > 50


def test_integers_wrap_but_the_end_of_a_slice_does_not(on_device):
    text = "g (int64[3] x) => (int64[2] y) { s = Slice(x, one, end) y = Add(s, one) }"
    model, x = model_from(text, one=[1], end=[2**63 - 1]), np.array([0, 2**32 + 5, -7])
    assert on_device(model, x=x).tolist() == [6, -6]
    assert on_device(model, ["float16"], x=x).tolist() == [2**32 + 6, -6]


def test_a_device_that_narrows_only_integers_leaves_floats_alone(on_device):
    model = model_from("g (float[8] x) => (float[8] y) { s = Sigmoid(x) y = Div(x, s) }")
    assert np.array_equal(on_device(model, ["int32"], x=floats(8)), run_whole(model, {"x": floats(8)})["y"])


SQUARE_AND_ROOT = "g (float[1] x) => (float[1] y) { [square] s = Mul(x, x) [root] y = Sqrt(s) }"


@pytest.mark.parametrize(("nodes", "want"), [([], 1000), (["square"], 256), (["root"], 256)])
def test_a_tensor_is_narrowed_as_it_crosses_a_cut_either_way(load, nodes, want):
    got = Emulator(load(model_from(SQUARE_AND_ROOT))).run({"x": np.float32([1000])}, dict.fromkeys(nodes, NPU))
    assert got["y"] == pytest.approx(want, rel=1e-3)


def test_each_node_narrows_as_its_own_device_does(load):
    emulator, feed = Emulator(load(model_from(SQUARE_AND_ROOT))), {"x": np.float32([1024])}
    assert emulator.run(feed, {"square": ["bfloat16"], "root": ["bfloat16"]})["y"] == 1024
    assert emulator.run(feed, {"square": ["bfloat16"], "root": NPU})["y"] == pytest.approx(256, rel=1e-3)


def test_headroom_makes_floats_overflow_sooner(load):
    model = load(model_from(SQUARE_AND_ROOT))
    emulator, feed = Emulator(model), {"x": np.float32([200])}
    roots = [emulator.run(feed, everything(model), headroom=each)["y"].item() for each in (1, 4, 1)]
    assert roots == pytest.approx([200, 128, 200], rel=1e-3)


def test_a_layer_norm_is_fused_only_if_the_device_has_all_of_it(load, on_device):
    proto, x = layer_norm(), floats(1, 4, 64) * 1000
    model, want = load(proto), run_whole(proto, {"x": x})["y"]
    cut = {name: NPU for name in everything(model) if name != "root"}
    assert sqnr_db(Emulator(model).run({"x": x}, cut)["y"], want) < 10
    assert sqnr_db(on_device(proto, x=x), want) > 60


def test_an_activation_is_coarse_only_after_a_product_on_the_same_device(load, on_device):
    text = "g (float[8, 64] x) => (float[8, 64] y) { [product] p = MatMul(x, w) [tanh] y = Tanh(p) }"
    proto, x = model_from(text, w=floats(64, 64) / 200), floats(8, 64)
    want = run_whole(proto, {"x": x})["y"]
    assert sqnr_db(Emulator(load(proto)).run({"x": x}, {"tanh": NPU})["y"], want) > 65
    assert 25 < sqnr_db(on_device(proto, x=x), want) < 35


@pytest.mark.parametrize(
    ("node", "opset"), [("Sigmoid", 18), ("Softmax", 18), ("Softmax<axis = 1>", 18), ("Softmax", 11)]
)
def test_a_large_activation_is_computed_as_a_small_one_is(load, on_device, node, opset):
    proto, x = (
        model_from(f"g (float[3, 701, 128] x) => (float[3, 701, 128] y) {{ y = {node}(x) }}", opset),
        floats(3, 701, 128),
    )
    assert_same(Emulator(load(proto)).run({"x": x}), want := run_whole(proto, {"x": x}))
    assert sqnr_db(on_device(proto, x=x), want["y"]) > 45


BODIES = {
    "If": """g (float[1] x, bool go) => (float[1] y) { y = If(go) <
        then_branch = a () => (float[1] r) { s = Mul(x, x) r = Sqrt(s) },
        else_branch = b () => (float[1] r) { r = Neg(x) }> }""",
    "Loop": """g (float[1] x, bool go) => (float[1] y) { twice = Constant<value = int64 {2}>()
        y = Loop(twice, go, x) <body = a (int64 i, bool on, float[1] v) => (bool more, float[1] r) {
            more = Identity(on) s = Mul(v, x) r = Sqrt(s) }> }""",
    "function": """g (float[1] x, bool go) => (float[1] y) { y = local.Size(x) }
        <domain: "local", opset_import: ["" : 18]> Size (v) => (r) { s = Mul(v, v) r = Sqrt(s) }""",
}


@pytest.mark.parametrize("text", BODIES.values(), ids=BODIES)
def test_tensors_inside_bodies_are_narrowed(on_device, text):
    got = on_device(model_from(text, domains=["local"]), x=np.float32([1000]), go=np.array(True))
    assert got == pytest.approx(256, rel=1e-3)


def test_a_feed_that_is_handed_on_is_left_as_it_was(on_device):
    never = BODIES["Loop"].replace("{2}", "{0}")
    for text in (never, "g (float[1] x, bool go) => (float[1] y) { y = Identity(x) }"):
        x = np.float32([1e6])
        assert (on_device(model_from(text), x=x, go=np.array(True)), x) == (65504, 1e6)


def test_a_float16_model_overflows_on_the_device_and_not_between_the_cpus_nodes(load):
    model = load(model_from(SQUARE_AND_ROOT.replace("float", "float16")))
    emulator, feed = Emulator(model), {"x": np.float16([1000])}
    assert_same(emulator.run(feed), {"y": np.float16([1000])})
    assert_same(emulator.run(feed, everything(model)), {"y": np.float16([256])})


def test_a_quantized_unit_is_not_narrowed_to_float16(on_device):
    text = """g (uint16[64] x) => (uint16[64] y) {
        d = DequantizeLinear(x, scale, zero) r = Abs(d) y = QuantizeLinear(r, scale, zero) }"""
    x = np.arange(60_000, 60_064, dtype=np.uint16)
    assert np.array_equal(on_device(model_from(text, 21, scale=np.float32(4), zero=np.uint16(0)), x=x), x)


def test_every_run_draws_the_same_noise(load):
    emulator = Emulator(load(model_from("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }")))
    first, second = (emulator.run({"x": floats(9, seed=seed)})["y"] for seed in range(2))
    assert first.std() > 0
    assert np.array_equal(first, second)


def test_a_survey_gives_ranges_and_each_nodes_own_error(load):
    text = "g (float[4] x) => (float[4] y) { [square] s = Mul(x, x) [down] d = Mul(s, small) [last] y = Neg(d) }"
    model = load(model_from(text, small=np.float32(2**-10)))
    survey = Emulator(model).survey({"x": np.float32([0, -2, 1024, np.inf])}, everything(model))
    seen = survey.ranges["s"]
    assert (seen.largest, seen.typical, seen.smallest) == (2**20, (2**20 + 4) / 4, 4)
    lost = pytest.approx((1 - 65504 / 2**20) ** 2)
    assert survey.errors == {"square": lost, "down": lost, "last": 0}


def test_an_error_that_cannot_be_measured_is_infinite():
    ones = np.ones(2)
    assert [noise_ratio(got, ones) for got in (np.ones(3), ones * np.nan)] == [math.inf] * 2
    assert noise_ratio(ones, ones * 0) == math.inf


def test_a_trial_resumes_where_it_differs_and_gives_what_a_fresh_one_does(load, node_runs):
    model, feed, dice = load(chain(40)), {"t0": floats(1, 8)}, np.random.default_rng(0)
    emulator, narrowed = Emulator(model), everything(model)
    emulator.run(feed, narrowed)["t40"][:] = 0
    node_runs.clear()
    emulator.run(feed, {name: NPU for name in narrowed if name != "n37"})
    assert len(node_runs) <= 4
    for _ in range(12):
        narrowed.pop(f"n{dice.integers(40)}", None)
        feed["t0"][0, 0] = dice.integers(2)
        watch = [f"t{dice.choice([0, 3])}"]
        got, want = (each.run(feed, narrowed, watch) for each in (emulator, Emulator(model, max_bytes=0)))
        np.testing.assert_equal(got, want)
        got[watch[0]][:] = 0


@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        ("y = Abs(x)", 40_000),
        ("s = Mul(x, x) y = Sqrt(s)", 200),
        ("y = Mul(x, large)", 2**-10),
        ("y = Div(x, x)", 10_000),
        ("y = ReduceL2(x)", 150),
        ("e = Exp(x) t = Transpose(e) y = Log(t)", 7),
    ],
)
def test_running_twice_sees_each_lack_of_headroom(load, nodes, x):
    model = load(model_from(f"g (float[2] x) => (y) {{ {nodes} }}", large=np.float32([1, 40_000])))
    emulator, feed, narrowed = Emulator(model), {"x": np.float32([x, x])}, everything(model)
    first, second = emulator.run_twice(feed, feed, narrowed, 2)
    assert not np.array_equal(first["y"], second["y"])
    np.testing.assert_equal([first, second], [emulator.run(feed, narrowed, headroom=each) for each in (1, 2)])


def test_running_twice_repeats_only_the_nodes_that_a_mask_reaches(load, node_runs):
    text = "g (float[2] x) => (y) { a = Abs(x) b = Add(a, mask) c = Softmax(b) d = Sqrt(c) y = Neg(d) }"
    model = load(model_from(text, mask=np.float32([0, -3e38])))
    emulator, feed = Emulator(model), {"x": np.float32([1, 2])}
    emulator.run_twice(feed, {"x": feed["x"].copy()}, everything(model), 2)
    assert len(node_runs) == 5 + 2
    node_runs.clear()
    emulator.run_twice(feed, {"x": feed["x"] * 2}, everything(model), 2)
    assert len(node_runs) == 5 + 3


def test_equal_nodes_share_a_session_over_all_trials(load, monkeypatch):
    opened, open_session = [], node_sessions.open_session
    monkeypatch.setattr(node_sessions, "open_session", lambda *given: opened.append(1) or open_session(*given))
    model = load(chain(20))
    emulator = Emulator(model)
    for narrowed in ({}, everything(model), {"n3": NPU}):
        emulator.run({"t0": floats(1, 8)}, narrowed)
    assert len(opened) == 1


@pytest.mark.parametrize(("max_bytes", "most"), [(2**20, 0.2), (2**30, 1.2)])
def test_weights_are_held_once_or_if_they_do_not_fit_one_at_a_time(load, max_bytes, most):
    model, feed = load(chain(32, 256)), {"t0": floats(1, 256)}
    assert model.digest  # Its thread has buffers of its own.
    emulator = Emulator(model, max_bytes)
    tracemalloc.start()
    try:
        want, got = emulator.run(feed), emulator.run(feed, everything(model))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < most * 32 * 256 * 256 * 4
    assert 40 < sqnr_db(got["t32"], want["t32"]) < 70


def test_a_run_that_cannot_be_done_says_why(load):
    emulator = Emulator(load(model_from("g (int64[1] at) => (float[1] y) { y = Gather(w, at) }", w=floats(4))))
    with pytest.raises(SessionError, match='input "at" is missing'):
        emulator.run({})
    with pytest.raises(SessionError, match="out of data bounds"):
        emulator.run({"at": np.array([9])})


@pytest.mark.parametrize("seeds", [range(start, start + 20) for start in (0, 60)])
def test_random_models_give_the_whole_models_results_and_run_narrowed(load, seeds):
    for case in filter(None, map(draw_case, seeds)):
        model, (feed, want) = load(case.model), case.runs[0]
        emulator = Emulator(model)
        got = emulator.run(feed)
        assert_same(got, {name: want[name] for name in got})
        # So much headroom that ordinary values overflow.
        apart = [emulator.run(feed, everything(model), headroom=each) for each in (1, 2**14)]
        assert apart[0].keys() == got.keys()
        np.testing.assert_equal(list(emulator.run_twice(feed, feed, everything(model), 2**14)), apart)
