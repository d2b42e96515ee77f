"""Generated models with random weights: a MobileNetV3-style network, a ResNet and an LSTM tagger."""

from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

# MobileNetV3-Small (Howard et al., ICCV 2019): kernel, expanded and output channels, squeeze-excite, HardSwish, stride.
_BLOCKS = (
    (3, 16, 16, True, False, 2),
    (3, 72, 24, False, False, 2),
    (3, 88, 24, False, False, 1),
    (5, 96, 40, True, True, 2),
    (5, 240, 40, True, True, 1),
    (5, 240, 40, True, True, 1),
    (5, 120, 48, True, True, 1),
    (5, 144, 48, True, True, 1),
    (5, 288, 96, True, True, 2),
    (5, 576, 96, True, True, 1),
    (5, 576, 96, True, True, 1),
)


class _Builder:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._nodes: list[NodeProto] = []
        self._weights: list[TensorProto] = []

    def constant(self, value: np.ndarray) -> str:
        self._weights.append(numpy_helper.from_array(value, f"weight_{len(self._weights)}"))
        return self._weights[-1].name

    def weight(self, *shape: int, fan_in: int = 100) -> str:
        return self.constant((self._random.normal(size=shape) * (1.5 / fan_in) ** 0.5).astype(np.float32))

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def conv(self, x: str, source: int, channels: int, kernel: int = 1, stride: int = 1, group: int = 1) -> str:
        weight = self.weight(channels, source // group, kernel, kernel, fan_in=source // group * kernel**2)
        settings = {"pads": [kernel // 2] * 4, "strides": [stride] * 2, "group": group}
        return self.op("Conv", x, weight, self.weight(channels), **settings)

    def dense(self, x: str, source: int, size: int) -> str:
        return self.op("Gemm", x, self.weight(size, source, fan_in=source), self.weight(size), transB=1)

    def model(self, shape: list[int], output: str, result: list[int]) -> ModelProto:
        ends = [helper.make_tensor_value_info(name, 1, sizes) for name, sizes in (("x", shape), (output, result))]
        graph = helper.make_graph(self._nodes, "generated", ends[:1], ends[1:], self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def mobilenet_v3(side: int = 224) -> ModelProto:
    """As exporters write it, with its BatchNormalizations already folded."""
    b = _Builder()
    x, channels = b.op("HardSwish", b.conv("x", 3, 16, 3, 2)), 16
    for kernel, wide, narrow, excites, is_hard, stride in _BLOCKS:
        activation = "HardSwish" if is_hard else "Relu"
        y = b.op(activation, b.conv(x, channels, wide)) if wide != channels else x
        y = b.op(activation, b.conv(y, wide, wide, kernel, stride, wide))
        if excites:
            squeezed = b.op("Relu", b.conv(b.op("GlobalAveragePool", y), wide, wide // 4))
            y = b.op("Mul", y, b.op("HardSigmoid", b.conv(squeezed, wide // 4, wide), alpha=1 / 6))
        y = b.conv(y, wide, narrow)
        x, channels = b.op("Add", x, y) if stride == 1 and narrow == channels else y, narrow
    pooled = b.op("GlobalAveragePool", b.op("HardSwish", b.conv(x, channels, 576)))
    hidden = b.op("HardSwish", b.dense(b.op("Flatten", pooled), 576, 1024))
    return b.model([1, 3, side, side], b.dense(hidden, 1024, 1000), [1, 1000])


def resnet_18(side: int = 224) -> ModelProto:
    """He et al., CVPR 2016, with its BatchNormalizations already folded."""
    b = _Builder()
    x = b.op("MaxPool", b.op("Relu", b.conv("x", 3, 64, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // channels
        y = b.conv(b.op("Relu", b.conv(x, channels, width, 3, stride)), width, width, 3)
        x, channels = b.op("Relu", b.op("Add", y, b.conv(x, channels, width, 1, 2) if stride > 1 else x)), width
    scores = b.dense(b.op("Flatten", b.op("GlobalAveragePool", x)), channels, 1000)
    return b.model([1, 3, side, side], scores, [1, 1000])


def lstm_tagger(steps: int = 32, size: int = 128) -> ModelProto:
    """Two bidirectional layers, each with a LayerNormalization, and a label for each step."""
    b = _Builder()
    x, width = "x", 80
    for _ in range(2):
        weights = [b.weight(2, 4 * size, source, fan_in=source) for source in (width, size)]
        y = b.op("LSTM", x, *weights, b.weight(2, 8 * size), hidden_size=size, direction="bidirectional")
        width = 2 * size
        y = b.op("Reshape", b.op("Transpose", y, perm=[0, 2, 1, 3]), b.constant(np.array([steps, 1, width])))
        x = b.op("LayerNormalization", y, b.weight(width, fan_in=1), b.weight(width))
    scores = b.op("Add", b.op("MatMul", x, b.weight(width, 32, fan_in=width)), b.weight(32))
    return b.model([steps, 1, 80], b.op("Softmax", scores), [steps, 1, 32])
