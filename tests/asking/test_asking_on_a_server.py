"""A server's workers ask providers too."""

import json

import pytest

from tests.support.asked_devices import MOCK_FOLDER, asking
from tests.support.http_requests import layers, onnx_text, post_model, problem
from tests.support.server import Server

pytestmark = pytest.mark.slow


def test_a_server_asks_and_asks_again_after_an_upgrade_and_outlives_a_crash(tmp_path):
    (site := tmp_path / "site").mkdir()
    habits = {"lacks": ["Relu"], "crashes_on": ["Erf"]}
    source = (MOCK_FOLDER / "onnxruntime_ep_mock.py").read_text()

    def install(version):
        (site / "onnxruntime_ep_mock.py").write_text(f"{source}\n__version__ = {version!r}\n")
        for old in site.glob("*.dist-info"):
            old.rmdir()
        (site / f"onnxruntime_ep_mock-{version}.dist-info").mkdir()

    def post(model, **fields):
        return post_model(server.http, model, devices=json.dumps(asking(**fields)))

    install("1.0")
    with Server(tmp_path, env={"PYTHONPATH": str(site), "MOCK_PROVIDER": json.dumps(habits)}) as server:
        first = post(layers("a")).json()
        assert [subgraph["device"] for subgraph in first["subgraphs"]] == ["npu", "cpu", "npu"]
        assert post(layers("a")).json()["id"] == first["id"]
        problem(post(onnx_text("(float[2] x) => (float[2] y)", "y = Erf(x)")), 422, "provider-crashed")
        problem(post(layers("a"), options={"backend_path": str(tmp_path / "own.so")}), 400, "untrusted-option")
        install("1.10")
        assert post(layers("a")).json()["id"] != first["id"]
