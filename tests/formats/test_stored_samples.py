"""What earlier releases stored must open, whole, in this one.

A release that changes a format adds a folder of samples, with `python -m tests.formats.test_stored_samples NAME`.
A released sample is never rewritten.
"""

import json
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from partita import Executor, load_plan
from tests.support.command import partita, partition, write_json
from tests.support.onnx_models import floats, model_from, npu, saved
from tests.support.server import Server

SAMPLES = Path(__file__).with_name("samples")
X, W = floats(2, 32), floats(32, 32)
DEVICES = npu("MatMul", link={"gb_per_s": 8})
each_release = pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*")), ids=lambda path: path.name)


def model_in(folder):
    text = "g (float[2, 32] x) => (float[2, 32] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }"
    return saved(model_from(text, w=W), folder)


def assert_right(y):
    np.testing.assert_allclose(y, np.maximum(X @ W, 0) @ W, rtol=1e-4, atol=1e-4)


@each_release
def test_a_bundle_runs_and_is_explained(sample, tmp_path):
    bundle = sample / "bundle.zip"
    with Executor.open(bundle) as executor:
        assert_right(executor.run({"x": X})["y"])
    assert partita("verify", bundle, "--model", model_in(tmp_path)).status == 0
    assert "Relu" in partita("explain", bundle).out
    assert partita("report", bundle, "--out", tmp_path / "report.html").status == 0
    partition(model_in(tmp_path), DEVICES, tmp_path / "new", "--baseline", bundle, "--baseline-tolerance", 9)


@each_release
def test_a_plan_on_assumed_speeds_says_so(sample):
    plan = load_plan(sample / "bundle.zip")
    assert plan.assumptions.speeds
    assert plan.predicted.basis == "assumed"


@each_release
def test_a_cost_table_prices_every_node(sample, tmp_path):
    plan = partition(model_in(tmp_path), DEVICES, tmp_path / "new", "--costs", sample / "costs.json")
    assert plan["priced_by"]["cpu"] == {"costs": 3}


@pytest.mark.slow
@each_release
def test_a_data_folder_serves_its_plan_its_model_and_its_job(sample, tmp_path):
    shutil.unpack_archive(sample / "data.zip", tmp_path / "data")
    stored = json.loads((sample / "stored.json").read_text())
    with Server(tmp_path) as server, zipfile.ZipFile(sample / "bundle.zip") as bundle:
        assert server.http.get(f"/v1/partitions/{stored['plan']}").content == bundle.read("plan.json")
        [listed] = server.http.get("/v1/partitions").json()["items"]
        assert listed["sizes"]["shapes"] == [list(X.shape)]
        assert server.ended(stored["job"])["plan_id"] == stored["plan"]
        assert server.http.post("/v1/partitions", json={"model": stored["model"], "devices": DEVICES}).is_success
        inputs = [{"name": "x", "datatype": "FP32", "shape": X.shape, "data": X.ravel().tolist()}]
        [output] = server.http.post(f"/v2/models/{stored['plan']}/infer", json={"inputs": inputs}).json()["outputs"]
    assert_right(np.reshape(output["data"], output["shape"]))


def store_samples(sample, scratch):
    sample.mkdir(parents=True)
    model, devices = model_in(scratch), write_json(scratch / "devices.json", {"devices": DEVICES})
    assert partita("profile", model, "--devices", devices, "--out", sample / "costs.json").status == 0
    with Server(scratch) as server:
        digest = server.http.post("/v1/models", files={"model": model.read_bytes()}).json()["digest"]
        request = {"json": {"model": digest, "devices": DEVICES}, "headers": {"Prefer": "respond-async"}}
        job = server.ended(server.http.post("/v1/partitions", **request).json()["id"])
        (sample / "bundle.zip").write_bytes(server.http.get(f"/v1/partitions/{job['plan_id']}/bundle").content)
    shutil.make_archive(sample / "data", "zip", server.data_dir)
    write_json(sample / "stored.json", {"model": digest, "job": job["id"], "plan": job["plan_id"]})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        store_samples(SAMPLES / sys.argv[1], Path(folder))
