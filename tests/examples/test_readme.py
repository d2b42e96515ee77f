"""The README's lines work as typed."""

import json
import socket

import pytest

from tests.support.command import partita
from tests.support.doc_pages import block, typed

pytestmark = pytest.mark.slow


def test_the_server_replies_with_the_commands_plan(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lines = block("README.md", "sh", "partita serve").replace("8000", str(port))
    output = typed(f"export PARTITA_PORT={port} no_proxy='*'\ntrap 'kill $!; wait' EXIT\n{lines}", tmp_path)
    assert (
        partita("partition", tmp_path / "two-branches.onnx", "--devices", "nnapi", "--out", tmp_path / "b").status == 0
    )
    assert output.endswith((tmp_path / "b" / "plan.json").read_bytes())


def test_your_own_model(tmp_path):
    partita("example", tmp_path, "--files-only")
    (tmp_path / "two-branches.onnx").rename(tmp_path / "model.onnx")
    (tmp_path / "devices.yaml").write_text(block("README.md", "yaml", "devices:"))
    typed(block("README.md", "sh", "partita verify"), tmp_path)
    assert json.loads((tmp_path / "bundle" / "plan.json").read_text())["partitioner"] == "cost-based"
    assert (tmp_path / "report.html").stat().st_size
    (tmp_path / "script.py").write_text(block("README.md", "python", "partita.partition"))
    assert b"'npu:1'" in typed("python script.py", tmp_path)
