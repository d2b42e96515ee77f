import itertools
import json
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partita import Executor, PartitaError
from partita.basics.progress import no_progress
from partita.execution import scheduler
from partita.execution.loaded_piece import LoadedPiece
from partita.execution.profiler.profiling_bundles import Cut, write_cut
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.model_reader import read_model
from partita.runtime import sessions
from tests.support.bundles import (
    FOREVER,
    bundle_of,
    contents,
    counting,
    devices_for,
    layers,
    lookup,
    npz,
    plan_of,
    wait_for,
    workers,
)
from tests.support.command import partita
from tests.support.onnx_models import floats, model_from, saved
from tests.support.onnx_oracle import assert_same, run_whole, session

FEEDS = [{"x": floats(1 + seed % 3, 8, seed=seed)} for seed in range(12)]
BRANCHES = "g (float[3] x) => (float[3] y) { left = Neg(x) right = Abs(x) y = Add(left, right) }"


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return bundle_of(tmp_path_factory.mktemp("chain"), layers(), devices_for(["MatMul"]))


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return bundle_of(tmp_path_factory.mktemp("endless"), counting(), devices_for(["Neg"]))


@pytest.fixture(scope="module")
def wanted():
    whole = session(layers())
    return [{"y": whole.run(None, feed)[0]} for feed in FEEDS]


@pytest.fixture
def before_piece(monkeypatch):
    """Sets a function to call with a subgraph's number and its inputs, as it starts."""
    run = LoadedPiece.run

    def hook(call):
        def hooked(piece, inputs, options):
            call(piece.number, inputs)
            return run(piece, inputs, options)

        monkeypatch.setattr(LoadedPiece, "run", hooked)

    return hook


def count_to(n):
    return {"x": np.float32(0), "n": np.array(n)}


@pytest.mark.slow
@settings(max_examples=15)
@given(st.data())
def test_random_graphs_on_random_devices(tmp_path_factory, data):
    names, lines = ["x"], []
    for n in range(data.draw(st.integers(1, 10))):
        op = data.draw(st.sampled_from(["Add", "Sub", "Max", "Min"]))
        lines.append(f"t{n} = {op}({data.draw(st.sampled_from(names))}, {data.draw(st.sampled_from(names))})")
        names.append(f"t{n}")
    outputs = data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True))
    model = model_from(
        f"g (float[N, 8] x) => ({', '.join(f'float[N, 8] {o}' for o in outputs)}) {{ {' '.join(lines)} }}"
    )
    bundle = bundle_of(tmp_path_factory.mktemp("random"), model, devices_for(["Add"], ["Sub"], ["Max"]))
    kind = data.draw(st.sampled_from(["simple", "parallel"]))
    movable = patch.object(scheduler, "_MOVABLE_SECONDS", data.draw(st.sampled_from([0, 60])))
    with movable, Executor.open(bundle, executor=kind, in_flight=data.draw(st.integers(1, 4))) as executor:
        assert_same(list(executor.stream(FEEDS[:5])), [run_whole(model, feed) for feed in FEEDS[:5]])
        assert_same(executor.run(FEEDS[0]), run_whole(model, FEEDS[0]))


@pytest.mark.parametrize(("in_flight", "movable_seconds"), [(1, 60), (3, 60), (3, 0)])
def test_several_threads_share_an_executor(chain, wanted, monkeypatch, in_flight, movable_seconds):
    monkeypatch.setattr(scheduler, "_MOVABLE_SECONDS", movable_seconds)
    with Executor.open(chain, in_flight=in_flight) as executor, ThreadPoolExecutor(6) as pool:
        streams = [pool.submit(lambda: list(executor.stream(FEEDS * 4))) for _ in range(2)]
        assert_same(list(pool.map(executor.run, FEEDS * 8)), wanted * 8)
        assert_same([stream.result() for stream in streams], [wanted * 4] * 2)


