"""verify's measures and gates, on a bundle that differs from its model by a known error."""

import json

import numpy as np
import pytest

import partita
from tests.support.bundles import bundle_of
from tests.support.command import partita as command
from tests.support.onnx_models import floats, model_from, npu, saved

X = floats(4, 100)


def adding(error):
    return model_from("g (float[4, 100] x) => (float[4, 100] y) { y = Add(x, e) }", e=error.astype(np.float32))


def verified(folder, error, **keywords):
    bundle = bundle_of(folder, adding(error), npu("Add"))
    return partita.verify(bundle, saved(adding(0 * X), folder, "exact.onnx"), {"x": X}, **keywords)


def test_the_measures_are_the_textbooks(tmp_path):
    error = floats(4, 100, seed=1) / 4
    found, got = verified(tmp_path, error, top_k=10).outputs["y"], X + error
    assert found.max_error == pytest.approx(abs(error).max())
    assert found.cosine == pytest.approx((got * X).sum() / np.linalg.norm(got) / np.linalg.norm(X))
    assert found.sqnr_db == pytest.approx(20 * np.log10(np.linalg.norm(X) / np.linalg.norm(error)))
    shared = [len({*ours.argsort()[-10:]} & {*theirs.argsort()[-10:]}) for ours, theirs in zip(got, X, strict=True)]
    assert found.top_k == sum(shared) / 40 < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gate", "loose", "tight"),
    [("max_error", 2, 0.1), ("min_cosine", 0.9, 0.999), ("min_sqnr_db", 10, 20), ("min_top_k", 0.3, 1)],
)
def test_a_gate_stands_in_place_of_the_default_tolerance(gate, loose, tight, tmp_path):
    error = floats(4, 100, seed=1) / 4
    assert verified(tmp_path, error, **{gate: loose}).ok
    assert not verified(tmp_path, error, atol=1e-3, **{gate: loose}).ok
    failed = verified(tmp_path, error, **{gate: tight})
    assert not failed.ok
    assert f"y: fails {gate}" in failed.text()


def test_an_output_that_no_gate_measures_is_still_checked(tmp_path):
    result = verified(tmp_path, 0 * X + 1, min_top_k=1, top_k=100)
    assert not result.ok
    assert "--min-top-k was not checked" in result.text()


def test_no_gate_passes_a_nan(tmp_path):
    error = 0 * X
    error[0, 0] = np.nan
    result = verified(tmp_path, error, min_cosine=0)
    assert not result.ok
    assert json.loads(result.json_text(), parse_constant=pytest.fail)["outputs"]["y"]["sqnr_db"] is None


@pytest.mark.parametrize(("steps", "passes"), [(1, True), (20, False)])
def test_a_quantized_device_may_be_a_step_off(steps, passes, tmp_path):
    def quantizing(shift):
        text = "g (float[4, 100] x) => (uint8[4, 100] y) { a = Add(x, e) y = QuantizeLinear(a, scale, zero) }"
        return model_from(text, e=np.float32(shift * 0.03), scale=np.float32(0.03), zero=np.uint8(128))

    bundle = bundle_of(tmp_path, quantizing(steps), [{"name": "npu", "ops": "*", "runtime": {"provider": "azure"}}])
    result = partita.verify(bundle, saved(quantizing(0), tmp_path, "exact.onnx"), {"x": X})
    assert result.ok == passes
    # On the real numbers: the zero point is no signal.
    assert result.outputs["y"].sqnr_db == pytest.approx(-20 * np.log10(0.03 * steps), abs=1)


@pytest.mark.parametrize("flag", ["--min-cosine=2", "--min-top-k=95", "--top-k=0", "--max-error=nan"])
def test_a_gate_out_of_range_is_refused(flag, tmp_path):
    outcome = command("verify", tmp_path, "--model", tmp_path / "model.onnx", flag)
    assert outcome.status == 2
    assert flag.partition("=")[0] in outcome.err
