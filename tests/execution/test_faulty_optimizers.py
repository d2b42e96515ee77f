"""Pieces on which onnxruntime's own optimizers crash, miscompute or fail to load."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest

import partita
from partita.execution.piece_settings import PieceSettings
from partita.modelgraph.onnx_model import faulty_optimizers
from partita.runtime import sessions
from tests.support.bundles import bundle_of, npz
from tests.support.command import partita_process
from tests.support.onnx_models import CPU, floats, model_from, npu, saved
from tests.support.onnx_oracle import assert_same, run_whole


def assert_runs_and_verifies(folder, model, devices, feed, **options):
    bundle = bundle_of(folder, model, devices)
    assert_same(dict(partita.run(bundle, feed, **options)), run_whole(model, feed))
    assert partita.verify(bundle, model, feed, **options).ok


def product(body, shape="3, 3, 8", dtype="float16", **weights):
    model = model_from(f"g ({dtype}[{shape}] x) => (y) {{ {body} }}", **weights)
    return onnx.shape_inference.infer_shapes(model)


def quantized(op, opset):
    text = f"g (float[2, 3] x) => (y) {{ q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = {op} }}"
    return onnx.shape_inference.infer_shapes(model_from(text, opset, s=np.float32(0.1), z=np.int8(1), flat=[6]))


@pytest.mark.slow
def test_a_float16_transpose_before_a_matmul_ends_no_process(tmp_path):
    weights = {"w": floats(8, 8).astype("e"), "b": floats(8).astype("e")}
    model = product("t = Transpose<perm = [1, 0, 2]>(x) m = MatMul(t, w) y = Add(m, b)", **weights)
    bundle, feed = bundle_of(tmp_path, model, [CPU]), {"x": floats(3, 3, 8).astype("e")}
    ran = partita_process("run", bundle, "--inputs", npz(tmp_path / "in.npz", **feed), "--out", tmp_path / "out.npz")
    assert ran.status == 0
    assert_same(dict(np.load(tmp_path / "out.npz")), run_whole(model, feed))
    assert partita_process("verify", bundle, "--model", tmp_path / "model.onnx").status == 0
    assert partita_process("bench", bundle, "--model", tmp_path / "model.onnx", "--seconds", 0.01).status == 0


@pytest.mark.parametrize("fuser", [None, "all"])
@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm = [1, 0, 2]>(x) c = Cast<to = 1>(t) v = Cast<to = 1>(w) y = MatMul(c, v)",
        "a = Transpose<perm = [2, 0, 1]>(x) t = Transpose(a) y = MatMul(t, w)",
        "a = Transpose<perm = [1, 0, 2]>(x) t = Mul(a, two) y = MatMul(t, w)",
        """some = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(some) y = If(c) <
            then_branch = a () => (float16[3, 3, 8] p) { t = Transpose<perm = [1, 0, 2]>(x) p = MatMul(t, w) },
            else_branch = b () => (float16[3, 3, 8] q) { q = Neg(x) }
        >""",
    ],
)
def test_a_transpose_may_reach_the_matmul_in_other_ways(tmp_path, body, fuser):
    model = product(body, w=floats(8, 8).astype("e"), two=np.float16(2))
    assert_runs_and_verifies(tmp_path, model, [CPU], {"x": floats(3, 3, 8).astype("e")}, fuser=fuser)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float"])
@pytest.mark.parametrize("perm", [(1, 0), (0, 2, 1), (1, 0, 2), (1, 2, 0), (1, 2, 0, 3), (1, 2, 3, 0)])
def test_any_transposed_operand_gives_the_right_product(tmp_path, dtype, perm):
    array_type, shape = np.dtype("e" if dtype == "float16" else "f"), [3] * len(perm)
    for rank, operands in itertools.product(range(1, 5), ("t, w", "w, t")):
        body = f"t = Transpose<perm = {list(perm)}>(x) y = MatMul({operands})"
        model = product(body, str(shape)[1:-1], dtype, w=floats(*[3] * rank, seed=1).astype(array_type))
        assert_runs_and_verifies(tmp_path, model, [CPU], {"x": floats(*shape).astype(array_type)})


def test_attention_keeps_its_fused_transpose(tmp_path, monkeypatch):
    def keep_graph(self, options):
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")

    monkeypatch.setattr(PieceSettings, "adjust", keep_graph)
    body = """q = Transpose<perm = [1, 0, 2]>(x) r = Relu(q) k = Transpose<perm = [0, 2, 1]>(x)
        s = MatMul(r, k) y = MatMul(s, w)"""
    partita.Executor.open(bundle_of(tmp_path, product(body, dtype="float", w=floats(3, 5)), [CPU])).close()
    assert "FusedMatMul" in [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]


@pytest.mark.parametrize("op", ["Transpose(d)", "Reshape(d, flat)"])
@pytest.mark.parametrize("fuser", [None, "extended"])
def test_int8_pieces_load_at_opset_21(tmp_path, op, fuser):
    devices = npu("QuantizeLinear", "DequantizeLinear", "Transpose", "Reshape", opset=21)
    assert_runs_and_verifies(tmp_path, quantized(op, 17), devices, {"x": floats(2, 3)}, fuser=fuser)
    assert onnx.load(tmp_path / "bundle" / "subgraph_000.onnx").opset_import[0].version == 21


@pytest.mark.parametrize("equation", ["abj,abj->ab", "...j,...j->..."])
def test_a_size_of_1_that_an_einsum_broadcasts_is_not_folded(tmp_path, equation):
    text = f"""g (float[2,1,4] a, float[2,m,4] b) => (t, y) {{
        t = Einsum <equation = "{equation}"> (a, b)  y = Shape(t) }}"""
    bundle = bundle_of(tmp_path, model_from(text), [CPU])
    assert partita.run(bundle, {"a": floats(2, 1, 4), "b": floats(2, 3, 4)})["y"].tolist() == [2, 3]


def requantized(source, target, parameters="s, z"):
    return f"{target}_q = QuantizeLinear({source}, {parameters}) {target} = DequantizeLinear({target}_q, {parameters})"


def run_in_a_child(folder, model, *feeds):
    """The executor's results, from a process that may crash."""
    bundle = bundle_of(folder, model, [CPU])
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(results_of, bundle, feeds).result()


