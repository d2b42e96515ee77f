"""Exact rescaling, with onnxruntime on the whole model as the oracle."""

import numpy as np
import onnx
import pytest

from partita.api.options import Options
from partita.api.request import PartitionRequest
from partita.basics.options.parsing import parse_options
from partita.basics.progress import no_progress
from partita.bundles.bundle_files import write_files
from partita.devices.devices_file import devices_from
from partita.planning.variants.joint_problem import plan_variants
from partita.planning.variants.variant import Variant
from partita.rewrites.rescaling.ranges import LARGEST, Range
from partita.rewrites.rescaling.rescaler import rescaled
from tests.support.onnx_models import CPU, floats, model_from, saved
from tests.support.onnx_oracle import run_whole

WIDTH = 128
TWO, LAST = np.float32(2), np.array([-1])


def half(*missing):
    return {"name": "npu", "ops": "*", "except_ops": list(missing), "computes_in": ["float16"]}


def every_float(model, feed):
    """The values of all the float tensors that the model reads or computes, but for its weights."""
    watched = onnx.ModelProto()
    watched.CopyFrom(model)
    weights = {weight.name for weight in model.graph.initializer}
    for node in model.graph.node:
        if weights.issuperset(node.input):
            weights.update(node.output)
    hidden = [name for node in model.graph.node for name in node.output if name and name not in weights]
    outputs = {value.name for value in model.graph.output}
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in hidden if name not in outputs)
    return {name: value for name, value in (feed | run_whole(watched, feed)).items() if value.dtype.kind == "f"}


def range_of(value):
    sizes = np.abs(value[np.isfinite(value) & (value != 0)]).astype(float)
    return Range(sizes.max(), sizes.mean(), sizes.min()) if sizes.size else Range(0)


def rescale(folder, model, feed, device=None, **options):
    """The pass's result and its model, after a check that the outputs have kept their digits."""
    folder.mkdir(exist_ok=True)
    options = parse_options(Options, options)
    request = PartitionRequest(saved(model, folder), devices_from([device or half()]), options)
    ranges = {name: range_of(value) for name, value in every_float(model, feed).items()}
    result = rescaled([Variant(request.read())], ranges, request.devices, options)
    on_cpu = PartitionRequest(request.model, devices_from([CPU]))
    planned = plan_variants(result.variants, on_cpu.devices, on_cpu.problem, on_cpu.partitioner())
    (folder / "bundle").mkdir()
    [subgraph] = write_files(planned, folder / "bundle", no_progress).subgraphs
    piece = onnx.load(folder / "bundle" / subgraph.file)
    got = run_whole(piece, {name: feed[name] for name in subgraph.input_names})
    for name, want in run_whole(model, feed).items():
        np.testing.assert_allclose(got[name], want, 1e-6, strict=True)
    return result, piece


def assert_in_range(piece, feed):
    for name, value in every_float(piece, feed).items():
        assert name in feed or 2**-14 < np.abs(value).max() < LARGEST / 2, name


SQUARES = "q = Pow(s, two) v = ReduceMean(q, last) e = Add(v, epsilon) d = Sqrt(e)"
NORMS = {
    "rms": f"{SQUARES} n = Div(s, d) y = Mul(g, n)",
    "rms by Optimum": f"{SQUARES} r = Div(one, d) n = Mul(s, r) y = Mul(g, n)",
    "rms by dynamo": f"{SQUARES} r = Reciprocal(d) n = Mul(s, r) y = Mul(g, n)",
    "layer": """m = ReduceMean(s, last) c = Sub(s, m) q = Mul(c, c) v = ReduceMean(q, last) e = Add(v, epsilon)
        d = Sqrt(e) n = Div(c, d) h = Mul(n, g) y = Add(h, g)""",
    "l2": "l = ReduceL2(s, last) c = Clip(l, epsilon) k = Shape(s) d = Expand(c, k) y = Div(s, d)",
    "LayerNormalization": "y = LayerNormalization<epsilon=1e-3>(s, g, g)",
    "RMSNormalization": "y = RMSNormalization(s, g)",
    "SimplifiedLayerNormalization": "y = SimplifiedLayerNormalization<epsilon=1e-6>(s, g)",
    "SkipLayerNormalization": "y = com.microsoft.SkipLayerNormalization(s, p, g, g, g)",
    "SkipSimplifiedLayerNormalization": """n, "", "", t = com.microsoft.SkipSimplifiedLayerNormalization(s, p, g)
        u = LpNormalization(t) y = Add(n, u)""",
    "InstanceNormalization": "y = InstanceNormalization(s, four, four)",
    "GroupNormalization": "y = GroupNormalization<num_groups=2>(s, four, four)",
}


def stream(norm, size):
    """A residual stream of values of about that size, which only the norm reads."""
    text = f"""g (float[1, 4, {WIDTH}] x) => (float[1, 4, {WIDTH}] y) {{
        [first] p = MatMul(x, w1)
        [gate] a = Tanh(x)
        [second] b = MatMul(a, w2)
        [sum] s = Add(p, b)
        {NORMS[norm]}
    }}"""
    weights = {f"w{n}": floats(WIDTH, WIDTH, seed=n) * np.float32(size / 16) for n in (1, 2)}
    small = {"g": floats(WIDTH), "four": floats(4), "epsilon": np.float32(1e-6), "one": np.float32(1)}
    used = {name: value for name, value in (small | {"two": TWO, "last": LAST}).items() if name in NORMS[norm]}
    return model_from(text, 23, 11, ["com.microsoft"], **weights, **used)


