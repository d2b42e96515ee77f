"""verify allows for the rounding of onnxruntime's optimizations, and for nothing else."""

import numpy as np
import pytest

import partita
from partita.execution import loaded_piece
from tests.support.bundles import bundle_of, devices_for
from tests.support.onnx_models import floats, model_from, saved

FEED = {"x": floats(64)}


def scaled(last, gain=1):
    """Under `dealt(["Mul"])`, subgraph 0 makes m, and subgraph 1 does `last`."""
    text = f"g (float[64] x) => (float[64] y) {{ m = Mul(x, gain) {last} }}"
    return model_from(text, gain=np.float32(gain), tiny=np.float32(1e-3))


@pytest.fixture
def optimizer_error(monkeypatch):
    """Sets a factor on m, which only an optimized session applies."""

    def set_factor(factor):
        run = loaded_piece.LoadedPiece.run

        def changed(piece, inputs, options):
            made = run(piece, inputs, options)
            is_optimized = int(piece.session.get_session_options().graph_optimization_level) > 0
            return (
                [made[0] * np.float32(factor)] if is_optimized and piece.session.get_outputs()[0].name == "m" else made
            )

        monkeypatch.setattr(loaded_piece.LoadedPiece, "run", changed)

    return set_factor


def verified(folder, model, **keywords):
    return partita.verify(bundle_of(folder, model, devices_for(["Mul"])), model, FEED, **keywords)


@pytest.mark.parametrize(("factor", "passes"), [(1 + 3e-7, True), (1.001, False)])
def test_a_model_may_amplify_rounding_and_nothing_larger(tmp_path, optimizer_error, factor, passes):
    optimizer_error(factor)
    model = scaled("d = Div(m, tiny) y = Sin(d)")
    result = verified(tmp_path, model)
    assert (result.ok, result.fuser, result.outputs["y"].by_rounding) == (passes, "default", passes)
    assert not verified(tmp_path, model, rtol=1e-4).ok


def test_a_small_error_in_a_weight_fails(tmp_path):
    bundle = bundle_of(tmp_path, scaled("y = Neg(m)", 1.001), devices_for(["Mul"]))
    result = partita.verify(bundle, saved(scaled("y = Neg(m)"), tmp_path, "exact.onnx"), FEED)
    assert (result.ok, result.fuser, result.culprit.tensor) == (False, "none", "m")


@pytest.mark.parametrize("factor", [1.5, np.nan])
def test_an_optimized_piece_that_is_wrong_fails(tmp_path, optimizer_error, factor):
    optimizer_error(factor)
    result = verified(tmp_path, scaled("y = Neg(m)"))
    assert (result.ok, result.fuser, result.culprit.subgraph, result.culprit.tensor) == (False, "default", 0, "m")


@pytest.mark.parametrize("in_branch", [False, True])
def test_rounding_that_is_amplified_inside_one_piece_passes(tmp_path, in_branch):
    nodes = "c = Conv(x, w) n = BatchNormalization(c, s, b, b, s) big = Mul(n, gain) r = Sin(big)"
    if in_branch:
        nodes = f"""r = If(flag) <then_branch = t () => (float[1, 8, 6, 6] p) {{ {nodes.replace("r =", "p =")} }},
            else_branch = e () => (float[1, 8, 6, 6] q) {{ q = Neg(x) }}>"""
    text = f"g (float[1, 8, 6, 6] x, bool flag) => (float[1, 8, 6, 6] y) {{ {nodes} y = Neg(r) }}"
    model = model_from(text, w=floats(8, 8, 1, 1), s=abs(floats(8)) + 0.5, b=floats(8), gain=np.float32(1e6))
    result = partita.verify(bundle_of(tmp_path, model, devices_for()), model)
    assert (result.ok, result.fuser, result.outputs["y"].by_rounding) == (True, "default", True)


def test_rounding_that_ends_in_a_nan_fails(tmp_path, optimizer_error):
    optimizer_error(1.001)
    assert not verified(tmp_path, scaled("r = Div(m, x) y = Acos(r)")).ok


@pytest.mark.parametrize(("factor", "passes"), [(1.01, True), (1.25, False)])
def test_a_quantized_model_may_move_further(tmp_path, optimizer_error, factor, passes):
    optimizer_error(factor)
    model = scaled("q, scale, zero = DynamicQuantizeLinear(m) y = DequantizeLinear(q, scale, zero)")
    assert verified(tmp_path, model).ok == passes
