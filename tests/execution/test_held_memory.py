"""What the executor holds: variants' weights, arenas that shrink, and CUDA's one arena."""

import sys
from pathlib import Path

import numpy as np
import pytest

from partita import Executor, PartitaError, partition
from partita.execution import outsized_requests
from partita.runtime.sessions import ort
from tests.support.bundles import layers
from tests.support.onnx_models import floats, model_from
from tests.support.onnx_oracle import assert_same, run_whole
from tests.support.stand_in_providers import stand_in  # noqa: F401
from tests.support.variants import LAYER_BYTES, LENGTHS, VARIANTS

MATMULS = model_from(
    "g (float[length, 128] x) => (float[length, 128] y) { a = MatMul(x, w0) b = MatMul(a, w1) y = MatMul(b, w2) }",
    **{f"w{n}": floats(128, 128, seed=n) / 8 for n in range(3)},
)
CONV = model_from("g (float[1, 128, length] x) => (float[1, 128, length] y) { y = Conv(x, w) }", w=floats(128, 128, 1))
QUANTIZED = model_from(
    "g (uint8[length, 256] x) => (int32[length, 256] y) { y = MatMulInteger(x, w) }", w=np.ones((256, 256), np.uint8)
)


def device(**fields):
    return [{"name": "d", "ops": "*", **fields}]


@pytest.mark.parametrize(
    ("model", "runtime", "layers"),
    [
        (MATMULS, {}, 3),
        (MATMULS, {"fuser": "all"}, 9),
        (MATMULS, {"provider": "cuda"}, 9),
        (CONV, {}, 3),
        (QUANTIZED, {}, 3),
    ],
    ids=["shared", "prepacked", "uploaded", "reordered", "quantized"],
)
def test_the_plan_counts_the_weights_that_each_variant_copies(model, runtime, layers):
    plan = partition(model, device(runtime=runtime), variant=VARIANTS)
    assert [each.instances[0].peak_bytes // LAYER_BYTES for each in plan.variants] == [layers] * 3


@pytest.mark.parametrize("partitioner", ["greedy-first-support", "branch-parallel", "cost-based"])
def test_every_strategy_leaves_room_for_the_copies(partitioner):
    devices = device(count=3, runtime={"provider": "cuda"}, max_memory_bytes=4 * LAYER_BYTES)
    plan = partition(MATMULS, devices, variant=VARIANTS, partitioner=partitioner)
    assert [each.nodes for each in plan.instances] == [1, 1, 1]


def test_variants_read_one_mapping_of_their_weights_which_goes_with_them(tmp_path):
    plan = partition(MATMULS, device(), variant=VARIANTS, out=tmp_path / "bundle")
    data = tmp_path / "bundle" / plan.data_files[0]

    def mappings():
        return Path("/proc/self/maps").read_text().count(str(data)) if sys.platform == "linux" else None

    with Executor.open(tmp_path / "bundle") as executor:
        for length in LENGTHS:
            feed = {"x": floats(length, 128)}
            assert_same(executor.run(feed), run_whole(MATMULS, feed))
        assert mappings() in (1, None)
        # A session that had copied a weight would not see this.
        with data.open("r+b") as file:
            file.write(bytes(LAYER_BYTES))
        assert not any(executor.run({"x": floats(length, 128)})["y"].any() for length in LENGTHS)
    assert not mappings()


def test_memory_goes_back_after_outsized_requests_and_not_in_a_steady_run(tmp_path, monkeypatch):
    shrunk, run = [], ort.InferenceSession.run

    def recorded(session, outputs, feed, options):
        if options.terminate:
            shrunk[-1] = options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
        else:
            shrunk.append(False)
        return run(session, outputs, feed, options)

    monkeypatch.setattr(outsized_requests, "_PAUSE_SECONDS", 1000)
    model = model_from("g (float[N] x) => (float[N] y) { n = Neg(x) y = Abs(n) }")
    partition(model, device(), out=tmp_path / "bundle")
    large = 2**22
    with Executor.open(tmp_path / "bundle") as executor:
        monkeypatch.setattr(ort.InferenceSession, "run", recorded)
        for size in (128, 1000, 10, large, large, 128, large, 128):
            assert executor.run({"x": np.ones(size, np.float32)})["y"].sum() == size
    assert shrunk == [False, False, False, True, False, True, False, False]


def test_the_pieces_of_a_cuda_instance_share_one_arena_with_its_limit(tmp_path, stand_in):  # noqa: F811
    devices = [
        {
            "name": op,
            "ops": [op],
            "max_memory_bytes": limit,
            "runtime": {"provider": "cuda", "options": {"device_id": 1}},
        }
        for op, limit in (("MatMul", 10**6), ("Tanh", 10**7))
    ]
    partition(layers(), devices, out=tmp_path / "bundle")
    Executor.open(tmp_path / "bundle").close()
    # Each is replaced by an empty one once its sessions have it.
    wanted = [(1, 10**6, 0), (1, 0, 3), (1, 10**7, 3), (1, 0, 6)]
    assert [(each.gpu, each.limit, each.after) for each in stand_in.arenas] == wanted
    shares = [each.settings.get_session_config_entry("session.use_env_allocators") for each in stand_in.sessions]
    assert shares == ["1"] * 6


def test_a_bad_arena_option_is_an_error_that_names_it(tmp_path, stand_in):  # noqa: F811
    runtime = {"provider": "cuda", "options": {"arena_extend_strategy": "slowly"}}
    partition(layers(), device(runtime=runtime), out=tmp_path / "bundle")
    with pytest.raises(PartitaError, match="arena_extend_strategy"):
        Executor.open(tmp_path / "bundle")
