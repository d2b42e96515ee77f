"""The C++ headers, through the program that uses them."""

import json
import os
import shutil
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import partita
from benchmarks.real_models import devices_by_name, download, inputs_for
from benchmarks.stock_apps import AppError, build_cpp, in_cpp
from tests.support import decoders, variants
from tests.support.causal_decoders import causal_decoder
from tests.support.command import partition
from tests.support.exported import exported
from tests.support.onnx_models import CPU, floats, model_from, npu, saved
from tests.support.onnx_oracle import run_whole
from tests.support.providers import AROUND_DET, QNN, WEBGPU, require, with_a_determinant

PREFIX = os.environ.get("ONNXRUNTIME_PREFIX")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PREFIX, reason="set ONNXRUNTIME_PREFIX: see examples/cpp/build.sh"),
]
UNCHECKED = ("--min-sqnr-db", "none")
on_each_provider = pytest.mark.parametrize("runtime", [WEBGPU, QNN], ids=lambda runtime: runtime["provider"])


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_cpp(PREFIX, tmp_path_factory.mktemp("cpp"))


@pytest.fixture
def bundle(tmp_path):
    return tmp_path / "bundle"


@pytest.fixture
def run(program, bundle, tmp_path):
    """Gives the outputs of each feed in turn as pairs, and keeps the warnings in `run.warnings`."""

    def run(*feeds, providers=()):
        inputs = json.loads((bundle / "plan.json").read_text())["inputs"]
        steps = [[feed.get(name) for name in inputs] for feed in feeds]
        outputs, run.warnings = in_cpp(program, bundle, steps, tmp_path, providers)
        return outputs

    return run


def assert_close(got, wanted, tolerance=1e-5):
    assert [name for name, _ in got] == [name for name, _ in wanted]
    for (_, value), (_, other) in zip(got, wanted, strict=True):
        np.testing.assert_allclose(value, other, tolerance, tolerance, strict=True)


def edit_plan(bundle, change):
    plan = json.loads((bundle / "plan.json").read_text())
    change(plan)
    (bundle / "plan.json").write_text(json.dumps(plan))


def test_tensors_with_several_roles(run, bundle, tmp_path):
    model = model_from(
        """g (float[2] unused, float[n, 3] x) => (bool[n, 3] z, float[n, 3] y, float[n, 3] x) {
            y = Relu(x)
            w = Neg(y)
            z = Less(w, y)
        }"""
    )
    feed = {"unused": floats(2), "x": floats(4, 3)}
    assert len(partition(saved(model, tmp_path), npu("Relu", "Less"), bundle)["subgraphs"]) == 3
    np.testing.assert_equal(dict(run(feed)), run_whole(model, feed))
    with pytest.raises(AppError, match="the input x is missing"):
        run({"unused": floats(2)})


@pytest.mark.downloads
def test_minilm(run, bundle):
    feed = inputs_for("minilm")
    assert len(partition(download("minilm"), devices_by_name(), bundle)["subgraphs"]) > 1
    assert_close(run(feed), list(partita.run(bundle, feed).items()))


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_a_bundle_of_an_earlier_release(run, bundle, version):
    zipfile.ZipFile(Path(__file__).parents[1] / "formats" / "samples" / version / "bundle.zip").extractall(bundle)
    inputs = [each for each in partita.load_plan(bundle).tensors if each.role == "input"]
    feed = {each.name: floats(*each.shape) for each in inputs}
    assert_close(run(feed), list(partita.run(bundle, feed).items()))


@pytest.mark.parametrize("is_recorded", [True, False])
def test_no_optimizer_changes_a_result(run, bundle, tmp_path, is_recorded):
    text = """g (float[2, 4] x) => (y) {
        t = Transpose<perm = [1, 0]>(x) p = Pad(t, pads, zero, last) y = Transpose<perm = [1, 0]>(p)
    }"""
    model, feed = model_from(text, pads=[2, 1], zero=np.float32(0), last=[1]), {"x": floats(2, 4)}
    partition(saved(model, tmp_path), [CPU], bundle)
    if not is_recorded:
        edit_plan(bundle, lambda plan: plan["subgraphs"][0].pop("session_config"))
    np.testing.assert_equal(dict(run(feed)), run_whole(model, feed))


