"""Models of independent towers, each a MobileNetV2 with random weights."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# MobileNetV2's inverted residual blocks: expansion, output channels, repeats and first stride (Sandler et al., 2018).
BLOCKS = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
FEATURES = 1280


def tower_inputs(towers: Sequence[int] = (0, 1), side: int = 96) -> dict[str, np.ndarray]:
    return {f"x{n}": np.random.default_rng(n).standard_normal((1, 3, side, side), np.float32) for n in towers}


def save_towers(path: Path, towers: Sequence[int] = (0, 1), side: int = 96, width: float = 0.5) -> Path:
    """Tower n turns `xn` into `yn`, and has the same weights in every model. Several are summed into `y`."""
    nodes, weights = [], []
    for tower in towers:
        _add_tower(tower, width, nodes, weights)
    output = f"y{towers[0]}"
    if len(towers) > 1:
        output = "y"
        nodes.append(helper.make_node("Sum", [f"y{tower}" for tower in towers], [output], "join"))
    inputs = [helper.make_tensor_value_info(f"x{tower}", TensorProto.FLOAT, [1, 3, side, side]) for tower in towers]
    outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, [1, FEATURES, 1, 1])]
    graph = helper.make_graph(nodes, "towers", inputs, outputs, weights)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def _add_tower(tower: int, width: float, nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto]) -> None:
    random = np.random.default_rng(tower)

    low, high = f"tower{tower}/low", f"tower{tower}/high"
    weights += [numpy_helper.from_array(np.float32(0), low), numpy_helper.from_array(np.float32(6), high)]

    def add(op: str, inputs: list[str], **attributes: object) -> str:
        name = f"tower{tower}/{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [f"{name}/out"], name, **attributes))
        return f"{name}/out"

    def convolve(source: str, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> str:
        name = f"tower{tower}/{len(nodes)}"
        shape = (outputs, inputs // groups, kernel, kernel)
        filters = random.normal(0, np.sqrt(1 / np.prod(shape[1:])), shape).astype(np.float32)
        bias = random.normal(0, 0.1, outputs).astype(np.float32)
        weights.extend([numpy_helper.from_array(filters, f"{name}/w"), numpy_helper.from_array(bias, f"{name}/b")])
        form = {"strides": [stride] * 2, "pads": [kernel // 2] * 4, "group": groups}
        return add("Conv", [source, f"{name}/w", f"{name}/b"], **form)

    def relu6(source: str) -> str:
        return add("Clip", [source, low, high])

    channels = _channels(32, width)
    last = relu6(convolve(f"x{tower}", 3, channels, 3, 2))
    for expansion, full, repeats, stride in BLOCKS:
        for repeat in range(repeats):
            wide, narrow = expansion * channels, _channels(full, width)
            inner = relu6(convolve(last, channels, wide)) if expansion > 1 else last
            inner = convolve(relu6(convolve(inner, wide, wide, 3, 1 if repeat else stride, wide)), wide, narrow)
            last, channels = add("Add", [last, inner]) if repeat else inner, narrow
    last = relu6(convolve(last, channels, FEATURES))
    nodes.append(helper.make_node("GlobalAveragePool", [last], [f"y{tower}"], f"tower{tower}/pool"))


def _channels(full: int, width: float) -> int:
    return max(8, 8 * round(full * width / 8))
