"""What `partita export` refuses, and that it then leaves everything as it was."""

from pathlib import Path

import numpy as np
import pytest

import partita
from partita.exporting import joiner
from tests.support import variants
from tests.support.bundles import contents, layers
from tests.support.command import partita as command
from tests.support.exported import App, planned
from tests.support.onnx_models import CPU, floats, model_from, npu


def refusal(bundle, out, **keywords):
    before = contents(out.parent) if out.parent.exists() else None
    with pytest.raises(partita.PartitaError) as caught:
        partita.export(bundle, out, **keywords)
    assert (contents(out.parent) if out.parent.exists() else None) == before
    return caught.value


@pytest.fixture
def out(tmp_path):
    return tmp_path / "app" / "app.onnx"


@pytest.mark.parametrize("devices", ["qnn-htp", "nnapi", npu("MatMul", computes_in=["float16"])])
def test_the_cpu_does_not_stand_in_for_a_chip(devices, tmp_path, out):
    error = refusal(planned(tmp_path, layers(), devices, dim={"N": 2}), out)
    assert (error.code, "runtime: {provider: qnn" in str(error)) == ("no-provider", True)


def test_a_device_that_is_meant_as_the_cpu_gets_no_warning(tmp_path, out):
    devices = npu({"op": "MatMul", "dtypes": ["float32"]}, kind="cpu")
    assert partita.export(planned(tmp_path, layers(), devices), out).warnings == []


def test_a_provider_that_got_no_nodes_is_warned_of(tmp_path, out):
    bundle = planned(tmp_path, layers(), npu("Conv", count=2, runtime={"provider": "qnn"}))
    assert ['"npu" got no nodes' in each for each in partita.export(bundle, out).warnings] == [True]


def test_a_level_that_the_app_must_set_is_warned_of(tmp_path, out):
    bundle = planned(tmp_path, layers(), [CPU | {"runtime": {"fuser": "basic"}}])
    assert ['graph_optimization_level to "basic"' in each for each in partita.export(bundle, out).warnings] == [True]


def test_a_provider_that_is_not_installed_is_an_error(tmp_path, out):
    assert (
        refusal(planned(tmp_path, layers(), npu("MatMul", runtime={"provider": "absent"})), out).code
        == "missing-provider"
    )


def test_two_instances_of_one_provider(tmp_path, out):
    devices = [
        {"name": name, "ops": [op], "runtime": {"provider": "cuda"}} for name, op in (("a", "MatMul"), ("b", "Tanh"))
    ]
    error = refusal(planned(tmp_path, layers(), [*devices, CPU]), out)
    assert (error.code, "open a session for each piece" in str(error)) == ("not-exportable", True)


@pytest.mark.parametrize("factor", [-1, 1.001])
def test_other_outputs_than_the_bundles(factor, tmp_path, out, monkeypatch):
    add_imports = joiner._add_imports

    def with_another_weight(model, pieces):
        add_imports(model, pieces)
        weight = model.graph.initializer[-1]
        weight.raw_data = (np.frombuffer(weight.raw_data, np.float32) * factor).tobytes()

    monkeypatch.setattr(joiner, "_add_imports", with_another_weight)
    error = refusal(planned(tmp_path, layers(), npu("MatMul")), out)
    assert (error.code, 'output "y" is not the bundle' in str(error)) == ("export-differs", True)


def test_an_output_that_shows_nothing_needs_samples(tmp_path, out):
    text = "g (float[4] x) => (float[4] y) { s = Sub(x, far) y = Relu(s) }"
    bundle = planned(tmp_path, model_from(text, far=np.float32(1e6)), [CPU])
    error = refusal(bundle, out)
    assert (error.code, "--samples" in str(error)) == ("inputs-needed", True)
    assert partita.export(bundle, out, samples=[{"x": 1e7 * abs(floats(4))}]).warnings == []


def test_a_changed_piece(tmp_path, out):
    bundle = planned(tmp_path, layers(), npu("MatMul"))
    (bundle / "subgraph_000.onnx").write_bytes((bundle / "subgraph_002.onnx").read_bytes())
    assert refusal(bundle, out).code == "damaged-bundle"


@pytest.mark.parametrize("name", ["model.onnx", "bundle/subgraph_000.onnx", "app.zip", "bundle", f"{'n' * 240}.onnx"])
def test_the_command_replaces_neither_the_model_nor_the_bundle(name, tmp_path):
    bundle = planned(tmp_path, layers(), npu("MatMul"))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    outcome = command("export", bundle, "--out", tmp_path / name)
    assert (outcome.status, "--out" in outcome.err) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_an_earlier_export_is_replaced_whole_and_others_stay(tmp_path, out):
    bundle = planned(tmp_path, variants.encoder(), [CPU], variant=variants.VARIANTS)
    others = partita.export(bundle, out.with_name("other.onnx")).files
    partita.export(bundle, out)
    partita.export(planned(tmp_path, layers(), [CPU]), out)
    assert contents(out.parent).keys() == {*others, "app.onnx", "app.session.json"}
    assert App(out.parent, "t2", name="other").run({"x": floats(2, 128)})["h4"].any()
    out.write_bytes(b"The user's own model.")
    assert refusal(bundle, out.with_name("other.t2.onnx")).code == "out-occupied"
    assert refusal(planned(tmp_path, layers(), [CPU]), out).code == "out-occupied"


def test_the_earlier_export_is_put_back_if_a_file_cant_move(tmp_path, out, monkeypatch):
    partita.export(planned(tmp_path, variants.encoder(), [CPU], variant=variants.VARIANTS), out)
    bundle, rename = planned(tmp_path, layers(), [CPU]), Path.rename

    def failing(source, target):
        if target == out:
            raise PermissionError(13, "Permission denied")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", failing)
    assert refusal(bundle, out).code == "bad-out"
