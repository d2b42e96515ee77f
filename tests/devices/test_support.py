import struct
from dataclasses import replace

import pytest

from partita.devices.devices_file import devices_from
from partita.devices.support import Refusal, Support
from partita.modelgraph.graph import Member, Node, Tensor
from partita.modelgraph.model import Target

IMAGE = Tensor("x", "float32", (1, 3, 8, 8))
WEIGHT = Tensor("w", "float32", (4, 3, 3, 3), constant=True)
INDICES = Tensor("i", "int64", (2,))
MATRIX = Tensor("m", "float32", (4, 4))
UNKNOWN = Tensor("u")
UNSCALED = {"alpha": 1.0, "beta": 1.0, "transA": 0}


def node(op, *operands, data=(0,), result=IMAGE, **fields):
    return Node(op.lower(), op, (), (), operands=operands, results=(result,), data_operands=data, **fields)


def refusal(subject, **device):
    return Support(devices_from([{"name": "npu", **device}]).devices[0]).refusal(subject)


def kind(subject, **device):
    found = refusal(subject, **device)
    return found and found.kind


def test_operators_names_and_exceptions():
    relu = node("Relu", IMAGE)
    assert refusal(relu, ops=["Conv"]) == Refusal("operator", "not in its ops", "Relu")
    assert refusal(relu, ops="*", except_ops=["Relu"]) == Refusal("operator", "in its except_ops", "Relu")
    assert kind(relu, preset="nnapi", except_ops=["Relu"]) == "operator"
    assert kind(relu, ops=["Relu"]) is None
    assert kind(relu, nodes=["relu"], except_ops=["Relu"]) is None
    assert kind(node("com.microsoft:Gelu", IMAGE), ops=["Gelu"]) == "operator"
    assert kind(node("ai.onnx:Relu", IMAGE), ops=["ai.onnx:Relu"]) is None


def test_a_rewritten_node_is_named_only_if_all_that_it_stands_for_is():
    fused = node("Gelu", IMAGE, origins=("erf", "mul"))
    assert kind(fused, nodes=["erf", "mul"]) is None
    assert kind(fused, nodes=["erf"]) == "operator"


def test_dtypes_test_data_and_not_indices():
    gather = node("Gather", IMAGE, INDICES)
    assert refusal(gather, ops=[{"op": "Gather", "dtypes": ["float32"]}]) is None
    assert refusal(gather, ops=[{"op": "Gather", "dtypes": ["int64", "int8"]}]) == Refusal(
        "data-type", "it takes int64 or int8, not float32", "Gather"
    )


def test_an_int8_rule_takes_a_quantized_unit_with_its_int32_bias():
    def conv(data, weight, bias, **fields):
        operands = replace(IMAGE, dtype=data), replace(WEIGHT, dtype=weight), replace(WEIGHT, dtype=bias)
        return node("Conv", *operands, data=(0, 1, 2), **fields)

    ops = [{"op": "Conv", "dtypes": ["int8"], "constant_inputs": [1, 2]}]
    members = (Member("dq", "DequantizeLinear"), Member("conv", "Conv"), Member("q", "QuantizeLinear"))
    assert kind(conv("int8", "int8", "int32", members=members), ops=ops) is None
    assert kind(conv("uint8", "int8", "int32", members=members), ops=ops) == "data-type"
    assert kind(conv("int32", "int8", "int32", members=members), ops=ops) == "data-type"
    assert kind(conv("float32", "float32", "float32"), ops=ops) == "data-type"


def test_max_rank_tests_data_and_results():
    ops = [{"op": "Reshape", "max_rank": 4}]
    six = replace(IMAGE, shape=(1,) * 6)
    assert refusal(node("Reshape", IMAGE, INDICES), ops=ops) is None
    assert refusal(node("Reshape", six, INDICES), ops=ops).message == "it takes ranks up to 4, not 6"
    assert kind(node("Reshape", IMAGE, INDICES, result=six), ops=ops) == "rank"


def test_what_is_unknown_meets_no_condition_and_the_reason_says_so():
    free = node("conv2d", UNKNOWN, result=UNKNOWN)
    assert refusal(free, ops=["conv2d"]) is None
    assert "unknown type" in refusal(free, ops=[{"op": "conv2d", "dtypes": ["int8"]}]).message
    assert "unknown rank" in refusal(free, ops=[{"op": "conv2d", "max_rank": 4}]).message
    assert "unknown shape" in refusal(free, ops="*", static_shapes_only=True).message


@pytest.mark.parametrize(
    ("value", "allowed", "supported"),
    [
        ("nearest", ["linear", "nearest"], True),
        ("cubic", ["linear", "nearest"], False),
        ((3, 3), [[1, 1], [3, 3]], True),
        ((3, 1), [[1, 1], [3, 3]], False),
        ((3, 3, 3), [[3, 3]], False),
        ((2, 1), [1, 2], True),
        ((2, 4), [1, 2], False),
        (struct.unpack("f", struct.pack("f", 0.1))[0], [0.1], True),
        (0.1001, [0.1], False),
        (1.0, [1], True),
        (1, [True], True),
        (None, [0], False),
        (None, [0, None], True),
        (1, [None], False),
    ],
)
def test_attributes(value, allowed, supported):
    subject = node("Op", IMAGE, attributes={} if value is None else {"a": value})
    assert kind(subject, ops=[{"op": "Op", "attributes": {"a": allowed}}]) == (None if supported else "attribute")


