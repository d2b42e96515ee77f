"""The operator inside a quantized unit is rewritten too."""

import numpy as np
import pytest

from tests.support.onnx_models import cut, floats, model_from, npu
from tests.support.onnx_oracle import run_bundle, run_whole

STEP = 0.04
FEED = {"x": np.random.default_rng(0).permutation(np.arange(-128, 128, dtype=np.int8)).reshape(1, 4, 64)}
BELL = {"x": np.clip(floats(1, 4, 64) * 35, -128, 127).astype(np.int8)}
NORM = "ReduceMean Sub Mul Add Sqrt Div"


def unit(nodes, result="1,4,64", opset=20):
    return model_from(
        f"""g (int8[1,4,64] x) => (int8[{result}] y) {{
        d = DequantizeLinear(x, s, z)  {nodes}  y = QuantizeLinear(r, t, z) }}""",
        opset=opset,
        s=np.float32(0.03),
        t=np.float32(STEP),
        z=np.int8(3),
        gain=np.random.default_rng(1).integers(20, 40, 64, np.int8),
        shift=floats(64) / 9,
        kernel=np.random.default_rng(2).integers(-9, 9, (8, 4, 3), np.int8),
        by_channel=abs(floats(8)) / 50,
        pads=[0, 0, 2, 0, 0, 3],
        last=[2],
    )


def in_integers(ops, *dtypes, **conditions):
    return npu(*({"op": op, "dtypes": ["int8", *dtypes], **conditions} for op in ops.split()))


LAYER = "g = DequantizeLinear(gain, s)  r = LayerNormalization(d, g, shift)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "result", "devices"),
    [
        ("r = Flatten(d)", "1,256", in_integers("Reshape")),
        ("r = Neg(d)", "1,4,64", in_integers("Mul")),
        ("r = ReduceMean(d, last)", "1,4,1", in_integers("GlobalAveragePool")),
        ('r = Pad <mode = "reflect"> (d, pads)', "1,4,69", in_integers("Slice Concat")),
        (
            "k = DequantizeLinear <axis = 0> (kernel, by_channel)  r = Conv(d, k)",
            "1,8,62",
            npu({"op": "Conv", "dtypes": ["int8"], "input_ranks": {0: [4]}}, {"op": "Reshape", "dtypes": ["int8"]}),
        ),
        ("r = HardSwish(d)", "1,4,64", npu("HardSigmoid", "Mul", "QuantizeLinear", "DequantizeLinear")),
        (LAYER, "1,4,64", npu(*NORM.split(), "QuantizeLinear", "DequantizeLinear")),
    ],
)
def test_exactly(tmp_path, nodes, result, devices):
    bundle = cut(tmp_path, unit(nodes, result), devices[:1], FEED, "--rewrite")
    assert [rewrite["max_error"] for rewrite in bundle.plan["rewrites"]] == [None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "devices", "opset", "feed", "steps"),
    [
        ("r = HardSwish(d)", in_integers("HardSigmoid Mul"), 14, FEED, 1),
        ("r = Gelu(d)", in_integers("Mul Add Erf"), 20, FEED, 1),
        (LAYER, in_integers(NORM, "int16"), 21, BELL, 8),
    ],
)
def test_with_new_scales_only_as_an_approximation(tmp_path, nodes, devices, opset, feed, steps):
    refused = cut(tmp_path, unit(nodes, opset=opset), devices, feed, "--rewrite")
    assert not refused.on("npu")
    assert "needs --approximate" in refused.plan["skipped_rewrites"][0]["reason"]
    result = cut(tmp_path, unit(nodes, opset=opset), devices[:1], None, "--rewrite", "--approximate")
    assert any("not from calibration" in warning for warning in result.plan["warnings"])
    error = abs(run_bundle(result.bundle, feed)["y"].astype(int) - run_whole(result.model, feed)["y"]).max()
    assert error <= round(result.plan["rewrites"][0]["max_error"] / STEP) <= steps


def test_not_where_integers_would_lose_the_result(tmp_path):
    """Eight bits round the squares of small values to nothing, and with them the variance."""
    result = cut(tmp_path, unit(LAYER), in_integers(NORM), FEED, "--rewrite", "--approximate")
    assert "in int8, its result would be off by" in result.plan["skipped_rewrites"][0]["reason"]
