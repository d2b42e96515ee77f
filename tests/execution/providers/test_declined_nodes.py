"""onnxruntime's `azure` provider takes no node at all."""

import json

import pytest

import partita
from tests.support.bundles import bundle_of, npz
from tests.support.command import partita as command
from tests.support.command import write_json
from tests.support.onnx_models import CPU, floats, npu, saved
from tests.support.providers import AROUND_DET, with_a_determinant

# onnxruntime fuses `skip` into `second`.
CLAIMED = ["first", "tanh", "scale", "second"]


def words_of(job, folder, strict):
    devices = npu(*AROUND_DET, runtime={"provider": "azure", "strict": strict})
    bundle, model = bundle_of(folder, with_a_determinant(), devices), folder / "model.onnx"
    listed = write_json(folder / "devices.json", {"devices": devices})
    return {
        "run": [bundle, "--inputs", npz(folder / "in.npz", x=floats(8, 8)), "--out", folder / "out"],
        "verify": [bundle, "--model", model],
        "bench": [bundle, "--model", model, "--seconds", 0.01],
        "profile": [model, "--devices", listed, "--out", folder / "out", "--seconds", 0.01],
    }[job]


@pytest.mark.slow
@pytest.mark.parametrize("job", ["run", "verify", "bench", pytest.param("profile", marks=pytest.mark.slow)])
def test_each_job_names_them(job, tmp_path):
    outcome = command(job, *words_of(job, tmp_path, strict=None), "--json")
    result = outcome.json()
    declined = (result["devices"]["npu"] if job == "profile" else result)["declined"]
    assert sorted(each["node"] for each in declined) == sorted(CLAIMED)
    assert 'warning: The provider "azure" declined 4 nodes of "npu"' in outcome.err


@pytest.mark.parametrize("job", ["run", "verify", "bench", "profile"])
def test_each_job_fails_under_strict(job, tmp_path):
    outcome = command(job, *words_of(job, tmp_path, strict=True))
    assert outcome.status == 1
    assert '"tanh" (Tanh)' in outcome.out + outcome.err
    assert not (tmp_path / "out").exists()


def test_an_executor_lists_them_or_refuses(tmp_path):
    bundle = words_of("run", tmp_path, strict=False)[0]
    with pytest.warns(RuntimeWarning, match="declined 4 nodes"), partita.Executor.open(bundle) as executor:
        assert [(each.subgraph, each.node) for each in executor.declined][:2] == [(0, "first"), (0, "tanh")]
    with pytest.raises(partita.PartitaError) as caught:
        partita.Executor.open(words_of("run", tmp_path, strict=True)[0])
    assert caught.value.code == "provider-declined"
    assert not partita.verify(tmp_path / "bundle", tmp_path / "model.onnx").ok


@pytest.mark.slow
def test_bench_times_the_whole_model_on_the_provider(tmp_path):
    words = words_of("bench", tmp_path, strict=None)
    latency = command("bench", *words, "--json").json()["latency"]
    alone = latency["on_provider"]["npu"]
    assert alone["speedup"] == alone["median_ms"] / latency["plan"]["median_ms"]
    text = command("bench", *words).out
    assert "whole model on npu (azure)" in text
    assert "plan, predicted from assumed speeds" in text


@pytest.mark.slow
def test_a_profile_records_that_the_cpu_stood_in(tmp_path):
    stated = {"unstated": {}, "declining": {"provider": "azure", "strict": True}, "little": {"provider": "cpu"}}
    devices = [*({"name": name, "ops": ["Relu"], "runtime": runtime} for name, runtime in stated.items()), CPU]
    result = partita.profile(saved(with_a_determinant(), tmp_path), devices, seconds=0.01, out=tmp_path / "costs")
    kinds = json.loads((tmp_path / "costs").read_text())["kinds"]
    assert [kind.get("stand_in") for kind in kinds] == ["cpu", "cpu", None, None]
    assert sum("ran on this machine's CPU" in warning for warning in result.warnings) == 2

    devices[1]["runtime"]["strict"] = False
    plan = partita.partition(tmp_path / "model.onnx", devices, costs=tmp_path / "costs")
    assert "roofline" not in plan.priced_by["declining"]
