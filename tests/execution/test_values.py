"""Every kind of value, as an input, at a cut and as an output; and inputs that are wrong."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from partita import Executor, PartitaError
from tests.support.bundles import bundle_of, devices_for, npz, plan_of
from tests.support.command import partita
from tests.support.onnx_models import floats, model_from
from tests.support.onnx_oracle import assert_same, run_whole

X = np.array([1, -2, 3], np.float32)


def run_file(bundle, *flags, **arrays):
    out = bundle.parent / "out.npz"
    outcome = partita("run", bundle, "--inputs", npz(bundle.parent / "in.npz", **arrays), "--out", out, *flags)
    assert outcome.status == 0, outcome.err
    return dict(np.load(out))


def verified(bundle):
    return partita("verify", bundle, "--model", bundle.parent / "model.onnx", "--json").json()["passed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bfloat16", "bfloat16"), ("float8e4m3fn", "float8_e4m3fn"), ("float8e5m2", "float8_e5m2"), ("int4", "int4")],
)
def test_types_that_numpy_lacks(tmp_path, name, dtype):
    number = getattr(TensorProto, name.upper())
    text = f"""g ({name}[3] x) => ({name}[3] narrow, float[3] y, {name}[3] x) {{
        wide = Cast<to = 1>(x) negated = Neg(wide) narrow = Cast<to = {number}>(negated) y = Cast<to = 1>(narrow)
    }}"""
    model = model_from(text, opset=21)
    model.graph.node[3].name = "last"
    bundle = bundle_of(tmp_path, model, devices_for(["Neg"], nodes=["last"]))
    assert any(each["role"] == "internal" and each["dtype"] == dtype for each in plan_of(bundle)["tensors"])
    x = X.astype(getattr(ml_dtypes, dtype))
    with Executor.open(bundle) as executor:
        outputs = executor.run({"x": x})
    assert outputs["narrow"].dtype == outputs["x"].dtype == x.dtype
    assert [outputs[key].astype(float).tolist() for key in ("narrow", "y", "x")] == [[-1, 2, -3]] * 2 + [[1, -2, 3]]
    assert run_file(bundle, x=X)["narrow"].tolist() == [-1, 2, -3]
    assert verified(bundle)


MIXED = """g (seq(float[3]) items, optional(float[3]) maybe, string[2] words, bool flag, float16 half)
    => (seq(float[3]) more, bool present, string[4] twice, bool other, float16 same, optional(float[3]) kept) {
    items2 = Identity(items) maybe2 = Identity(maybe) words2 = Identity(words) flag2 = Identity(flag)
    half2 = Identity(half) kept = Identity(maybe)
    three = Constant<value = float[3] {1, 2, 3}>()
    more = SequenceInsert(items2, three) present = OptionalHasElement(maybe2)
    twice = Concat<axis = 0>(words2, words2) other = Not(flag2) same = Abs(half2)
    %s
}"""


@pytest.mark.slow
@pytest.mark.parametrize("beside_bfloat16", [False, True])
@pytest.mark.parametrize(("items", "maybe"), [([X, -X], X), ([], None)])
def test_sequences_optionals_strings_and_scalars(tmp_path, items, maybe, beside_bfloat16):
    model = model_from(MIXED % "")
    feed = {"items": items, "maybe": maybe, "words": np.array(["é", ""], object)}
    feed |= {"flag": np.array(True), "half": np.array(-1.5, np.float16)}
    wanted = run_whole(model, feed)
    if beside_bfloat16:
        # Both pieces then have an output that only an OrtValue can hold.
        more = "b = Cast<to = 16>(half2) narrow = Transpose(b)"
        model = model_from(MIXED.replace("kept) {", "kept, bfloat16 narrow) {") % more)
    bundle = bundle_of(tmp_path, model, devices_for(["Identity", "Cast"]))
    with Executor.open(bundle) as executor:
        outputs = executor.run(feed)
    assert outputs.pop("narrow", -1.5) == -1.5
    assert_same(outputs, wanted)
    arrays = {f"items[{n}]": item for n, item in enumerate(items)} or {"items[]": []}
    arrays |= {} if maybe is None else {"maybe": maybe}
    saved = run_file(bundle, **arrays, words=["é", ""], flag=True, half=feed["half"])
    assert saved[f"more[{len(items)}]"].tolist() == [1, 2, 3]
    assert saved["twice"].tolist() == ["é", "", "é", ""]
    assert ("kept" in saved) == saved["present"] == (maybe is not None)
    assert verified(bundle)


def test_maps(tmp_path):
    text = """g (map(int64, float) counts) => (seq(map(int64, float)) y) {
        row = ai.onnx.ml.DictVectorizer<int64_vocabulary = [1, 2]>(counts)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(row)
    }"""
    bundle = bundle_of(tmp_path, model_from(text, domains=["ai.onnx.ml"]), devices_for(["ai.onnx.ml:ZipMap"]))
    saved = run_file(bundle, **{"counts.keys()": [2], "counts.values()": [0.5]})
    assert {key: array.tolist() for key, array in saved.items()} == {"y[0].keys()": [7, 8], "y[0].values()": [0, 0.5]}
    assert verified(bundle)


def test_an_input_that_is_an_output_beside_bfloat16_is_copied(tmp_path):
    model = model_from("g (float[3] x) => (float[3] x, bfloat16[3] y) { y = Cast<to = 16>(x) }")
    with Executor.open(bundle_of(tmp_path, model, devices_for())) as executor:
        got = executor.run({"x": X})["x"]
    assert (got.tolist(), np.shares_memory(got, X)) == (X.tolist(), False)


def test_outputs_that_are_inputs_or_weights_belong_to_the_caller(tmp_path):
    model = model_from("g (float[3] file) => (float[3] file, float[3] w) {}", w=X)
    bundle = bundle_of(tmp_path, model, devices_for())
    with Executor.open(bundle) as executor:
        for _ in range(2):
            outputs = executor.run({"file": X})
            assert_same(outputs, {"file": np.float32([1, -2, 3]), "w": X})
            for array in outputs.values():
                array[:] = 0


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    text = """g (float[N, 2] pixels, int64 rate, float[2] bias) => (float[N, 2] y) {
        scale = Cast<to = 1>(rate) scaled = Mul(pixels, scale) y = Add(scaled, bias)
    }"""
    model = model_from(text, bias=np.float32([1, 1]))
    return bundle_of(tmp_path_factory.mktemp("strict"), model, devices_for(["Mul"]), "--value", "rate=3")


PIXELS = np.float32([[1, 2], [3, 4]])


@pytest.mark.parametrize(
    "feed",
    [
        {"pixels": PIXELS},
        {"pixels": PIXELS, "rate": np.array(3)},
        {"pixels": PIXELS.tolist(), "rate": 3},
        {"pixels": np.asfortranarray(PIXELS)},
        {"pixels": PIXELS.astype(">f4")},
    ],
)
def test_one_input_in_many_forms(strict, feed):
    with Executor.open(strict) as executor:
        assert executor.run(feed)["y"].tolist() == [[4, 7], [10, 13]]


@pytest.mark.parametrize(
    ("feed", "said"),
    [
        ({}, r'Missing input: "pixels" \(float32 \[N, 2\]\)'),
        ({"pixel": PIXELS}, 'Did you mean "pixels"'),
        ({"pixels": PIXELS.astype(float)}, "is float64, and the model takes float32"),
        ({"pixels": None}, "is None"),
        ({"pixels": floats(2, 3)}, r"shape \[2, 3\], and the bundle takes \[N, 2\]"),
        ({"pixels": floats(2)}, r"shape \[2\]"),
        ({"pixels": [[1], [1, 2]]}, "not a rectangular"),
        ({"pixels": PIXELS, "bias": floats(2)}, "frozen as a weight"),
        ({"pixels": PIXELS, "rate": 4}, "fixed to 3"),
        ({"pixels": PIXELS, "rate": 3.5}, "fixed to 3"),
        ([PIXELS], "as a dict"),
    ],
)
def test_wrong_inputs_are_named_also_after_right_ones(strict, feed, said):
    with Executor.open(strict) as executor:
        executor.run({"pixels": PIXELS})
        with pytest.raises(PartitaError, match=said):
            executor.run(feed)


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("pixels = 1"), "not a whole .npz"),
        (lambda path: path.write_bytes(npz(path, pixels=PIXELS).read_bytes()[:-9]), "not a whole .npz"),
        (lambda path: npz(path, pixels=np.array([{}], object)), "pickled"),
        (lambda path: np.savez(path, PIXELS), "Name the arrays"),
        (lambda path: npz(path, **{"pixels[1]": PIXELS}), "from 0"),
    ],
)
def test_a_bad_inputs_file_leaves_the_old_outputs(strict, tmp_path, write, said):
    write(tmp_path / "in.npz")
    (tmp_path / "out.npz").write_text("old")
    outcome = partita("run", strict, "--inputs", tmp_path / "in.npz", "--out", tmp_path / "out.npz")
    assert (outcome.status, (tmp_path / "out.npz").read_text()) == (2, "old")
    assert said in outcome.err


def test_run_does_not_write_over_its_inputs(strict, tmp_path):
    inputs = npz(tmp_path / "in.npz", pixels=PIXELS)
    assert partita("run", strict, "--inputs", inputs, "--out", inputs).status == 2
    assert list(np.load(inputs)) == ["pixels"]
