import itertools
import threading

import pytest

from partita.execution.profiler import stopwatch
from tests.support.bundles import bundle_of, dealt, layers, plan_of
from tests.support.command import partita


@pytest.mark.slow
def test_bench_gives_both_figures_with_their_spread_at_the_size_that_was_priced(tmp_path):
    bundle = bundle_of(tmp_path, layers(), dealt(["MatMul"]))
    command = ("bench", bundle, "--model", tmp_path / "model.onnx", "--seconds", 0.02, "--in-flight", 2)
    result = partita(*command, "--json").json()
    assert result["inputs"] == {"x": f"float32 [{plan_of(bundle)['assumptions']['dimensions']['N']}, 8]"}
    for contest in (result["latency"], result["period"]):
        for side in (contest["plan"], contest["whole_model"]):
            assert 0 < side["low_ms"] <= side["median_ms"] <= side["high_ms"]
        assert contest["speedup"] == contest["whole_model"]["median_ms"] / contest["plan"]["median_ms"]
    assert "throughput, per s" in partita(*command).out


def test_jobs_take_turns_and_a_stall_does_not_move_the_median(monkeypatch):
    now, turns = 0.0, []

    def job(name, seconds):
        def serve(count):
            nonlocal now
            turns.append(name)
            now += count * seconds + (0.2 if len(turns) == 7 else 0)

        return serve

    monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: now)
    times = stopwatch.timed({"a": job("a", 0.002), "b": job("b", 0.005)}, 1)
    assert [times[name].median_ms for name in "ab"] == pytest.approx([2, 5])
    assert turns[4:10] == ["a", "b"] * 3


def test_the_slowdown_is_that_of_the_slowest_of_requests_that_run_at_once(monkeypatch):
    clock, meeting, calls = threading.local(), threading.Barrier(2, timeout=30), itertools.count()

    def first():
        # It takes turns: beside the other, and alone.
        is_alone = next(calls) % 2
        clock.now += 2 if is_alone else 2.5
        return is_alone or meeting.wait()

    def second():
        meeting.wait()
        clock.now += 3

    monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: vars(clock).setdefault("now", 0))
    assert stopwatch.slowdown_at_once([first, second], 1) == 1.5
