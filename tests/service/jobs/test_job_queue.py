"""Jobs, the queue and shutting down, with a plug-in that plans only when the test lets it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.http_requests import ASYNC, DEVICES, graph_request, layers, problem
from tests.support.server import Server, eventually
from tests.support.worker_tasks import install_plug_in

pytestmark = pytest.mark.slow


class Hold:
    def __init__(self, file):
        self.file = file
        self.fields = {"partitioner": "held", "partitioner_option": [f"hold={file}"]}
        file.touch()

    def request(self, label="held"):
        return graph_request(label, **self.fields)

    def runs(self):
        """The process id of each."""
        runs = self.file.with_suffix(".runs")
        return [int(pid) for pid in runs.read_text().split()] if runs.exists() else []

    def release(self):
        self.file.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    with Server(folder, "--queue", "2", "--drain-timeout", "3", env=install_plug_in(folder / "plug-in")) as started:
        yield started


@pytest.fixture
def hold(tmp_path):
    held = Hold(tmp_path / "hold")
    yield held
    held.release()


def submit(server, request):
    reply = server.http.post("/v1/partitions", json=request, headers=ASYNC)
    assert (reply.status_code, reply.headers["location"]) == (202, f"/v1/jobs/{reply.json()['id']}")
    return reply.json()["id"]


def test_a_job_shows_progress_and_then_the_plan(server, hold):
    job_id = submit(server, hold.request())
    eventually(lambda: server.http.get(f"/v1/jobs/{job_id}").json()["stage"] == "planning")
    assert [(job["id"], job["state"]) for job in server.http.get("/v1/jobs").json()] == [(job_id, "running")]
    problem(server.http.get(f"/v1/jobs/{job_id}/result"), 409, "job-not-ended")
    hold.release()
    job = server.ended(job_id)
    again = server.http.post("/v1/partitions", json=hold.request())
    assert (job["state"], job["plan_id"], again.status_code) == ("succeeded", again.json()["id"], 200)
    assert server.http.get(f"/v1/jobs/{job_id}/result").content == again.content
    assert server.http.delete(f"/v1/jobs/{job_id}").json()["state"] == "succeeded"
    eventually(lambda: not any((server.data_dir / "jobs").iterdir()))


def test_a_failed_job_keeps_its_problem(server):
    unfit = submit(server, graph_request("unfit", devices=DEVICES[:1]))
    gated = submit(server, graph_request("gated", max_subgraphs=1))
    assert (server.ended(unfit)["state"], server.ended(gated)["state"]) == ("failed", "failed")
    problem(server.http.get(f"/v1/jobs/{unfit}/result"), 422, "unsupported-node")
    assert problem(server.http.get(f"/v1/jobs/{gated}/result"), 422, "gate-failed")["plan_id"]
    assert "<failure" in server.http.get(f"/v1/jobs/{gated}/result", headers={"Accept": "application/xml"}).text


def test_identical_requests_are_computed_once_even_if_the_first_is_cancelled(server, hold):
    first = submit(server, hold.request())
    eventually(hold.runs)
    second = submit(server, hold.request())
    eventually(lambda: server.http.get(f"/v1/jobs/{second}").json()["state"] == "running")
    with ThreadPoolExecutor(8) as threads:
        replies = [threads.submit(server.http.post, "/v1/partitions", json=hold.request()) for _ in range(8)]
        assert server.http.delete(f"/v1/jobs/{first}").json()["state"] == "cancelled"
        hold.release()
        assert {reply.result().json()["id"] for reply in replies} == {server.ended(second)["plan_id"]}
    assert len(hold.runs()) == 1
    problem(server.http.get(f"/v1/jobs/{first}/result"), 409, "job-cancelled")


def test_a_full_queue_says_when_to_retry_and_cancelling_makes_room(server, hold):
    stored = graph_request("stored")
    server.http.post("/v1/partitions", json=stored)
    jobs = [submit(server, hold.request(f"queued{n}")) for n in range(3)]
    eventually(lambda: hold.runs() and server.metric('partita_queue_length{pool="planning"}') == 2)
    for headers in (ASYNC, {}):
        reply = server.http.post("/v1/partitions", json=graph_request("late"), headers=headers)
        problem(reply, 503, "queue-full")
        assert int(reply.headers["retry-after"]) >= 1
    assert server.http.post("/v1/partitions", json=stored).status_code == 200
    for job_id in reversed(jobs):
        server.http.delete(f"/v1/jobs/{job_id}")
    assert server.http.post("/v1/partitions", json=graph_request("late")).status_code == 201
    assert [psutil.pid_exists(pid) for pid in hold.runs()] == [False]


def test_a_killed_worker_gives_a_clear_error_and_the_next_request_works(server, hold):
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(server.http.post, "/v1/partitions", json=hold.request())
        os.kill(eventually(hold.runs)[0], signal.SIGKILL)
        problem(reply.result(), 503, "worker-killed")
    hold.release()
    assert server.http.post("/v1/partitions", json=hold.request()).status_code == 201


def test_a_job_outlives_its_worker(server, hold):
    job_id = submit(server, hold.request())
    os.kill(eventually(hold.runs)[0], signal.SIGKILL)
    hold.release()
    assert (server.ended(job_id)["state"], len(hold.runs())) == ("succeeded", 2)


def test_a_sweep_stops_when_its_client_leaves(server, hold):
    with server.send("/v1/sweeps", hold.request() | {"vary": ["npu.count=1,2"]}):
        [worker] = eventually(hold.runs)
    eventually(lambda: not psutil.pid_exists(worker), 20)


def test_jobs_survive_kill_9_and_workers_do_not(server, hold):
    digest = server.http.post("/v1/models", files={"model": layers("survivor").SerializeToString()}).json()["digest"]
    jobs = [submit(server, hold.request()), submit(server, {"model": digest, "devices": DEVICES})]
    cancelled = submit(server, graph_request("cancelled"))
    server.http.delete(f"/v1/jobs/{cancelled}")
    eventually(hold.runs)
    workers = server.workers()
    server.stop(signal.SIGKILL)
    eventually(lambda: all(has_ended(worker) for worker in workers))
    hold.release()
    server.start()
    assert [server.ended(job_id)["state"] for job_id in (*jobs, cancelled)] == ["succeeded", "succeeded", "cancelled"]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sigterm_finishes_what_runs_and_keeps_what_waits(server, hold, tmp_path):
    endless = Hold(tmp_path / "endless")
    with ThreadPoolExecutor(2) as threads:
        running = threads.submit(server.http.post, "/v1/partitions", json=hold.request())
        eventually(hold.runs)
        job_id = submit(server, graph_request("waiting"))
        too_slow = threads.submit(server.http.post, "/v1/partitions", json=endless.request())
        eventually(lambda: server.metric('partita_queue_length{pool="planning"}') == 2)
        server.process.terminate()
        eventually(lambda: any(line["event"] == "draining" for line in server.logs()))
        hold.release()
        assert running.result().status_code == 201
        problem(too_slow.result(), 503, "shutting-down")
    assert server.process.wait(30) == 0
    assert [path.name for path in (server.data_dir / "jobs").iterdir()] == [job_id]
    server.start()
    assert server.ended(job_id)["state"] == "succeeded"
    assert not [line for line in server.logs() if "traceback" in line]
