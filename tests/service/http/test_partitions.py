import email
import hashlib
import io
import itertools
import json
import zipfile
from xml.etree import ElementTree

import jsonschema
import onnx
import psutil
import pytest

from partita.api.options import Options
from partita.bundles.staged_output import write_zip
from tests.support.command import partita, partition
from tests.support.http_requests import ASYNC, DEVICES, DEVICES_FILE, chain, graph_request, layers, post_model, problem
from tests.support.server import eventually


def test_the_reply_and_the_bundle_are_the_commands(http, tmp_path):
    model = layers("same")
    onnx.save(model, tmp_path / "m.onnx")
    flags = ["--dim", "n=2", "--pin", "same=cpu", "--pin", "Relu=cpu", "--objective", "throughput"]
    partition(tmp_path / "m.onnx", DEVICES, tmp_path / "local.zip", *flags)
    fields = {"dim": "n=2", "pin": ["same=cpu", "Relu=cpu"], "objective": "throughput", "effort": ""}
    first, second = post_model(http, model, **fields), post_model(http, model, **fields)
    assert (first.status_code, second.status_code) == (201, 200)
    with zipfile.ZipFile(tmp_path / "local.zip") as local:
        assert first.content == second.content == local.read("plan.json")
        path = first.headers["location"]
        assert http.get(path).content == first.content
        assert http.get(f"{path}/subgraphs/1").content == local.read("subgraph_001.onnx")
    assert http.get(f"{path}/bundle").content == (tmp_path / "local.zip").read_bytes()


def test_every_way_to_send_a_json_graph_gives_the_commands_plan(http, tmp_path):
    graph = chain("ways")
    partition(graph, DEVICES, tmp_path / "local")
    digest = http.post("/v1/models", files={"model": json.dumps(graph).encode()}).json()["digest"]
    body = json.dumps(graph_request("ways"), indent=4)
    curl_data = {"Content-Type": "application/x-www-form-urlencoded"}
    replies = [
        http.post("/v1/partitions", json=graph_request("ways")),
        http.post("/v1/partitions", content=body.encode("utf-16"), headers={"Content-Type": "application/json"}),
        http.post("/v1/partitions", content=body, headers=curl_data),
        http.post("/v1/partitions", content=body.encode("utf-16"), headers=curl_data),
        http.post("/v1/partitions", content=body + " " * 2**21, headers={"Content-Type": "Application/JSON"}),
        post_model(http, json.dumps(graph, indent=2).encode()),
        http.post("/v1/partitions", json={"model": digest, "devices": {"devices": DEVICES}}),
        http.post("/v1/partitions", data={"model": digest[7:].upper(), "devices": DEVICES_FILE}),
        http.post("/v1/partitions", data={"model": digest}, files={"devices": DEVICES_FILE.encode("utf-8-sig")}),
    ]
    assert [reply.status_code for reply in replies] == [201] + [200] * 8
    assert {reply.content for reply in replies} == {(tmp_path / "local" / "plan.json").read_bytes()}
    problem(http.get(f"{replies[0].headers['location']}/subgraphs/0"), 404, "file-not-found")


@pytest.mark.slow
@pytest.mark.parametrize("headers", [{}, ASYNC])
def test_graphs_of_any_size_follow_each_other_unmixed(server, headers):
    for length, padding in ((9, 0), (2, 0), (5, 2**21), (1, 0)):
        graph = chain(f"size{len(headers)}", ["Conv"] * length)
        body = json.dumps({"graph": graph, "devices": DEVICES}) + " " * padding
        reply = server.http.post("/v1/partitions", content=body, headers=headers)
        if headers:
            reply = server.http.get(f"/v1/partitions/{server.ended(reply.json()['id'])['plan_id']}")
        assert reply.json()["subgraphs"][0]["nodes"] == [node["name"] for node in graph["nodes"]]


def test_a_partition_config_may_be_a_file(http):
    files = {"model": json.dumps(chain("rules")).encode(), "partition_config": "Conv:t2\r\n".encode("utf-16")}
    plan = http.post("/v1/partitions", files=files, data={"devices": DEVICES_FILE}).json()
    assert [(each["device"], each["nodes"]) for each in plan["subgraphs"]] == [
        ("npu", ["rules_0"]),
        ("cpu", ["rules_1", "rules_2"]),
    ]


