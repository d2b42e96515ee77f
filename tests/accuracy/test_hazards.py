"""What never goes to a device that narrows. Nodes are named for their first output."""

import numpy as np
import pytest

import partita
from partita.accuracy.hazards.analysis import hazards
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from tests.support.asked_devices import asking
from tests.support.differential.cases import run_narrowed
from tests.support.onnx_models import CPU, floats, model_from, saved
from tests.support.onnx_oracle import run_whole
from tests.support.providers import QNN, require

NPU = ("float16", "int32")
DEVICES = [{"name": "npu", "ops": "*", "computes_in": list(NPU)}, CPU]
WEIGHTS = {
    "w": floats(8, 8),
    "table": floats(100, 8),
    "words": floats(5000, 8),
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.int64(2),
    "hundred": np.int64(100),
    "prime": np.int64(1_000_003),
    "zeros": np.int64([0]),
    "ones": np.int64([1]),
    "twos": np.int64([2]),
    "end": np.int64([2**63 - 1]),
    "half": np.float32(0.5),
    "unit": np.float32(1),
    "scale": np.float32(0.1),
    "point": np.uint8(128),
}


def named(text):
    model = model_from(text, domains=["local"], **WEIGHTS)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


@pytest.fixture
def read(tmp_path):
    return lambda text: read_onnx(saved(named(text), tmp_path), ReadOptions())


@pytest.fixture
def kept_off(read):
    """The names of the nodes that a model keeps off, by cause."""

    def find(text, computes_in=NPU):
        causes = {}
        for name, finding in hazards(read(text), computes_in).items():
            causes.setdefault(finding.cause, []).append(name)
        return {cause: " ".join(names) for cause, names in causes.items()}

    return find


HASH = """g (int64[4] id) => (y) {
    mixed = Mul(id, prime) bucket = Mod(mixed, hundred) row = Gather(table, bucket) y = MatMul(row, w)
}"""
DURATIONS = """g (float[1, 8] x) => (y) {
    hidden = MatMul(x, w) raw = Exp(hidden) steps = Ceil(raw) total = ReduceSum<keepdims = 0>(steps)
    count = Cast<to = 7>(total) frames = Range(zero, count, one) rows = Gather(table, frames) y = MatMul(rows, w)
}"""
NOISE = "g (float[1, 8] x) => (y) { a = MatMul(x, w) noise = RandomNormalLike(a) y = Add(a, noise) }"


@pytest.mark.parametrize(
    "text",
    [
        "g (int64[n] a) => (y) { b = Unsqueeze(a, zeros) c = Add(b, two) y = Gather(table, c) }",
        "g (int64[1, n] a) => (y) { b = Slice(a, ones, end, ones) y = Gather(table, b) }",
        "g (int64[n] a) => (y) { b = Cast<to = 1>(a) c = Sub(unit, b) d = Cast<to = 9>(c) y = Where(d, half, c) }",
        "g (int64[n] a, float[n] x) => (y) { b = Equal(a, zero) y = Where(b, half, x) }",
        "g (int64[n] mask) => (y) { b = CumSum(mask, zero) c = Mul(b, mask) y = Sub(c, one) }",
        "g (int64[n] position_ids) => (y) { b = Cast<to = 1>(position_ids) y = Mul(b, half) }",
        "g (int64[16] mask) => (y) { a = CumSum(mask, zero) b = Cast<to = 1>(a) y = Sin(b) }",
        "g (float[8] x) => (y) { a = MatMul(x, w) y = Sin(a) }",
        "g (int64[1] a, float[n] x) => (y) { n = Size(x) all = Range(zero, n, one) y = Less(all, a) }",
        "g (float[n, m] x) => (y) { s = Shape(x) a = Gather(s, zero) b = Gather(s, one) y = Mul(a, b) }",
        "g (float[n] x) => (y) { n = Size(x) y = Mod(n, hundred) }",
        "g (int32[4] a, int32[4] b) => (y) { y = Mul(a, b) }",
        "g (int64[1] a, float[n] x) => (y) { b = Add(a, two) y = Slice(x, a, b) }",
        "g (int64[n] stamps) => (y) { y = Shape(stamps) }",
        "g (float[8] x) => (y) { a = Greater(x, half) y = Where(a, x, half) }",
        "g (float[8] x) => (y) { a = Div(x, scale) b = Round(a) c = Mul(b, scale) y = MatMul(c, w) }",
        "g (float[8] x) => (y) { a = Dropout(x, half) y = Relu(a) }",
        "g (double[8] x) => (y) { y = Mul(x, x) }",
    ],
)
def test_indices_masks_positions_lengths_and_plain_floats_may_go(kept_off, text):
    assert kept_off(text) == {}


