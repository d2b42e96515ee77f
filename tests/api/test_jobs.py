"""The Python functions: what each takes and gives, and that they leave their caller alone."""

import json
import logging
import pickle
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import partita
from partita.rewrites.equivalence import _on_evaluator
from tests.support import command
from tests.support.json_graphs import chain
from tests.support.onnx_models import CPU, floats, model_from, npu, saved
from tests.support.server import shared_server

W, X = floats(64, 64) / 8, floats(2, 64)
DEVICES = npu("MatMul", "Mul")
MIN_CUT = Path(__file__).parents[2] / "examples" / "min_cut.py"


@pytest.fixture
def model():
    text = """g (float[batch, 64] x, float gain) => (float[batch, 64] y) {
        a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)  y = Mul(c, gain) }"""
    return model_from(text, w=W)


@pytest.fixture
def bundle(model, tmp_path):
    partita.partition(model, DEVICES, value={"gain": 2}, out=tmp_path / "bundle")
    return tmp_path / "bundle"


class Last(partita.ModelPartitioner):
    name = "last"

    def __init__(self, position=-1):
        self.position = position

    def place(self, problem):
        return partita.Placement({node.name: problem.candidates(node)[self.position] for node in problem.nodes})


def test_keywords_give_the_commands_bundle(model, tmp_path):
    flags = ["--shape", "x=2x64", "--dim", "batch=2", "--value", "gain=0.5", "--pin", "Mul=cpu", "--effort", "2"]
    expected = command.partition(saved(model, tmp_path), DEVICES, tmp_path / "by-command", *flags)
    keywords = {"shape": {"x": X.shape}, "dim": {"batch": np.int64(2)}, "value": {"gain": np.float32(0.5)}}
    plan = partita.partition(model, DEVICES, **keywords, pin={"Mul": "cpu"}, effort=2, out=tmp_path / "bundle")
    assert json.loads(plan.to_json()) == expected
    assert partita.load_plan(tmp_path / "bundle") == plan == partita.load_plan(tmp_path / "by-command")
    assert isinstance(plan, partita.Plan)
    assert str(plan).startswith(f"Plan {plan.id}")


def test_without_out_nothing_is_written_or_hashed(model, bundle, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "empty"))
    plan, stored = partita.partition(model, DEVICES, value="gain=2"), partita.load_plan(bundle)
    assert (plan.sha256, list(Path.cwd().iterdir())) == ({}, [])
    assert (plan.id, plan.predicted) == (stored.id, stored.predicted)
    assert plan != stored


def test_tuples_sets_and_numpy_numbers_count_as_lists_and_numbers(model, bundle):
    devices = ({"name": "npu", "ops": {"Mul", "MatMul"}, "count": np.int64(1)}, CPU)
    assert partita.partition(model, devices).id == partita.partition(model, DEVICES).id
    assert json.loads(partita.verify(bundle, model, atol=np.float32(0.5)).json_text())["tolerance"]["atol"] == 0.5
    assert partita.explain(bundle, replan=np.int64(0)).advice


def test_a_stored_plan_is_shown_as_its_table_and_can_be_pickled(bundle):
    plan, shown = partita.load_plan(bundle), []
    plan._repr_pretty_(SimpleNamespace(text=shown.append), False)
    assert shown == [str(plan)]
    assert str(plan).startswith(f"Plan {plan.id}")
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_a_plan_as_a_graph(bundle):
    graph = partita.load_plan(bundle).to_networkx()
    assert dict(graph.nodes(data="device")) == {0: "npu", 1: "cpu", 2: "npu"}
    assert list(graph.edges(data=True)) == [
        (0, 1, {"tensors": ["a"], "bytes": 256}),
        (1, 2, {"tensors": ["b"], "bytes": 256}),
    ]


def test_a_json_graph_is_a_dict(tmp_path):
    graph, devices = chain("a", "b"), npu("a")
    assert partita.partition(graph, devices).id == command.partition(graph, devices, tmp_path / "bundle")["id"]


