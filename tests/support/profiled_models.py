"""Small models with the fusions that profiling must see through."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

_CONVOLUTIONS = """
<ir_version: 8, opset_import: ["" : 17]>
net (float[batch, 16, 12, 12] x, float[1] unused) => (float[batch, 16, 12, 12] y) {
    [conv_a] a = Conv<pads = [1, 1, 1, 1]>(x, wa)
    [norm_a] b = BatchNormalization(a, ones, ones, ones, ones)
    [relu_a] c = Relu(b)
    [pass] d = Identity(c)
    [erf] e = Erf(d)
    [conv_b] f = Conv<pads = [1, 1, 1, 1]>(e, wb)
    [relu_b] y = Relu(f)
}
"""


def save_model(path, text, **shapes):
    """`text` in ONNX's text form, with a float32 weight of each of `shapes`."""
    model = onnx.parser.parse_model(text)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(random.uniform(0.1, 1, shape).astype("float32"), name))
    onnx.save(model, path)
    return path


def convolutions(path):
    return save_model(path, _CONVOLUTIONS, wa=(16, 16, 3, 3), wb=(16, 16, 3, 3), ones=(16,))
