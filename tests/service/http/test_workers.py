"""A server with one small worker of each kind: pipelines, clients that leave, and no disk or descriptors."""

import json
import socket
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.support.http_requests import layers, onnx_text, post_model, problem
from tests.support.server import Server, eventually

pytestmark = pytest.mark.slow

STAGES = json.dumps([{"name": "first", "ops": ["Gather"]}, {"name": "second", "ops": "*"}])
ONE_DEVICE = json.dumps([{"name": "cpu", "ops": "*"}])
ENDLESS = 10**12
NO_COMPILED_LOOP = "import sys; sys.modules['partita.partitioners.search.annealer._built'] = None"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    (folder / "sitecustomize.py").write_text(NO_COMPILED_LOOP)
    flags = ["--infer-workers", "1", "--worker-memory", "400MiB"]
    with Server(folder, *flags, env={"PYTHONPATH": str(folder)}) as started:
        yield started


def tensor(name, value, datatype="INT64"):
    return {"name": name, "datatype": datatype, "shape": [1], "data": [value]}


class Counter:
    """Its first stage fails unless `pick` is 0. Its second adds 1 to `total` in each of `turns` turns."""

    def __init__(self, server, **fields):
        body = """n = Gather(turns, pick)
            new = Loop(n, , total) <body = b (int64 i, bool on, int64[1] t) => (bool still, int64[1] u) {
                still = Identity(on) one = Constant<value_int = 1>() u = Add(t, one) }>
            y = Abs(new)"""
        model = onnx_text("(int64[1] turns, int64[1] pick, int64[1] total) => (int64[1] y, int64[1] new)", body)
        plan = post_model(server.http, model, devices=STAGES, **fields).raise_for_status().json()
        self.server, self.url = server, f"/v2/models/{plan['id']}/infer"
        self.pool = "sequences-0" if "state" in fields else "inference"

    def request(self, turns, pick=0, sequence=None, start=False):
        inputs = [tensor("turns", turns), tensor("pick", pick), *([] if sequence else [tensor("total", 0)])]
        return {"inputs": inputs, "parameters": {"sequence_id": sequence or 0, "sequence_start": start}}

    def post(self, *arguments, **keywords):
        return self.server.http.post(self.url, json=self.request(*arguments, **keywords), timeout=60)

    def run(self, *arguments, **keywords):
        return self.post(*arguments, **keywords).json()["outputs"][0]["data"][0]

    def endless(self, **keywords):
        return self.server.send(self.url, self.request(ENDLESS, **keywords))

    def wait_for(self, busy, queued):
        samples = [f'partita_{name}{{pool="{self.pool}"}}' for name in ("busy_workers", "queue_length")]
        eventually(lambda: [self.server.metric(each) for each in samples] == [busy, queued], 30)


def test_an_inference_whose_client_left_is_dropped_or_stopped_and_its_worker_stays(server):
    counter = Counter(server)
    assert counter.run(2) == 2
    workers = server.workers()
    with counter.endless():
        counter.wait_for(busy=1, queued=0)
        with counter.endless():
            counter.wait_for(busy=1, queued=1)
        counter.wait_for(busy=1, queued=0)
    assert counter.run(3) == 3
    assert server.workers() == workers
    assert (
        server.metric('partita_http_requests_total{method="POST",route="/v2/models/{plan_id}/infer",status="499"}') == 2
    )


def test_a_pipelines_first_stage_runs_while_its_second_is_busy(server):
    counter = Counter(server, objective="throughput")
    assert counter.run(2) == 2
    with counter.endless():
        counter.wait_for(busy=1, queued=0)
        assert "subgraph 0" in counter.post(1, pick=9).json()["error"]
    counter.wait_for(busy=0, queued=0)


def test_sequences_overlap_and_a_step_whose_client_left_is_undone(server):
    counter = Counter(server, state="new=total")
    assert [counter.run(turns, sequence=name, start=True) for name, turns in (("a", 2), ("b", 20))] == [2, 20]
    with counter.endless(sequence="a"):
        counter.wait_for(busy=1, queued=0)
        assert "subgraph 0" in counter.post(1, pick=9, sequence="b").json()["error"]
    assert [counter.run(1, sequence=name) for name in "ab"] == [3, 21]
    server.http.delete(f"/v1/partitions/{counter.url.split('/')[3]}").raise_for_status()
    assert "has no state here" in Counter(server, state="new=total").post(1, sequence="a").json()["error"]