def test_a_quantized_piece_takes_empty_rows(run, bundle, tmp_path):
    text = """g (float[2, n] x, float[n] w) => (y) {
        a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z) c = QuantizeLinear(w, s, z)
        d = DequantizeLinear(c, s, z) e = Add(b, d) f = QuantizeLinear(e, s, z) y = DequantizeLinear(f, s, z)
    }"""
    model, feed = model_from(text, s=np.float32(0.25), z=np.uint8(8)), {"x": floats(2, 0), "w": floats(0)}
    partition(saved(model, tmp_path), [CPU], bundle)
    np.testing.assert_equal(dict(run(feed)), run_whole(model, feed))


def test_a_piece_that_the_optimizers_fail_on_still_loads(run, bundle, tmp_path):
    text = """g (float[2, 3] x) => (y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) t = Transpose(d) y = Neg(t)
    }"""
    model, feed = model_from(text, 21, s=np.float32(0.25), z=np.int8(0)), {"x": floats(2, 3)}
    partition(saved(model, tmp_path), [CPU], bundle)
    np.testing.assert_equal(run(feed), [("y", -np.round(4 * feed["x"].T) / 4)])


def test_a_cache_grows_from_nothing(run, bundle, tmp_path):
    model = decoders.decoder()
    plan = partition(saved(model, tmp_path), npu("MatMul", "Concat"), bundle, "--state", "auto")
    feeds = [{"input_ids": np.array([tokens])} for tokens in ([3, 14, 15], [9], [2])]
    cache, wanted = {each["input"]: floats(1, 1, 0, decoders.WIDTH) for each in plan["state"]}, []
    for feed in feeds:
        outputs = run_whole(model, feed | cache)
        cache = {each["input"]: outputs[each["output"]] for each in plan["state"]}
        wanted.append(("logits", outputs["logits"]))
    assert_close(run(*feeds), wanted, 1e-2)


def test_state_is_sized_by_the_feed_or_given_once(run, bundle, tmp_path):
    partition(saved(decoders.recurrent(), tmp_path), npu("MatMul"), bundle, "--state", "h_out=h", "--state", "bias")
    steps = decoders.recurrent_steps(3)
    first, *later = (feed for feed, _, _ in steps)
    assert_close(run(first | {"bias": decoders.BIAS}, *later), [("y", y) for _, y, _ in steps])
    with pytest.raises(AppError, match='give the first value of the state "bias"'):
        run(first, *later)


def test_variants_share_their_state(run, bundle, tmp_path):
    model = variants.static_decoder()
    partita.partition(model, variants.static_npu(), out=bundle, variant=variants.STEPS, state="auto")
    wanted = variants.generated_whole(model)
    tokens = [variants.PROMPT, *([logits[-1].argmax()] for logits in wanted[:-1])]
    positions = np.split(np.arange(variants.CACHE), range(len(variants.PROMPT), variants.CACHE))
    feeds = [{"tokens": np.array(new), "positions": at} for new, at in zip(tokens, positions, strict=True)]
    assert_close(run(*feeds), [("logits", logits) for logits in wanted], 1e-3)
    with pytest.raises(AppError, match=r'doesn\'t take the shapes {"positions":\[2\],"tokens":\[2\]}'):
        run({"tokens": np.array([1, 2]), "positions": np.array([0, 1])})


def test_a_value_that_is_built_in_is_not_fed(run, bundle, tmp_path):
    model = model_from("g (float[2] x, float k) => (float[2] y) { y = Mul(x, k) }")
    partition(saved(model, tmp_path), [CPU], bundle, "--value", "k=2")
    np.testing.assert_equal(run({"x": floats(2)}), [("y", 2 * floats(2))])
    with pytest.raises(AppError, match="have the value of k built in"):
        run({"x": floats(2), "k": np.array(3, np.float32)})


