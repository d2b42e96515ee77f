"""Fused operators, padding, pools, and nodes that change nothing."""

import onnx
import onnxruntime as ort
import pytest

from tests.support.onnx_models import floats, model_from, saved
from tests.support.onnx_oracle import assert_same, run_whole
from tests.support.rewritten import only, rewritten

FEED = {"x": floats(2, 4, 5, 6)}
WEIGHTS = {"w": floats(4, 4, 1, 1), "b": floats(4), "m": floats(120, 4), "g": floats(6), "flat": [2, 20, 6]}


def same_on(ops, model):
    result = rewritten(model, only(ops), FEED)
    assert result.plan.rewrites
    assert_same(result.outputs, run_whole(model, FEED))
    return result


def graph(nodes, rank=4, opset=19, sizes="2,4,5,6", **weights):
    text = f"g (float[{sizes}] x) => (float[{','.join('?' * rank)}] y) {{ {nodes} }}"
    return model_from(text, opset, domains=["com.microsoft"], **WEIGHTS, **weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "rank", "fused", "ops"),
    [
        ("c = Conv(x, w, b)  y = Relu(c)", 4, "FusedConv", "Conv Relu"),
        ("c = Conv(x, w)  y = HardSigmoid <alpha = 0.3> (c)", 4, "FusedConv", "Conv HardSigmoid"),
        ("c = Conv(x, w)  y = Clip(c, low, high)", 4, "FusedConv", "Conv Clip"),
        ("f = Flatten(x)  c = Gemm(f, m, b)  y = Relu(c)", 2, "FusedGemm", "Flatten Gemm Relu"),
        ("f = Flatten(x)  c = Gemm(f, m)  y = LeakyRelu <alpha = 0.3> (c)", 2, "FusedGemm", "Flatten Gemm LeakyRelu"),
        (
            "t = Transpose <perm = [0,1,3,2]> (x)  p = MatMul(x, t)  y = Mul(p, high)",
            4,
            "FusedMatMul",
            "Transpose MatMul Mul",
        ),
        ("t = Transpose <perm = [1,2,0,3]> (x)  y = MatMul(t, tall)", 4, "FusedMatMul", "Transpose MatMul"),
        ("a = Add(x, g)  y = com.microsoft.Gelu(a)", 4, "BiasGelu", "Add Mul Erf"),
    ],
)
def test_what_onnxruntimes_optimizer_saves(tmp_path, nodes, rank, fused, ops):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 4
    model = graph(nodes, rank, low=-abs(floats()), high=abs(floats()), tall=floats(4, 5, 6, 3))
    ort.InferenceSession(saved(model, tmp_path), options, providers=["CPUExecutionProvider"])
    assert f"unfuse-{fused.lower()}" in same_on(ops, onnx.load(tmp_path / "fused.onnx")).rules


@pytest.mark.parametrize(
    ("node", "opset", "ops"),
    [
        ('FusedConv <activation = "Tanh"> (x, w, b, x)', 19, "Conv Add Tanh"),
        ("FastGelu(x, g)", 19, "Add Mul Tanh"),
        ("SkipLayerNormalization(r, r, g, g, g)", 19, "Add LayerNormalization"),
        ("SkipLayerNormalization(r, r, g)", 14, "Add ReduceMean Sub Mul Sqrt Div"),
        ("SkipSimplifiedLayerNormalization(r, r, g, g)", 19, "Add ReduceMean Mul Sqrt Div"),
    ],
)
def test_other_fused_operators(node, opset, ops):
    same_on(f"Reshape {ops}", graph(f"r = Reshape(x, flat)  y = com.microsoft.{node}", 3 if "(r" in node else 4, opset))


@pytest.mark.parametrize(
    ("mode", "pads", "sizes"),
    [
        ("reflect", [0, 0, 1, 1, 0, 0, 1, 1], "2,4,5,6"),
        ("reflect", [0, 0, 4, 0, 0, 3, 4, 2], "N,4,H,W"),
        ("reflect", [0, -1, 2, -1, 0, 0, -1, 3], "2,4,5,6"),
        ("edge", [1, 0, 3, 0, 0, 0, 2, 1], "N,4,H,W"),
        ("wrap", [0, 0, 5, 2, 0, 1, 2, 0], "N,4,5,6"),
        ("constant", [0, 1, 0, 2, 0, 0, 3, -1], "2,4,5,6"),
    ],
)
def test_pad(mode, pads, sizes):
    same_on("Slice Concat", graph(f'y = Pad <mode = "{mode}"> (x, pads, fill)', sizes=sizes, pads=pads, fill=floats()))


def test_pad_before_slice_had_steps():
    same_on("Slice Concat", graph('y = Pad <mode = "reflect", pads = [0, 0, 2, 0, 0, 0, 0, 3]> (x)', opset=9))


@pytest.mark.parametrize(
    ("node", "axes", "rank", "ops"),
    [
        ("ReduceMean(x, axes)", [-1, -2], 4, "GlobalAveragePool"),
        ("ReduceMean <keepdims = 0> (x, axes)", [2, 3], 2, "GlobalAveragePool Reshape"),
        ("ReduceMean(x, axes)", [1, 2], 4, "GlobalAveragePool Transpose"),
        ("ReduceMean(x, axes)", [1, 2, 3], 4, "GlobalAveragePool Reshape"),
        ("ReduceMean(x, axes)", [2, 3], 4, "AveragePool"),
        ("ReduceMax(x, axes)", [2, 3], 4, "GlobalMaxPool"),
        ("GlobalAveragePool(x)", [], 4, "ReduceMean"),
        ("GlobalMaxPool(x)", [], 4, "MaxPool"),
    ],
)
def test_pools(node, axes, rank, ops):
    assert set(same_on(ops, graph(f"y = {node}", rank, axes=axes)).ops) == set(ops.split())


@pytest.mark.parametrize(
    "node",
    [
        "Cast <to = 1> (a)",
        "CastLike(a, g)",
        "Expand(a, one)",
        "Transpose <perm = [0,1,2,3]> (a)",
        "Concat <axis = 0> (a)",
        "Slice(a, zero, end, one)",
    ],
)
def test_a_node_that_changes_nothing_goes(node):
    model = graph(f"a = Tanh(x)  c = {node}  y = Tanh(c)", sizes="N,4,5,6", zero=[0], one=[1], end=[9])
    assert same_on("Tanh", model).ops == ["Tanh"] * 2
