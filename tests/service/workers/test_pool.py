import asyncio
import os
import time
from types import SimpleNamespace

import psutil
import pytest

from partita.basics.errors import PartitaError
from partita.service.workers import process
from partita.service.workers.limits import WorkerLimits, usable_memory
from partita.service.workers.pool import Pool
from tests.support import worker_tasks

MEMORY = 100 << 20


@pytest.fixture
def clock(monkeypatch):
    stopped = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(process, "time", stopped)
    return stopped


def with_pool(scenario, size=1, queue=4, seconds=60, stop_seconds=0):
    async def main():
        pool = Pool(
            "test", size, queue, WorkerLimits(seconds, "--plan-timeout", MEMORY, stop_seconds), worker_tasks.token
        )
        try:
            return await scenario(pool)
        finally:
            await pool.close()

    return asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "seconds", "code", "words"),
    [
        ((worker_tasks.crash,), 60, "worker-crashed", "Segmentation fault"),
        ((worker_tasks.hang,), 1.5, "time-limit", "--plan-timeout"),
        ((worker_tasks.hog, 2 * MEMORY), 60, "memory-limit", "--worker-memory"),
    ],
)
def test_a_bad_call_fails_alone(call, seconds, code, words):
    async def scenario(pool):
        return await asyncio.gather(pool.run(os.getpid), pool.run(*call), pool.run(os.getpid), return_exceptions=True)

    before, error, after = with_pool(scenario, seconds=seconds)
    assert (error.code, words in error.message) == (code, True)
    assert isinstance(after, int)
    assert after != before


@pytest.mark.slow
def test_mapped_files_do_not_count_as_memory(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(2 * MEMORY)
    assert with_pool(lambda pool: pool.run(worker_tasks.read_mapped, tmp_path / "weights")) == 0


def test_the_queue_is_bounded_and_cancelling_kills_the_worker():
    async def scenario(pool):
        first = await pool.run(os.getpid)
        hanging = asyncio.Event()
        stuck = asyncio.create_task(
            pool.run(worker_tasks.hang, progress=lambda stage, _: stage == "hanging" and hanging.set())
        )
        await hanging.wait()
        queued = asyncio.create_task(pool.run(os.getpid))
        await asyncio.sleep(0)
        with pytest.raises(PartitaError, match="queue is full"):
            await pool.run(os.getpid)
        admitted = asyncio.create_task(pool.run(os.getpid, admitted=True))
        stuck.cancel()
        assert await queued == await admitted != first
        assert not psutil.pid_exists(first)

    with_pool(scenario, queue=1)


def test_an_exception_keeps_the_worker_which_never_sees_the_token(monkeypatch):
    monkeypatch.setenv("PARTITA_TOKEN", "secret")

    async def scenario(pool):
        first = await pool.run(os.getpid)
        with pytest.raises(RuntimeError, match="ValueError"):
            await pool.run(int, "x")
        assert await pool.run(worker_tasks.token) is None
        assert await pool.run(os.getpid) == first

    with_pool(scenario)


def test_calls_with_one_affinity_return_to_their_worker():
    async def scenario(pool):
        a, b = await asyncio.gather(pool.run(os.getpid, affinity="a"), pool.run(os.getpid, affinity="b"))
        assert a != b
        assert [await pool.run(os.getpid, affinity=key) for key in "abba"] == [a, b, b, a]

    with_pool(scenario, size=2)


def overlapping(pool, *call):
    return asyncio.ensure_future(pool.run(worker_tasks.overlapping, *call, affinity="plan"))


@pytest.mark.slow
def test_calls_overlap_only_as_far_as_the_memory_of_the_first_allows():
    async def most_at_once(pool, size):
        runs = await asyncio.gather(*(overlapping(pool, worker_tasks.briefly_hog, size) for _ in range(5)))
        assert len({pid for pid, _, _ in runs}) == 1
        return max(sum(began <= moment < ended for _, began, ended in runs) for _, moment, _ in runs)

    assert with_pool(lambda pool: most_at_once(pool, 1)) == 3
    assert with_pool(lambda pool: most_at_once(pool, MEMORY // 2)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bad", "code"), [((worker_tasks.crash,), "worker-crashed"), ((worker_tasks.hog, 2 * MEMORY), "memory-limit")]
)
def test_a_bad_call_does_not_fail_those_beside_it(bad, code):
    async def scenario(pool):
        first = await overlapping(pool, os.getpid)
        calls = (overlapping(pool, worker_tasks.briefly_hog, 1), overlapping(pool, *bad))
        good, error = await asyncio.gather(*calls, return_exceptions=True)
        assert (isinstance(good[0], int), error.code) == (True, code)
        assert not psutil.pid_exists(first)

    with_pool(scenario)


@pytest.mark.slow
def test_waiting_behind_another_call_does_not_count_towards_the_time_limit(tmp_path, clock):
    async def scenario(pool):
        worker = await overlapping(pool, os.getpid)
        calls = {ends: overlapping(pool, worker_tasks.await_file, tmp_path / str(ends)) for ends in (40, 80)}
        await asyncio.sleep(0)
        for ends, call in calls.items():
            clock.monotonic = ends.__float__
            await asyncio.sleep(0.06)
            (tmp_path / str(ends)).touch()
            assert await call == worker

    with_pool(scenario, seconds=60)


@pytest.mark.slow
def test_a_call_whose_time_ran_out_gets_no_second_try_and_the_one_behind_it_does(tmp_path, clock):
    async def scenario(pool):
        worker = await overlapping(pool, os.getpid)
        late, behind = (overlapping(pool, worker_tasks.await_file, tmp_path / "end") for _ in range(2))
        await asyncio.sleep(0)
        clock.monotonic = lambda: 61
        with pytest.raises(PartitaError, match="over 60 s"):
            await asyncio.wait_for(late, 30)
        (tmp_path / "end").touch()
        assert await behind != worker

    with_pool(scenario, seconds=60)


@pytest.mark.slow
def test_a_cancelled_call_that_does_not_stop_costs_its_worker():
    async def scenario(pool):
        first = await overlapping(pool, os.getpid)
        stuck = overlapping(pool, time.sleep, 600)
        await asyncio.sleep(0)
        stuck.cancel()
        await asyncio.wait([stuck], timeout=30)
        assert not psutil.pid_exists(first)

    with_pool(scenario, stop_seconds=0.1)


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_stands_for_the_machines_memory(tmp_path, name):
    (tmp_path / "memory").mkdir()
    machine = psutil.virtual_memory().total
    for text, expected in (("1048576\n", 2**20), ("max\n", machine), (f"{2**63 - 4096}\n", machine)):
        (tmp_path / name).write_text(text)
        assert usable_memory(tmp_path) == expected