def test_independent_subgraphs_overlap(tmp_path, before_piece):
    meeting = threading.Barrier(2, timeout=30)
    before_piece(lambda number, inputs: number < 2 and meeting.wait())
    with Executor.open(bundle_of(tmp_path, model_from(BRANCHES), devices_for(["Neg"], ["Abs"]))) as executor:
        for _ in range(3):
            assert executor.run({"x": [-1, 0, 1]})["y"].tolist() == [2, 0, 0]


def test_a_plan_that_returns_to_a_device_starts_the_next_request_there_meanwhile(chain, wanted, before_piece):
    second_began, starts = threading.Event(), itertools.count()

    def hold(number, inputs):
        if number == 0 and next(starts) == 1:
            second_began.set()
        assert number != 1 or second_began.wait(30)

    before_piece(hold)
    with Executor.open(chain) as executor:
        assert_same(list(executor.stream(FEEDS, in_flight=2)), wanted)


@pytest.mark.parametrize("flags", [("--trace",), ("--executor", "profiling", "--fuser", "none", "--trace")])
def test_the_profiling_executor_writes_a_trace_and_a_table(chain, tmp_path, flags):
    inputs, trace = npz(tmp_path / "in.npz", **FEEDS[0]), tmp_path / "trace.json"
    outcome = partita("run", chain, "--inputs", inputs, "--out", tmp_path / "out.npz", "--json", *flags, trace)
    assert outcome.json()["outputs"] == {"y": "float32 [1, 8]"}
    assert "predicted ms  measured ms" in outcome.err
    events = json.loads(trace.read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert [lanes[event["tid"]] for event in events if event["ph"] == "X"] == ["a", "cpu"] * 3


def test_an_instance_runs_one_subgraph_at_a_time_and_in_flight_bounds_all_callers(chain, tmp_path):
    with Executor.open(chain, in_flight=2, trace=tmp_path / "trace.json") as executor, ThreadPoolExecutor(5) as pool:
        list(pool.map(executor.run, [{"x": floats(2000, 8)}] * 40))
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if "ts" in event]
    events.sort(key=lambda event: event["ts"])
    for lane in (1, 2):
        own = [event for event in events if event["tid"] == lane]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in itertools.pairwise(own))
    change = {"subgraph 0": 1, "subgraph 5": -1}
    assert max(itertools.accumulate(change.get(event["name"], 0) for event in events)) <= 2


@pytest.mark.parametrize(
    ("options", "level", "lanes"),
    [
        ({}, "ORT_ENABLE_ALL", 2),
        ({"fuser": "basic"}, "ORT_ENABLE_BASIC", 2),
        ({"fuser": "none"}, "ORT_DISABLE_ALL", 1),
        ({"fuser": "none", "executor": "parallel"}, "ORT_DISABLE_ALL", 2),
        ({"fuser": "extended", "executor": "simple"}, "ORT_ENABLE_EXTENDED", 1),
    ],
)
def test_a_fuser_sets_the_level_and_a_default_executor(chain, monkeypatch, options, level, lanes):
    seen, make, before = set(), ort.InferenceSession, len(workers())

    def spy(model, settings, **keywords):
        seen.add((settings.graph_optimization_level.name, settings.intra_op_num_threads))
        return make(model, settings, **keywords)

    monkeypatch.setattr(ort, "InferenceSession", spy)
    with Executor.open(chain, **options):
        assert (seen, len(workers()) - before) == ({(level, 1)}, lanes)
    assert len(workers()) == before


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"fuser": "extnded"}, 'Did you mean "extended"'),
        ({"engine": "dask"}, '"local", "ray"'),
        ({"in_flight": 0}, "from 1"),
        ({"ray_address": "auto"}, "--engine ray"),
        ({"executor": "simple", "trace": "t.json"}, "writes no trace"),
        ({"custom_ops": ["absent.so"]}, "absent.so"),
    ],
)
def test_wrong_options(chain, options, said):
    with pytest.raises(PartitaError, match=said):
        Executor.open(chain, **options)