def test_cost_tables_are_layered(http):
    def table(op, ms):
        types = {"inputs": ["float32[1x8]"] + ["const float32[8x8]"] * (op == "MatMul"), "outputs": ["float32[1x8]"]}
        kinds = [{"kind": kind, "nodes": [{"op": op, "ms": ms, **types}]} for kind in ("npu", "cpu")]
        return json.dumps({"format_version": 1, "kinds": kinds}).encode()

    def latency(*tables):
        files = [("model", layers("costs").SerializeToString()), *tables]
        return http.post("/v1/partitions", files=files, data={"devices": DEVICES_FILE, "dim": "n=1"}).json()[
            "predicted"
        ]["latency_ms"]

    listed = [("costs", table("MatMul", 50)), ("costs", table("MatMul", 20)), ("fallback_costs", table("Relu", 3))]
    assert latency(*listed) == pytest.approx(43)
    assert latency(*listed, ("preferred_costs", table("MatMul", 100))) == pytest.approx(203)


def test_a_model_with_external_data_is_named_by_digest(http, tmp_path):
    (tmp_path / "weights").mkdir()
    onnx.save(layers("external", 64), tmp_path / "m.onnx", save_as_external_data=True, location="weights/all.bin")
    model, data = (tmp_path / "m.onnx").read_bytes(), (tmp_path / "weights/all.bin").read_bytes()
    files = [("model", ("m.onnx", model)), ("data", ("weights/all.bin", data))]
    first, second = http.post("/v1/models", files=files), http.post("/v1/models", files=files[::-1])
    assert (first.status_code, second.status_code, first.json()) == (201, 200, second.json())
    request = {"model": first.json()["digest"], "devices": DEVICES}
    reply = http.post("/v1/partitions", json=request)
    partition(tmp_path / "m.onnx", DEVICES, tmp_path / "local")
    assert reply.content == (tmp_path / "local/plan.json").read_bytes()
    assert http.post("/v1/partitions", files=files, data={"devices": DEVICES_FILE}).status_code == 200
    for name, sha256 in reply.json()["sha256"].items():
        assert hashlib.sha256(http.get(f"{reply.headers['location']}/files/{name}").content).hexdigest() == sha256
    assert first.json() in http.get("/v1/models").json()["items"]
    assert http.delete(first.headers["location"]).status_code == 204
    assert problem(http.post("/v1/partitions", json=request), 404, "model-not-found")["field"] == "model"
    assert http.get(reply.headers["location"]).status_code == 200


def test_downloads_have_etags_and_ranges(http):
    path = post_model(http, layers("etags")).headers["location"]
    tags = set()
    for url in (path, f"{path}/bundle", f"{path}/subgraphs/0", f"{path}/subgraphs/1"):
        whole = http.get(url)
        tags.add(whole.headers["etag"])
        assert http.get(url, headers={"If-None-Match": f'"x", W/{whole.headers["etag"]}'}).status_code == 304
        part = http.get(url, headers={"Range": "bytes=10-", "If-Range": whole.headers["etag"]})
        assert (part.status_code, part.content) == (206, whole.content[10:])
        head = http.head(url)
        assert (head.content, int(head.headers["content-length"])) == (b"", len(whole.content))
        beyond = http.get(url, headers={"Range": "bytes=99999999-"})
        problem(beyond, 416, "bad-range")
        assert beyond.headers["content-range"] == f"bytes */{len(whole.content)}"
        assert http.get(url, headers={"Range": "lines=1-2"}).content == whole.content
    assert len(tags) == 4
    assert zipfile.ZipFile(io.BytesIO(http.get(f"{path}/bundle").content)).testzip() is None