def test_a_strategy_is_a_class_or_an_instance(model, tmp_path):
    by_class = partita.partition(model, DEVICES, partitioner=Last, out=tmp_path / "bundle")
    first = partita.partition(model, DEVICES, partitioner=Last(0))
    assert (by_class.partitioner, len(by_class.subgraphs), len(first.subgraphs)) == ("last", 1, 3)
    assert first.id != partita.partition(model, DEVICES, partitioner=Last(-1)).id
    assert len(partita.partition(model, DEVICES, partitioner=Last, partitioner_option={"position": 0}).subgraphs) == 3
    assert partita.explain(tmp_path / "bundle").advice.plan_id == by_class.id
    results = partita.compare(model, DEVICES, partitioner=[Last(0)]).results
    assert {each.partitioner: each.figures.subgraphs for each in results}["last"] == 3


def test_a_failed_gate_or_check_is_a_result(model, bundle, tmp_path):
    plan = partita.partition(model, DEVICES, require_device="npu", out=tmp_path / "gated", junit=tmp_path / "j.xml")
    assert (plan.ok, plan.gates[0].nodes) == (False, ["Relu_1"])
    assert partita.load_plan(tmp_path / "gated") == plan
    assert "<failure" in (tmp_path / "j.xml").read_text()
    assert partita.partition(model, DEVICES, baseline=plan).ok

    assert partita.verify(bundle, model).ok
    model.graph.node[1].op_type = "Abs"
    result = partita.verify(bundle, model, {"x": X})
    assert (result.ok, result.culprit.subgraph, result.made_up_inputs) == (False, 1, False)


@pytest.mark.slow
def test_every_other_job_gives_a_result_and_prints_nothing(model, bundle, tmp_path, capfd):
    outputs = partita.run(bundle, {"x": X}, out=tmp_path / "y.npz", trace=tmp_path / "trace.json")
    np.testing.assert_allclose(outputs["y"], 2 * np.maximum(X @ W, 0) @ W, atol=1e-5)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["y"], outputs["y"])
    assert partita.explain(bundle, "Relu").nodes[0].reasons[0].cause == "unsupported"
    partita.partition(model, [CPU], value={"gain": 2}, out=tmp_path / "cpu.zip")
    assert len(partita.diff(bundle, tmp_path / "cpu.zip").moved) == 3
    assert partita.report(bundle, tmp_path / "plan.dot").content == (tmp_path / "plan.dot").read_bytes()
    assert partita.bench(bundle, model, seconds=0.01).latency.speedup > 0
    table = partita.costs([partita.profile(model, DEVICES, seconds=0.01).table], out=tmp_path / "costs.json")
    assert partita.partition(model, DEVICES, costs=table) == partita.partition(
        model, DEVICES, costs=tmp_path / "costs.json"
    )
    assert partita.partition(model, DEVICES, preferred_costs=table).priced_by["npu"] == {"preferred": 4}
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_jobs_run_on_any_thread_and_leave_the_caller_alone(model, tmp_path):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return model.SerializeToString(), handlers, logging.root.level, list(logging.root.handlers)

    def jobs(name):
        plan = partita.partition(model, DEVICES, partitioner="cost-based", rewrite=True, out=tmp_path / name)
        return plan.id, partita.verify(tmp_path / name, model).ok, partita.report(tmp_path / name, title="").content

    before = state()
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(jobs, "abc")) == {jobs("main")}
    assert state() == before


def test_rewrites_that_are_checked_on_two_threads_leave_the_warning_filters(model, monkeypatch):
    monkeypatch.setattr("onnx.reference.ReferenceEvaluator.run", lambda self, names, seconds: time.sleep(seconds))
    evaluate, before = _on_evaluator(model), list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(evaluate, (0.05, 0.1)))
    assert warnings.filters == before


@pytest.mark.slow
def test_a_model_in_memory_goes_to_a_server(model):
    plan = partita.partition(model, DEVICES, server=shared_server().url)
    assert plan.id == partita.partition(model, DEVICES).id


