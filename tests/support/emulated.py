"""What the tests of the emulation share."""

import math

import numpy as np

from partita.accuracy.emulation.survey import noise_ratio
from partita.devices.number_types import COARSE_TABLES
from tests.support.onnx_models import model_from

NPU = ("float16", "int32", COARSE_TABLES)


def everything(model, computes_in=NPU):
    return {node.name: computes_in for node in model.graph.nodes}


def sqnr_db(got, want):
    ratio = noise_ratio(got, want)
    return -10 * math.log10(ratio) if ratio else math.inf


def layer_norm(square="Pow(d, two)"):
    """As exporters write it before opset 17."""
    text = f"""g (float[1, 4, 64] x) => (float[1, 4, 64] y) {{
        m = ReduceMean<axes = [-1]>(x) d = Sub(x, m) p = {square} v = ReduceMean<axes = [-1]>(p)
        e = Add(v, epsilon) [root] s = Sqrt(e) y = Div(d, s) }}"""
    return model_from(text, 14, two=np.float32(2), epsilon=np.float32(1e-12))