def results_of(bundle, feeds):
    with partita.Executor.open(bundle) as executor:
        return list(executor.stream(feeds))


SCALES = {"s": np.float32(0.25), "z": np.uint8(8), "fine": np.float32(0.1)}
AVERAGE = "AveragePool<kernel_shape = [3], strides = [2], ceil_mode = 1, count_include_pad = 1>"
POOL = 'MaxPool<kernel_shape = [3], dilations = [2], auto_pad = "SAME_UPPER", ceil_mode = 1>'


@pytest.mark.parametrize(
    ("opset", "shape", "body"),
    [
        (18, (4, 5), f"{requantized('x', 'a')} {requantized('a', 'b', 'fine, z')} y = Neg(b)"),
        (18, (4, 2, 8), f"p, y = MaxPool<kernel_shape = [2]>(x) {requantized('p', 'more')}"),
        (18, (4, 5), f"more = Relu(x) t = Transpose(more) {requantized('t', 'y')}"),
        (13, (4, 5), "m = Mul(x, hundred) i = Cast<to = 6>(m) d = DequantizeLinear(i, s) y = Transpose(d)"),
        (18, (2, 1, 2, 2), f"{requantized('x', 'a')} m = Conv(a, a) y = QuantizeLinear(m, scales)"),
        (18, (2, 3, 4), f"{requantized('x', 'a')} p = {AVERAGE}(a) {requantized('p', 'y')}"),
        (18, (2, 4), "t = Transpose<perm = [1, 0]>(x) p = Pad(t, pads, s, last) y = Transpose<perm = [1, 0]>(p)"),
        (18, (9, 5, 40), f"{requantized('x', 'a')} c = Conv(a, kernel) {requantized('c', 'y')}"),
        (18, (9, 4), "w = DequantizeLinear(bytes, s) y = MatMul(x, w)"),
        (10, (3, 2), "r = Reshape(x, flat) u = Unsqueeze<axes = [-1]>(r) y = Neg(u)"),
        (18, (3, 1, 2), "a = Abs(x) e = Expand(a, nothing) y = Concat<axis = 1>(e, x)"),
        (18, (3, 5, 3), f"p = {POOL}(x) y = Shape(p)"),
        (10, (3, 2), "u = Unsqueeze<axes = [-1, 1]>(x) y = Shape(u)"),
        (18, (1, 4, 1, 2), "p = PRelu(slopes, x) y = Shape(p)"),
        (18, (6,), "a = com.microsoft.Attention<num_heads = 1>(tokens, projection, x) y = Shape(a)"),
    ],
)
def test_optimizers_change_no_result(tmp_path, opset, shape, body):
    declared = "n" if "Attention" in body else str(list(shape))[1:-1]
    outputs = "y, more" if "more" in body else "y"
    weights = {"nothing": [3, 0, 2], "slopes": floats(1, 5, 2), "tokens": floats(2, 4, 3), "projection": floats(3, 6)}
    weights |= {"hundred": np.float32(100), "scales": np.float32([0.25, 0.5]), "flat": [6]}
    weights |= {
        "bytes": np.arange(8, dtype=np.int8).reshape(4, 2),
        "kernel": floats(3, 5, 2),
        "pads": [2, 1],
        "last": [1],
    }
    text = f"g (float[{declared}] x) => ({outputs}) {{ {body} }}"
    model, feed = model_from(text, opset, domains=["com.microsoft"], **SCALES, **weights), {"x": floats(*shape) / 2}
    assert_same(dict(partita.run(bundle_of(tmp_path, model, [CPU]), feed)), run_whole(model, feed))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("op", ["Add", "Mul", "MatMul", "Gemm"])
