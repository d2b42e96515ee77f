"""Started by test_ray.py, inside its namespace. Each actor takes a second to start, so the cases share them."""

import json
import os
import shutil
import signal
import socket
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from benchmarks.loopback import is_isolated
from partita import Executor, PartitaError, partition
from partita.execution.ray_engine import cluster as ray_cluster
from partita.execution.ray_engine.local_node import on_loopback_alone
from partita.runtime import provider_spellings
from tests.support import variants
from tests.support.bundles import bundle_of, devices_for, layers, npz, wait_for
from tests.support.causal_decoders import POSITIONS, causal_decoder, decoder_steps
from tests.support.command import partita
from tests.support.decoders import BIAS, recurrent, recurrent_steps
from tests.support.onnx_models import floats, model_from, npu, saved
from tests.support.onnx_oracle import assert_same

if not is_isolated():
    pytest.exit("Ray starts only in a network namespace of its own.", 1)

CLIENT_PORT = 10001
# It returns to its first device, and has a failing index, a text output and a bfloat16 cut.
MODEL = """g (float[N, 8] x, int64 i) => (float[N, 8] y, string[8] row, seq(float[N, 8]) both) {
    m = MatMul(x, w)
    narrow = Cast<to = 16>(m) same = Identity(narrow) wide = Cast<to = 1>(same)
    t = Tanh(wide) picked = Gather(t, i) both = SequenceConstruct(t, x)
    y = MatMul(t, w) row = Cast<to = 8>(picked)
}"""


def actors():
    # This skips a process that ends while it is being looked at.
    named = {each for each in psutil.process_iter(["name"]) if each.info["name"].startswith("ray::Instance")}
    return [child for child in psutil.Process().children(recursive=True) if child in named]


def feeds(count):
    # Over 100 KB, so that the tensors go through the object store.
    return [{"x": floats(4096, 8, seed=seed), "i": np.array(seed)} for seed in range(count)]


def assert_equal(got, wanted):
    assert len(got) == len(wanted)
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_equal(ours, theirs)


