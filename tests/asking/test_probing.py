"""`partita probe`, and planning with the devices file that it writes."""

import numpy as np
import pytest
import yaml

import partita
from tests.support import command
from tests.support.asked_devices import asking, ops_on, reasons, use_mock
from tests.support.onnx_models import floats, model_from, saved

pytestmark = pytest.mark.slow
SAVED = [
    "Cast-0e8fcd0998d90eea",
    "DequantizeLinear-aefa480962684828",
    "MatMul-097ec39f208e797d",
    "Pow-f3bc04651df8f389",
    "QuantizeLinear-868e730c0db49e4b",
    "Reshape-d91ba566db06781e",
    "Softmax-4ec0184a8dafbd92",
]


def network(prefix="t", batch="n", seed=0, axis=1, power=2.0, shape=(-1, 2, 4), dtype="float", width=4, scale=0.1):
    text = f"""net ({dtype}[{batch},{width}] x) => (float[?,?,?] y) {{
        {prefix}0 = Cast <to = 1> (x)
        {prefix}1 = MatMul({prefix}0, weight)
        {prefix}2 = Softmax <axis = {axis}> ({prefix}1)
        {prefix}3 = Pow({prefix}2, power)
        {prefix}4 = QuantizeLinear({prefix}3, scale, zero)
        {prefix}5 = DequantizeLinear({prefix}4, scale, zero)
        {prefix}6 = Erf({prefix}5)
        y = Reshape({prefix}6, shape) }}"""
    constants = {"power": np.float32(power), "shape": np.array(shape), "scale": np.float32(abs(scale))}
    model = model_from(text, weight=floats(width, 8, seed=seed), zero=np.uint8(scale < 0), **constants)
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model


@pytest.fixture(scope="module")
def probed():
    with pytest.MonkeyPatch.context() as patch:
        use_mock(patch, lacks=["Erf"])
        return partita.probe(network(), asking(options={"device_id": 0})).devices


def test_the_command_writes_a_file_that_plans_without_the_provider(tmp_path, monkeypatch):
    model, out = saved(network(), tmp_path), tmp_path / "probed.yaml"
    devices = command.write_json(tmp_path / "devices.json", asking(gflops=500, kind="1e3"))
    with monkeypatch.context() as patch:
        use_mock(patch, lacks=["Erf"], version="2.10")
        printed = command.partita("probe", model, "--devices", devices, "--out", out, "--json").json()
        live = partita.partition(model, devices)
        assert partita.probe(model, out).devices == yaml.safe_load(out.read_text())["devices"]
    counts = {"accepted_nodes": 7, "refused_nodes": 1, "pieces": 2}
    assert printed["answers"] == {"npu": {"provider": "mock", "version": "2.10", **counts}}
    plan = partita.partition(model, out)
    assert (plan.subgraphs, plan.instances, plan.warnings) == (live.subgraphs, live.instances, live.warnings)


def test_the_answers_outlive_a_new_export_with_a_warning(probed):
    assert partita.partition(network(), probed).warnings == []
    plan = partita.partition(network(prefix="renamed", batch="batch_size", seed=1, scale=0.2), probed)
    assert ops_on(plan, "cpu") == ["Erf"]
    [warning] = plan.warnings
    assert "not confirmed to load: its answers are for another model" in warning


@pytest.mark.parametrize(
    ("change", "unasked"),
    [
        ({"axis": 0}, {"Softmax"}),
        ({"power": 3.0}, {"Pow"}),
        ({"shape": (-1, 4, 2)}, {"Reshape"}),
        ({"dtype": "double"}, {"Cast"}),
        ({"width": 5}, {"Cast", "MatMul"}),
        ({"scale": -0.1}, {"QuantizeLinear", "DequantizeLinear"}),
    ],
)
def test_a_node_in_another_form_is_unsupported(tmp_path, probed, change, unasked):
    plan = partita.partition(network(**change), probed, out=tmp_path / "b")
    found = reasons(partita.explain(tmp_path / "b", advice=False))
    assert {op for op, reason in found.items() if "run partita probe again" in reason} == unasked
    assert any(f"was not asked about {len(unasked)} node" in warning for warning in plan.warnings)


def test_signatures_that_users_saved_still_match():
    answers = {"provider": "mock", "version": "1", "model_sha256": "0", "accepted": SAVED}
    devices = [{"name": "npu", "answers": answers, "runtime": {"provider": "mock"}}, {"name": "cpu", "ops": "*"}]
    assert ops_on(partita.partition(network(), devices), "cpu") == ["Erf"]


def test_an_open_size_is_not_its_assumed_one(probed):
    assert not ops_on(partita.partition(network(), probed, dim={"n": 1}), "npu")


def test_other_cuts_and_other_options_are_not_confirmed(probed):
    assert "other cuts" in partita.partition(network(), probed, pin={"Softmax": "cpu"}).warnings[0]
    for options in ({"device_id": 1}, {}):
        other = [{**probed[0], "runtime": {"provider": "mock", "options": options}}, probed[1]]
        assert "other provider options" in partita.partition(network(), other).warnings[0]


def test_equal_nodes_with_different_answers_are_saved_as_refused(monkeypatch):
    use_mock(monkeypatch, lacks=["Erf"], lacks_at_a_cut=["Neg"])
    text = "net (float[4] x) => (float[4] y) { a = Relu(x) b = Neg(a) c = Erf(b) d = Neg(c) y = Tanh(d) }"
    plan = partita.partition(model_from(text), partita.probe(model_from(text), asking()).devices)
    assert (ops_on(plan, "cpu"), plan.warnings) == (["Neg", "Erf", "Neg"], [])


def test_rewrites_are_saved_only_if_they_were_asked_about(monkeypatch):
    use_mock(monkeypatch, lacks=["HardSwish", "HardSigmoid"])
    model = model_from("net (float[4096] x) => (float[4096] y) { a = Tanh(x) b = HardSwish(a) y = Tanh(b) }")
    devices = asking()
    plan = partita.partition(model, partita.probe(model, devices, rewrite=True).devices, rewrite=True)
    assert (ops_on(plan, "cpu"), plan.warnings) == ([], [])
    plan = partita.partition(model, partita.probe(model, devices).devices, rewrite=True)
    assert ops_on(plan, "cpu") == ["HardSwish"]
    assert "probe again" in plan.skipped_rewrites[0].reason


def test_a_failed_probe_keeps_the_old_file(tmp_path):
    (out := tmp_path / "probed.yaml").write_text("old")
    for devices, words in (("nnapi", "ask_provider: true"), (asking("nonesuch"), "no execution provider")):
        with pytest.raises(partita.PartitaError, match=words):
            partita.probe(network(), devices, out=out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
