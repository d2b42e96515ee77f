"""The server under kill -9, under many clients, under clients that stall, and with large uploads.

python -m benchmarks.service_resilience [kills|crowd|idle|stalls|memory|huge]...

The default is all but huge, which needs 15 GB of disk.
"""

import hashlib
import io
import json
import random
import signal
import socket
import statistics
import sys
import tempfile
import threading
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import httpx
import onnx
import psutil

from benchmarks import real_models
from tests.support.http_requests import ASYNC, DEVICES_FILE, graph_request, layers, onnx_text, post_model
from tests.support.server import Server, eventually


def _some_request(http: httpx.Client, label: str, number: int) -> httpx.Response:
    """In turn: a JSON graph and an ONNX model, waited for and as a job."""
    headers = ASYNC if number % 4 >= 2 else {}
    if number % 2:
        return post_model(http, layers(f"{label}-{number}", 128), headers)
    return http.post("/v1/partitions", json=graph_request(f"{label}-{number}"), headers=headers)


def is_whole(http: httpx.Client, plan: bytes) -> bool:
    reply = http.get(f"/v1/partitions/{json.loads(plan)['id']}/bundle")
    if reply.status_code != 200:
        return False
    with zipfile.ZipFile(io.BytesIO(reply.content)) as bundle:
        sums = {name: hashlib.sha256(bundle.read(name)).hexdigest() for name in json.loads(plan)["sha256"]}
        return bundle.read("plan.json") == plan and sums == json.loads(plan)["sha256"]


def kills(folder: Path, rounds: int = 20, longest_s: float = 0.5) -> dict[str, int]:
    """Kills the server at a random moment while four clients keep it busy, and checks all that it had promised."""
    plans, jobs, moments = [], [], random.Random(0)

    def load(url: str, label: str) -> None:
        with httpx.Client(base_url=url, timeout=200, trust_env=False) as http, suppress(httpx.TransportError):
            for number in count():
                reply = _some_request(http, label, number)
                assert reply.status_code in (201, 202, 503), reply.text
                {201: plans, 202: jobs, 503: []}[reply.status_code].append(reply.content)

    with Server(folder, "--workers", "2") as server, ThreadPoolExecutor(4) as threads:
        for turn in range(rounds):
            before = len(jobs)
            clients = [threads.submit(load, server.url, f"{turn}-{client}") for client in range(4)]
            eventually(lambda before=before: len(jobs) > before)
            time.sleep(moments.uniform(0, longest_s))
            server.stop(signal.SIGKILL)
            for client in clients:
                client.result()
            server.start()
        ids = [json.loads(job)["id"] for job in jobs]
        succeeded = [job_id for job_id in ids if server.ended(job_id)["state"] == "succeeded"]
        results = [server.http.get(f"/v1/jobs/{job_id}/result").content for job_id in succeeded]
        return {
            "acknowledged plans": len(plans),
            "of them whole": sum(is_whole(server.http, plan) for plan in plans),
            "accepted jobs": len(jobs),
            "of them ended with a whole plan": sum(is_whole(server.http, plan) for plan in results),
        }


def crowd(server: Server, clients: int = 32, rounds: int = 10) -> Counter[int]:
    """The statuses that clients get who all partition, download, infer and delete at once, half on the same plans."""

    def work(client: int) -> list[int]:
        statuses = []
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, 128], "data": [1] * 128}
        for number in range(client, client + rounds):
            reply = _some_request(server.http, f"crowd-{client % 2 and client}", number)
            statuses.append(reply.status_code)
            if reply.status_code in (200, 201):
                path, plan_id = reply.headers["location"], reply.json()["id"]
                statuses.append(server.http.get(f"{path}/bundle").status_code)
                if number % 2:
                    statuses.append(
                        server.http.post(f"/v2/models/{plan_id}/infer", json={"inputs": [tensor]}).status_code
                    )
                if client % 3 == 0:
                    statuses.append(server.http.delete(path).status_code)
        return statuses

    with ThreadPoolExecutor(clients) as threads:
        return Counter(status for statuses in threads.map(work, range(clients)) for status in statuses)