def test_a_long_chain_frees_each_tensor_after_its_last_reader_and_copies_none(tmp_path, before_piece):
    steps = " ".join(f"t{n + 1} = {('Neg', 'Abs')[n % 2]}(t{n})" for n in range(40))
    model = model_from(f"g (float[N] t0) => (float[N] t40) {{ {steps} }}")
    seen, alive, views = [], [], []

    def look(number, inputs):
        if number:
            seen.append(weakref.ref(inputs[0]))
            views.append(not inputs[0].flags.owndata)
            alive.append(sum(tensor() is not None for tensor in seen))

    before_piece(look)
    with Executor.open(bundle_of(tmp_path, model, devices_for(["Neg"]))) as executor:
        for _ in range(2):
            assert executor.run({"t0": -np.ones(1000, np.float32)})["t40"].sum() == 1000
    assert alive == [1] * 78
    assert all(views)


def test_a_stream_takes_feeds_as_needed_and_lets_them_be_reused(chain):
    taken, buffer = [], np.zeros((1, 8), np.float32)

    def feeds():
        for n in itertools.count():
            taken.append(n)
            buffer[:] = n / 10
            yield {"x": buffer}

    with Executor.open(chain, in_flight=3) as executor:
        for n, outputs in zip(range(20), executor.stream(feeds()), strict=False):
            assert len(taken) <= n + 3
            assert_same(outputs, executor.run({"x": np.full((1, 8), n / 10, np.float32)}))


@pytest.mark.parametrize(
    ("bad", "said"), [({"i": 9}, r'subgraph 1 \(subgraph_001.onnx\) on "b" failed'), ({"i": 0.5}, "takes int64")]
)
def test_an_error_comes_in_its_place_and_the_executor_goes_on(tmp_path, bad, said):
    good = {"x": [1, 2, 3, 4], "i": 2}
    with Executor.open(bundle_of(tmp_path, lookup(), devices_for(["Neg"], ["Gather"])), in_flight=4) as executor:
        stream = executor.stream([good, good, good | bad, good])
        assert [next(stream)["y"] for _ in range(2)] == [3, 3]
        with pytest.raises(PartitaError, match=said):
            next(stream)
        with pytest.raises(PartitaError, match=said):
            executor.run(good | bad)
        assert executor.run(good)["y"] == 3


def test_an_abandoned_stream_stops_its_requests(endless):
    with Executor.open(endless, in_flight=3) as executor:
        for outputs in executor.stream([count_to(2), count_to(FOREVER), count_to(FOREVER)]):
            assert outputs["y"] == 2
            break
        assert executor.run(count_to(5))["y"] == 5


def test_cancel_drops_a_waiting_request_and_stops_a_running_one(endless, before_piece):
    started, running, waiting = [], threading.Event(), threading.Event()
    before_piece(lambda number, inputs: started.append(number))
    with ThreadPoolExecutor(2) as pool, Executor.open(endless) as executor:
        first = pool.submit(executor.run, count_to(FOREVER), cancel=running)
        wait_for(lambda: started == [0, 1])
        second = pool.submit(executor.run, count_to(FOREVER), cancel=waiting)
        waiting.set()
        assert (second.exception(30).code, first.done()) == ("request-cancelled", False)
        running.set()
        assert (first.exception(30).code, started) == ("request-cancelled", [0, 1])
        assert executor.run(count_to(5), cancel=threading.Event())["y"] == 5


def test_no_piece_starts_after_cancel(chain, before_piece):
    started, cancel = [], threading.Event()
    with Executor.open(chain) as executor:
        executor.run(FEEDS[0])
        before_piece(lambda number, inputs: (started.append(number), number == 2 and cancel.set()))
        with pytest.raises(PartitaError, match="cancelled"):
            executor.run(FEEDS[0], cancel=cancel)
    assert started == [0, 1, 2]