@pytest.mark.parametrize("size", [1e5, 1e-6])
@pytest.mark.parametrize("norm", NORMS)
def test_a_stream_that_only_a_norm_reads_comes_into_range(tmp_path, norm, size):
    feed = {"x": floats(1, 4, WIDTH)}
    result, piece = rescale(tmp_path, stream(norm, size), feed)
    assert "s" in result.tensors
    if size > 1:
        assert_in_range(piece, feed)
    else:
        assert (
            min(np.abs(value).mean() for name, value in every_float(piece, feed).items() if name[:2] == "s/") > 2**-14
        )


def test_a_model_that_is_in_range_stays_as_it_is(tmp_path):
    result, _ = rescale(tmp_path, stream("rms", 3), {"x": floats(1, 4, WIDTH)})
    assert not result.tensors


def test_bfloat16_needs_no_rescaling(tmp_path):
    device = half() | {"computes_in": ["bfloat16"]}
    assert not rescale(tmp_path, stream("rms", 1e5), {"x": floats(1, 4, WIDTH)}, device)[0].tensors


@pytest.mark.parametrize(("device", "options"), [(half("Mul"), {}), (half(), {"pin": ["Mul=cpu"]})])
def test_only_weights_are_scaled_where_the_device_gets_no_mul(tmp_path, device, options):
    model, feed = stream("rms", 1e5), {"x": floats(1, 4, WIDTH)}
    options = parse_options(Options, options)
    request = PartitionRequest(saved(model, tmp_path), devices_from([device, CPU]), options)
    ranges = {name: range_of(value) for name, value in every_float(model, feed).items()}
    source = request.read()
    result = rescaled([Variant(source)], ranges, request.devices, options)
    assert "s" in result.tensors
    assert [node.name for node in result.variants[0].model.graph.nodes] == [node.name for node in source.graph.nodes]


@pytest.mark.parametrize(
    "writers",
    [
        "p = MatMul(x, w) a = Tanh(x) b = MatMul(a, w)",
        "f = DequantizeLinear(integers, step) p = MatMul(x, f) a = Tanh(x) b = MatMul(a, f)",
    ],
)
def test_a_shared_or_quantized_weight_is_not_copied(tmp_path, writers):
    text = f"g (float[4, {WIDTH}] x) => (float[4, {WIDTH}] y) {{ {writers} s = Add(p, b) y = LpNormalization(s) }}"
    w, feed = floats(WIDTH, WIDTH), {"x": floats(4, WIDTH)}
    model = model_from(text, w=w * 5000, integers=(w * 25).astype(np.int8), step=np.float32(200))
    result, piece = rescale(tmp_path, model, feed)
    assert_in_range(piece, feed)
    assert result.tensors.isdisjoint({"w", "f"})


def test_a_sum_is_scaled_before_its_division(tmp_path):
    text = """g (float[1, 500, 8] x, int64[1, 500, 1] mask) => (float[1, 1, 8] y) {
        kept = Cast<to=1>(mask)
        masked = Mul(x, kept)
        total = ReduceSum(masked, tokens)
        count = ReduceSum(kept, tokens)
        safe = Clip(count, least)
        y = Div(total, safe)
    }"""
    feed = {"x": floats(1, 500, 8) + 200, "mask": np.ones((1, 500, 1), np.int64)}
    result, piece = rescale(tmp_path, model_from(text, tokens=np.array([1]), least=np.float32(1e-9)), feed)
    assert "total" in result.tensors
    assert_in_range(piece, feed)