@pytest.mark.parametrize(
    ("text", "wide"),
    [
        (HASH, "mixed bucket"),
        ("g (int64[4] a, int64[4] b) => (y) { c = Mul(a, b) y = Gather(table, c) }", "c"),
        ("g (int64[4] now, int64[4] then) => (y) { age = Sub(now, then) y = Gather(table, age) }", "age"),
        ("g (int64[4] a) => (y) { y = Unsqueeze(a, zeros) }", "y"),
        ("g (int64[4] mask) => (y) { y = BitwiseAnd(mask, hundred) }", "y"),
        ("g (int64[4] a) => (y, z) { y = Equal(a, zero) z = Add(a, one) }", "y z"),
        ("g (int32[4] a) => (y) { b = Cast<to = 7>(a) y = Mul(b, two) }", "y"),
        ("g (float[n] x) => (y) { n = Size(x) y = Mul(n, prime) }", "y"),
        ("g (int64[2] a) => (y, stamp) { i = Gather(a, zero) y = Gather(table, i) stamp = Gather(a, one) }", "i stamp"),
        ("g (int64[4] a) => (y, z) { y = Gather(words, a) b = Mul(a, prime) z = Greater(b, prime) }", "b z"),
        ("g (float[4] x, int64[1] a) => (y) { y = Slice(x, zeros, a) }", "y"),
        ("g (float[4] x, int64[1] mask) => (y) { b = Mul(mask, end) y = Slice(x, zeros, b) }", "b y"),
    ],
)
def test_hashes_timestamps_and_products_stay_off(kept_off, text, wide):
    assert kept_off(text) == {"wide-integers": wide}


def test_a_large_table_of_wide_integers_stays_off(tmp_path):
    for largest, names in ((2**31 - 1, []), (2**31, ["y"])):
        model = model_from("g (int64[4] i) => (y) { [y] y = Gather(ids, i) }", ids=largest - np.arange(5000))
        assert list(hazards(read_onnx(saved(model, tmp_path), ReadOptions()), NPU)) == names


ROTARY = """g (int64[8, 8] position_ids, float[8, 8] x) => (y) {
    turned = Transpose(position_ids) position = Cast<to = 1>(turned) angle = MatMul(position, w)
    sine = Sin(angle) cosine = Cos(angle) a = Mul(x, sine) y = Add(a, cosine)
}"""


def test_a_rotary_embedding_stays_off_though_the_samples_have_only_early_positions(kept_off, tmp_path):
    assert kept_off(ROTARY) == {"rounding": "turned position angle sine cosine"}
    assert kept_off(ROTARY, ["int32"]) == {}
    model, bundle = named(ROTARY), tmp_path / "bundle"
    early = {"position_ids": np.eye(8, dtype=np.int64), "x": floats(8, 8)}
    late = early | {"position_ids": early["position_ids"] * 1000}
    partita.partition(model, DEVICES, samples=[early], out=bundle)
    assert np.allclose(run_narrowed(bundle, DEVICES, late)["y"], run_whole(model, late)["y"], atol=0.01)


def test_a_timestamp_is_scaled_before_it_goes(kept_off):
    text = """g (int64[8] stamp, float[8] x) => (y) {
        seconds = Cast<to = 1>(stamp) days = Mul(seconds, scale)
        both = Add(days, x) soft = Tanh(both) y = MatMul(soft, w)
    }"""
    assert kept_off(text) == {"wide-integers": "seconds", "overflow": "days both"}


def test_integers_that_go_through_floats_stay_off_if_they_may_be_rounded(kept_off):
    text = "g (int64[4] id) => (row, y) {{ row = Gather({}, id) a = Cast<to = 1>(id) {} }}"
    for use in ("y = Equal(a, unit)", "y = Unsqueeze(a, zeros)"):
        assert kept_off(text.format("words", use)) == {"decision": "a y"}
        assert kept_off(text.format("table", use)) == {}
    assert kept_off(text.format("words", "y = Mod(id, hundred)").replace("a = Cast<to = 1>(id)", "")) == {
        "rounding": "y"
    }


def test_all_the_floats_behind_a_size_stay_off(read, kept_off):
    assert kept_off(DURATIONS) == {"decision": "hidden raw steps total count"}
    assert hazards(read(DURATIONS), NPU)["hidden"].tensor == "raw"


