"""Models of independent towers, each a MobileNet v1 with random weights."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# MobileNet v1's depthwise-separable blocks: output channels and stride.
BLOCKS = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]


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
    outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, [1, int(1024 * width), 1, 1])]
    graph = helper.make_graph(nodes, "towers", inputs, outputs, weights)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def _add_tower(tower: int, width: float, nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto]) -> None:
    random = np.random.default_rng(tower)

    def convolve(source: str, inputs: int, outputs: int, kernel: int, stride: int, groups: int) -> str:
        name = f"tower{tower}/{len(nodes)}"
        shape = (outputs, inputs // groups, kernel, kernel)
        filters = random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype(np.float32)
        bias = random.normal(0, 0.1, outputs).astype(np.float32)
        weights.extend([numpy_helper.from_array(filters, f"{name}/w"), numpy_helper.from_array(bias, f"{name}/b")])
        form = {"strides": [stride] * 2, "pads": [kernel // 2] * 4, "group": groups}
        nodes.append(helper.make_node("Conv", [source, f"{name}/w", f"{name}/b"], [f"{name}/c"], name, **form))
        nodes.append(helper.make_node("Relu", [f"{name}/c"], [f"{name}/r"], f"{name}/relu"))
        return f"{name}/r"

    channels = int(32 * width)
    last = convolve(f"x{tower}", 3, channels, 3, 2, 1)
    for full, stride in BLOCKS:
        last = convolve(last, channels, channels, 3, stride, channels)
        last = convolve(last, channels, int(full * width), 1, 1, 1)
        channels = int(full * width)
    nodes.append(helper.make_node("GlobalAveragePool", [last], [f"y{tower}"], f"tower{tower}/pool"))
