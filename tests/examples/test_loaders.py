"""The loaders for Python and JavaScript run an export as planned, in a process that has none of Partita."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import partita
from benchmarks.stock_apps import AppError, in_node, in_python, misplaced, stock_python
from tests.support import variants
from tests.support.exported import exported
from tests.support.onnx_models import CPU, floats, npu
from tests.support.onnx_oracle import run_whole
from tests.support.providers import AROUND_DET, WEBGPU, require, with_a_determinant

NODE_MODULES = os.environ.get("ONNXRUNTIME_NODE_MODULES")
pytestmark = pytest.mark.slow


@pytest.fixture(params=["python", "node"])
def run(request, tmp_path):
    """Runs the export in `tmp_path / "app"`, with `changes` to its session file."""
    if request.param == "node" and not NODE_MODULES:
        pytest.skip("set ONNXRUNTIME_NODE_MODULES to a node_modules that has onnxruntime-node")

    def run(feed, providers=(), variant="", changes=None):
        session_file, folder = tmp_path / "app" / "changed.json", Path(tempfile.mkdtemp(dir=tmp_path))
        session_file.write_text(
            json.dumps(json.loads((tmp_path / "app" / "app.session.json").read_text()) | (changes or {}))
        )
        if request.param == "node":
            return in_node(Path(NODE_MODULES), session_file, feed, folder, variant)
        return in_python(stock_python(folder / "stock", providers), session_file, feed, folder, providers, variant)

    return run


def test_webgpu_runs_only_what_the_plan_gives_it(run, tmp_path):
    require("webgpu")
    model, feed = with_a_determinant(), {"x": floats(8, 8)}
    exported(tmp_path, model, npu(*AROUND_DET, runtime=WEBGPU))
    plan = partita.load_plan(tmp_path / "bundle")
    outputs, ran = run(feed, ["webgpu"])
    assert misplaced(plan, ran) == []
    np.testing.assert_allclose(outputs["y"], run_whole(model, feed)["y"], atol=1e-3)
    assert "cos ran on webgpu" in misplaced(plan, run(feed, ["webgpu"], changes={"session_config": {}})[1])


def test_a_variant_is_opened_by_its_name(run, tmp_path):
    model, feed = variants.encoder(), {"x": floats(8, 128)}
    partita.partition(model, [CPU], out=tmp_path / "bundle", variant={"short": {"length": 2}, "long": {"length": 8}})
    partita.export(tmp_path / "bundle", tmp_path / "app" / "app.onnx")
    np.testing.assert_allclose(run(feed, variant="long")[0]["h4"], run_whole(model, feed)["h4"], atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"min_onnxruntime": "1.100"}, r"needs onnxruntime 1\.100"),
        ({"providers": [{"name": "QNNExecutionProvider", "options": {"soc_model": "57"}}]}, "QNNExecutionProvider"),
    ],
)
def test_what_the_runtime_lacks_is_refused(run, tmp_path, changes, fault):
    exported(tmp_path, with_a_determinant(), [CPU])
    with pytest.raises(AppError, match=fault):
        run({"x": floats(8, 8)}, changes=changes)
