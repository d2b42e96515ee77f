"""Tells a result that differs by rounding from one that is wrong.

An optimizer reorders sums, and a cut rounds a float16 tensor that the whole model keeps in float32. Either changes a
tensor in its last bits, which a later Floor, QuantizeLinear or subtraction may amplify without limit. So the whole
model is run again with random errors of that size in every float tensor (Monte Carlo arithmetic). An element is right
if it lies within the range of those runs. Where they all agree, it must match as closely as ever.
"""

import contextlib
import copy
import zlib

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support.differential.random_models import bodies, nested
from tests.support.onnx_oracle import session

# The relative error that each node may add: two units in the last place of float16, and eight of float32.
_NOISE = {"float16": 2.0**-9, "float32": 2.0**-20, "float64": 2.0**-20}
# The relative and absolute differences that need no such explanation.
_TOLERANCE = {"float16": (2e-3, 1e-4), "float32": (1e-4, 1e-5), "float64": (1e-4, 1e-5)}
# The later operands of these are settings, which nothing rounds.
TAKE_SETTINGS = ("OneHot", "Pow", "Range", "Resize", "Upsample")
_RUNS = 100
_RATE = "rate of the noise"


def is_close(got, want):
    """Whether two results have the same structure, types and shapes, and nearly the same values."""
    return is_among(got, [want])


def is_among(got, samples):
    """Whether each element of `got` is within the range that the samples span there."""
    first = samples[0]
    if isinstance(first, dict):
        return got.keys() == first.keys() and all(is_among(got[key], [each[key] for each in samples]) for key in got)
    if isinstance(first, list):
        alike = [each for each in samples if len(each) == len(got)]
        return bool(alike) and all(is_among(item, [each[n] for each in alike]) for n, item in enumerate(got))
    if first is None or got is None:
        return got is first
    alike = np.array([each for each in samples if (each.shape, each.dtype) == (got.shape, got.dtype)])
    if not len(alike):
        return False
    if got.dtype.kind == "O":
        return bool((alike == got).any(axis=0).all())
    if got.dtype.kind != "f":
        return bool(((alike.min(axis=0) <= got) & (got <= alike.max(axis=0))).all())
    relative, absolute = _TOLERANCE[got.dtype.name]
    low, high = np.fmin.reduce(alike.astype(float)), np.fmax.reduce(alike.astype(float))
    with np.errstate(invalid="ignore"):
        is_inside = (low - absolute - relative * abs(low) <= got) & (got <= high + absolute + relative * abs(high))
    return bool((is_inside | (alike == got).any(axis=0) | (np.isnan(got) & np.isnan(alike).any(axis=0))).all())


def noisy_results(model, dtypes, feed):
    """The results of runs with rounding errors. `dtypes` has the type of each tensor."""
    noisy = copy.deepcopy(model)
    for graph in reversed([noisy.graph, *bodies(nested(noisy.graph.node))]):
        nodes = [each for node in graph.node for each in _with_noise(copy.deepcopy(node), dtypes)]
        del graph.node[:]
        graph.node.extend(nodes)
    noisy.graph.input.append(helper.make_tensor_value_info(_RATE, TensorProto.FLOAT, ()))
    whole, names, results = session(noisy), [output.name for output in model.graph.output], []
    for rate in np.random.default_rng(0).uniform(1e3, 1e4, _RUNS):
        # An error may push an index out of range.
        with contextlib.suppress(Exception):
            results.append(dict(zip(names, whole.run(names, feed | {_RATE: np.array(rate, np.float32)}), strict=True)))
    return results


def _with_noise(node, dtypes):
    """The node, and those that disturb its float inputs and outputs."""
    before, after = [], []
    for position, name in enumerate(node.input):
        if name in dtypes and dtypes[name].name in _NOISE and not (position and node.op_type in TAKE_SETTINGS):
            node.input[position] = f"{node.output[0]}/in{position}"
            before += _disturbing(name, node.input[position], dtypes[name])
    for position, name in enumerate(node.output):
        if name in dtypes and dtypes[name].name in _NOISE:
            node.output[position] = f"{name}/exact"
            after += _disturbing(node.output[position], name, dtypes[name])
    return [*before, node, *after]


def _disturbing(source, target, dtype):
    """Nodes that multiply by 1 + noise * sin(rate * (value + offset)), since some opsets have no random kernel."""
    wide, offset, moved, angle, wave, noise, error, change, total = (f"{target}/{step}" for step in range(9))
    return [
        helper.make_node("Cast", [source], [wide], to=TensorProto.FLOAT),
        _constant(offset, zlib.crc32(target.encode()) / 2**32),
        helper.make_node("Add", [wide, offset], [moved]),
        helper.make_node("Mul", [moved, _RATE], [angle]),
        helper.make_node("Sin", [angle], [wave]),
        _constant(noise, _NOISE[dtype.name]),
        helper.make_node("Mul", [wave, noise], [error]),
        helper.make_node("Mul", [wide, error], [change]),
        helper.make_node("Add", [wide, change], [total]),
        helper.make_node("Cast", [total], [target], to=helper.np_dtype_to_tensor_dtype(dtype)),
    ]


def _constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value, np.float32)))
