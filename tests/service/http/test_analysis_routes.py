from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.command import partita
from tests.support.http_requests import problem
from tests.support.json_graphs import CPU, chain, npu
from tests.support.server import Server, eventually, shared_server

pytestmark = pytest.mark.slow

GRAPH = chain("a", "b", "a", cost_ms={"npu": 0.25, "cpu": 1})
TEXT = {"Accept": "text/plain"}


@pytest.fixture
def http():
    return shared_server().http


def stored(http, folder, *ops):
    plan_id = http.post("/v1/partitions", json={"graph": GRAPH, "devices": [npu(*ops), CPU]}).json()["id"]
    (folder / f"{plan_id}.zip").write_bytes(http.get(f"/v1/partitions/{plan_id}/bundle").content)
    return plan_id, folder / f"{plan_id}.zip"


def test_the_routes_answer_as_the_commands_do(http, tmp_path):
    (first, first_zip), (second, second_zip) = stored(http, tmp_path, "a"), stored(http, tmp_path, "a", "b")
    url = f"/v1/partitions/{first}"
    expected = partita("explain", first_zip, "--json").json()
    assert http.get(f"{url}/advice").json() == expected.pop("advice")
    assert http.get(f"{url}/explanation").json() == expected
    assert http.get(f"{url}/explanation?node=n1", headers=TEXT).text == partita("explain", first_zip, "n1").out
    assert "add b to ops" in http.get(f"{url}/advice", headers=TEXT).text
    assert http.get(f"{url}/diff/{second}").json() == partita("diff", first_zip, second_zip, "--json").json()
    assert "1 moved" in http.get(f"{url}/diff/{second}", headers=TEXT).text
    problem(http.get(f"{url}/explanation?node=nothing"), 400, "unknown-node")
    problem(http.get(f"{url}/diff/{'0' * 32}"), 404, "plan-not-found")
    assert http.get(f"{url}/advice?replan=1000").status_code == 400


def test_a_comparison_takes_a_partition_request(http):
    body = {"graph": GRAPH, "devices": [npu("a", launch_ms=2), CPU]}
    comparison = http.post("/v1/comparisons", json=body).json()
    assert (comparison["best"], comparison["lower_bound_ms"]) == ("cost-based", pytest.approx(3))
    assert "(the fallback alone)" in http.post("/v1/comparisons", json=body, headers=TEXT).text
    problem(http.post("/v1/comparisons", json={**body, "max_subgraphs": 1}), 400, "bad-option")
    problem(http.post("/v1/comparisons", json={**body, "partitioner": "mine.py:Mine"}), 400, "unknown-partitioner")


def test_a_slow_explanation_holds_up_no_partition(tmp_path):
    with Server(tmp_path) as server, ThreadPoolExecutor(1) as pool:
        url, others = f"/v1/partitions/{stored(server.http, tmp_path, 'a')[0]}/explanation", server.workers()
        assert server.http.get(url).is_success
        (analyst,) = set(server.workers()) - set(others)
        analyst.suspend()
        explained = pool.submit(server.http.get, url)
        eventually(lambda: server.metric('partita_busy_workers{pool="analysis"}'))
        stored(server.http, tmp_path, "b")
        assert not explained.done()
        analyst.resume()
        assert explained.result().is_success