def test_floats_from_shapes_stay_off_without_the_tensor_that_has_the_shape(kept_off):
    text = """g (float[n, 8] x) => (y) {
        a = MatMul(x, w) shape = Shape(a) sizes = Cast<to = 1>(shape) halved = Mul(sizes, half) whole = Floor(halved)
        wanted = Cast<to = 7>(whole) y = Resize(a, "", "", wanted)
    }"""
    assert kept_off(text) == {"decision": "sizes halved whole wanted"}


def test_a_classifier_keeps_its_backbone(kept_off):
    text = """g (float[1, 8] x) => (y) {
        a = Relu(x) b = MatMul(a, w) c = Add(a, b) d = MatMul(c, w) e = Add(c, d) p = Softmax(e) y = ArgMax<axis = 1>(p)
    }"""
    assert kept_off(text) == {"decision": "e p y"}


def test_a_detector_keeps_its_backbone(kept_off):
    text = """g (float[8] x) => (y, z) {
        logits = MatMul(x, w) scores = Sigmoid(logits) sure = Greater(scores, half) found = NonZero(sure)
        y = Gather(table, found) best, places = TopK(scores, twos)
        place = Cast<to = 1>(places) halved = Mul(place, half) row = Cast<to = 7>(halved) z = Gather(table, row)
    }"""
    assert kept_off(text) == {"decision": "scores sure best place halved row"}


def test_a_quantized_unit_stays_off_whole_and_one_that_shares_its_input_does_not(kept_off):
    text = """g (uint8[8] x) => (y, z) {
        a = DequantizeLinear(x, scale, point) gate = Sigmoid(a) q = QuantizeLinear(gate, scale, point)
        b = DequantizeLinear(q, scale, point) index = Cast<to = 7>(b) y = Gather(table, index)
        other = Tanh(a) z = QuantizeLinear(other, scale, point)
    }"""
    assert kept_off(text) == {"decision": "gate index"}


def test_the_floats_behind_a_branch_stay_off(kept_off):
    text = """g (float[8] x) => (y) {
        a = MatMul(x, w) top = ReduceMax<keepdims = 0>(a) sure = Greater(top, half) b = Tanh(x)
        y = If(sure) <then_branch = t () => (float[8] p) { p = Relu(b) },
                      else_branch = e () => (float[8] q) { q = Neg(b) }>
    }"""
    assert kept_off(text) == {"decision": "a top sure"}


def test_an_index_in_one_branch_may_be_a_hash_in_the_other(kept_off):
    text = """g (int64[4] id, bool known) => (y) {{
        a = Unsqueeze(id, zeros)
        y = If(known) <then_branch = t () => (float[1, 4, 8] p) {{ p = Gather(words, a) }},
                       else_branch = e () => (float[1, 4, 8] q) {{ {} q = Gather(table, row) }}>
    }}"""
    assert kept_off(text.format("row = Identity(a)")) == {}
    assert kept_off(text.format("row = Mod(a, hundred)")) == {"wide-integers": "a y"}


def test_what_a_loop_carries_decides_in_a_later_iteration(kept_off):
    text = """g (float[8] x, bool go) => (y) {
        start = MatMul(x, w) rate = Sigmoid(x) shown = Tanh(x)
        left, rows = Loop(hundred, go, start) <body = b (int64 i, bool c, float[8] s) => (more, t, r) {
            top = ReduceMax<keepdims = 0>(s) more = Greater(top, half) t = Mul(s, rate) r = Add(s, shown)
        }>
        y = Relu(rows)
    }"""
    assert kept_off(text) == {"decision": "start rate left"}


def test_a_scan_is_followed_row_by_row(kept_off):
    text = """g (int64[3, 4] ids, int64[4] state) => (y) {{
        moved = Transpose<perm = [0, 1]>(ids)
        y = Scan(moved) <num_scan_inputs = 1, body = b (int64[4] row) => (float[4, 8] r) {{ {} r = Gather(table, i) }}>
    }}"""
    assert kept_off(text.format("i = Add(row, one)")) == {}
    assert kept_off(text.format("i = Mod(row, hundred)")) == {"wide-integers": "moved y"}


def test_each_call_of_a_function_is_judged_by_its_own_operands(kept_off):
    text = """g (float[8] x, int64[4] mask, int64[4] stamp) => (y, z, n) {
        y = local.twice(mask) z = local.twice(stamp) n = local.noisy(x)
    }
    <domain: "local", opset_import: ["" : 18]> twice (a) => (b) { b = Add(a, a) }
    <domain: "local", opset_import: ["" : 18]> noisy (a) => (b) { r = RandomUniformLike(a) b = Add(a, r) }"""
    assert kept_off(text) == {"wide-integers": "z", "random": "n"}