def test_preconditions_are_checked_in_the_order_of_rfc_9110(http):
    path, past = post_model(http, layers("preconditions")).headers["location"], "Sun, 06 Nov 1994 08:49:37 GMT"
    for url in (path, f"{path}/bundle", f"{path}/subgraphs/0", f"{path}/files/plan.json"):
        tag, modified = (http.head(url).headers[name] for name in ("etag", "last-modified"))
        cases = [
            ({"If-Match": f'"other", {tag}'}, 200),
            ({"If-Match": "*", "If-Unmodified-Since": past, "Range": "bytes=1-"}, 206),
            ({"If-Match": f"W/{tag}"}, 412),
            ({"If-Match": '"other"', "If-None-Match": tag, "Range": "bytes=99999999-"}, 412),
            ({"If-Unmodified-Since": past}, 412),
            ({"If-Unmodified-Since": modified}, 200),
            ({"If-Unmodified-Since": "yesterday"}, 200),
            ({"If-Modified-Since": modified}, 304),
            ({"If-Modified-Since": modified, "If-None-Match": '"other"'}, 200),
            ({"If-Range": '"other"', "Range": "bytes=1-"}, 200),
        ]
        assert [(headers, http.get(url, headers=headers).status_code) for headers, _ in cases] == cases
    problem(http.get("/v1/examples/two-branches.onnx", headers={"If-Match": '"other"'}), 412, "precondition-failed")
    problem(http.delete(path, headers={"If-Unmodified-Since": past}), 412, "precondition-failed")
    model = http.post("/v1/models", files={"model": ("m.onnx", b"preconditions")}).headers["location"]
    job = post_model(http, layers("preconditions"), ASYNC).headers["location"]
    for url in (path, model, job):
        for headers in ({"If-Match": '"other"'}, {"If-None-Match": "*"}):
            problem(http.delete(url, headers=headers), 412, "precondition-failed")
    eventually(lambda: http.get(job).json()["state"] == "succeeded", 30)
    assert [http.delete(model, headers={"If-Match": "*"}).status_code for _ in range(2)] == [204, 404]
    assert http.delete(path, headers={"If-Match": http.head(path).headers["etag"]}).status_code == 204
    problem(http.get(path, headers={"If-Match": '"other"'}), 404, "plan-not-found")


@pytest.mark.slow
@pytest.mark.parametrize("ranges", ["1-2", "0-1,4-5", "99999999-", "malformed"])
def test_head_ignores_ranges(http, ranges):
    path = post_model(http, layers("head")).headers["location"]
    for url in (path, f"{path}/bundle", f"{path}/subgraphs/0", "/docs", "/page/page.css"):
        head = http.head(url, headers={"Range": f"bytes={ranges}"})
        assert (head.status_code, int(head.headers["content-length"])) == (200, len(http.get(url).content))


def test_any_range_of_a_zip_is_that_of_the_one_that_the_command_writes(server, tmp_path):
    plan_id = post_model(server.http, layers("ranges", 600)).json()["id"]
    write_zip(server.data_dir / "plans" / plan_id, tmp_path / "b.zip")
    whole, url = (tmp_path / "b.zip").read_bytes(), f"/v1/partitions/{plan_id}/bundle"

    def get(ranges):
        return server.http.get(url, headers={"Range": f"bytes={ranges}"})

    assert server.http.get(url).content == whole
    edges = [member.header_offset + step for member in zipfile.ZipFile(tmp_path / "b.zip").filelist for step in (0, 99)]
    for first, last in itertools.pairwise([*edges, len(whole) + 5]):
        assert get(f"{first}-{last}").content == whole[first : last + 1]
    assert (get("-22").content, get("0-,0-,5-9").content) == (whole[-22:], whole)
    several = get("-3, 0-1, 99999999-")
    parts = email.message_from_bytes(f"Content-Type: {several.headers['content-type']}\n\n".encode() + several.content)
    assert [(each["content-range"], each.get_payload(decode=True)) for each in parts.get_payload()] == [
        (f"bytes 0-1/{len(whole)}", b"PK"),
        (f"bytes {len(whole) - 3}-{len(whole) - 1}/{len(whole)}", whole[-3:]),
    ]
    assert {get(each).status_code for each in ("", "-0", "5-4", "a-b", "1-2-3")} == {416}


def test_paging_skips_and_repeats_nothing_while_plans_come_and_go(http):
    ids = [http.post("/v1/partitions", json=graph_request(f"page{n}")).json()["id"] for n in range(5)][::-1]
    first = http.get("/v1/partitions?limit=2").json()
    http.post("/v1/partitions", json=graph_request("later"))
    assert http.delete(f"/v1/partitions/{ids[1]}").status_code == 204
    second = http.get(first["next"]).json()
    assert [item["id"] for item in first["items"] + second["items"]] == ids[:4]
    problem(http.get(f"/v1/partitions/{ids[1]}"), 404, "plan-not-found")
    problem(http.delete(f"/v1/partitions/{ids[1]}"), 404, "plan-not-found")
    assert http.post("/v1/partitions", json=graph_request("page3")).status_code == 201


