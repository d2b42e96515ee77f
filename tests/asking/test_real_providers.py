"""Asking QNN and WebGPU, where their extras are installed."""

import numpy as np
import pytest

import partita
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import forbid_cpu, open_session
from tests.support.asked_devices import asking, ops_on, reasons
from tests.support.onnx_models import floats, model_from
from tests.support.providers import require, with_a_determinant

pytestmark = pytest.mark.slow
QNN = asking("qnn", {"soc_model": 57})


def network(batch="1"):
    text = f"""net (float[{batch},4,8,8] x) => (float[{batch},4,8] y) {{
        a = Conv <pads = [1, 1, 1, 1]> (x, w) b = Relu(a) c = Hardmax(b) d = Conv <pads = [1, 1, 1, 1]> (c, w)
        y = ReduceMean <keepdims = 0> (d, axes) }}"""
    return model_from(text, w=floats(4, 4, 3, 3), axes=np.array([3]))


def assert_pieces_load(plan, bundle, device):
    for subgraph in plan.subgraphs:
        if subgraph.device == "npu":
            open_session(bundle / subgraph.file, Runtime(**device["runtime"]), adjust=forbid_cpu)


def test_qnn_gives_its_own_reason_and_loads_every_piece(tmp_path):
    require("qnn")
    plan = partita.partition(network(), QNN, out=tmp_path / "b", min_sqnr_db="none")
    assert [subgraph.ops for subgraph in plan.subgraphs] == [["Conv", "Relu"], ["Hardmax"], ["Conv", "ReduceMean"]]
    assert_pieces_load(plan, tmp_path / "b", QNN[0])
    assert "not supported by QNN" in reasons(partita.explain(tmp_path / "b", advice=False))["Hardmax"]


def test_a_norm_that_qnn_compiles_only_once_optimized_stays_whole(tmp_path):
    require("qnn")
    text = """g (float[1, 8, 64] x) => (float[1, 8, 64] y) {
        q = Pow(x, two) v = ReduceMean(q, last) e = Add(v, epsilon) s = Sqrt(e) r = Div(one, s) n = Mul(x, r)
        y = Mul(gain, n) }"""
    scalars = {"one": np.float32(1), "two": np.float32(2), "epsilon": np.float32(1e-6)}
    model = model_from(text, last=np.array([-1]), gain=floats(64), **scalars)
    plan = partita.partition(model, QNN, out=tmp_path / "b", min_sqnr_db="none")
    assert [subgraph.device for subgraph in plan.subgraphs] == ["npu"]
    assert_pieces_load(plan, tmp_path / "b", QNN[0])


@pytest.mark.parametrize(("rewrite", "on_cpu"), [(False, ["Concat"]), (True, [])])
def test_qnn_gets_no_empty_input(tmp_path, rewrite, on_cpu):
    require("qnn")
    text = """g (float[1,0,8] past, float[1,4,8] x) => (float[1,4,8] y, float[1,4,8] present) {
        new = MatMul(x, w) present = Concat <axis = 1> (past, new) y = MatMul(present, w) }"""
    model = model_from(text, w=floats(8, 8))
    plan = partita.partition(model, QNN, out=tmp_path / "b", rewrite=rewrite)
    assert (ops_on(plan, "cpu"), plan.accuracy.basis) == (on_cpu, "device")
    assert partita.verify(tmp_path / "b", model).ok


def test_where_qnn_needs_fixed_shapes_the_advice_is_to_fix_them(tmp_path):
    require("qnn")
    plan = partita.partition(network("n"), QNN, out=tmp_path / "b")
    assert not ops_on(plan, "npu")
    assert "Add --shape x=1x4x8x8" in plan.warnings[0]
    [warning] = partita.explain(tmp_path / "b").advice.warnings
    assert warning.startswith("Fix the inputs' shapes")


def test_a_chip_that_qnn_does_not_know_gets_a_warning():
    require("qnn")
    assert "runtime.options" in partita.partition(network(), asking("qnn", {"soc_model": 9999})).warnings[-1]


@pytest.mark.parametrize("devices", [QNN, asking("webgpu")], ids=["qnn", "webgpu"])
def test_what_was_probed_plans_and_verifies_under_strict(tmp_path, devices):
    require(devices[0]["runtime"]["provider"])
    model = with_a_determinant()
    plan = partita.partition(model, partita.probe(model, devices).devices, out=tmp_path / "b")
    assert ops_on(plan, "cpu") == ["Det"]
    assert_pieces_load(plan, tmp_path / "b", devices[0])
    assert partita.verify(tmp_path / "b", model).ok
