"""QNN for real, where its extra is installed. On x86 it compiles for the NPU, and simulates it."""

import os
import shutil

import numpy as np
import pytest

import partita
from tests.support.bundles import bundle_of, contents, edit_plan
from tests.support.command import partita_process
from tests.support.onnx_models import CPU, floats, model_from, npu, saved
from tests.support.providers import AROUND_DET, QNN, require, with_a_determinant
from tests.support.variants import STEPS, encoder, static_npu

pytestmark = pytest.mark.slow
FEED = {"x": floats(8, 8)}


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    """With model.onnx, its bundle, and that compiled."""
    require("qnn")
    folder = tmp_path_factory.mktemp("qnn")
    bundle = bundle_of(folder, with_a_determinant(), npu(*AROUND_DET, runtime={**QNN, "strict": True}))
    result = partita_process("compile", bundle, "--out", folder / "compiled", "--json").json()
    assert result["subgraphs"] == [0, 2]
    return folder


@pytest.mark.parametrize("name", ["bundle", "compiled"])
def test_a_model_with_an_operator_that_it_lacks_verifies(name, folder):
    result = partita_process("verify", folder / name, "--model", folder / "model.onnx", "--json").json()
    assert (result["passed"], result["declined"]) == (True, [])
    # It computes in float16.
    assert 40 < result["outputs"]["y"]["sqnr_db"] < 90


def test_a_gate_can_refuse_its_rounding(folder):
    result = partita.verify(folder / "bundle", folder / "model.onnx", min_sqnr_db=100)
    assert (result.ok, result.outputs["y"].failed_gates, result.culprit.subgraph) == (False, ("min_sqnr_db",), 0)


def test_a_compiled_bundle_stands_alone(folder, tmp_path):
    plan, before = partita.load_plan(folder / "compiled"), partita.load_plan(folder / "bundle")
    assert plan.instances[0].compiled.chip == {"soc_model": "57"}
    assert plan.instances[0].compiled.sdk
    assert plan.id != before.id
    assert contents(folder / "compiled").keys() == {"plan.json", *plan.sha256}
    assert partita.explain(folder / "compiled", advice=False)
    partita.compile(folder / "bundle", tmp_path / "c.zip")
    # As Bazel and the Hugging Face cache lay files out.
    (tmp_path / "linked").mkdir()
    for file in (folder / "compiled").iterdir():
        (tmp_path / "linked" / file.name).symlink_to(file)
    wanted = partita.run(folder / "bundle", FEED)["y"]
    for bundle in (tmp_path / "c.zip", tmp_path / "linked"):
        np.testing.assert_array_equal(partita.run(bundle, FEED)["y"], wanted)


def test_a_binary_is_not_loaded_through_a_link_that_leaves_the_bundle(folder, tmp_path):
    linked = shutil.copytree(folder / "compiled", tmp_path / "linked", copy_function=os.symlink)
    partita.Executor.open(linked).close()
    copied = shutil.copytree(folder / "compiled", tmp_path / "copied")
    binary = next(copied.glob("*.bin"))
    binary.symlink_to(binary.rename(tmp_path / "outside.bin"))
    with pytest.raises(partita.PartitaError, match="not part of the bundle"):
        partita.Executor.open(copied)


def test_every_variant_is_compiled(tmp_path):
    model, devices = saved(encoder(), tmp_path), static_npu(runtime={**QNN, "strict": True})
    partita.partition(model, devices, variant=STEPS, out=tmp_path / "bundle")
    assert partita.compile(tmp_path / "bundle", tmp_path / "compiled", separate_weights=True).subgraphs == [0, 1]
    plan = partita.load_plan(tmp_path / "compiled")
    assert contents(tmp_path / "compiled").keys() == {"plan.json", *plan.sha256}
    assert all(variant.instances[0].compiled for variant in plan.variants)
    assert [each.ok for each in partita.verify(tmp_path / "compiled", model).variants.values()] == [True, True]
    assert len(partita.explain(tmp_path / "compiled", advice=False).variants) == 2


def test_compiled_variants_hold_their_weights_once(tmp_path):
    text = "g (float[length, 256] x) => (float[length, 256] y) { m = MatMul(x, w) t = Tanh(m) y = MatMul(t, v) }"
    model = model_from(text, w=floats(256, 256) / 16, v=floats(256, 256, seed=1) / 16)
    devices = [{"name": "npu", "ops": ["MatMul"], "runtime": QNN}, CPU]
    partita.partition(model, devices, variant=STEPS, min_sqnr_db="none", out=tmp_path / "bundle")
    partita.compile(tmp_path / "bundle", tmp_path / "separate", separate_weights=True)
    [warning] = partita.compile(tmp_path / "bundle", tmp_path / "shared").warnings
    assert "--separate-weights" in warning
    separate, shared = (
        [each.stat().st_size for each in (tmp_path / name).glob("*.bin")] for name in ("separate", "shared")
    )
    assert (len(separate), len(shared)) == (4, 2)
    assert sum(shared) < 1.2 * sum(separate) / 2
    assert contents(tmp_path / "shared").keys() == {"plan.json", *partita.load_plan(tmp_path / "shared").sha256}
    # A process that has compiled nothing dies if it loads such a binary.
    np.savez(tmp_path / "in.npz", x=floats(1, 256))
    done = partita_process("run", tmp_path / "shared", "--inputs", tmp_path / "in.npz", "--out", tmp_path / "out.npz")
    assert (done.status, "compile --separate-weights" in done.err) == (2, True)
    with pytest.raises(partita.PartitaError, match="compile --separate-weights"):
        partita.verify(tmp_path / "shared", model)
    with pytest.raises(partita.PartitaError, match="compile --separate-weights"):
        partita.export(tmp_path / "shared", tmp_path / "model.npu.onnx")


