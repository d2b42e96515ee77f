"""WebGPU for real. On a machine without a GPU, it runs on a software Vulkan driver."""

import gc
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import partita
from partita.runtime.device_values import DeviceValue, IoBindingRunner
from partita.runtime.sessions import ort
from tests.support.bundles import bundle_of, npz
from tests.support.command import partita_process
from tests.support.onnx_models import floats, model_from, npu, saved
from tests.support.onnx_oracle import run_whole
from tests.support.providers import AROUND_DET, WEBGPU, require, with_a_determinant

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _webgpu():
    require("webgpu")


class AsGiven(partita.ModelPartitioner):
    """Each node is a subgraph, on the instance that is given for it."""

    name = "as-given"

    def __init__(self, instances):
        self.instances = instances

    def place(self, problem):
        names = [node.name for node in problem.nodes]
        return partita.Placement(dict(zip(names, self.instances, strict=True)), [[name] for name in names])


def node_by_node(folder, model, instances, **fields):
    devices = [{"name": "gpu", "ops": "*", "runtime": WEBGPU, **fields}, {"name": "cpu", "ops": "*"}]
    return partita.partition(saved(model, folder), devices, partitioner=AsGiven(instances), out=folder / "bundle")


def chain(length):
    """Each step reads the one before it, and the input."""
    steps = " ".join(f"t{n + 1} = Add(t{n}, t0)" for n in range(length))
    return model_from(f"g (float[N, 16] t0) => (float[N, 16] t{length}) {{ {steps} }}")


def assert_close(got, model, feed):
    for name, wanted in run_whole(model, feed).items():
        np.testing.assert_allclose(got[name], wanted, rtol=1e-4, atol=1e-5, strict=True)


def test_a_model_with_an_operator_that_it_lacks_verifies(tmp_path):
    bundle = bundle_of(tmp_path, with_a_determinant(), npu(*AROUND_DET, runtime={**WEBGPU, "strict": True}))
    result = partita_process("verify", bundle, "--model", tmp_path / "model.onnx", "--json").json()
    assert (result["passed"], result["declined"], result["fuser"]) == (True, [], "default")
    assert result["outputs"]["y"]["wrong"] == 0


def test_only_the_declined_node_is_named(tmp_path):
    bundle = bundle_of(tmp_path, with_a_determinant(), npu(*AROUND_DET, "Det", "Cos", runtime=WEBGPU))
    assert [each.node for each in partita.run(bundle, {"x": floats(8, 8)}).declined] == ["det"]


def test_a_chain_makes_no_copy_to_the_host(tmp_path, monkeypatch):
    node_by_node(tmp_path, chain(6), ["gpu"] * 6)
    on_host, run = [], ort.InferenceSession.run_with_iobinding

    def watched(session, binding, options):
        run(session, binding, options)
        on_host.append([value.device_name() == "cpu" for value in binding.get_outputs()])

    def forbidden(*arguments):
        raise AssertionError("This copies to the host.")

    feed = {"t0": floats(3, 16)}
    with partita.Executor.open(tmp_path / "bundle") as executor, monkeypatch.context() as patch:
        patch.setattr(ort.InferenceSession, "run_with_iobinding", watched)
        patch.setattr(ort.InferenceSession, "run", forbidden)
        patch.setattr(ort.IOBinding, "copy_outputs_to_cpu", forbidden)
        # Nor does the input go up again for each piece.
        patch.setattr(ort.IOBinding, "bind_cpu_input", forbidden)
        got = executor.run(feed)
    assert on_host == [[False]] * 5 + [[True]]
    assert_close(got, chain(6), feed)


def test_what_stays_is_within_the_plans_peak(tmp_path, monkeypatch):
    text = """g (float[64] x) => (float[64] y) {
        a = Neg(x) b = Abs(a) c = Sin(b) d = Cos(c) e = Add(d, a) f = Neg(e) y = Add(f, b)
    }"""
    instances = ["gpu", "gpu", "cpu", "gpu", "gpu", "gpu", "cpu"]
    plan = node_by_node(tmp_path, model_from(text), instances, link={"gb_per_s": 8})
    held, call = [], IoBindingRunner.__call__

    def counted(*arguments):
        made = call(*arguments)
        held.append(sum(type(each) is DeviceValue for each in gc.get_objects()))
        return made

    gc.collect()
    monkeypatch.setattr(IoBindingRunner, "__call__", counted)
    partita.run(tmp_path / "bundle", {"x": floats(64)})
    # `a` waits there for the Add. `b` doesn't: only the CPU reads it.
    assert held == [1, 1, 2, 3, 1]
    assert plan.instances[0].peak_bytes == max(held) * 256
    with pytest.raises(partita.PartitaError, match="max_memory_bytes"):
        node_by_node(tmp_path, model_from(text), instances, link={"gb_per_s": 8}, max_memory_bytes=3 * 256 - 1)


