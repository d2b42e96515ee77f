"""The example ONNX model: two conv, batch-norm and relu branches that a Concat joins."""

import numpy as np
from onnx import numpy_helper, parser

_BRANCH = """["conv2d_#"] c# = Conv <pads = [1, 1, 1, 1]> (x#, kernel#)
    ["batch_norm_#"] b# = BatchNormalization(c#, scale#, bias#, mean#, variance#)
    ["relu_#"] r# = Relu(b#)"""
_MODEL = f"""<ir_version: 8, opset_import: ["": 17], producer_name: "partita">
    "two-branches" (float[1, 32, 56, 56] x0, float[1, 32, 56, 56] x1) => (float[1, 64, 56, 56] y) {{
    {_BRANCH.replace("#", "0")} {_BRANCH.replace("#", "1")} ["concat_0"] y = Concat <axis = 1> (r0, r1) }}"""


def two_branches() -> bytes:
    model, random = parser.parse_model(_MODEL), np.random.default_rng(0)
    for branch in "01":
        weights = {"kernel": random.normal(0, 0.1, (32, 32, 3, 3))}
        weights |= {name: random.uniform(0.5, 1.5, 32) for name in ("scale", "bias", "mean", "variance")}
        for name, values in weights.items():
            model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name + branch))
    return model.SerializeToString()