def test_two_callers_fill_a_pipeline(tmp_path, before_piece):
    bundle = bundle_of(
        tmp_path, layers(), devices_for(["MatMul"], gflops=50, memory_gb_per_s=10), "--objective", "throughput"
    )
    meeting, turns = threading.Barrier(2, timeout=30), itertools.count()
    before_piece(lambda number, inputs: next(turns) in (1, 2) and meeting.wait())
    with Executor.open(bundle) as executor, ThreadPoolExecutor(2) as pool:
        assert executor.in_flight == plan_of(bundle)["in_flight"] > 1
        assert_same(list(pool.map(executor.run, FEEDS[:2])), [run_whole(layers(), feed) for feed in FEEDS[:2]])


@pytest.mark.parametrize(("movable_seconds", "moves"), [(0, 3), (60, 0)])
def test_only_a_long_stage_where_requests_queue_moves_to_an_idle_worker(
    tmp_path, monkeypatch, before_piece, movable_seconds, moves
):
    monkeypatch.setattr(scheduler, "_MOVABLE_SECONDS", movable_seconds)
    model = model_from("g (float[1] x) => (float[1] y) { a = Neg(x) y = Exp(a) }")
    feeds, began, threads = [{"x": floats(1, seed=seed)} for seed in range(4)], [], []

    def lag(number, inputs):
        if number == 0:
            began.append(number)
        else:
            wait_for(lambda: len(began) == len(feeds) and executor._engine._idle_workers)
            threads.append(threading.get_ident())

    before_piece(lag)
    with Executor.open(bundle_of(tmp_path, model, devices_for(["Neg"])), in_flight=len(feeds)) as executor:
        assert_same(list(executor.stream(feeds)), [run_whole(model, feed) for feed in feeds])
    assert sum(a != b for a, b in itertools.pairwise(threads)) == moves


def test_a_request_that_keeps_no_other_waiting_stays_on_its_thread(tmp_path, monkeypatch, before_piece):
    monkeypatch.setattr(scheduler, "_MOVABLE_SECONDS", 0)
    path = saved(
        model_from("g (float[1] x) => (float[1] b, float[1] c) { a = Neg(x) b = Exp(x) c = Abs(a) }"), tmp_path
    )
    written = write_cut(
        read_model(path, ReadOptions(), no_progress), Cut([0, 1, 0], in_order=True), tmp_path / "bundle"
    )
    (written.folder / "plan.json").write_bytes(written.plan.to_json())
    threads = {}

    def lag(number, inputs):
        threads[number] = threading.get_ident()
        wait_for(lambda: number or (1 in threads and executor._engine._idle_workers))

    before_piece(lag)
    with Executor.open(tmp_path / "bundle") as executor:
        list(executor.stream([{"x": floats(1)}]))
    assert threads[0] == threads[2] != threads[1]


def test_an_executor_and_stream_dropped_on_a_worker_end_cleanly(chain, before_piece):
    """The garbage collector runs on any thread."""
    before, dropping = len(workers()), threading.Event()
    before_piece(lambda number, inputs: number == 5 and len(inputs[0]) == 2 and dropping.wait(30) and held.clear())
    held = [Executor.open(chain).stream(FEEDS, in_flight=2)]
    next(held[0])
    dropping.set()
    wait_for(lambda: not held and len(workers()) == before)


def test_closing_ends_running_and_waiting_requests(endless, before_piece):
    looping = threading.Event()
    before_piece(lambda number, inputs: number == 1 and looping.set())
    with ThreadPoolExecutor(2) as pool:
        with Executor.open(endless) as executor:
            runs = [pool.submit(executor.run, count_to(FOREVER)) for _ in range(2)]
            assert looping.wait(30)
        assert ["closed" in str(run.exception(30)) for run in runs] == [True, True]
    with pytest.raises(PartitaError, match="closed"):
        executor.run(count_to(1))