def test_shapes_strings_scalars_and_empty_tensors_cross(tmp_path):
    text = """g (float[N, 4] x, float k) => (float[N, 4] y, string[N, 4] words, bool[N, 4] b, float[N, 4] a) {
        a = Mul(x, k) s = Shape(a) b = Less(a, x) r = Reshape<allowzero = 1>(a, s) i = Cast<to = 6>(r)
        words = Cast<to = 8>(i) w = Where(b, r, x) y = Add(w, k)
    }"""
    node_by_node(tmp_path, model := model_from(text), ["gpu"] * 8)
    with partita.Executor.open(tmp_path / "bundle", on_warning=print) as executor:
        for x in (floats(3, 4), floats(0, 4), floats(4, 5).T):
            feed = {"x": x, "k": np.array(3, np.float32)}
            got, wanted = executor.run(feed), run_whole(model, feed)
            assert got.pop("words").tolist() == wanted["words"].tolist()
            for name, value in got.items():
                np.testing.assert_allclose(value, wanted[name], atol=1e-6, strict=True)


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.sampled_from(["gpu:0", "gpu:1", "cpu"])), min_size=3)
)
def test_any_placement_gives_the_whole_models_outputs(nodes):
    nodes = nodes[:8]
    steps = " ".join(f"t{n + 1} = Sub(t{a % (n + 1)}, t{b % (n + 1)})" for n, (a, b, _) in enumerate(nodes))
    reads = Counter(index % (n + 1) for n, node in enumerate(nodes) for index in node[:2])
    outputs = ", ".join(f"float[4] t{n}" for n in range(1, len(nodes) + 1) if reads[n] != 1)
    model, feed = model_from(f"g (float[4] t0) => ({outputs}) {{ {steps} }}"), {"t0": floats(4)}
    model.graph.node[0].op_type = "Add"
    with tempfile.TemporaryDirectory() as folder:
        node_by_node(Path(folder), model, [node[2] for node in nodes], count=2)
        assert_close(partita.run(Path(folder, "bundle"), feed), model, feed)


def test_two_instances_serve_many_threads(tmp_path):
    node_by_node(tmp_path, model := chain(6), ["gpu:0"] * 3 + ["gpu:1"] * 3, count=2)
    feeds = [{"t0": floats(1 + n % 5, 16, seed=n)} for n in range(100)]
    with partita.Executor.open(tmp_path / "bundle", in_flight=4) as executor, ThreadPoolExecutor(4) as pool:
        for feed, got in zip(feeds, pool.map(executor.run, feeds), strict=True):
            np.testing.assert_allclose(got["t6"], 7 * feed["t0"], rtol=1e-5)
    assert_close(got, model, feed)


def test_a_failed_piece_ends_in_an_error_and_not_a_crash(tmp_path):
    model = model_from("g (float[N] x, float[M] z) => (float[N] y) { a = Neg(x) b = Add(a, z) y = Add(b, a) }")
    node_by_node(tmp_path, model, ["gpu"] * 3)
    inputs = npz(tmp_path / "in.npz", x=floats(3), z=floats(4))
    outcome = partita_process("run", tmp_path / "bundle", "--inputs", inputs, "--out", tmp_path / "out.npz")
    assert outcome.status == 1
    assert "Running subgraph 1" in outcome.err


def test_a_device_id_that_is_not_here_is_refused(tmp_path):
    bundle = bundle_of(tmp_path, chain(1), npu("Add", runtime={**WEBGPU, "options": {"device_id": 99}}))
    with pytest.raises(partita.PartitaError, match='no device_id "99"'):
        partita.Executor.open(bundle)


def test_it_has_nothing_to_compile(tmp_path):
    with pytest.raises(partita.PartitaError) as caught:
        partita.compile(bundle_of(tmp_path, chain(1), npu("Add", runtime=WEBGPU)), tmp_path / "compiled")
    assert caught.value.code == "nothing-to-compile"
    assert not (tmp_path / "compiled").exists()
