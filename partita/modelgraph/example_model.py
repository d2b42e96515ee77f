"""The example ONNX model: two conv, batch-norm and relu branches that a Concat joins."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_CHANNELS, _SIDE = 32, 56


def two_branches() -> bytes:
    random = np.random.default_rng(0)
    nodes, weights = [], []
    for branch in range(2):
        values = {
            "kernel": random.normal(0, 0.1, (_CHANNELS, _CHANNELS, 3, 3)),
            **{name: random.uniform(0.5, 1.5, _CHANNELS) for name in ("scale", "bias", "mean", "variance")},
        }
        weights += [
            numpy_helper.from_array(value.astype(np.float32), f"{name}{branch}") for name, value in values.items()
        ]
        kernel, *statistics = (f"{name}{branch}" for name in values)
        nodes += [
            helper.make_node("Conv", [f"x{branch}", kernel], [f"c{branch}"], f"conv2d_{branch}", pads=[1] * 4),
            helper.make_node("BatchNormalization", [f"c{branch}", *statistics], [f"b{branch}"], f"batch_norm_{branch}"),
            helper.make_node("Relu", [f"b{branch}"], [f"r{branch}"], f"relu_{branch}"),
        ]
    nodes.append(helper.make_node("Concat", ["r0", "r1"], ["y"], "concat_0", axis=1))
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, _CHANNELS, _SIDE, _SIDE]) for name in ("x0", "x1")
    ]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 2 * _CHANNELS, _SIDE, _SIDE])
    graph = helper.make_graph(nodes, "two-branches", inputs, [output], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8, producer_name="partita")
    return model.SerializeToString()
