"""`GET /v1/partitions/{id}/export` on a real server."""

import io
import json
import zipfile

import pytest

from tests.execution.providers.test_provider_trust import compiled_elsewhere
from tests.support.exported import App
from tests.support.http_requests import graph_request, layers, post_model, problem
from tests.support.onnx_models import CPU, floats, model_from
from tests.support.onnx_oracle import assert_same, run_whole

pytestmark = pytest.mark.slow


def stored_exports(server, plan_id):
    return list((server.data_dir / "exports").glob(f"{plan_id}*"))


def test_an_export_is_made_once_and_goes_with_its_plan(server, http, tmp_path):
    model, before = layers("exported"), server.metric("partita_store_bytes")
    plan_id = post_model(http, model).json()["id"]
    route, planned = f"/v1/partitions/{plan_id}", server.metric("partita_store_bytes")
    reply = http.get(f"{route}/export")
    with zipfile.ZipFile(io.BytesIO(reply.content)) as archive:
        assert archive.namelist() == ["model.onnx", "model.session.json"]
        assert server.metric("partita_store_bytes") == planned + sum(each.file_size for each in archive.infolist())
        archive.extractall(tmp_path)
    feed = {"x": floats(2, 8)}
    assert_same(App(tmp_path, name="model").run(feed), run_whole(model, feed))
    again = http.get(f"{route}/export", headers={"Range": "bytes=10-", "If-Range": reply.headers["etag"]})
    assert (again.status_code, again.content) == (206, reply.content[10:])
    assert len(stored_exports(server, plan_id)) == 1
    assert http.delete(route).status_code == 204
    assert (stored_exports(server, plan_id), server.metric("partita_store_bytes")) == ([], before)
    problem(http.get(f"{route}/export"), 404, "plan-not-found")


def test_a_json_graph_has_no_export(server, http):
    plan_id = http.post("/v1/partitions", json=graph_request("exported")).json()["id"]
    problem(http.get(f"/v1/partitions/{plan_id}/export"), 400, "not-runnable")
    assert stored_exports(server, plan_id) == []


def test_an_uploaded_context_is_refused_even_on_the_cpu(http):
    model = compiled_elsewhere(ep_cache_context="binary")
    plan_id = post_model(http, model, devices=json.dumps({"devices": [CPU]})).json()["id"]
    problem(http.get(f"/v1/partitions/{plan_id}/export"), 400, "untrusted-context")


def test_a_model_that_needs_samples_is_sent_to_the_command(http):
    model = model_from("g (float[4] x) => (float[4] y) { y = Sub(x, x) }")
    plan_id = post_model(http, model, devices=json.dumps({"devices": [CPU]})).json()["id"]
    reply = http.get(f"/v1/partitions/{plan_id}/export")
    problem(reply, 400, "inputs-needed")
    assert "download the bundle" in reply.json()["detail"]
