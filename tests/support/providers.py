"""Real providers for tests. Without one, its tests are skipped, unless PARTITA_TEST_PROVIDERS names it."""

import os

import pytest

from partita import PartitaError
from partita.runtime.providers import find_provider
from tests.support.onnx_models import floats, model_from

QNN = {"provider": "qnn", "options": {"soc_model": 57}}
WEBGPU = {"provider": "webgpu"}


def require(provider):
    try:
        find_provider(provider)
    except PartitaError as error:
        if provider in os.environ.get("PARTITA_TEST_PROVIDERS", "").split():
            raise
        pytest.skip(str(error))


def with_a_determinant():
    """Neither QNN nor WebGPU has Det. Under `AROUND_DET`, `r` is read by the CPU and then by its own device again."""
    text = """g (float[8, 8] x) => (float[8, 8] y) {
        [first] m = MatMul(x, w0) [tanh] r = Tanh(m) [det] d = Det(r) [cos] c = Cos(d)
        [scale] s = Mul(r, c) [second] t = MatMul(s, w1) [skip] y = Add(t, x)
    }"""
    return model_from(text, w0=floats(8, 8) / 3, w1=floats(8, 8, seed=1))


AROUND_DET = ("MatMul", "Tanh", "Mul", "Add")