@pytest.mark.parametrize(
    ("computes_in", "causes"),
    [
        (["float32", "int64"], []),
        (["int32"], ["random", "wide-integers"]),
        (["bfloat16"], ["decision", "random", "rounding"]),
    ],
)
def test_only_what_the_device_narrows_counts(kept_off, computes_in, causes):
    assert sorted({cause for text in (HASH, DURATIONS, NOISE) for cause in kept_off(text, computes_in)}) == causes


def one_hot(value):
    return np.float32([[value, 0, 0, 0, 0, 0, 0, 0]])


# Each has a sample on which the device is right, and an input on which it isn't.
UNSEEN = {
    "a hash": (
        """g (int64[2] a) => (y) {
            mixed = Mul(a, prime) turns = Div(mixed, hundred) whole = Mul(turns, hundred) row = Sub(mixed, whole)
            rows = Gather(table, row) y = MatMul(rows, w)
        }""",
        np.int64([1, 2]),
        np.int64([5000, 6001]),
    ),
    "a timestamp that is only moved": (
        """g (int64[2] a) => (y, z) {
            y = Unsqueeze(a, zeros) late = Greater(a, one) b = Where(late, half, unit) z = Exp(b)
        }""",
        np.int64([1, 2]),
        np.int64([1_700_000_000_123, 2]),
    ),
    "a remainder": (
        "g (int64[2] a) => (y, z) { z = Gather(words, a) row = Mod(a, hundred) y = Gather(table, row) }",
        np.int64([1, 2]),
        np.int64([4099, 2049]),
    ),
    "a rounded index": (
        """g (float[1, 8] a) => (y) {
            b = Mul(a, half) whole = Floor(b) row = Cast<to = 7>(whole) rows = Gather(table, row) y = MatMul(rows, w)
        }""",
        one_hot(5),
        one_hot(5.9995),
    ),
    "a near tie": (
        "g (float[1, 8] a) => (y, z) { p = Softmax(a) y = ArgMax<axis = 1>(p) z = MatMul(a, w) }",
        one_hot(1),
        one_hot(-0.0001),
    ),
}


@pytest.mark.parametrize(
    ("kind", "on_qnn"),
    [
        *((kind, False) for kind in UNSEEN if kind != "a remainder"),  # The emulation's Mod is exact.
        *(pytest.param(kind, True, marks=pytest.mark.slow) for kind in UNSEEN),
    ],
)
def test_a_plan_is_right_on_inputs_that_no_sample_showed(tmp_path, kind, on_qnn):
    text, sample, unseen = UNSEEN[kind]
    devices = DEVICES
    if on_qnn:
        require("qnn")
        devices = asking("qnn", QNN["options"])
    model, feed = saved(named(text), tmp_path), {"a": unseen}

    def is_right(bundle, **options):
        plan = partita.partition(model, devices, out=bundle, **options)
        assert "npu" in [subgraph.device for subgraph in plan.subgraphs]
        if on_qnn:
            with partita.Executor.open(bundle) as executor:
                got = executor.run(feed)
        else:
            got = run_narrowed(bundle, devices, feed)
        return all(np.allclose(got[name], want, rtol=0, atol=0.05) for name, want in run_whole(model, feed).items())

    assert is_right(tmp_path / "checked", samples=[{"a": sample}])
    assert not is_right(tmp_path / "unchecked", min_sqnr_db="none")


HALF_NOISE = "g (float16[8] x) => (y) { noise = RandomNormalLike<dtype = 10>(x) y = Add(x, noise) }"


@pytest.mark.parametrize("text", [NOISE, HALF_NOISE])
def test_noise_is_drawn_on_the_cpu(tmp_path, text):
    plan = partita.partition(saved(named(text), tmp_path), DEVICES)
    assert [subgraph.nodes for subgraph in plan.subgraphs if subgraph.device == "cpu"] == [["noise"]]


def test_shape_arithmetic_between_nodes_that_stay_off_follows_them(tmp_path):
    text = """g (float[n, 8] x) => (y) {
        a = Sigmoid(x) shape = Shape(a) b = Expand(half, shape) c = Add(a, b)
        index = Cast<to = 7>(c) rows = Gather(table, index) y = MatMul(rows, w)
    }"""
    plan = partita.partition(saved(named(text), tmp_path), DEVICES, assume={"n": 500})
    assert [subgraph.device for subgraph in plan.subgraphs] == ["cpu", "npu"]
    assert "y" in plan.subgraphs[1].nodes
