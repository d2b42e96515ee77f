"""Short forms of benchmarks/service_resilience.py, and a disk that is really full."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.service_resilience import crowd, is_whole, kills, memory_growth
from partita.service.store.entries import Store
from tests.support.http_requests import ASYNC, DEVICES, graph_request, layers, post_model, problem
from tests.support.server import Server

pytestmark = pytest.mark.slow


def test_kill_9_under_load_loses_nothing_that_was_promised(tmp_path):
    plans, whole_plans, jobs, whole_jobs = kills(tmp_path, rounds=1, longest_s=0.2).values()
    assert min(plans, jobs) > 0
    assert (whole_plans, whole_jobs) == (plans, jobs)


def test_32_clients_get_no_server_error(server):
    statuses = crowd(server, rounds=2)
    assert {200, 201, 202, 204} <= statuses.keys() <= {200, 201, 202, 204, 404, 503}


def test_an_upload_does_not_stay_in_memory(server, tmp_path):
    assert memory_growth(server, tmp_path, 200 << 20) < 40 << 20


def test_requests_that_fail_or_are_left_do_not_stay_in_memory(server):
    plan_id = post_model(server.http, layers("left", 1100)).json()["id"]
    unfit = graph_request("long" * 30_000, devices=DEVICES[:1])
    process, sizes = psutil.Process(server.process.pid), []
    for _ in range(40):
        with server.http.stream("GET", f"/v1/partitions/{plan_id}/bundle") as reply:
            next(reply.iter_bytes())
        problem(server.http.post("/v1/partitions", json=unfit), 422, "unsupported-node")
        sizes.append(process.memory_info().rss)
    assert sizes[-1] - sizes[9] < 15 << 20


@pytest.fixture
def small_disk(tmp_path):
    """The words that start a command with 8 MiB for its data folder."""
    (tmp_path / "data").mkdir()
    launcher = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m small "$0" && exec "$@"', tmp_path / "data"]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no private mount")
    return launcher


def test_a_start_on_a_full_disk_says_so_and_does_not_call_the_index_damaged(tmp_path, small_disk):
    earlier, data = tmp_path / "earlier", tmp_path / "data"
    Store(earlier, 1).close()
    fill = ["sh", "-c", 'cp -r "$0"/. "$1" && ! head -c 9M /dev/zero >"$1/filler" && shift && exec "$@"', earlier, data]
    serve = [sys.executable, "-m", "partita", "serve", "--port", "0", "--data-dir", data]
    ended = subprocess.run([*small_disk, *fill, *serve], capture_output=True, text=True, timeout=60)
    assert ended.returncode
    assert "If its disk is full, free 1 MB" in ended.stderr


def test_a_full_disk_gives_a_clear_error_and_downloads_and_deletions_still_work(tmp_path, small_disk):
    with Server(tmp_path, launcher=small_disk) as server:
        http = server.http
        kept = post_model(http, layers("kept"))
        declared = post_model(http, bytes(9 << 20))
        undeclared = http.post("/v1/partitions", content=iter([b" " * (9 << 20)]))
        # The upload fits, and the bundle beside it doesn't.
        unwritable = post_model(http, layers("large", 800))
        for reply in (declared, undeclared, unwritable):
            problem(reply, 507, "disk-full")
        large, model = post_model(http, layers("next", 500)), http.post("/v1/models", files={"model": b"any"})
        assert (large.status_code, model.status_code) == (201, 201)

        filler = Path(f"/proc/{server.process.pid}/root{server.data_dir}/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(9 << 20))
        for headers in ({}, ASYNC):
            problem(http.post("/v1/partitions", json=graph_request("full"), headers=headers), 507, "disk-full")
        assert http.get(kept.headers["location"]).content == kept.content
        assert is_whole(http, kept.content)
        for doomed in (model, kept, large):
            # Something else takes whatever a deletion frees.
            with suppress(OSError), filler.open("ab") as file:
                file.write(bytes(9 << 20))
            path = doomed.headers["location"]
            assert [http.request(method, path).status_code for method in ("DELETE", "GET", "DELETE")] == [204, 404, 404]
        assert http.get("/v1/partitions").json()["items"] == []
        assert post_model(http, layers("kept")).status_code == 201
        assert [each["id"] for each in http.get("/v1/partitions").json()["items"]] == [kept.json()["id"]]
