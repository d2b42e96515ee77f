import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from partita.basics.errors import NoPlanError
from tests.support.onnx_models import cut, floats, npu
from tests.support.onnx_oracle import run_whole
from tests.support.rewritten import only, rewritten, without

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ACTIVATIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
PARAMETERS = {"Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2, "LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1}
NAMES = ("x", "w", "r", "b", "lengths", "h", "c", "p")


def values_for(op, steps, batch, size, directions, width=3):
    rows = GATES[op] * size
    shapes = {
        "x": (steps, batch, width),
        "w": (directions, rows, width),
        "r": (directions, rows, size),
        "b": (directions, 2 * rows),
        "h": (directions, batch, size),
        "c": (directions, batch, size),
        "p": (directions, 3 * size),
    }
    return {name: 0.4 * floats(*shape, seed=ord(name)) for name, shape in shapes.items()}


def layer(op, values, fed=("x",), opset=17, outputs=None, free=(), **attributes):
    """`free` has the axes of x that are left dynamic."""
    outputs = outputs or ["y", "y_h", "y_c"][: 2 + (op == "LSTM")]
    inputs = [name if name in values else "" for name in NAMES[: 8 if op == "LSTM" else 6]]
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(values[name].dtype),
            [f"n{axis}" if name == "x" and axis in free else size for axis, size in enumerate(values[name].shape)],
        )
        for name in inputs
        if name and name in fed
    ]
    graph = helper.make_graph(
        [helper.make_node(op, inputs, outputs, "layer", hidden_size=values["r"].shape[2], **attributes)],
        "layer",
        declared,
        [helper.make_tensor_value_info(name, 1, [None] * (4 if name == "y" else 3)) for name in outputs if name],
        [numpy_helper.from_array(values[name], name) for name in inputs if name and name not in fed],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    return model, {value.name: values[value.name] for value in declared}


@st.composite
def activations(draw, op, directions):
    choices = st.sampled_from(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", *PARAMETERS])
    names = [draw(choices) for _ in range(ACTIVATIONS[op] * directions)]
    if op == "RNN":
        # onnxruntime's RNN gives each direction the parameter at its own position, used or not.
        return {"activations": names, "activation_alpha": [0.3] * directions, "activation_beta": [0.6] * directions}
    alphas = [0.2 + 0.1 * at for at, name in enumerate(names) if PARAMETERS.get(name)]
    betas = [0.7 - 0.1 * at for at, name in enumerate(names) if PARAMETERS.get(name) == 2]
    found = {"activations": names, "activation_alpha": alphas, "activation_beta": betas}
    return {name: value for name, value in found.items() if value}


@pytest.mark.slow
@pytest.mark.parametrize("op", GATES)
@settings(max_examples=40)
@given(data=st.data())
def test_any_attributes_give_onnxruntimes_result(op, data):
    draw = data.draw
    direction = draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    directions, steps, batch = 1 + (direction == "bidirectional"), draw(st.integers(1, 4)), draw(st.integers(1, 3))
    values = values_for(op, steps, batch, draw(st.sampled_from([2, 5])), directions)
    values["lengths"] = np.array([draw(st.integers(0, steps)) for _ in range(batch)], np.int32)
    values = {name: value for name, value in values.items() if name in "xwr" or draw(st.booleans())}
    fed = ["x", *(name for name in values if draw(st.booleans()))]
    attributes = {"direction": direction, **(draw(activations(op, directions)) if draw(st.booleans()) else {})}
    flags = {"clip": 0.5, **{"GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}.get(op, {})}
    attributes |= {name: value for name, value in flags.items() if draw(st.booleans())}
    opset = draw(st.sampled_from([10, 12, 14, 22]))
    model, feed = layer(op, values, fed, opset, free=[1] * draw(st.booleans()), **attributes)
    want = run_whole(model, feed)
    if opset >= 14 and draw(st.booleans()):
        # onnxruntime lacks the batch-first layout, which is the same layer with transposed ends.
        values = {name: value.swapaxes(0, 1) if name in "xhc" else value for name, value in values.items()}
        want = {
            name: value.transpose(2, 0, 1, 3) if name == "y" else value.swapaxes(0, 1) for name, value in want.items()
        }
        model, feed = layer(op, values, fed, opset, layout=1, **attributes)
    result = rewritten(model, without(op), feed)
    for name, value in want.items():
        np.testing.assert_allclose(result.outputs[name], value, 1e-3, 1e-4, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 5, 32])
def test_a_bidirectional_rnn_lands_whole_with_few_adds_and_each_weight_once(tmp_path, steps):
    values = {name: value for name, value in values_for("RNN", steps, 1, 64, 2, 48).items() if name in "xwrb"}
    values["r"] *= 0.2
    model, feed = layer("RNN", values, direction="bidirectional")
    devices = npu("MatMul", "Add", "Tanh", "Slice", "Concat", "Reshape", "Transpose")
    result = cut(tmp_path, model, devices, feed, "--rewrite")
    [subgraph] = result.subgraphs
    assert subgraph["device"] == "npu"
    # One for the biases, and one for each step but the first. One product takes all steps' inputs.
    assert subgraph["ops"].count("Add") == subgraph["ops"].count("MatMul") == 2 * steps
    stored = [numpy_helper.to_array(weight) for weight in result.piece(subgraph).graph.initializer]
    needed = values["w"].size + values["b"].size // 2 + (values["r"].size if steps > 1 else 0)
    assert sum(weight.size for weight in stored if weight.dtype == np.float32) == needed
    assert result.plan["rewrites"][0]["nodes"] == ["layer"]


def test_padding_that_is_nan_stays_out():
    values = values_for("GRU", 3, 2, 2, 2) | {"lengths": np.array([3, 1], np.int32)}
    model, feed = layer("GRU", values, ("x", "lengths"), direction="bidirectional")
    want = run_whole(model, feed)
    feed["x"][1:, 1] = np.nan
    got = rewritten(model, without("GRU"), feed).outputs
    np.testing.assert_allclose(got["y"], want["y"], 1e-4, 1e-5)


def test_outputs_that_nobody_reads_cost_nothing():
    model, feed = layer("LSTM", values_for("LSTM", 3, 1, 2, 1), outputs=["", "y_h"])
    result = rewritten(model, only("MatMul Add Mul Sigmoid Tanh Split"), feed)
    np.testing.assert_allclose(result.outputs["y_h"], run_whole(model, feed)["y_h"], 1e-4, 1e-5)


@pytest.mark.parametrize(("steps", "free", "reason"), [(3, [0], "length is not known"), (257, [], "1 to 256")])
def test_a_layer_that_is_not_unrolled_says_why(steps, free, reason):
    model, feed = layer("LSTM", values_for("LSTM", steps, 1, 2, 1), free=free)
    with pytest.raises(NoPlanError, match=reason):
        rewritten(model, without("LSTM"), feed)