@pytest.mark.parametrize("huge", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("kept", [3, 8])
def test_a_mask_is_no_reason_to_rescale(tmp_path, huge, kept):
    text = """g (float[4, 8] x, bool[8] keep) => (float[4, 8] y, float[4, 1] z) {
        mask = Where(keep, zero, huge)
        scores = Mul(x, x)
        masked = Add(scores, mask)
        y = Softmax(masked)
        z = ReduceMax(masked, last)
    }"""
    model = model_from(text, zero=np.float32(0), huge=np.float32(huge), last=LAST)
    assert not rescale(tmp_path, model, {"x": floats(4, 8), "keep": np.arange(8) < kept})[0].tensors


def test_a_body_and_an_output_get_the_true_values(tmp_path):
    text = """g (float[4, 8] x, bool c) => (float[4, 8] y, float[4, 8] s, float[4, 8] z) {
        p = Mul(x, tiny)
        s = Add(p, p)
        y = LpNormalization(s)
        z = If(c) <
            then_branch = a () => (float[4, 8] r) { r = Neg(p) },
            else_branch = b () => (float[4, 8] t) { t = Abs(s) }
        >
    }"""
    result, _ = rescale(tmp_path, model_from(text, tiny=np.float32(1e-7)), {"x": floats(4, 8), "c": np.array(True)})
    assert {"p", "s"} <= result.tensors


@pytest.mark.parametrize("size", [1e-200, 1e150])
def test_doubles_that_no_factor_can_bring_into_range_keep_their_values(tmp_path, size):
    text = "g (double[4, 8] x) => (double[4, 8] y) { n = Neg(x) y = LayerNormalization(n, gain) }"
    feed = {"x": floats(4, 8).astype(float) * size}
    rescale(tmp_path, model_from(text, gain=np.ones(8)), feed, half("LayerNormalization"))


def test_an_epsilon_that_outweighs_the_squares_stays_in_range(tmp_path):
    model, feed = stream("LayerNormalization", 1e-7), {"x": floats(1, 4, WIDTH)}
    result, piece = rescale(tmp_path, model, feed, half("LayerNormalization"))
    [norm] = (node for node in piece.graph.node if node.op_type == "LayerNormalization")
    assert "s" in result.tensors
    assert onnx.helper.get_node_attr_value(norm, "epsilon") < LARGEST


def test_a_norm_that_is_in_range_keeps_its_epsilon(tmp_path):
    text = f"""g (float[4, 8] s) => (float[4, 8] y) {{
        {SQUARES} n = Div(s, d) big = Mul(n, large) y = LpNormalization(big)
    }}"""
    model = model_from(text, two=TWO, last=LAST, epsilon=np.float32(1e-5), large=np.float32(5e4))
    result, _ = rescale(tmp_path, model, {"s": floats(4, 8) * 4})
    assert "big" in result.tensors
    assert "epsilon" not in result.tensors


def test_a_node_that_fails_its_check_keeps_its_true_values(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "partita.rewrites.rescaling.rescaler.with_epsilon",
        lambda node, _: onnx.NodeProto.FromString(node.SerializeToString()),
    )
    result, piece = rescale(tmp_path, stream("LayerNormalization", 1e-6), {"x": floats(1, 4, WIDTH)})
    assert "s" in result.tensors
    assert [node.input[0] for node in piece.graph.node if node.op_type == "LayerNormalization"] == ["s"]


STEPS = [
    *(f"{{y}} = {op}({{a}}, {{b}})" for op in ("Add", "Sub", "Mul", "Max", "Min", "MatMul", "PRelu", "Sum")),
    *(f"{{y}} = {op}({{a}})" for op in ("Relu", "Neg", "Abs", "LeakyRelu", "Transpose", "Tanh", "Softmax", "Trilu")),
    *(f"{{y}} = {op}({{a}}, {{w}})" for op in ("MatMul", "Mul", "Add", "Div")),
    "{y} = Gemm<alpha=0.5>({a}, {w}, {b})",
    '{y} = Einsum<equation="ij,kj->ik">({a}, {b})',
    "{y} = Pow({a}, two)",
    "{y} = CumSum({a}, axis)",
    "{y} = LpNormalization({a})",
    "{y} = LayerNormalization({a}, gain, gain)",
    "{y}r = ReduceSum({a}, last) {y} = Add({b}, {y}r)",
    "{y}r = ReduceSumSquare({a}, last) {y}e = Add({y}r, epsilon) {y}d = Sqrt({y}e) {y} = Div({b}, {y}d)",
    "{y}c = Less({a}, {b}) {y} = Where({y}c, {a}, {w})",
    "{y}c = Concat<axis=0>({a}, {w}) {y}u, {y} = Split<axis=0, num_outputs=2>({y}c)",
    "{y}h = Cast<to=11>({a}) {y} = Cast<to=1>({y}h)",
    "{y} = Clip({a}, epsilon)",
]


def random_model(seed):
    random, names, lines = np.random.default_rng(seed), ["x"], []
    weights = {"two": TWO, "last": LAST, "axis": np.array(1), "gain": floats(6), "epsilon": np.float32(1e-5)}
    for step in range(14):
        weights[f"w{step}"] = floats(6, 6, seed=step) * np.float32(10.0 ** random.integers(-3, 5))
        lines.append(random.choice(STEPS).format(y=f"t{step}", a=names[-1], b=random.choice(names), w=f"w{step}"))
        names.append(f"t{step}")
    outputs = ", ".join(f"float[6, 6] {name}" for name in ("y", random.choice(names[1:])))
    return model_from(f"g (float[6, 6] x) => ({outputs}) {{ {' '.join(lines)} y = LpNormalization(t13) }}", **weights)


def fits_float32(model, feed):
    """Whether no square overflows or underflows in the model itself, which rescaling would mend."""
    ranges = map(range_of, every_float(model, feed).values())
    return all(each.largest < 1e16 and not 0 < each.smallest < 1e-16 for each in ranges)


def test_random_models_keep_their_outputs(tmp_path):
    feed = {"x": floats(6, 6)}
    models = [model for model in map(random_model, range(40)) if fits_float32(model, feed)]
    results = [rescale(tmp_path / str(number), model, feed)[0] for number, model in enumerate(models)]
    assert sum(bool(each.tensors) for each in results) > len(results) / 3