def test_a_deleted_plans_weights_are_unmapped_so_that_their_disk_space_is_free(server):
    weights = ",".join(["1"] * 2048)
    body = "a = Gather(w, at) b = Add(a, w) y = ReduceMax(b)"
    model = onnx_text(f"(int64[1] at) => (float[1] y) <float[2048] w = {{{weights}}}>", body)
    plan_id = post_model(server.http, model, devices=STAGES).json()["id"]
    reply = server.http.post(f"/v2/models/{plan_id}/infer", json={"inputs": [tensor("at", 0)]})
    assert reply.json()["outputs"][0]["data"] == [2]

    def holders():
        return [each for each in server.workers() if "shared_000.data" in Path(f"/proc/{each.pid}/maps").read_text()]

    (worker,) = holders()
    server.http.delete(f"/v1/partitions/{plan_id}").raise_for_status()
    eventually(lambda: not holders(), 30)
    assert worker in server.workers()


def test_a_plan_that_takes_most_of_the_memory_runs_again_in_the_same_worker(server):
    body = "size = Constant<value_ints = [25000000]>() a = Expand(x, size) b = Neg(a) y = ReduceMax(b)"
    plan = post_model(server.http, onnx_text("(float[1] x) => (float[1] y)", body), devices=ONE_DEVICE).json()
    runs = []
    for x in (1, 2):
        reply = server.http.post(f"/v2/models/{plan['id']}/infer", json={"inputs": [tensor("x", x, "FP32")]})
        assert reply.json()["outputs"][0]["data"] == [-x]
        runs.append(server.workers())
    assert runs[0] == runs[1]


def test_memory_that_earlier_requests_left_is_not_held_against_the_next(server):
    body = "one = Constant<value_float = 1.0>() a = Expand(one, size) b = Neg(a) y = ReduceMax<keepdims = 0>(b)"
    model = onnx_text("(int64[1] size) => (float y)", body)
    url = f"/v2/models/{post_model(server.http, model, devices=ONE_DEVICE).json()['id']}/infer"

    def run(floats):
        return server.http.post(url, json={"inputs": [tensor("size", floats)]})

    # The plan doesn't know this size, so its second run allocates the buffers again.
    for _ in range(2):
        assert run(25_000_000).raise_for_status().json()["outputs"][0]["data"] == [-1]
    refused = run(200_000_000)
    assert (refused.status_code, "--worker-memory" in refused.json()["error"]) == (422, True)


def test_a_workers_warning_is_a_line_of_the_log_like_any_other(server):
    nodes = [
        {"name": f"n{n}", "op": "op", "inputs": [f"t{n // 2}"], "outputs": [f"t{n + 1}"]}
        | {"cost_ms": {"npu": 1 + n * n % 7 / 3, "cpu": 3.1}}
        for n in range(40)
    ]
    tree = {"inputs": ["t0"], "outputs": [f"t{n}" for n in range(20, 41)], "nodes": nodes}
    devices = [{"name": "npu", "count": 3, "ops": "*", "launch_ms": 0.4}, {"name": "cpu", "ops": "*"}]
    request = {"graph": tree, "devices": devices, "partitioner": "cost-based", "effort": 0.001}
    server.http.post("/v1/partitions", json=request).raise_for_status()
    [line] = [json.loads(line) for line in server.log_file.read_text().splitlines() if "runs as Python" in line]
    assert (line["level"], line["event"].split()[0], "time" in line) == ("warning", "cost-based", True)


def test_without_file_descriptors_the_server_says_so_once_serves_on_and_recovers(server):
    path = post_model(server.http, layers("descriptors")).headers["location"]
    process, lines = psutil.Process(server.process.pid), len(server.logs())
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    try:
        process.rlimit(psutil.RLIMIT_NOFILE, (64, limits[1]))
        with ExitStack() as crowd:
            for _ in range(100):
                crowd.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            eventually(lambda: any(line["event"] == "out of file descriptors" for line in server.logs()[lines:]))
            assert server.http.get(f"{path}/bundle").status_code == 200
            process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
            for view in ("subgraphs/0", "dot"):
                problem(server.http.get(f"{path}/{view}"), 503, "out-of-descriptors")
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, limits)
    server.http.get("/healthz", headers={"Connection": "close"})
    assert server.http.get(f"{path}/subgraphs/0").status_code == 200
    assert [line["event"] for line in server.logs()[lines:] if line["event"] != "request"] == [
        "out of file descriptors"
    ]