def health_during_kokoro(server: Server) -> dict[str, str]:
    def pings(go_on) -> str:
        times = []
        while go_on(len(times)):
            began = time.perf_counter()
            server.http.get("/healthz").raise_for_status()
            times.append(1000 * (time.perf_counter() - began))
            time.sleep(0.01)
        return f"median {statistics.median(times):.1f} ms, worst {max(times):.1f} ms, of {len(times)}"

    idle = pings(lambda done: done < 100)
    with real_models.download("kokoro").open("rb") as model, ThreadPoolExecutor(1) as thread:
        planning = thread.submit(server.http.post, "/v1/partitions", files={"model": model}, data={"devices": "nnapi"})
        busy = pings(lambda _: not planning.done())
        planning.result().raise_for_status()
    return {"/healthz when idle": idle, "/healthz while Kokoro is uploaded and planned": busy}


def memory_growth(server: Server, folder: Path, size: int) -> int:
    """How far the server process's resident memory rises above its start while a file of `size` bytes arrives."""
    with (folder / "sparse").open("wb") as file:
        file.truncate(size)
    process, finished = psutil.Process(server.process.pid), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.005):
            samples.append(process.memory_info().rss)

    with ThreadPoolExecutor(1) as thread, (folder / "sparse").open("rb") as file:
        thread.submit(watch)
        try:
            reply = server.http.post("/v1/models", files={"model": file})
        finally:
            finished.set()
    assert reply.json()["bytes"] == size
    server.http.delete(reply.headers["location"])
    return max(samples) - samples[0]


def connect(server: Server, sent: bytes = b"") -> socket.socket:
    """A connection that has sent these bytes. Its receive buffer is small, so a reply that isn't read soon stalls."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
    connection.settimeout(200)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(sent)
    return connection


def raw_request(method: str, path: str, body: bytes = b"", missing: int = 0) -> bytes:
    """A request's bytes. Its header promises `missing` more than the body has."""
    header = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body) + missing}\r\n\r\n"
    return header.encode() + body


def idle_clients(server: Server, clients: int = 780, descriptors: int = 1024) -> float:
    """The seconds that a new client waits behind others that have sent nothing, or half a header."""
    process = psutil.Process(server.process.pid)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (descriptors, limits[1]))
    with ExitStack() as stack:
        stack.callback(process.rlimit, psutil.RLIMIT_NOFILE, limits)
        for number in range(clients):
            stack.enter_context(connect(server, b"GET /healthz HTTP/1.1\r\nHo" if number % 2 else b""))
        began = time.perf_counter()
        httpx.get(f"{server.url}/healthz", timeout=100, trust_env=False).raise_for_status()
        return time.perf_counter() - began


def stalling_requests(server: Server) -> dict[str, bytes]:
    """Requests of a few megabytes that stall, if their client does no more than send them."""
    stored = post_model(server.http, layers("stalls", 1100)).headers["location"]
    model = onnx_text("(float[1] x) => (float[900000] y)", "n = Constant<value_ints = [900000]>() y = Expand(x, n)")
    infer = f"/v2/models/{post_model(server.http, model).json()['id']}/infer"
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
    body = {"inputs": [tensor], "parameters": {"binary_data_output": True}}
    server.http.post(infer, json=body).raise_for_status()
    return {
        "downloads": raw_request("GET", f"{stored}/bundle"),
        "inference replies": raw_request("POST", infer, json.dumps(body).encode()),
        "uploads": raw_request("POST", infer, bytes(1_000_000), missing=1),
    }


