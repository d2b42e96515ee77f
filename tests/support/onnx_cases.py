"""ONNX's own node tests, as models with inputs and onnxruntime's outputs."""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.onnx_oracle import run_whole


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    feed: dict
    want: dict

    @property
    def ops(self):
        return list(dict.fromkeys(node.op_type for node in self.model.graph.node if node.op_type != "Constant"))


@cache
def runnable_cases():
    """Those that onnxruntime runs whole, with the same result twice."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        collected = collect_testcases()
    cases = []
    for case in collected:
        values = (np.asarray(value) if isinstance(value, np.generic) else value for value in case.data_sets[0][0])
        feed = dict(zip((value.name for value in case.model.graph.input), values, strict=False))
        feed = {n: numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for n, v in feed.items()}
        try:
            want = run_whole(case.model, feed)
        except Exception:  # onnxruntime's errors share no narrower class.
            continue
        cases.append(Case(case.name, case.model, feed, want))
    return cases


def with_settings_frozen(case):
    """The case with its small inputs after the first as weights, as exporters write axes, shapes and scales."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feed = dict(case.feed)
    for value in list(model.graph.input)[1:]:
        array = feed[value.name]
        if value.type.HasField("tensor_type") and array.ndim <= 1 and array.size <= 16 and array.dtype.kind in "iufb":
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(value.name), value.name))
            model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    return case._replace(model=model, feed=feed)


def with_dynamic_inputs(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value > 1 and value.type.tensor_type.elem_type != onnx.TensorProto.INT64:
                dim.dim_param = f"n{dim.dim_value}"
    return case._replace(model=model)