@pytest.mark.parametrize("source", ["fixed", "fed", "sliced"])
def test_a_quantized_operator_takes_empty_rows(tmp_path, op, source):
    def feed(size):
        other = (size, 2) if op in ("MatMul", "Gemm") else (size,)
        return {"x": floats(2, 3 if source == "sliced" else size), "w": floats(*other), "end": np.array([size])}

    size = "0" if source == "fixed" else "n"
    inputs = f"float[2, {3 if source == 'sliced' else size}] x, float[{size}{', 2' * (op in ('MatMul', 'Gemm'))}] w"
    rows = "Slice(x, start, end, last)" if source == "sliced" else "Identity(x)"
    body = f"r = {rows} {requantized('r', 'a')} {requantized('w', 'b')} c = {op}(a, b) {requantized('c', 'y')}"
    model = model_from(f"g ({inputs}, int64[1] end) => (y) {{ {body} }}", start=[0], last=[1], **SCALES)
    feeds = [feed(0)] if source == "fixed" else [feed(1), feed(0), feed(1)]
    assert_same(run_in_a_child(tmp_path, model, *feeds), [run_whole(model, each) for each in feeds])


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["Identity(x)", "Slice(x, start, end, middle)"])
def test_a_quantized_operator_takes_an_empty_axis_before_one_of_size_1(tmp_path, rows):
    body = f"r = {rows} {requantized('r', 'a')} {requantized('w', 'b')} c = Mul(a, b) {requantized('c', 'y')}"
    inputs = "float[2, n, 1] x, float w, int64[1] end"
    model = model_from(f"g ({inputs}) => (y) {{ {body} }}", start=[0], middle=[1], **SCALES)
    feed = {"x": floats(2, 3 * rows.startswith("Slice"), 1), "w": np.array(0.5, np.float32), "end": np.array([0])}
    assert_same(run_in_a_child(tmp_path, model, feed), [run_whole(model, feed)])


