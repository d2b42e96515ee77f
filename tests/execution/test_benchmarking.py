import itertools
import threading

import pytest

from partita.execution.profiler import stopwatch
from tests.support.bundles import bundle_of, devices_for, layers, plan_of
from tests.support.command import partita


@pytest.mark.slow
def test_bench_gives_both_figures_with_their_spread_at_the_size_that_was_priced(tmp_path):
    bundle = bundle_of(tmp_path, layers(), devices_for(["MatMul"]))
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


@pytest.mark.parametrize("slowdown", [1, 1.5])
def test_the_slowdown_is_what_other_requests_add_to_the_first_however_slow_they_are(monkeypatch, slowdown):
    clock, calls, second_ran = threading.local(), itertools.count(), threading.Event()

    def first():
        # Two calls warm up and size the turns. Then it runs alone and beside the other, in turns.
        call = next(calls)
        is_beside = call > 1 and call % 2
        if is_beside:
            assert second_ran.wait(30)
        else:
            second_ran.clear()
        clock.now = now() + 2 * (slowdown if is_beside else 1)

    def second():
        clock.now = now() + 7
        second_ran.set()

    def now():
        return vars(clock).get("now", 0)

    monkeypatch.setattr(stopwatch.time, "perf_counter", now)
    assert stopwatch.slowdown_at_once([first, second], 1) == slowdown