def test_variants_that_fail_to_compile_leave_nothing_to_the_next_ones(tmp_path):
    norm = "q = Pow(x, two) v = ReduceMean(q, last) e = Add(v, two) s = Sqrt(e) r = Reciprocal(s)"
    norm += " n = Mul(x, r) t = Mul(gain, n)"
    for name, body in {"failing": norm, "good": "t = Tanh(x)"}.items():
        text = f"g (float[1, length, 64] x) => (float[1, length, 64] y) {{ {body} y = MatMul(t, w) }}"
        model = model_from(text, two=np.float32(2), last=np.array([-1]), gain=floats(64), w=floats(64, 64))
        partita.partition(model, static_npu(runtime=QNN), variant=STEPS, min_sqnr_db="none", out=tmp_path / name)
    partita.compile(tmp_path / "good", tmp_path / "before")
    with pytest.raises(partita.PartitaError, match="Can't load subgraph 0"):
        partita.compile(tmp_path / "failing", tmp_path / "none")
    partita.compile(tmp_path / "good", tmp_path / "after")
    [before], [after] = ([each.stat().st_size for each in (tmp_path / n).glob("*.bin")] for n in ("before", "after"))
    assert before == after


def test_variants_without_weights_run_on_the_simulator_once_compiled(tmp_path):
    model = model_from("g (float[1, length, 64] x) => (float[1, length, 64] y) { y = Tanh(x) }")
    partita.partition(model, static_npu(runtime=QNN), variant=STEPS, min_sqnr_db="none", out=tmp_path / "bundle")
    assert not partita.compile(tmp_path / "bundle", tmp_path / "compiled").warnings
    with partita.Executor.open(tmp_path / "compiled") as executor:
        for x in (floats(1, 4, 64), floats(1, 1, 64)):
            np.testing.assert_allclose(executor.run({"x": x})["y"], np.tanh(x), atol=0.05)


def test_another_chip_or_sdk_is_a_clear_error(folder, tmp_path):
    with pytest.raises(partita.PartitaError, match=r"compiled for soc_model=57 .* loaded for soc_model=69"):
        partita.Executor.open(folder / "compiled", provider_option={"npu.soc_model": 69})
    older = shutil.copytree(folder / "compiled", tmp_path / "older")
    edit_plan(older, lambda plan: plan["instances"][0]["compiled"].update(sdk="2.0.0"))
    with pytest.raises(partita.PartitaError, match=r"SDK 2\.0\.0") as caught:
        partita.verify(older, folder / "model.onnx")
    assert caught.value.code == "compiled-mismatch"


def test_compiling_keeps_its_input(folder, tmp_path):
    with pytest.raises(partita.PartitaError, match="compiled already"):
        partita.compile(folder / "compiled", tmp_path / "again")
    before = contents(folder / "bundle")
    with pytest.raises(partita.PartitaError):
        partita.compile(folder / "bundle", folder / "bundle")
    assert contents(folder / "bundle") == before


def test_a_declined_node_stays_in_a_compiled_piece(tmp_path):
    bundle = bundle_of(tmp_path, with_a_determinant(), npu(*AROUND_DET, "Det", "Cos", runtime=QNN))
    result = partita.compile(bundle, tmp_path / "compiled", provider_option="npu.soc_model=69")
    assert [each.node for each in result.declined] == ["det"]
    checked = partita.verify(tmp_path / "compiled", tmp_path / "model.onnx")
    assert (checked.ok, checked.declined) == (True, result.declined)


def test_a_bench_on_the_simulator_says_so(folder):
    result = partita.bench(folder / "bundle", folder / "model.onnx", seconds=0.01)
    assert result.warnings[0].startswith('"npu" ran on a simulator')


def test_a_profile_on_the_simulator_says_so(tmp_path):
    result = partita.profile(saved(with_a_determinant(), tmp_path), npu(*AROUND_DET, runtime=QNN), seconds=0.01)
    assert [kind.stand_in for kind in result.table.kinds] == ["simulator", None]
    assert result.warnings[0].startswith('"npu" ran on a simulator')