@pytest.mark.slow
def test_ctrl_c_stops_a_piece_that_would_never_end(endless, tmp_path):
    script = """
import signal, sys
from partita.execution.loaded_piece import LoadedPiece
from partita.cli.main import main
run = LoadedPiece.run
LoadedPiece.run = lambda piece, *rest: (piece.number == 1 and signal.raise_signal(signal.SIGINT), run(piece, *rest))[1]
sys.exit(main())
"""
    inputs = npz(tmp_path / "in.npz", **count_to(FOREVER))
    command = [sys.executable, "-c", script, "run", endless, "--inputs", inputs, "--out", tmp_path / "out.npz"]
    heed = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, preexec_fn=heed)
    assert (done.returncode, done.stderr) == (130, "interrupted\n")
    assert list(tmp_path.iterdir()) == [inputs]


def test_a_request_much_larger_than_the_last_leaves_its_caller_free_for_ctrl_c(chain, before_piece):
    threads = set()
    with Executor.open(chain) as executor:
        executor.run(FEEDS[0])
        before_piece(lambda number, inputs: threads.add(threading.current_thread().name))
        executor.run({"x": floats(1000, 8)})
    assert threads == {"partita-worker"}


@pytest.mark.slow
def test_a_forked_child_gets_an_error_and_leaves_the_parent_working(tmp_path):
    script = """
import os, signal, sys
from partita import Executor, PartitaError
with Executor.open(sys.argv[1]) as executor:
    if not os.fork():
        signal.alarm(30)
        try:
            executor.run({"x": [1, 1, 1]})
        except PartitaError as error:
            print(error.code)
        executor.close()
        del executor
        sys.exit()
    print(os.wait()[1], executor.run({"x": [-1, 0, 1]})["y"])
"""
    bundle = bundle_of(tmp_path, model_from(BRANCHES), devices_for(["Neg"], runtime={"threads": 2}))
    done = subprocess.run([sys.executable, "-c", script, bundle], capture_output=True, text=True, check=False)
    assert done.stdout == "executor-forked\n0 [2. 0. 0.]\n", done.stderr


def test_a_stream_of_one_feed_is_refused_by_name(chain):
    with Executor.open(chain) as executor, pytest.raises(PartitaError, match="call run"):
        executor.stream(FEEDS[0])


@pytest.mark.parametrize("name", ["bundle/plan.json", "bundle/subgraph_000.onnx", "bundle", "in.npz", "out.npz"])
def test_a_trace_replaces_no_other_file_of_the_run(tmp_path, name):
    bundle, inputs = bundle_of(tmp_path, layers(), devices_for()), npz(tmp_path / "in.npz", **FEEDS[0])
    before = contents(bundle), inputs.read_bytes()
    outcome = partita("run", bundle, "--inputs", inputs, "--out", tmp_path / "out.npz", "--trace", tmp_path / name)
    assert (outcome.status, contents(bundle), inputs.read_bytes()) == (2, *before)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_default_threads_keep_to_a_containers_quota(tmp_path, monkeypatch, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(sessions, "CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64), raising=False)
    assert sessions.usable_cores() == cores


def test_an_interrupt_in_any_line_of_the_scheduler_leaves_it_working(tmp_path):
    bundle = bundle_of(tmp_path, model_from(BRANCHES), devices_for(["Neg"], ["Abs"]))
    assert len(plan_of(bundle)["subgraphs"]) == 3
    source, interrupts = Path(scheduler.__file__).read_text().splitlines(), 0

    def interrupt(frame, event, argument):
        nonlocal lines
        if frame.f_code.co_filename != scheduler.__file__:
            return None
        # Python handles no signal between a block and its lock's release, as a tracer could.
        if event == "line" and "with self._lock" not in source[frame.f_lineno - 1]:
            lines -= 1
            if not lines:
                raise KeyboardInterrupt
        return interrupt

    with Executor.open(bundle) as executor:
        for lines in range(1, 220):  # noqa: B007
            tracer = sys.gettrace()
            sys.settrace(interrupt)
            try:
                executor.run({"x": [1, 1, 1]})
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.settrace(tracer)
            assert executor.run({"x": [-1, 0, 1]})["y"].tolist() == [2, 0, 0]
    assert interrupts > 50
