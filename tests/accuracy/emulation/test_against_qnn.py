"""The emulation predicts the simulator of Qualcomm's NPU.

Each case has the ratio of signal to noise that the simulator gave. Where it is installed, it is held to that too.
"""

import numpy as np
import pytest

from partita.accuracy.emulation.emulator import Emulator
from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import forbid_cpu, open_session
from tests.support.emulated import everything, layer_norm, sqnr_db
from tests.support.onnx_models import floats, model_from, read_options, saved
from tests.support.onnx_oracle import run_whole
from tests.support.providers import QNN, require

X = floats(1, 4, 64)
WEIGHTS = {
    "w": floats(64, 64) / 4,
    "bias": floats(64),
    "last": np.array([-1]),
    "two": np.float32(2),
    "epsilon": np.float32(1e-6),
    "mask": np.float32([0, -3.4e38] * 32),
    "large": np.linspace(2e4, 6e4, 256, dtype=np.float32).reshape(X.shape),
}
RMS_NORM = "p = Pow(x, two) v = ReduceMean(p, last) e = Add(v, epsilon) s = Sqrt(e) y = Div(x, s)"


def float_model(nodes):
    weights = {name: value for name, value in WEIGHTS.items() if name in nodes}
    return model_from(f"g (float[1, 4, 64] x) => (float[1, 4, n] y) {{ {nodes} }}", 20, **weights)


def quantized_product(zero):
    """The product of the input's rows with each other."""
    text = """g (float[1, 64, 64] x) => (float[1, 64, 64] y) {
        q = QuantizeLinear(x, step, zero) a = DequantizeLinear(q, step, zero)
        t = Transpose<perm = [0, 2, 1]>(a) r = QuantizeLinear(t, step, zero) b = DequantizeLinear(r, step, zero)
        p = MatMul(a, b) s = QuantizeLinear(p, wide, zero) y = DequantizeLinear(s, wide, zero) }"""
    half = (np.iinfo(zero.dtype).max + 1) // 2
    return model_from(text, 21, step=np.float32(4 / half), wide=np.float32(99 / half), zero=zero)


CASES = {
    "a product": (float_model("y = MatMul(x, w)"), X, 69),
    "a product that overflows": (float_model("y = MatMul(x, w)"), X * 2e4, 18),
    "subnormals": (float_model("y = MatMul(x, w)"), X * 1e-6, 34),
    "a mean whose sum would overflow": (float_model("y = ReduceMean(x, last)"), X * 1e3 + 3e4, 77),
    "a length whose square overflows": (float_model("y = ReduceL2(x, last)"), X * 1e3, 0),
    "large divisors": (float_model("y = Div(x, large)"), X * 1e4, 0),
    "an RMS norm": (float_model(RMS_NORM), X, 67),
    "an RMS norm that overflows": (float_model(RMS_NORM), X * 1e4, -28),
    "an RMS norm that underflows": (float_model(RMS_NORM), X * 1e-3, 41),
    "a fused layer norm": (layer_norm(), X * 1e4, 71),
    "a layer norm that is not fused": (layer_norm("Mul(d, d)"), X * 1e4, -28),
    "a masked softmax": (float_model("s = Add(x, mask) y = Softmax(s)"), X * 2, 55),
    "small results of a sigmoid": (float_model("y = Sigmoid(x)"), X - 5, 36),
    "a Gelu": (float_model("y = Gelu(x)"), X - 2, 44),
    "a Gelu after a product": (float_model("p = MatMul(x, w) b = Add(p, bias) y = Gelu(b)"), X, 60),
    "a sigmoid after a product": (float_model("p = MatMul(x, w) y = Sigmoid(p)"), X, 49),
    "a SiLU after a product": (float_model("p = MatMul(x, w) s = Sigmoid(p) y = Mul(p, s)"), X / 2, 49),
    "a small Tanh after a product": (float_model("p = MatMul(x, w) y = Tanh(p)"), X / 50, 29),
    "a product in 8 bits": (quantized_product(np.uint8(128)), floats(1, 64, 64), 37),
    "a product in 16 bits": (quantized_product(np.uint16(32768)), floats(1, 64, 64), 77),
    "a product in 16 bits, off centre": (quantized_product(np.uint16(32000)), floats(1, 64, 64), 44),
}
cases = pytest.mark.parametrize(("proto", "x", "simulated_db"), CASES.values(), ids=CASES)


@cases
def test_the_emulation_is_as_accurate_as_the_simulator(tmp_path, proto, x, simulated_db):
    model = read_onnx(saved(proto, tmp_path), read_options())
    got = Emulator(model).run({"x": x}, everything(model))["y"]
    assert sqnr_db(got, run_whole(proto, {"x": x})["y"]) == pytest.approx(simulated_db, abs=5)


@pytest.mark.slow
@cases
def test_the_simulator_gives_these_figures(proto, x, simulated_db):
    require("qnn")
    (got,) = open_session(proto.SerializeToString(), Runtime(**QNN, threads=1), adjust=forbid_cpu).run(None, {"x": x})
    assert sqnr_db(got, run_whole(proto, {"x": x})["y"]) == pytest.approx(simulated_db, abs=2)
