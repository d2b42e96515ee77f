import hashlib
import importlib.util

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from benchmarks.real_models import devices_by_name, download
from tests.support.bundles import bundle_of, contents, devices_for, edit_plan, layers, lookup, npz, plan_of
from tests.support.command import partita
from tests.support.onnx_models import floats, model_from, saved


def verify(bundle, *flags, model=None):
    return partita("verify", bundle, "--model", model or bundle.parent / "model.onnx", *flags)


def alter(bundle, number, change, recorded):
    """Changes a piece's first weight. With `recorded`, the plan's hash agrees, so only running can tell."""
    path = bundle / plan_of(bundle)["subgraphs"][number]["file"]
    piece = onnx.load(path)
    weight = piece.graph.initializer[0]
    weight.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(weight).copy()), weight.name))
    onnx.save(piece, path)
    if recorded:
        edit_plan(
            bundle, lambda plan: plan["sha256"].update({path.name: hashlib.sha256(path.read_bytes()).hexdigest()})
        )


def test_a_right_bundle_passes_and_the_terms_are_stated(tmp_path):
    outcome = verify(bundle_of(tmp_path, layers(), devices_for(["MatMul"]), "--shape", "x=5x8"))
    assert outcome.status == 0
    for said in ("y: identical", "x float32 [5, 8]", "rtol 0.0001, atol 0.0001 times", "Optimization level: default"):
        assert said in outcome.out


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("layer", [0, 1, 2])
def test_an_altered_weight_is_traced_to_its_piece(tmp_path, layer, recorded):
    bundle = bundle_of(tmp_path, layers(), devices_for(["MatMul"]))
    alter(bundle, 2 * layer, lambda weight: weight + np.eye(8, dtype=np.float32) * (np.arange(8) == 3), recorded)
    outcome = verify(bundle, "--save-repro", tmp_path / "repro")
    assert outcome.status == 1
    assert f'subgraph {2 * layer} (subgraph_00{2 * layer}.onnx) on "a", at the tensor "m{layer}"' in outcome.out
    inputs = tmp_path / "repro" / "inputs.npz"
    assert partita("run", tmp_path / "repro", "--inputs", inputs, "--out", tmp_path / "got.npz").status == 0
    error = np.abs(np.load(tmp_path / "got.npz")[f"m{layer}"] - np.load(inputs.with_name("expected.npz"))[f"m{layer}"])
    assert np.flatnonzero(error[0] > 1e-4).tolist() == [3]
    assert f"1 of 8 elements differ, largest error {error.max():.3g}" in outcome.out


def test_an_error_too_small_to_fail_where_it_is_made_is_traced_there(tmp_path):
    text = "g (float[4] x) => (float[4] y) { m = Mul(x, one) d = Sub(m, x) y = Div(d, tiny) }"
    bundle = bundle_of(tmp_path, model_from(text, one=np.float32(1), tiny=np.float32(1e-6)), devices_for(["Mul"]))
    alter(bundle, 0, lambda weight: np.asarray(weight + np.float32(1e-6)), recorded=True)
    outcome = verify(bundle)
    assert outcome.status == 1
    assert 'subgraph 0 (subgraph_000.onnx) on "a", at the tensor "m"' in outcome.out
    assert "the model amplifies small errors" in outcome.out


@pytest.mark.parametrize("gain", [1, 1e6])
def test_a_wrong_weight_fails_however_the_model_amplifies_rounding(tmp_path, gain):
    model = model_from("g (float[9] x) => (float[9] y) { m = Mul(x, gain) y = Sin(m) }", gain=np.float32(gain))
    bundle = bundle_of(tmp_path, model, devices_for(["Mul"]))
    alter(bundle, 0, lambda weight: np.asarray(-weight), recorded=True)
    outcome = verify(bundle)
    assert (outcome.status, "amplifies" in outcome.out, "subgraph 0" in outcome.out) == (1, False, True)


def test_a_change_that_the_inputs_do_not_show_still_fails(tmp_path):
    model = model_from("g (int64 i) => (float y) { g = Gather(w, i) y = Neg(g) }", w=floats(4))
    bundle = bundle_of(tmp_path, model, devices_for(["Gather"]))
    alter(bundle, 0, lambda weight: weight * np.float32([1, 1, 1, 2]), recorded=False)
    outcome = verify(bundle, "--inputs", npz(tmp_path / "in.npz", i=0))
    assert outcome.status == 1
    assert "no difference in subgraph 0" in outcome.out


def test_a_piece_that_does_not_load_is_named(tmp_path):
    bundle = bundle_of(tmp_path, layers(), devices_for(["MatMul"]))
    (bundle / "subgraph_003.onnx").write_bytes(b"junk")
    outcome = verify(bundle)
    assert outcome.status == 1
    assert 'load subgraph 3 (subgraph_003.onnx) on "cpu"' in outcome.out


