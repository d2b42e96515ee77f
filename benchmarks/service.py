"""What the server adds to the work, and what its store saves.

python -m benchmarks.service [overheads] [pipeline]
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from itertools import count
from pathlib import Path

import httpx
import numpy as np
import tritonclient.http as triton

from benchmarks import real_models
from benchmarks.execution import TOKENS, TWO_CORES, command, sized
from partita import Executor
from partita.api.examples import example_bytes
from tests.support.http_requests import post_model
from tests.support.server import Server

_JSON = {"Content-Type": "application/json"}


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _median_ms(rounds: int, *actions: Callable[[], object]) -> list[float]:
    """For each action. They take turns, and the first round only warms up."""
    rows = [[_seconds(action) for action in actions] for _ in range(rounds + 1)][1:]
    return [1000 * statistics.median(times) for times in zip(*rows, strict=True)]


def _report(what: str, target: str, above: float, below: float) -> None:
    print(f"{what}: {above:.2f} ms / {below:.2f} ms = {above / below:.2f} (target: {target})", flush=True)


def _post(http: httpx.Client, body: dict, status: int) -> httpx.Response:
    reply = http.post("/v1/partitions", json=body)
    assert reply.status_code == status, reply.text
    return reply


def repeated_request(http: httpx.Client, digest: str) -> None:
    """The first request names the model by digest too, so its upload is not counted."""
    request, names = {}, count()
    npu, cpu = real_models.devices_by_name()

    def first() -> None:
        request.update(model=digest, devices=[npu | {"name": f"npu{next(names)}"}, cpu])
        _post(http, request, 201)

    times = _median_ms(7, first, lambda: _post(http, request, 200))
    _report("MiniLM by digest, first / repeated", "at least 50", *times)


def small_graph(server: Server) -> None:
    """Every request is new, so each is planned and stored durably. The client's own time is in both sides."""
    graph, devices = (json.loads(example_bytes(f"two-branches.{name}.json")) for name in ("graph", "devices"))
    names = count()

    def new_body() -> bytes:
        graph["nodes"][0]["name"] = f"conv{next(names)}"
        return json.dumps({"graph": graph, **devices}).encode()

    def with_httpx(method: str, path: str, body: bytes | None, status: int) -> None:
        assert server.http.request(method, path, content=body, headers=_JSON).status_code == status

    def with_http_client(method: str, path: str, body: bytes | None, status: int) -> None:
        bare.request(method, path, body, _JSON)
        reply = bare.getresponse()
        assert (reply.status, bool(reply.read())) == (status, True)

    with closing(HTTPConnection("127.0.0.1", server.port)) as bare:
        for client, call in (("httpx", with_httpx), ("http.client", with_http_client)):
            plan = _median_ms(300, lambda call=call: call("POST", "/v1/partitions", new_body(), 201))
            health = _median_ms(300, lambda call=call: call("GET", "/healthz", None, 200))
            _report(f"A JSON graph of 7 nodes / healthz, with {client}", "at most 10", *plan, *health)


def _embeddings(client: triton.InferenceServerClient, plan_id: str, feed: dict[str, np.ndarray]) -> np.ndarray:
    inputs = [triton.InferInput(name, each.shape, "INT64").set_data_from_numpy(each) for name, each in feed.items()]
    return client.infer(plan_id, inputs).as_numpy("last_hidden_state")


def inference(server: Server, digest: str, folder: Path) -> None:
    plan_id = server.http.post(
        "/v1/partitions", json={"model": digest, "devices": real_models.devices_by_name()}
    ).json()["id"]
    (folder / "bundle.zip").write_bytes(server.http.get(f"/v1/partitions/{plan_id}/bundle").content)
    feed = real_models.inputs_for("minilm", tokens=128)
    with (
        triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client,
        Executor.open(folder / "bundle.zip") as local,
    ):
        remote = partial(_embeddings, client, plan_id, feed)
        np.testing.assert_allclose(remote(), local.run(feed)["last_hidden_state"], atol=1e-5)
        times = _median_ms(150, remote, lambda: local.run(feed))
        _report("MiniLM at 128 tokens, infer / Executor.run", "at most 1.25", *times)


def overheads(folder: Path) -> None:
    with Server(folder, "--workers", "2") as server:
        with real_models.download("minilm").open("rb") as model:
            digest = server.http.post("/v1/models", files={"model": model}).json()["digest"]
        repeated_request(server.http, digest)
        small_graph(server)
        inference(server, digest, folder)


def pipeline(folder: Path, rounds: int = 5, requests: int = 32) -> None:
    """MiniLM in two one-thread stages, balanced by this machine's own times, through one inference worker."""
    model, feed = real_models.download("minilm"), real_models.inputs_for("minilm", TOKENS)
    costs = command("profile", model, TWO_CORES, folder / "costs.json", *sized(TOKENS))
    fields = {"partitioner": "cost-based", "objective": "throughput", "effort": 0.1, "dim": sized(TOKENS)[1::2]}
    with Server(folder, "--infer-workers", "1") as server:
        reply = post_model(
            server.http, model.read_bytes(), None, json.dumps(TWO_CORES), costs=costs.read_text(), **fields
        )
        plan = reply.raise_for_status().json()

        def caller(count: int) -> list[np.ndarray]:
            with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
                return [_embeddings(client, plan["id"], feed) for _ in range(count)]

        def callers(count: int) -> None:
            with ThreadPoolExecutor(count) as threads:
                results = list(threads.map(caller, [requests // count] * count))
            assert all(np.array_equal(each, first) for own in results for each in own)

        [first] = caller(1)
        one, four = (ms / requests for ms in _median_ms(rounds, lambda: callers(1), lambda: callers(4)))
    what = f"A request through {len(plan['subgraphs'])} stages in one worker, with one caller / with four"
    _report(what, "at least 1.6", one, four)


def main() -> None:
    cases = {case.__name__: case for case in (overheads, pipeline)}
    if not set(sys.argv[1:]) <= cases.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](Path(folder))


if __name__ == "__main__":
    main()