class TestLocalStart:
    """First, since it looks at all the namespace's sockets and processes."""

    def test_an_address_where_nothing_listens_is_a_quick_error(self, tmp_path):
        bundle = bundle_of(tmp_path, layers(), devices_for(["MatMul"]))
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            with pytest.raises(PartitaError, match="Can't reach a Ray cluster"):
                Executor.open(bundle, engine="ray", ray_address=f"127.0.0.1:{unused.getsockname()[1]}")

    def test_run_starts_ray_on_loopback_probes_nothing_and_stops_it(self, tmp_path, monkeypatch):
        model = model_from("g (bfloat16[2] x) => (float[2] y) { wide = Cast<to = 1>(x) y = Neg(wide) }")
        bundle = bundle_of(tmp_path, model, devices_for(["Cast"], resources={"npu": 1}))
        inputs = npz(tmp_path / "in.npz", x=np.array([1, 2], ml_dtypes.bfloat16))
        listening, commands, shutdown = set(), [], ray.shutdown

        def look_then_shut_down(*arguments, **keywords):
            listening.update(each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN")
            for child in psutil.Process().children(recursive=True):
                # The actors are ending.
                with suppress(psutil.NoSuchProcess):
                    commands.extend(child.cmdline())
            shutdown(*arguments, **keywords)

        monkeypatch.setattr(ray, "shutdown", look_then_shut_down)
        environment, handler = dict(os.environ), signal.getsignal(signal.SIGTERM)
        flags = ("--engine", "ray", "--trace", tmp_path / "trace.json")
        outcome = partita("run", bundle, "--inputs", inputs, "--out", tmp_path / "out.npz", *flags)
        assert outcome.status == 0, outcome.err
        assert signal.getsignal(signal.SIGTERM) == handler
        assert np.load(tmp_path / "out.npz")["y"].tolist() == [-1, -2]
        assert sum(event["ph"] == "X" for event in json.loads(flags[-1].read_text())["traceEvents"]) == 2
        assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
        assert not [word for word in commands if word.endswith("dashboard.py")]
        names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
        assert counts[names.index("OutNoRoutes")] == "0"
        assert os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == environment.get(
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
        )
        wait_for(lambda: not [each for each in psutil.Process().children(True) if each.status() != "zombie"])


@pytest.fixture(scope="class")
def address():
    with on_loopback_alone():
        cluster = Cluster()
        try:
            node = {"num_cpus": 2, "num_gpus": 1, "include_dashboard": False, "object_store_memory": 2**27}
            cluster.add_node(resources={"left": 1}, ray_client_server_port=CLIENT_PORT, **node)
            cluster.add_node(resources={"right": 1}, **node)
            yield cluster.address
        finally:
            cluster.shutdown()


@pytest.fixture(scope="class")
def engines(address, tmp_path_factory):
    # This provider declines every node. Loading refuses the option unless the caller's own replaces it.
    runtime = {"provider": "azure", "threads": 1, "options": {"cache": "theirs"}}
    devices = devices_for(["MatMul", "Cast"], resources={"left": 1}, runtime=runtime)
    devices[1]["resources"] = {"right": 1}
    bundle = bundle_of(tmp_path_factory.mktemp("two"), model_from(MODEL, w=floats(8, 8)), devices)
    opened = partial(Executor.open, bundle, provider_option="a.cache=ours", on_warning=print)
    with opened() as local, opened(engine="ray", ray_address=address) as remote:
        # From here on, no actor can read the driver's files.
        shutil.rmtree(bundle)
        yield local, remote


class TestTwoNodes:
    def test_an_instance_that_reserves_a_gpu_takes_the_one_that_it_sees(self, address, tmp_path, monkeypatch):
        monkeypatch.setattr(provider_spellings, "_GPUS_BY_DEVICE_ID", ("azure",))
        devices = npu("MatMul", "Tanh", count=2, resources={"GPU": 1}, runtime={"provider": "azure"})
        bundle = bundle_of(tmp_path, layers(), devices, "--pin", "*=npu:1")
        with Executor.open(bundle, engine="ray", ray_address=address, on_warning=print) as remote:
            in_actor = remote._engine._actors["npu:1"].__ray_call__.remote
            assert ray.get(in_actor(lambda it: it._spec.runtime.options)) == {}

    def test_a_feed_over_a_memory_limit_is_refused_and_a_large_one_shrinks_an_arena(self, address, tmp_path):
        model = model_from("g (float[1, N] x) => (float[1, N] y) { n = Neg(x) y = Abs(n) }")
        bundle = bundle_of(tmp_path, model, devices_for(["Neg"], max_memory_bytes=2**26))
        with Executor.open(bundle, engine="ray", ray_address=address) as remote:
            with pytest.raises(PartitaError, match='needs 67,108,872 bytes on "a"'):
                remote.run({"x": np.zeros((1, 2**23 + 1), np.float32)})
            for length in (2**22, 3):
                assert remote.run({"x": np.ones((1, length), np.float32)})["y"].sum() == length

    def test_state_stays_in_its_actor_until_that_dies(self, address, tmp_path, monkeypatch):
        devices = npu("MatMul", "Tanh", "Sub", runtime={"threads": 1})
        partition(recurrent(), devices, state=["auto", "bias"], out=tmp_path / "bundle")
        steps, fetched, get = recurrent_steps(4), [], ray.get
        with Executor.open(tmp_path / "bundle", engine="ray", ray_address=address) as remote:
            sequence = remote.sequence({"bias": BIAS})
            with monkeypatch.context() as patch:
                patch.setattr(ray, "get", lambda references: fetched.extend(values := get(references)) or values)
                for feed, y, _ in steps[:3]:
                    with pytest.raises(PartitaError, match="failed"):
                        sequence.run({**feed, "pick": np.array(9)})
                    np.testing.assert_allclose(sequence.run(feed)["y"], y, atol=1e-5)
            batches = [item for item in fetched if isinstance(item, dict)]
            assert {index for item in batches for index in item if isinstance(item[index], np.ndarray)} == {-1}
            np.testing.assert_allclose(sequence.state["h"], steps[2][2], atol=1e-5)
            np.testing.assert_equal(sequence.state["bias"], BIAS)
            stateless = remote.run({**steps[3][0], **sequence.state})
            np.testing.assert_allclose(stateless["h_out"], steps[3][2], atol=1e-5)
            on_npu = remote._engine._actors["npu"].__ray_call__.remote
            wait_for(lambda: get(on_npu(lambda it: len(it._state))) == 1)
            os.kill(get(on_npu(lambda it: os.getpid())), signal.SIGKILL)
            with pytest.raises(PartitaError, match='state on "npu" is lost'):
                sequence.run(steps[3][0])
            np.testing.assert_allclose(remote.sequence({"bias": BIAS}).run(steps[0][0])["y"], steps[0][1], atol=1e-5)
        wait_for(lambda: not actors())

    def test_a_fixed_cache_takes_the_originals_steps(self, address, tmp_path):
        model, devices = causal_decoder(), [{"name": "cpu", "ops": "*", "runtime": {"threads": 1}}]
        partition(model, devices, cache=12, prompt_chunk=4, out=tmp_path / "b")
        with Executor.open(tmp_path / "b", engine="ray", ray_address=address) as remote, remote.sequence() as sequence:
            for feed, outputs in decoder_steps(model, [6, 1, 5]):
                ending_too_late = feed["position_ids"] + POSITIONS - feed["position_ids"].max()
                with pytest.raises(PartitaError, match="failed"):
                    sequence.run({**feed, "position_ids": ending_too_late})
                np.testing.assert_allclose(sequence.run(feed)["logits"], outputs["logits"], atol=1e-4)
            np.testing.assert_allclose(sequence.state["past_key_values.1.key"], outputs["present.1.key"], atol=1e-4)
        wait_for(lambda: not actors())

    def test_variants_share_the_actors_and_their_state_through_a_client_server(self, address, tmp_path):
        model = saved(variants.static_decoder(), tmp_path)
        devices = variants.static_npu(except_ops=["Gather", "Sin"], resources={"left": 1})
        partition(model, devices, variant=variants.STEPS, state="auto", out=tmp_path / "b")
        wait_for(lambda: any(each.laddr.port == CLIENT_PORT for each in psutil.net_connections()))
        client = f"ray://127.0.0.1:{CLIENT_PORT}"
        with Executor.open(tmp_path / "b", engine="ray", ray_address=client) as remote, remote.sequence() as sequence:
            assert_same(variants.generated(sequence.run), variants.generated_whole(model))
            assert len(actors()) == 2
        wait_for(lambda: not actors())

    def test_each_instance_has_an_actor_on_the_node_with_its_resource(self, engines):
        homes = [" ".join(stage.parent().cmdline()) for stage in actors()]
        assert sorted(("left," in home, "right," in home) for home in homes) == [(False, True), (True, False)]

    def test_the_nodes_that_a_provider_declined_are_named(self, engines):
        local, remote = engines
        assert remote.declined == local.declined
        assert [each.op for each in remote.declined].count("MatMul") == 2

    def test_a_cancelled_request_raises(self, engines):
        (cancel := threading.Event()).set()
        with pytest.raises(PartitaError, match="cancelled"):
            engines[1].run(feeds(1)[0], cancel=cancel)

    def test_outputs_equal_the_local_engines(self, engines):
        local, remote = engines
        assert_equal(list(remote.stream(feeds(6), in_flight=3)), list(local.stream(feeds(6))))
        assert remote.run(feeds(1)[0])["y"].flags.writeable

    def test_the_driver_fetches_no_tensor_between_stages(self, engines, monkeypatch):
        fetched, get = [], ray.get
        monkeypatch.setattr(ray, "get", lambda references: fetched.extend(values := get(references)) or values)
        engines[1].run(feeds(1)[0])
        assert sorted(index for item in fetched if isinstance(item, dict) for index in item) == [-3, -2, -1]

    def test_a_failing_piece_is_named_and_the_next_request_runs(self, engines):
        local, remote = engines
        with pytest.raises(PartitaError, match=r'subgraph \d \(subgraph_00\d.onnx\) on "cpu" failed.*out of'):
            remote.run({"x": floats(2, 8), "i": np.array(9)})
        assert_equal([remote.run(feeds(1)[0])], [local.run(feeds(1)[0])])

    def test_every_request_is_answered_once_and_in_order_when_actors_are_killed(self, engines):
        local, remote = engines
        victims, got = actors(), []
        for outputs in remote.stream(feeds(24), in_flight=4):
            got.append(outputs)
            if len(got) in (5, 14):
                victims[len(got) == 14].kill()
        assert_equal(got, list(local.stream(feeds(24))))
        assert len(actors()) == 2
        assert not {stage.pid for stage in actors()} & {victim.pid for victim in victims}

    def test_an_actor_that_is_gone_for_good_is_named(self, engines):
        ray.kill(engines[1]._engine._actors["a"])
        with pytest.raises(PartitaError, match='The Ray actor of "a" died'):
            engines[1].run(feeds(1)[0])

    def test_a_resource_that_no_node_has_is_named(self, address, engines, tmp_path, monkeypatch):
        monkeypatch.setattr(ray_cluster, "_TOO_SMALL_SECONDS", 0)
        bundle = bundle_of(tmp_path, layers(), devices_for(["MatMul"], resources={"npu": 1}))
        with pytest.raises(PartitaError, match=r'No node .* "a" needs: 1 of "CPU" and 1 of "npu"'):
            Executor.open(bundle, engine="ray", ray_address=address)