def test_tolerances_can_be_set(tmp_path):
    bundle = bundle_of(tmp_path, layers(), devices_for(["MatMul"]))
    alter(bundle, 0, lambda weight: weight + 1e-3, recorded=True)
    assert [verify(bundle, *flags).status for flags in ((), ("--atol", 1), ("--rtol", "nan"))] == [1, 0, 2]


def test_an_approximated_bundle_is_judged_by_its_own_error(tmp_path):
    model = model_from("g (float[64] x) => (float[64] y) { a = Mul(x, x) g = Gelu(a) y = Add(g, x) }", opset=20)
    devices = devices_for(["Mul", "Add", "Tanh", "Pow"], launch_ms=1)
    bundle = bundle_of(tmp_path, model, devices, "--rewrite", "--approximate")
    result = verify(bundle, "--json").json()
    assert (result["passed"], result["outputs"]["y"]["by_rounding"]) == (True, True)
    assert any("approximation" in note for note in result["notes"])
    assert verify(bundle, "--rtol", 0, "--atol", 1e-6).status == 1


def test_a_random_model_is_said_to_be_and_is_still_checked(tmp_path):
    text = "g (float[9] x) => (float[9] y) { r = RandomNormalLike(x) s = Add(x, r) y = Mul(s, w) }"
    bundle = bundle_of(tmp_path, model_from(text, w=floats(9)), devices_for(["Mul"]))
    outcome = verify(bundle)
    assert (outcome.status, "random (RandomNormalLike)" in outcome.out) == (0, True)
    alter(bundle, 1, np.negative, recorded=True)
    assert "first difference is in subgraph 1" in verify(bundle).out


def test_a_float16_cut_that_overflows_is_explained(tmp_path):
    text = "g (float16[2] x) => (float16[2] y) { big = Mul(x, x) y = Div(big, x) }"
    bundle = bundle_of(tmp_path, model_from(text), devices_for(["Mul"]))
    outcome = verify(bundle, "--inputs", npz(tmp_path / "in.npz", x=np.float16([3, 1000])))
    assert 'cuts at float16 ("big")' in outcome.out
    assert outcome.status == 1
    assert verify(bundle).status == 0


@pytest.mark.parametrize("total", ["total", '"past_sequence_length + 1"'])
def test_made_up_inputs_suit_a_decoder_with_past_keys(tmp_path, total):
    text = f"""g (int64[B, S] input_ids, float[B, {total}] attention_mask, int64[B, S] position_ids,
                  float[B, 1, past_sequence_length, 4] past_key) => (float[B, 1, 4, T] y) {{
        e = Gather(table, input_ids) p = Gather(table, position_ids) s = Add(e, p) key = Unsqueeze(s, one)
        present = Concat<axis = 2>(past_key, key) t = Transpose<perm = [0, 1, 3, 2]>(present)
        y = Mul(t, attention_mask)
    }}"""
    bundle = bundle_of(tmp_path, model_from(text, table=floats(20, 4), one=[1]), devices_for(["Concat"]))
    shapes = verify(bundle, "--json").json()["inputs"]
    assert (shapes["past_key"], shapes["attention_mask"]) == ("float32 [1, 1, 4, 4]", "float32 [1, 12]")


def test_a_model_whose_names_onnxruntime_would_refuse(tmp_path):
    model = model_from('g (float["?", "?"] x) => (float["?", "?"] y) { [n] t = Transpose(x) [n] y = Neg(t) }')
    assert verify(bundle_of(tmp_path, model, devices_for(["Neg"]))).status == 0


def test_names_repeated_inside_a_branch(tmp_path):
    text = """g (float[3] x, bool c) => (float[3] y) { t = Neg(x) y = If(c) <
        then_branch = a () => (float[3] p) { [n] q = Abs(t) [n] p = Neg(q) },
        else_branch = b () => (float[3] r) { r = Abs(t) }
    > }"""
    outcome = verify(bundle_of(tmp_path, model_from(text), devices_for(["Neg"])))
    assert outcome.status == 0, outcome


def test_a_wrong_piece_is_found_also_when_the_outputs_are_tiny(tmp_path):
    text = "g (float[9] x) => (float[9] y) { m = Mul(x, w) y = Div(m, large) }"
    bundle = bundle_of(tmp_path, model_from(text, w=floats(9), large=np.float32(1e7)), devices_for(["Mul"]))
    assert verify(bundle).status == 0
    alter(bundle, 0, np.negative, recorded=True)
    outcome = verify(bundle)
    assert (outcome.status, "first difference is in subgraph 0" in outcome.out) == (1, True)
    assert "smaller than atol" in verify(bundle, "--atol", 1e-5).out