def stalled_clients(server: Server, request: bytes, clients: int = 700) -> dict[str, float]:
    """The server's resident MiB before, while and after clients stall in this request, and how long they may."""
    process = psutil.Process(server.process.pid)
    samples = [process.memory_info().rss]
    with ExitStack() as stack:
        for _ in range(clients):
            connection = stack.enter_context(connect(server, request))
            # Waiting for each reply to begin keeps the workers' queue from refusing any.
            if len(request) < 1000:
                assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
            samples.append(process.memory_info().rss)
        # Connections are accepted in order, so the server has all the others once it answers a new one.
        httpx.get(f"{server.url}/healthz", timeout=100, trust_env=False).raise_for_status()
        began, own = time.perf_counter(), connection.getsockname()
        while any(each.raddr == own for each in process.net_connections("tcp")) and time.perf_counter() < began + 150:
            samples.append(process.memory_info().rss)
            time.sleep(0.1)
        seconds = time.perf_counter() - began
    time.sleep(seconds / 10)
    sizes = {"MiB before": samples[0], "MiB at most": max(samples), "MiB after": process.memory_info().rss}
    return {**{name: size >> 20 for name, size in sizes.items()}, "seconds until closed": round(seconds, 1)}


def huge(server: Server, folder: Path) -> dict[str, str]:
    """One external file of 4.5 GiB goes up, and comes back in a zip."""
    rows, width = 9 * 2**17, 512
    model = onnx_text(f"(int64[1] i) => (float[1,{width}] y)", "a = Gather(v, i) b = Gather(w, i) y = Add(a, b)")
    size = rows * width * 4
    for number, name in enumerate("vw"):
        weight = model.graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=[rows, width])
        weight.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": "weights.bin", "offset": number * size, "length": size}.items():
            weight.external_data.add(key=key, value=str(value))
    with (folder / "weights.bin").open("wb") as file:
        file.seek(2 * size - 4)
        file.write(b"\0\0\x28\x42")
    began = time.perf_counter()
    with (folder / "weights.bin").open("rb") as data:
        files = {"model": model.SerializeToString(), "data": data}
        plan = server.http.post("/v1/partitions", files=files, data={"devices": DEVICES_FILE}).raise_for_status().json()
    planned = time.perf_counter()
    with (
        server.http.stream("GET", f"/v1/partitions/{plan['id']}/bundle") as reply,
        (folder / "b.zip").open("wb") as out,
    ):
        out.writelines(reply.raise_for_status().iter_bytes())
    downloaded = time.perf_counter()
    with zipfile.ZipFile(folder / "b.zip") as bundle:
        sums = {name: hashlib.file_digest(bundle.open(name), "sha256").hexdigest() for name in plan["sha256"]}
    last_row = {"name": "i", "datatype": "INT64", "shape": [1], "data": [rows - 1]}
    answer = server.http.post(f"/v2/models/{plan['id']}/infer", json={"inputs": [last_row]}).json()
    return {
        "upload and partition": f"{planned - began:.0f} s",
        "zip and download": f"{downloaded - planned:.0f} s, {(folder / 'b.zip').stat().st_size:,} bytes",
        "checksums match": str(sums == plan["sha256"]),
        "the last weight, which should be 42": str(answer.get("error") or answer["outputs"][0]["data"][-1]),
        "the server's memory": f"{psutil.Process(server.process.pid).memory_info().rss >> 20} MiB",
    }


def _figures(name: str, folder: Path) -> dict:
    if name == "kills":
        return kills(folder)
    with Server(folder, "--workers", "2") as server:
        server.http.post("/v1/partitions", json=graph_request("warm-up"))
        if name == "crowd":
            return {**health_during_kokoro(server), "statuses with 32 clients": dict(sorted(crowd(server).items()))}
        if name == "idle":
            return {"a new client's wait behind 780, with 1,024 descriptors": f"{idle_clients(server):.1f} s"}
        if name == "stalls":
            return {f"700 {what}": stalled_clients(server, each) for what, each in stalling_requests(server).items()}
        if name == "memory":
            growth = {mib: memory_growth(server, folder, mib << 20) for mib in (20, 200, 2000)}
            return {f"rise in an upload of {mib} MiB": f"{rise / 2**20:.1f} MiB" for mib, rise in growth.items()}
        return huge(server, folder)


def main() -> None:
    names = sys.argv[1:] or ["kills", "crowd", "idle", "stalls", "memory"]
    if not set(names) <= {"kills", "crowd", "idle", "stalls", "memory", "huge"}:
        sys.exit(__doc__)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for what, figure in _figures(name, Path(folder)).items():
                print(f"{name}: {what}: {figure}", flush=True)


if __name__ == "__main__":
    main()