@pytest.mark.slow
def test_plain_text_is_the_commands_table(http, tmp_path):
    onnx.save(layers("table"), tmp_path / "m.onnx")
    printed = partita("partition", tmp_path / "m.onnx", "--devices", "nnapi", "--out", tmp_path / "out").out
    reply = post_model(http, layers("table"), {"Accept": "text/plain, */*;q=0.1"}, devices="nnapi")
    assert reply.headers["content-type"].startswith("text/plain")
    assert "nnapi" in reply.text
    assert reply.text.startswith(printed)
    browser = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}
    assert http.get(reply.headers["location"], headers=browser).json()["format_version"] == 1


def test_a_failed_gate_names_the_nodes_and_keeps_the_plan(http):
    request = graph_request("gated", require_device=["npu"])
    reply = http.post("/v1/partitions", json=request)
    failure = problem(reply, 422, "gate-failed")
    assert [gate["nodes"] for gate in failure["gates"]] == [["gated_1"]]
    assert http.get(reply.headers["location"]).json()["id"] == failure["plan_id"]
    junit = http.post("/v1/partitions", json=request, headers={"Accept": "application/xml"})
    assert junit.status_code == 422
    assert len(ElementTree.fromstring(junit.content).findall(".//failure")) == 1
    allowed = http.post(
        "/v1/partitions", json=request | {"allow_fallback": ["nms"]}, headers={"Accept": "text/markdown"}
    )
    assert (allowed.status_code, allowed.headers["content-type"]) == (200, "text/markdown; charset=utf-8")


def test_a_baseline_blames_only_the_inserted_operator(http):
    baseline = http.post("/v1/partitions", json=graph_request("old")).content

    def judged(graph):
        files = {"model": json.dumps(graph).encode(), "baseline": baseline}
        return http.post("/v1/partitions", files=files, data={"devices": DEVICES_FILE})

    assert judged(chain("renamed")).status_code == 201
    failure = problem(judged(chain("new", ["Conv", "nms", "erf", "Conv"])), 422, "gate-failed")
    assert {node for gate in failure["gates"] for node in gate["nodes"]} == {"new_2"}


@pytest.mark.slow
def test_the_examples_presets_and_schemas_fit_together(http):
    def offers(kind):
        return {offer["name"]: http.get(offer["url"]) for offer in http.get(f"/v1/{kind}").json()}

    examples, presets, schemas = offers("examples"), offers("presets"), offers("schemas")
    model = examples["two-branches.onnx"].content
    plan = post_model(http, model, devices=examples["two-branches.devices.yaml"].text).json()
    jsonschema.validate(plan, schemas["plan"].json())
    jsonschema.validate(examples["two-branches.devices.json"].json(), schemas["devices"].json())
    edited, named = (post_model(http, model, devices=each).json() for each in (presets["nnapi"].text, "nnapi"))
    assert edited["subgraphs"] == named["subgraphs"]
    assert 'Did you mean "nnapi"' in problem(http.get("/v1/presets/nnap"), 404, "not-found")["detail"]


@pytest.mark.slow
def test_every_option_is_in_the_description_and_the_docs_page_needs_no_other_host(http):
    schemas = http.get("/openapi.json").json()["components"]["schemas"]
    for form in ("PartitionJson", "PartitionForm"):
        assert {*Options.__annotations__, "require_device"} <= schemas[form]["properties"].keys()
    page = http.get("/docs").text
    assert "//" not in page
    assert "docs/swagger-ui-bundle.js" in page
    assert b"SwaggerUIBundle" in http.get("/docs/swagger-ui-bundle.js").content


def test_the_server_itself_never_loads_onnx_a_runtime_or_a_compiler(server):
    names = [each["name"] for each in server.http.get("/v1/partitioners").json()]
    assert {"greedy-first-support", "branch-parallel", "cost-based"} <= set(names)
    assert post_model(server.http, layers("light"), partitioner="branch-parallel").status_code == 201
    server.http.get("/v1/examples/two-branches.onnx")
    mapped = {each.path for each in psutil.Process(server.process.pid).memory_maps()}
    assert [path for path in mapped if any(f"/{name}/" in path for name in ("onnx", "onnxruntime"))] == []