def test_a_quantized_piece_keeps_its_integer_kernels_while_a_cache_is_empty(tmp_path, monkeypatch):
    def keep_graph(self, options):
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")

    monkeypatch.setattr(PieceSettings, "adjust", keep_graph)
    body = f"k = Concat<axis = 1>(past, x) {requantized('k', 'a')} c = Mul(a, a) {requantized('c', 'y')}"
    model = model_from(f"g (float[2, p] past, float[2, n] x) => (y) {{ {body} }}", **SCALES)
    partita.run(bundle_of(tmp_path, model, [CPU]), {"past": floats(2, 0), "x": floats(2, 3)})
    assert "QLinearMul" in [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]


def test_a_piece_loads_although_onnxruntime_infers_a_wrong_size(tmp_path):
    """The kernel makes 10 columns of 6, and inference 9. In the whole model, the Reshape hides the 6."""
    weights = {"first": [0], "rest": [6], "scales": np.float32([1, 5 / 3]), "w": floats(2, 10)}
    body = f"""n = Shape(x) rows = Gather(n, first) m = Concat<axis = 0>(rows, rest)
        {requantized("x", "a")} r = Reshape(a, m) {requantized("r", "b")} wide = Resize(b, scales) y = Div(wide, w)"""
    model = model_from(f"g (float[2, 6] x) => (y) {{ {body} }}", 10, **weights, **SCALES)
    feed = {"x": floats(2, 6)}
    partita.partition(saved(model, tmp_path), [CPU], out=tmp_path / "bundle", shape=["x=2x6"])
    assert_same(dict(partita.run(tmp_path / "bundle", feed)), run_whole(model, feed))


def breaking_optimizers(monkeypatch, level):
    """Makes every session fail to load that is optimized beyond `level`."""
    session = sessions.ort.InferenceSession

    def broken(source, options, **keywords):
        if int(options.graph_optimization_level) > level:
            raise RuntimeError("An optimizer broke the graph")
        return session(source, options, **keywords)

    monkeypatch.setattr(sessions.ort, "InferenceSession", broken)


@pytest.mark.parametrize("level", [0, 1])
def test_by_default_a_piece_loads_with_fewer_optimizations_if_it_must(tmp_path, monkeypatch, level):
    bundle, feed = bundle_of(tmp_path, product("y = Neg(x)", "2", "float"), [CPU]), {"x": floats(2)}
    breaking_optimizers(monkeypatch, level)
    assert_same(partita.run(bundle, feed)["y"], -feed["x"])


def test_verify_fails_a_piece_that_run_can_not_load(tmp_path, monkeypatch):
    model = product("y = Neg(x)", "2", "float")
    bundle = bundle_of(tmp_path, model, [{**CPU, "runtime": {"fuser": "all"}}])
    breaking_optimizers(monkeypatch, 0)
    with pytest.raises(partita.PartitaError, match="An optimizer broke") as caught:
        partita.run(bundle, {"x": floats(2)})
    result = partita.verify(bundle, model)
    assert (result.ok, result.culprit.message) == (False, caught.value.message)


def test_verify_fails_a_piece_that_an_optimizer_miscomputes(tmp_path, monkeypatch):
    model, feed = product("t = Transpose(x) y = MatMul(t, w)", "3, 3", "float", w=floats(3)), {"x": floats(3, 3)}
    bundle = bundle_of(tmp_path, model, [CPU])
    monkeypatch.setattr(faulty_optimizers, "faulty_optimizers", lambda *arguments: [])
    if np.allclose(partita.run(bundle, feed)["y"], run_whole(model, feed)["y"]):
        pytest.skip("This onnxruntime fuses it rightly")
    result = partita.verify(bundle, model, feed)
    assert (result.ok, result.culprit.tensor, "the cut is right" in result.text()) == (False, "y", True)
    assert partita.verify(bundle, model, feed, fuser="none").ok


def test_a_dropout_in_training_mode_still_drops(tmp_path):
    model = model_from(
        'g (float[1000] x, bool training) => (float[1000] y) { d = Dropout(x, "", training) y = Neg(d) }'
    )
    bundle, x = bundle_of(tmp_path, model, [CPU]), np.ones(1000, np.float32)
    assert set(partita.run(bundle, {"x": x, "training": np.array(True)})["y"]) == {0, -2}
    assert set(partita.run(bundle, {"x": x, "training": np.array(False)})["y"]) == {-1}
