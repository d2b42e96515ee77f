"""Schemathesis sends what the OpenAPI description allows, and what it forbids, to every route."""

import json
import subprocess
import sys

import pytest

from tests.support.http_requests import ASYNC, layers, post_model

pytestmark = pytest.mark.slow

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
)


def description(server):
    """The server's own, with real documents in a JSON body, so that the cases of its options reach a planner.

    A document's schema has thousands of cases, of which all would be refused for the made-up model beside it.
    """
    document = server.http.get("/openapi.json").json()
    # Schemathesis skips an example that doesn't fit the schema.
    example = document["paths"]["/v1/sweeps"]["post"]["requestBody"]["content"]["application/json"]["example"]
    for name in ("PartitionJson", "SweepJson"):
        body = document["components"]["schemas"][name]
        for field in ("model", "costs", "preferred_costs", "fallback_costs", "baseline"):
            del body["properties"][field]
        body["properties"] |= {field: {"const": example[field]} for field in ("graph", "devices")}
        body["required"].append("graph")
    return json.dumps(document)


def test_no_server_error_and_no_reply_outside_the_schema(server, tmp_path):
    # Real names, or each route would only ever answer 404.
    model = layers("schemathesis")
    job = server.ended(post_model(server.http, model, ASYNC).json()["id"])
    digest = server.http.post("/v1/models", files={"model": model.SerializeToString()}).json()["digest"]
    names = {"plan_id": job["plan_id"], "other_id": job["plan_id"], "job_id": job["id"], "digest": digest}
    # Their body is that of /v1/partitions, whose hundreds of edge cases take most of this test's time.
    settings = ["[[operations]]", 'include-path-regex = "/v1/(comparisons|sweeps)"', "phases.coverage.enabled = false"]
    settings += ["[[operations]]", 'exclude-method = "DELETE"', "[operations.parameters]"]
    (tmp_path / "schemathesis.toml").write_text("\n".join(settings + [f'{key} = "{names[key]}"' for key in names]))
    (tmp_path / "openapi.json").write_text(description(server))
    command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", "--url", server.url, "--seed", "1"]
    command += ["--checks", ",".join(CHECKS), "--max-examples", "4", "--phases", "examples,coverage,fuzzing"]
    command += ["--suppress-health-check", "all", "--generation-database", "none", "--no-color"]
    before = len(server.logs())
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    answered = {(line["path"], line["status"]) for line in server.logs()[before:] if line["event"] == "request"}
    views = ("bundle", "export", "report", "dot", "explanation", "advice", f"diff/{job['plan_id']}")
    assert {(f"/v1/partitions/{job['plan_id']}/{view}", 200) for view in views} <= answered
    assert {("/v1/partitions", 201), ("/v1/comparisons", 200), ("/v1/sweeps", 200)} <= answered
