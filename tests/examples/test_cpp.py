import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from benchmarks.real_models import devices_by_name, download, inputs_for
from tests.support.command import partita, partition
from tests.support.onnx_models import floats, model_from, npu, saved

PREFIX = os.environ.get("ONNXRUNTIME_PREFIX")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PREFIX, reason="set ONNXRUNTIME_PREFIX: see examples/cpp/build.sh"),
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("cpp") / "run_bundle"
    subprocess.run([Path(__file__).parents[2] / "examples" / "cpp" / "build.sh", PREFIX, path], check=True)
    return path


def both_outputs(program, folder, model, devices, feed):
    plan = partition(model, devices, folder / "bundle")
    assert len(plan["subgraphs"]) > 1
    np.savez(folder / "in.npz", **feed)
    assert partita("run", folder / "bundle", "--inputs", folder / "in.npz", "--out", folder / "out.npz").status == 0
    files = []
    for position, name in enumerate(plan["inputs"]):
        feed[name].tofile(folder / f"{position}.bin")
        files.append(f"{folder / f'{position}.bin'}@{'x'.join(map(str, feed[name].shape))}")
    lines = subprocess.check_output([program, folder / "bundle", folder / "out", *files], text=True).splitlines()
    got = {
        each["name"]: np.fromfile(folder / "out" / f"output_{position}.bin", each["dtype"]).reshape(each["shape"])
        for position, each in enumerate(map(json.loads, lines))
    }
    return got, dict(np.load(folder / "out.npz"))


def test_tensors_with_several_roles(program, tmp_path):
    model = model_from(
        """g (float[2] unused, float[n, 3] x) => (bool[n, 3] z, float[n, 3] y, float[n, 3] x) {
            y = Relu(x)
            w = Neg(y)
            z = Less(w, y)
        }"""
    )
    feed = {"unused": floats(2), "x": floats(4, 3)}
    got, want = both_outputs(program, tmp_path, saved(model, tmp_path), npu("Relu", "Less"), feed)
    np.testing.assert_equal(got, want)


@pytest.mark.downloads
def test_minilm(program, tmp_path):
    got, want = both_outputs(program, tmp_path, download("minilm"), devices_by_name(), inputs_for("minilm"))
    # The two are different builds of onnxruntime.
    np.testing.assert_allclose(got["last_hidden_state"], want["last_hidden_state"], atol=1e-5)
