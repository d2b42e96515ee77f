import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import httpx
import onnx
import pytest

from partita.api.client import connection
from partita.basics.errors import InputError
from tests.support.command import partita, partition, write_json
from tests.support.http_requests import DEVICES, chain, layers
from tests.support.server import Server, eventually, shared_server
from tests.support.worker_tasks import install_plug_in

pytestmark = pytest.mark.slow

UPLOADS = 'partita_http_requests_total{method="POST",route="/v1/models",status="%d"}'


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_server_gives_the_same_bundle_and_gets_the_model_once(tmp_path):
    server, model = shared_server(), tmp_path / 'größe "1".onnx'
    onnx.save(layers("client", 64), model, save_as_external_data=True, location='w "é";.bin')
    node = {"op": "Relu", "inputs": ["float32[2x64]"], "outputs": ["float32[2x64]"], "ms": 7}
    costs = write_json(tmp_path / "costs.json", {"format_version": 1, "kinds": [{"kind": "cpu", "nodes": [node]}]})
    (tmp_path / "rules.txt").write_text("MatMul:x\n")
    flags = ["--dim", "n=2", "--costs", costs, "--partition-config", tmp_path / "rules.txt"]
    devices = [{"name": "npu", "preset": "nnapi", "except_ops": ["Relu"], "max_weight_bytes": "1MiB"}, DEVICES[1]]
    before = server.metric(UPLOADS % 201), server.metric(UPLOADS % 200)
    assert partition(model, devices, tmp_path / "local", *flags)["predicted"]["latency_ms"] > 7
    for out in ("remote", "again"):
        partition(model, devices, tmp_path / out, *flags, "--server", server.url)
        assert contents(tmp_path / out) == contents(tmp_path / "local")
    assert (server.metric(UPLOADS % 201), server.metric(UPLOADS % 200)) == (before[0] + 1, before[1])


@pytest.mark.parametrize(
    ("devices", "flags", "status"),
    [(DEVICES[:1], [], 3), (DEVICES, ["--pin", "nms=gpu"], 2), (DEVICES, ["--require-device", "npu"], 1)],
)
def test_faults_have_the_same_status_and_words_as_without_a_server(tmp_path, devices, flags, status):
    graph, listed = write_json(tmp_path / "g.json", chain("faults")), write_json(tmp_path / "d.json", devices)
    command = ["partition", graph, "--devices", listed, "--out", tmp_path / "out", *flags]
    local, remote = partita(*command), partita(*command, "--server", shared_server().url)
    assert (remote.status, remote.err) == (status, local.err)


def test_a_download_that_cannot_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    graph, url = write_json(tmp_path / "g.json", chain("a")), shared_server().url
    outcome = partita("partition", graph, "--devices", "nnapi", "--out", tmp_path / "out", "--server", url)
    assert (outcome.status, "10 B is free" in outcome.err) == (2, True)


def test_https_to_a_plain_server_fails_without_waiting():
    url = shared_server().url.replace("http", "https")
    server = connection.Connection(url, lambda stage, _: pytest.fail(stage))
    with closing(server), pytest.raises(InputError, match="SSL"):
        server.json("GET", "healthz")


def test_a_wrong_address_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "UNREACHABLE_LIMIT_S", 0.2)
    command = [
        "partition",
        write_json(tmp_path / "g.json", chain("a")),
        "--devices",
        "nnapi",
        "--out",
        tmp_path / "out",
    ]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        addresses = {
            f"127.0.0.1:{deaf.getsockname()[1]}": "No answer from",
            "ftp://127.0.0.1": "not a server's address",
            f"{shared_server().url}/v2": "not Partita's",
        }
        for address, words in addresses.items():
            outcome = partita(*command, "--server", address)
            assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "out").exists()


def test_it_sends_the_token_and_waits_out_a_restart_and_a_killed_worker(tmp_path, monkeypatch):
    hold, runs = tmp_path / "hold", tmp_path / "hold.runs"
    hold.touch()
    runs.touch()
    with Server(tmp_path, token="s3cret", env=install_plug_in(tmp_path / "plug-in")) as server:
        command = ["partition", write_json(tmp_path / "g.json", chain("a")), "--devices", "nnapi", "--json"]
        command += ["--out", tmp_path / "out", "--server", server.url]
        command += ["--partitioner", "held", "--partitioner-option", f"hold={hold}"]
        monkeypatch.setenv("PARTITA_TOKEN", "wrong")
        assert "Set PARTITA_TOKEN" in partita(*command).err
        monkeypatch.setenv("PARTITA_TOKEN", "s3cret\n")
        with ThreadPoolExecutor(1) as thread:
            outcome = thread.submit(partita, *command)
            try:
                eventually(lambda: runs.read_text())
                server.stop(signal.SIGKILL)
                server.start(server.port)
                os.kill(int(eventually(lambda: runs.read_text().split()[1:])[0]), signal.SIGKILL)
            finally:
                hold.unlink()
            assert outcome.result().json() == json.loads((tmp_path / "out/plan.json").read_text())
        assert len(runs.read_text().split()) == 3


def test_a_download_that_breaks_off_is_resumed_and_a_damaged_one_refused(tmp_path, monkeypatch):
    server, whole, ranges = shared_server(), httpx.Response.iter_bytes, []

    def breaking(reply, *arguments):
        if reply.url.path.endswith("subgraph_000.onnx"):
            ranges.append(reply.request.headers.get("range"))
            if len(ranges) == 1:
                yield next(whole(reply, 101))
                raise httpx.ReadError("broken")
        yield from whole(reply, *arguments)

    monkeypatch.setattr(httpx.Response, "iter_bytes", breaking)
    onnx.save(layers("resumed"), tmp_path / "m.onnx")
    plan = partition(tmp_path / "m.onnx", "nnapi", tmp_path / "out", "--server", server.url)
    stored = server.data_dir / "plans" / plan["id"]
    assert (contents(tmp_path / "out"), ranges) == (contents(stored), [None, "bytes=100-"])
    (stored / "subgraph_000.onnx").write_bytes(b"rotten")
    outcome = partita(
        "partition", tmp_path / "m.onnx", "--devices", "nnapi", "--out", tmp_path / "bad", "--server", server.url
    )
    assert (outcome.status, "checksum" in outcome.err, (tmp_path / "bad").exists()) == (2, True, False)
    server.http.delete(f"/v1/partitions/{plan['id']}")