@pytest.mark.parametrize("name", ["bundle", "."])
def test_a_reproduction_replaces_neither_the_bundle_nor_other_files(tmp_path, name):
    bundle = bundle_of(tmp_path, layers(), devices_for(["MatMul"]))
    alter(bundle, 0, np.negative, recorded=True)
    before, outcome = contents(bundle), verify(bundle, "--save-repro", tmp_path / name)
    assert (outcome.status, "--save-repro" in outcome.err, contents(bundle)) == (2, True, before)


def test_a_fixed_value_reaches_the_whole_model(tmp_path):
    text = "g (float[2] x, float gain) => (float[2] y) { m = Mul(x, gain) y = Neg(m) }"
    bundle = bundle_of(tmp_path, model_from(text), devices_for(["Mul"]), "--value", "gain=0.1")
    assert verify(bundle).status == 0
    assert verify(bundle, "--inputs", npz(tmp_path / "in.npz", x=floats(2), gain=np.float32(0.1))).status == 0


def test_faults_of_the_model_or_inputs_are_bad_input(tmp_path):
    bundle = bundle_of(tmp_path, lookup(), devices_for(["Neg"]))
    (tmp_path / "junk.onnx").write_bytes(b"\xff\x01 junk")
    outcomes = {
        "not of this model": verify(bundle, model=saved(layers(), tmp_path, "other.onnx")),
        "junk.onnx": verify(bundle, model=tmp_path / "junk.onnx"),
        "whole model fails": verify(bundle, "--inputs", npz(tmp_path / "in.npz", x=floats(4), i=9)),
    }
    assert [(outcome.status, said in outcome.err) for said, outcome in outcomes.items()] == [(2, True)] * 3


@pytest.mark.parametrize(("shape", "k"), [("b, n", 3), ("N", 100)])
def test_made_up_inputs_suit_a_model_that_needs_several_rows(tmp_path, shape, k):
    model = model_from(
        f"g (float[{shape}] x) => (float y) {{ t, i = TopK(x, k) y = ReduceSum<keepdims = 0>(t) }}", k=[k]
    )
    assert verify(bundle_of(tmp_path, model, devices_for(["TopK"]))).status == 0


def test_a_model_that_no_guess_suits_asks_for_inputs(tmp_path):
    model = model_from("g (float[N] x) => (float[7, 11] y) { y = Reshape(x, shape) }", shape=[7, 11])
    outcome = verify(bundle_of(tmp_path, model, devices_for()))
    assert (outcome.status, "--inputs" in outcome.err) == (2, True)


def test_external_data_behind_links_and_the_text_form(tmp_path):
    for name in ("blobs", "view"):
        (tmp_path / name).mkdir()
    onnx.save(layers(), tmp_path / "view/m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    (tmp_path / "view/w.bin").symlink_to((tmp_path / "view/w.bin").rename(tmp_path / "blobs/0af3"))
    bundle = bundle_of(tmp_path, tmp_path / "view/m.onnx", devices_for(["MatMul"]))
    assert verify(bundle, model=tmp_path / "view/m.onnx").status == 0
    (tmp_path / "m.onnxtxt").write_text(onnx.printer.to_text(layers()), encoding="utf-8-sig")
    assert verify(bundle, model=tmp_path / "m.onnxtxt").status == 0


@pytest.mark.slow
def test_custom_operators_come_from_their_library(tmp_path):
    if not importlib.util.find_spec("onnxruntime_extensions"):
        pytest.skip("needs onnxruntime-extensions")
    from onnxruntime_extensions import get_library_path

    text = "g (float[3] x) => (float[3] y) { a = Abs(x) s = Sub(x, a) n, p = ai.onnx.contrib.NegPos(s) y = Add(n, x) }"
    model, library = model_from(text, domains=["ai.onnx.contrib"]), ("--custom-ops", get_library_path())
    types = ("--tensor-type", "n=float32[3]", "--tensor-type", "p=float32[3]")
    bundle = bundle_of(tmp_path, model, devices_for(["ai.onnx.contrib:NegPos"]), *types)
    run = ("run", bundle, "--inputs", npz(tmp_path / "in.npz", x=np.float32([-1, 0, 2])), "--out", tmp_path / "out.npz")
    assert "--custom-ops" in partita(*run).err
    assert "--custom-ops" in verify(bundle).err
    assert partita(*run, *library).status == 0
    assert np.load(tmp_path / "out.npz")["y"].tolist() == [-3, 0, 2]
    assert verify(bundle, *library).status == 0
    assert partita("bench", bundle, "--model", tmp_path / "model.onnx", "--seconds", 0.01, *library).status == 0


@pytest.mark.slow
@pytest.mark.downloads
def test_minilm(tmp_path):
    model = download("minilm-quantized")
    assert verify(bundle_of(tmp_path, model, devices_by_name()), model=model).status == 0
