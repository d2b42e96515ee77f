import numpy as np
import onnx
import pytest

from partita import Executor, PartitaError
from partita.execution import loaded_piece, local_engine, piece_settings
from partita.service.inference import loaded_plans
from tests.support.bundles import bundle_of, devices_for
from tests.support.command import partition
from tests.support.onnx_models import model_from, saved


@pytest.fixture
def sessions(monkeypatch):
    """Those that are opened, in the plan's order, on two cores."""
    opened, by_path, open_session = [], {}, loaded_piece.open_session
    monkeypatch.setattr(local_engine, "usable_cores", lambda: 2)

    def recorded(path, *given, **named):
        by_path[path] = open_session(path, *given, **named)
        opened[:] = [by_path[each] for each in sorted(by_path)]
        return by_path[path]

    monkeypatch.setattr(loaded_piece, "open_session", recorded)
    return opened


@pytest.mark.parametrize(("threads", "in_flight", "quiet"), [(1, 1, 0), (2, 1, 2), (1, 2, 3)])
def test_only_pieces_that_share_their_cores_never_spin(tmp_path, sessions, threads, in_flight, quiet):
    model = model_from("g (float[8] x) => (float[8] y) { a = Sin(x)  b = Cos(x)  y = Add(a, b) }")
    runtime = {"threads": threads}
    devices = [{"name": op, "ops": [op], "runtime": runtime} for op in ("Sin", "Cos", "Add")]
    partition(saved(model, tmp_path), devices, tmp_path / "bundle")
    with Executor.open(tmp_path / "bundle", in_flight=in_flight):
        assert [spins(session) for session in sessions] == [False] * quiet + [True] * (3 - quiet)


@pytest.mark.parametrize(
    ("small", "large", "pooled"),
    [
        (1, 10**6, [2, 3, 8, 9]),
        # Each small piece is long enough by itself.
        (10**6, 10**8, range(10)),
        # The real inputs may be far larger, so only a tenth of the time may go without.
        (8, 9, {*range(10)} - {5}),
    ],
)
def test_of_many_pieces_only_those_that_matter_get_a_pool(tmp_path, monkeypatch, sessions, small, large, pooled):
    monkeypatch.setattr(piece_settings, "_ALWAYS_POOLED", 4)
    text = """g (float[S] s, float[L] l) => (float[S] y, float[L] z) {
        a = Neg(s) b = Abs(a) c = Add(b, l) d = Abs(c) e = Slice(d, zero, size) f = Abs(e) g = Neg(f) h = Abs(g)
        y = Neg(h) j = Add(y, l) z = Abs(j)
    }"""
    model = saved(model_from(text, zero=np.array([0]), size=np.array([small])), tmp_path)
    speeds = {"gflops": 1, "memory_gb_per_s": 1}
    devices = [{"name": "a", "ops": ["Abs"], **speeds}, {"name": "cpu", "ops": "*", **speeds}]
    partition(model, devices, tmp_path / "bundle", "--assume", f"S={small}", "--assume", f"L={large}")
    with Executor.open(tmp_path / "bundle"):
        threads = [session.get_session_options().intra_op_num_threads for session in sessions]
    assert threads == [1 + (number in pooled) for number in range(10)]


def test_a_server_counts_only_the_threads_of_pieces_that_get_a_pool(tmp_path, monkeypatch):
    monkeypatch.setattr(piece_settings, "_ALWAYS_POOLED", 2)
    monkeypatch.setattr(loaded_plans, "_loaded", {})
    text = "g (float[1] s, float[1000000] l) => (float[1000000] y) { a = Neg(s) b = Abs(a) c = Add(b, l) y = Abs(c) }"
    common = {"gflops": 1, "memory_gb_per_s": 1, "runtime": {"threads": 2}}
    devices = [{"name": "a", "ops": ["Abs"], **common}, {"name": "cpu", "ops": "*", **common}]
    partition(saved(model_from(text), tmp_path), devices, tmp_path / "bundle")
    monkeypatch.setattr(loaded_plans, "MAX_THREADS", 1)
    with pytest.raises(PartitaError, match="ask for 2 threads"):
        loaded_plans.loaded_plan(tmp_path / "bundle", 0, 1, 1, [])


@pytest.mark.parametrize(
    ("rows", "limit", "keeps"), [(1, None, [True] * 8), ("N", None, [False] * 8), (1, "1GB", [False, True] * 4)]
)
def test_many_pieces_keep_their_buffers_only_if_those_are_known_to_be_small(tmp_path, sessions, rows, limit, keeps):
    layers = " ".join(f"m{n} = MatMul(t{n}, w{n}) t{n + 1} = Tanh(m{n})" for n in range(4))
    weights = {f"w{n}": np.full((800, 800), n, np.float32) for n in range(4)}
    model = model_from(f"g (float[{rows}, 800] t0) => (float[{rows}, 800] t4) {{ {layers} }}", **weights)
    with Executor.open(bundle_of(tmp_path, model, devices_for(["MatMul"], max_memory_bytes=limit))):
        assert [session.get_session_options().enable_cpu_mem_arena for session in sessions] == keeps


@pytest.mark.parametrize(
    ("shape", "fuser", "kernels"),
    [
        ("1, 4, 8", None, ["MatMul", "Add"]),
        ("1, 4, 8", "all", ["Reshape", "Gemm", "Reshape"]),
        ("4, 8", None, ["Gemm"]),
    ],
)
def test_by_default_a_matmul_becomes_a_gemm_only_if_that_copies_nothing(tmp_path, monkeypatch, shape, fuser, kernels):
    def keep_graph(self, options):
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")

    monkeypatch.setattr(piece_settings.PieceSettings, "adjust", keep_graph)
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ m = MatMul(x, w) y = Add(m, b) }}"
    model = model_from(text, w=np.eye(8, dtype="f"), b=np.ones(8, "f"))
    partition(saved(model, tmp_path), [{"name": "cpu", "ops": "*"}], tmp_path / "bundle")
    with Executor.open(tmp_path / "bundle", fuser=fuser):
        assert [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node] == kernels


def spins(session):
    try:
        return session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") != "0"
    except RuntimeError:
        return True