def test_a_model_too_large_for_one_protobuf(model, bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", 10_000)
    before = model.SerializeToString()
    partita.partition(model, DEVICES, out=tmp_path / "large")
    assert partita.verify(tmp_path / "large", model).ok
    assert model.SerializeToString() == before


def test_external_data_that_is_not_loaded_is_named(model, tmp_path):
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    with pytest.raises(partita.PartitaError, match="Give its path"):
        partita.partition(onnx.load(tmp_path / "m.onnx", load_external_data=False), DEVICES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model, bundle: partita.partition(model, DEVICES, dims={"batch": 1}), 'Did you mean "dim"'),
        (lambda model, bundle: partita.partition(model, DEVICES, dim={"batch": "one"}), "batch=one"),
        (lambda model, bundle: partita.partition(model, DEVICES, value={"gain": object()}), "only numbers"),
        (lambda model, bundle: partita.partition(model.graph, DEVICES), "not a GraphProto"),
        (lambda model, bundle: partita.partition(model, None), "devices"),
        (lambda model, bundle: partita.partition(model, DEVICES, partitioner=len), "not a subclass"),
        (lambda model, bundle: partita.partition(model, DEVICES, partition_config="absent.txt"), "Can't read"),
        (lambda model, bundle: partita.partition(model, DEVICES, out=3), "should be a path"),
        (lambda model, bundle: partita.partition(model, DEVICES, out=bundle / "plan.json" / "x"), "Can't write"),
        (lambda model, bundle: partita.partition(model, DEVICES, partitioner=Last, server="http://x"), "Give a name"),
        (lambda model, bundle: partita.explain(partita.load_plan(bundle)), "should be a path"),
        (lambda model, bundle: partita.verify(bundle, model, atol=-1), "from 0 up"),
        (lambda model, bundle: partita.verify(bundle, model, fuser="full"), "no fuser"),
        (lambda model, bundle: partita.run(bundle, {"z": X}), '"z"'),
        (lambda model, bundle: partita.report(bundle, format="svg"), "no format"),
        (lambda model, bundle: partita.costs(), "Give either"),
    ],
)
def test_a_mistake_is_a_partita_error(model, bundle, call, cause):
    with pytest.raises(partita.PartitaError, match=cause):
        call(model, bundle)


def test_a_strategy_sees_costs_sizes_limits_and_edges(model):
    seen = []

    class Looking(Last):
        def place(self, problem):
            seen.append(problem)
            return super().place(problem)

    fields = {"gflops": 8.192, "memory_gb_per_s": 1e6, "link": {"gb_per_s": 1, "latency_ms": 2}, "launch_ms": 3}
    partita.partition(model, npu("MatMul", count=2, max_weight_bytes="1MiB", **fields), partitioner=Looking)
    (problem,) = seen
    assert (problem.instance_names, problem.inputs, problem.outputs) == (
        ["npu:0", "npu:1", "cpu"],
        ("x", "gain"),
        ("y",),
    )
    assert problem.time_ms(problem.nodes[0], "npu:1") == problem.time_ms("MatMul_0", "npu:0") == pytest.approx(1e-3)
    assert (problem.move_ms("a", "npu:0"), problem.move_ms("a", "cpu")) == (pytest.approx(2.000256), 0)
    assert (problem.weight_bytes("MatMul_0"), problem.tensor_bytes("a"), problem.launch_ms("npu:0")) == (
        W.nbytes,
        256,
        3,
    )
    assert (problem.limits("npu:0").max_weight_bytes, problem.limits("cpu").max_weight_bytes) == (2**20, None)
    assert list(problem.to_networkx().edges("Relu_1", data="tensors")) == [("Relu_1", "MatMul_2", ["b"])]


def test_the_example_strategy_beats_greedy_on_a_slow_link(tmp_path):
    model = model_from(
        """g (float[256, 256] x) => (float[256, 256] y) {
        a = Relu(x)  b = Sin(a)  c = MatMul(b, w)  d = Relu(c)  e = MatMul(d, w)  f = Sin(e)  y = Relu(f) }""",
        w=floats(256, 256) / 16,
    )
    devices = npu("MatMul", "Relu", link={"gb_per_s": 1})
    plan = partita.partition(model, devices, partitioner=f"{MIN_CUT}:MinCut", out=tmp_path / "bundle")
    assert [each.ops for each in plan.subgraphs if each.device == "npu"] == [["MatMul", "Relu", "MatMul"]]
    assert plan.predicted.latency_ms < 0.5 * partita.partition(model, devices).predicted.latency_ms
    assert partita.verify(tmp_path / "bundle", model).ok
    assert len(MIN_CUT.read_text().splitlines()) < 30
