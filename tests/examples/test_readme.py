"""The README's lines work as typed."""

import json
import socket

import numpy as np
import pytest
import yaml

from benchmarks.stock_apps import in_python, misplaced, stock_python
from partita import load_plan
from tests.support.command import partita
from tests.support.doc_pages import block, typed
from tests.support.onnx_models import floats, saved
from tests.support.onnx_oracle import run_whole
from tests.support.providers import WEBGPU, require, with_a_determinant

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("provider", ["qnn", "webgpu"])
def test_two_commands_end_in_a_file_that_runs_without_partita(tmp_path, provider):
    """Not every machine may install QNN, so the commands also run with WebGPU in its place."""
    require(provider)
    devices, feed = yaml.safe_load(block("README.md", "yaml", "qnn")), {"x": floats(8, 8) / 2}
    if provider == "webgpu":
        devices["devices"][0]["runtime"] = WEBGPU
    (tmp_path / "qnn.yaml").write_text(yaml.safe_dump(devices))
    model = saved(with_a_determinant(), tmp_path)
    (tmp_path / "samples").mkdir()
    np.savez(tmp_path / "samples" / "first.npz", **feed)
    typed(block("README.md", "sh", "partita export"), tmp_path)
    python = stock_python(tmp_path / "stock", [provider])
    outputs, ran = in_python(python, tmp_path / "model.npu.session.json", feed, tmp_path, [provider])
    plan = load_plan(tmp_path / "bundle")
    assert [subgraph.device for subgraph in plan.subgraphs] == ["npu", "cpu", "npu"]
    assert misplaced(plan, ran) == []
    wanted = run_whole(model, feed)["y"]
    assert 20 * np.log10(np.linalg.norm(wanted) / np.linalg.norm(outputs["y"] - wanted)) >= 30


def test_the_server_replies_with_the_commands_plan(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lines = block("README.md", "sh", "partita serve").replace("8000", str(port))
    output = typed(f"export PARTITA_PORT={port} no_proxy='*'\ntrap 'kill $!; wait' EXIT\n{lines}", tmp_path)
    assert (
        partita("partition", tmp_path / "two-branches.onnx", "--devices", "nnapi", "--out", tmp_path / "b").status == 0
    )
    assert output.endswith((tmp_path / "b" / "plan.json").read_bytes())


def test_your_own_devices(tmp_path):
    partita("example", tmp_path, "--files-only")
    (tmp_path / "two-branches.onnx").rename(tmp_path / "model.onnx")
    (tmp_path / "devices.yaml").write_text(block("README.md", "yaml", "count: 2"))
    typed(block("README.md", "sh", "partita verify"), tmp_path)
    assert json.loads((tmp_path / "bundle" / "plan.json").read_text())["partitioner"] == "cost-based"
    assert (tmp_path / "report.html").stat().st_size
    (tmp_path / "script.py").write_text(block("README.md", "python", "partita.partition"))
    assert b"'npu:1'" in typed("python script.py", tmp_path)
