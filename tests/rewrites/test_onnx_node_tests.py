"""ONNX's own node tests, with ONNX's expected outputs, on a device that lacks the operator."""

import re
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from partita.basics.errors import NoPlanError
from partita.rewrites.catalog import BUILT_IN_RULES
from tests.support.onnx_cases import Case, collected_cases, with_settings_frozen
from tests.support.onnx_oracle import run_whole
from tests.support.rewritten import rewritten, without

pytestmark = pytest.mark.slow

# ONNX has no case in the form that these rules take.
UNTESTED = {"Concat", "Erf", "Gather", "MatMulInteger", "SimplifiedLayerNormalization", "Transpose"}
GENERAL_RULES = [rule for rule in BUILT_IN_RULES if not rule.name.startswith("drop-idle")]
OPERATORS = sorted({rule.op for rule in GENERAL_RULES if ":" not in rule.op} - UNTESTED)
LEFT_ALONE = {
    "BatchNormalization": "training_mode",
    "Celu": "bfloat16",
    "Dropout": "training",
    "Pad": "pad_negative_pads",
    "ReduceMax": "bool|empty_set",
    "Pow": "^test_pow(?!_bcast_scalar)",
    "ReduceSum": "noop|empty_set$",
    "Sub": "uint",
}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


@cache
def cases_by_operator():
    found = {}
    for case in collected_cases():
        graph = case.model.graph
        if len(graph.node) == 1 and graph.node[0].op_type in OPERATORS and graph.input[0].type.HasField("tensor_type"):
            feed, want = (
                {value.name: as_array(array) for value, array in zip(values, arrays, strict=True)}
                for values, arrays in zip((graph.input, graph.output), case.data_sets[0], strict=True)
            )
            found.setdefault(graph.node[0].op_type, []).append(Case(case.name, case.model, feed, want))
    return found


def between_copies(case):
    """A model's input can't be its output too, so an Identity can go only if some other node is there."""
    graph = case.model.graph
    graph.node[0].input[0] = "copy"
    graph.node.insert(0, onnx.helper.make_node("Concat", [graph.input[0].name], ["copy"], axis=0))
    return case


def run_anyhow(path, feed):
    """onnxruntime lacks the newest opset, and most bfloat16 kernels."""
    try:
        return run_whole(path, feed)
    except Exception:
        evaluator = ReferenceEvaluator(str(path))
        return dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))


@pytest.mark.parametrize("op", OPERATORS)
def test_its_cases_pass_without_it(op):
    cases = cases_by_operator().get(op)
    if cases is None:
        assert not onnx.defs.has(op)
        pytest.skip("This onnx is older than the operator.")
    for given in cases[:: 1 + len(cases) // 30]:
        # Recurrent layers and normalizations must also work with weights that are inputs.
        case = given if op in ("RNN", "GRU", "LSTM") or "Norm" in op else with_settings_frozen(given)
        case = between_copies(case) if op == "Identity" else case
        if op in LEFT_ALONE and re.search(LEFT_ALONE[op], case.name):
            with pytest.raises(NoPlanError):
                rewritten(case.model, without(op), case.feed)
            continue
        result = rewritten(case.model, without(op), case.feed, run=run_anyhow)
        assert op not in result.ops
        assert len(result.plan.rewrites) == 1
        for name, want in case.want.items():
            got = result.outputs[name]
            assert (got.dtype, got.shape) == (want.dtype, want.shape), case.name
            rtol, atol = {"float16": (4e-3, 1e-3), "bfloat16": (3e-2, 1e-2)}.get(want.dtype.name, (1e-3, 1e-5))
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, atol, err_msg=case.name)
