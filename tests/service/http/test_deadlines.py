"""Clients that keep the server waiting. benchmarks/service_resilience.py has them in their hundreds."""

import json
import select
import time
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import numpy as np
import psutil
import pytest

from benchmarks.service_resilience import connect, idle_clients, raw_request, stalled_clients, stalling_requests
from tests.support.http_requests import onnx_text, post_model
from tests.support.server import Server, eventually, shared_server

pytestmark = pytest.mark.slow

HEADER_S, STALL_S = 0.4, 0.8
HEALTH = raw_request("GET", "/healthz")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--header-timeout", HEADER_S, "--stall-timeout", STALL_S, "--sequence-timeout", 0.5]
    with Server(tmp_path_factory.mktemp("deadlines"), *flags) as started:
        yield started
    assert [line for line in started.logs() if "traceback" in line] == []


@pytest.fixture(scope="module")
def stalling(server):
    return stalling_requests(server)


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply


def is_closed_while_it_trickles(connection):
    with suppress(ConnectionError):
        for _ in range(400):
            connection.sendall(b"a")
            if select.select([connection], [], [], 0.05)[0]:
                return connection.recv(1) == b""
        return False
    return True


def test_clients_that_send_no_whole_header_do_not_keep_others_out(server):
    assert idle_clients(server, clients=60, descriptors=64) < 30


def test_a_connection_may_rest_between_requests_but_not_within_a_header(server):
    with connect(server, HEALTH) as connection:
        assert reply_on(connection).read()
        time.sleep(2 * HEADER_S)
        connection.sendall(HEALTH)
        assert reply_on(connection).read()
        connection.sendall(b"GET /")
        assert is_closed_while_it_trickles(connection)


def test_the_body_of_a_refused_request_cannot_hold_its_connection(server):
    with connect(server, raw_request("POST", "/nowhere", missing=10**6)) as connection:
        assert b"not-found" in reply_on(connection).read()
        assert is_closed_while_it_trickles(connection)


def test_an_upload_may_be_slow_but_not_stall(server):
    with connect(server, raw_request("POST", "/v1/partitions", missing=100)) as connection:
        for _ in range(8):
            assert not select.select([connection], [], [], STALL_S / 6)[0]
            connection.sendall(b" ")
        reply = reply_on(connection)
        assert (reply.status, json.load(reply)["code"], connection.recv(1)) == (408, "upload-stalled", b"")


def test_a_download_may_be_slow_and_a_request_behind_it_is_answered(server, stalling):
    with connect(server, stalling["downloads"] + raw_request("GET", "/v2")) as connection:
        received = bytearray()
        while b"binary_tensor_data" not in received[-1000:]:
            received += (chunk := connection.recv(1 << 16))
            assert chunk
            if len(received) < 1 << 20:
                time.sleep(STALL_S / 15)
    assert server.http.get(stalling["downloads"].split()[1].decode()).content in received


@pytest.mark.parametrize("what", ["downloads", "inference replies", "uploads"])
def test_clients_that_stall_hold_little_memory_and_are_dropped(server, stalling, what):
    figures = stalled_clients(server, stalling[what], clients=20 if what == "inference replies" else 80)
    assert figures["seconds until closed"] < 30
    assert figures["MiB at most"] - figures["MiB before"] < 45
    eventually(lambda: not list((server.data_dir / "scratch").iterdir()), 30)


def test_small_replies_that_nobody_reads_have_a_deadline_too(server):
    with connect(server, raw_request("GET", "/page/page.css") * 150) as connection:
        process, own = psutil.Process(server.process.pid), connection.getsockname()
        connection.recv(1)
        eventually(lambda: all(each.raddr != own for each in process.net_connections("tcp")), 30)


def test_replies_that_wait_for_their_clients_in_files_are_whole():
    server = shared_server()
    request = stalling_requests(server)["inference replies"]
    with ExitStack() as stack:
        replies = [reply_on(stack.enter_context(connect(server, request))) for _ in range(7)]
        assert list(server.data_dir.glob("scratch/*/reply"))
        for reply in replies:
            data = reply.read()[int(reply.headers["inference-header-content-length"]) :]
            assert data == np.ones(900_000, np.float32).tobytes()


def test_an_idle_sequences_state_is_freed_without_another_request(server):
    model = onnx_text(
        "(float[1] x, float[20000000] h) => (float[1] y, float[20000000] new)", "new = Add(h, x) y = Neg(x)"
    )
    url = f"/v2/models/{post_model(server.http, model, state='new=h').json()['id']}/infer"
    others, x = server.workers(), {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
    body = {"inputs": [x], "parameters": {"sequence_id": 1, "sequence_start": True}}
    server.http.post(url, json=body).raise_for_status()
    [worker] = set(server.workers()) - set(others)
    held = worker.memory_info().rss
    eventually(lambda: worker.memory_info().rss < held - 70e6, 10)
    assert "idle for over" in server.http.post(url, json=body | {"parameters": {"sequence_id": 1}}).text


def test_clients_that_stall_do_not_hold_up_a_shutdown(tmp_path):
    with Server(tmp_path, "--drain-timeout", "0") as server, ExitStack() as stack:
        download = raw_request("GET", "/docs/swagger-ui-bundle.js")
        requests = (b"GET /", raw_request("POST", "/v1/partitions", missing=1), download)
        _, uploading, downloading = (stack.enter_context(connect(server, each)) for each in requests)
        downloading.recv(1)
        assert (server.stop(), reply_on(uploading).status) == (0, 503)
    assert [line for line in server.logs() if "traceback" in line] == []