def test_a_misspelt_attribute_shows_in_the_reason():
    resize = node("Resize", IMAGE, attributes={"mode": "nearest"})
    assert 'Did you mean "mode"?' in refusal(resize, ops=[{"op": "Resize", "attributes": {"mod": "nearest"}}]).message


def test_constant_inputs_may_be_left_out():
    ops = [{"op": "Resize", "constant_inputs": [1, 2, 3]}]
    assert refusal(node("Resize", IMAGE, None, WEIGHT), ops=ops) is None
    assert refusal(node("Resize", IMAGE, None, INDICES), ops=ops).message == "input 2 must be constant"


def test_any_rule_may_match_and_the_closest_gives_the_reason():
    ops = [{"op": "Add", "dtypes": ["int8"], "max_rank": 2}, {"op": "Add", "dtypes": ["float32"], "max_rank": 3}]
    assert refusal(node("Add", IMAGE), ops=ops).message == "it takes ranks up to 3, not 4"
    assert refusal(node("Add", IMAGE), ops=[*ops, {"op": "Add", "max_rank": 4}]) is None


def test_control_flow_needs_its_whole_body():
    loop = node("Loop", IMAGE, body=(node("Constant"), node("Relu", IMAGE), node("Erf", IMAGE)))
    expected = Refusal("control-flow-body", "Erf in its body: not in its ops", "Erf")
    assert refusal(loop, ops=["Loop", "Relu"]) == refusal(loop, nodes=["loop", "relu"]) == expected
    assert kind(loop, ops=["Relu", "Erf"]) == "operator"
    assert kind(loop, ops=["Loop", "Relu", "Erf"]) is None


def test_static_shapes_cover_operands_results_and_bodies():
    dynamic = Tensor("y", "float32", ("batch", None, 3))
    device = {"ops": "*", "static_shapes_only": True}
    assert refusal(node("Relu", IMAGE, None), **device) is None
    assert '"y" has the shape [batch, ?, 3]' in refusal(node("Gather", IMAGE, dynamic), **device).message
    assert kind(node("NonZero", IMAGE, result=dynamic), **device) == "dynamic-shape"
    assert refusal(node("If", IMAGE, body=(node("Abs", dynamic),)), **device).op == "Abs"
    assert kind(node("Relu", dynamic), nodes=["relu"], static_shapes_only=True) == "dynamic-shape"


def test_an_obstacle_stops_only_its_own_target():
    mish = node("Mish", IMAGE, obstacles={Target(opset=13).key: "Mish needs opset 18"})
    assert refusal(mish, ops="*", opset=13) == Refusal("opset", "Mish needs opset 18", "Mish")
    assert refusal(mish, ops="*", opset=18) is None


@pytest.mark.parametrize(
    ("preset", "subject", "expected"),
    [
        ("nnapi", node("Conv", IMAGE, WEIGHT), None),
        ("nnapi", node("Conv", IMAGE, IMAGE), "constant-input"),
        ("nnapi", node("Conv", IMAGE, replace(WEIGHT, shape=(4, 3, 3))), "rank"),
        ("coreml-mlprogram", node("Conv", IMAGE, replace(IMAGE, shape=(4, 3, 3))), None),
        ("nnapi", node("Gather", IMAGE, INDICES), "constant-input"),
        ("nnapi", node("Gather", IMAGE, replace(INDICES, dtype="int32")), None),
        ("nnapi", node("Gather", IMAGE, replace(INDICES, constant=True)), None),
        ("nnapi", node("Gemm", IMAGE, IMAGE, attributes={**UNSCALED, "transB": 0}), "constant-input"),
        ("nnapi", node("Gemm", IMAGE, IMAGE, attributes={**UNSCALED, "transB": 1}), None),
        ("nnapi", node("Pad", IMAGE, WEIGHT, attributes={"mode": "reflect"}), "attribute"),
        ("nnapi", node("MatMul", IMAGE, IMAGE), None),
        ("coreml-neuralnetwork", node("MatMul", MATRIX, MATRIX), "constant-input"),
        ("coreml-neuralnetwork", node("Gather", IMAGE, replace(INDICES, shape=())), "rank"),
        ("coreml-mlprogram", node("Pow", IMAGE, INDICES), "data-type"),
    ],
)
def test_what_a_preset_demands(preset, subject, expected):
    assert kind(replace(subject, opset=18), preset=preset) == expected


def test_ops_extend_a_preset_past_its_conditions():
    assert kind(node("Conv", IMAGE, IMAGE), preset="nnapi", ops=["Conv"]) is None


def test_two_rules_that_are_equally_close_both_give_their_fix():
    found = refusal(node("Gather", WEIGHT, INDICES, opset=18), preset="nnapi")
    assert found.message == "input 1 must be constant, or else input 1 must be int32, not int64"