@pytest.mark.parametrize(
    ("runtime", "fault"),
    [
        (QNN | {"strict": True}, "onnxruntime has no provider qnn"),
        ({"provider": "cuda"}, "onnxruntime has no provider cuda"),
        ({"provider": "qnn", "options": {"backend_path": "/opt/libOwn.so"}}, "backend_path .* your app must give it"),
    ],
)
def test_the_cpu_never_stands_in_for_a_provider(run, bundle, tmp_path, runtime, fault):
    partition(saved(with_a_determinant(), tmp_path), npu(*AROUND_DET, runtime=runtime), bundle, *UNCHECKED)
    with pytest.raises(AppError, match=fault):
        run({"x": floats(8, 8)})


def test_a_chip_without_a_provider_is_a_warning(run, bundle, tmp_path):
    partition(saved(with_a_determinant(), tmp_path), "qnn-htp", bundle, *UNCHECKED)
    run({"x": floats(8, 8)})
    assert "names no provider, so the CPU stands in" in run.warnings


def test_a_fixed_cache_is_refused(run, bundle, tmp_path):
    partition(saved(causal_decoder(), tmp_path), [CPU], bundle, "--cache", 8, "--prompt-chunk", 1)
    with pytest.raises(AppError, match="has a fixed cache"):
        run({})


@on_each_provider
def test_pieces_run_on_a_plug_in(run, bundle, tmp_path, runtime):
    require(runtime["provider"])
    devices, feed = npu(*AROUND_DET, runtime=runtime | {"strict": True}), {"x": floats(8, 8)}
    partition(saved(with_a_determinant(), tmp_path), devices, bundle, *UNCHECKED)
    wanted = dict(partita.run(bundle, feed))
    assert not np.array_equal(wanted["y"], run_whole(with_a_determinant(), feed)["y"]), "The CPU would round the same."
    np.testing.assert_equal(dict(run(feed, providers=[runtime["provider"]])), wanted)
    assert "declined" not in run.warnings
    edit_plan(bundle, lambda plan: plan["instances"][0].pop("provider_options"))
    np.testing.assert_equal(dict(run(feed, providers=[runtime["provider"]])), wanted)
    if runtime is QNN:
        partita.compile(bundle, tmp_path / "compiled")
        shutil.rmtree(bundle)
        (tmp_path / "compiled").rename(bundle)
        np.testing.assert_equal(dict(run(feed, providers=["qnn"])), wanted)


@on_each_provider
def test_a_declined_node_is_a_warning_or_with_strict_an_error(run, bundle, tmp_path, runtime):
    require(runtime["provider"])
    feed, providers = {"x": floats(8, 8)}, [runtime["provider"]]
    partition(saved(with_a_determinant(), tmp_path), npu(*AROUND_DET, "Det", runtime=runtime), bundle, *UNCHECKED)
    run(feed, providers=providers)
    assert "so the CPU stands in: det (Det)" in run.warnings
    edit_plan(bundle, lambda plan: plan["instances"][0]["runtime"].update(strict=True))
    with pytest.raises(AppError, match=r"runtime.strict forbids: det \(Det\)"):
        run(feed, providers=providers)


@pytest.mark.parametrize("runtime", [{"provider": "cpu"}, WEBGPU, QNN], ids=lambda runtime: runtime["provider"])
def test_an_export(program, tmp_path, runtime):
    require(runtime["provider"])
    feed, providers = {"x": floats(8, 8)}, {runtime["provider"]} - {"cpu"}
    app = exported(tmp_path, with_a_determinant(), npu(*AROUND_DET, runtime=runtime))
    run = partial(in_cpp, program, tmp_path / "app" / "app.session.json", [[feed["x"]]], tmp_path)
    np.testing.assert_equal(dict(run(providers)[0]), app.run(feed))
    if providers:
        with pytest.raises(AppError, match="onnxruntime has no provider"):
            run()
    (tmp_path / "app" / "app.session.json").write_text(json.dumps(app.settings | {"min_onnxruntime": "1.100"}))
    with pytest.raises(AppError, match=r"needs onnxruntime 1\.100"):
        run(providers)
