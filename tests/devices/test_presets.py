import numpy as np
import pytest
from onnx import defs
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from partita.devices.devices_file import devices_from
from partita.devices.presets import preset_file, preset_ops, read_preset
from partita.devices.rules import OpRule, operator_of
from partita.devices.spec import PRESET_NAMES
from tests.support.command import partita, partition
from tests.support.onnx_models import floats, model_from, saved

WEIGHTS = {"w": floats(4, 4), "k": floats(4, 4, 1), "s": np.float32(0.1), "z": np.uint8(0)}
QUANTIZED = "a = DequantizeLinear(x, s, z) b = {}(a) y = QuantizeLinear(b, s, z)"


def one(folder, given, body, made="float"):
    weights = {name: value for name, value in WEIGHTS.items() if f", {name}" in body}
    model = model_from(f"g ({given} x) => ({made} y) {{ {body} }}", **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return saved(model, folder)


def is_offloaded(folder, model, devices):
    return all(each["device"] != "cpu" for each in partition(model, devices, folder / "bundle")["subgraphs"])


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESET_NAMES)
def test_a_preset_says_where_it_is_from_and_what_it_leaves_out(name):
    preset, comments = read_preset(name), preset_file(name).replace("\n#  ", "")
    assert preset.not_modelled
    assert all(
        fact.replace("-", "").replace(" ", "") in comments.replace("-", "").replace(" ", "")
        for fact in (preset.source, preset.version, *preset.not_modelled)
    )


def test_presets_name_only_operators_and_attributes_that_exist():
    attributes = {}
    for schema in [*defs.get_all_schemas_with_history(), *get_all_operator_schema()]:
        attributes.setdefault(f"{schema.domain}:{schema.name}".removeprefix(":"), set()).update(schema.attributes)
    for name in PRESET_NAMES:
        for entry in preset_ops(name):
            assert operator_of(entry) in attributes, (name, entry)
            if isinstance(entry, OpRule):
                # Operators that share a rule may lack one of its attributes, and then it must allow that.
                needed = {key for key, allowed in entry.attributes.items() if None not in allowed}
                assert needed <= attributes[entry.op], (name, entry)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "body", "taken", "refused"),
    [
        ("nnapi", "y = Relu(x)", "float[2, 4]", "float[N, 4]"),
        ("nnapi", "y = Relu(x)", "float[2, 4]", "double[2, 4]"),
        ("nnapi", "y = MatMul(x, w)", "float[2, 4]", "float[3, 2, 4]"),
        ("coreml-mlprogram", "y = Relu(x)", "float16[N, 1, 1, 1, 1]", "float16[1, 1, 1, 1, 1, 1]"),
        ("coreml-mlprogram", "y = Conv(x, k)", "float[N, 4, 16384]", "float[N, 4, 16385]"),
        ("coreml-neuralnetwork", "y = Relu(x)", "float[2]", "float16[2]"),
        ("coreml-neuralnetwork", "y = MatMul(x, w)", "float[N, 4]", "float[3, 2, 4]"),
        ("qnn-htp", "y = Tanh(x)", "float[1, 1, 1, 2]", "float[1, 1, 1, 1, 2]"),
        ("qnn-htp", "y = Add(x, x)", "int32[2]", "uint8[2]"),
        ("rknn", "y = Softmax(x)", "float[1, 4]", "float[2, 4]"),
        ("tidl", "y = Softmax <axis = 1> (x)", "float[1, 4, 4]", "float[1, 4, 4, 4]"),
        ("tensorrt", "y = Abs(x)", "int64[N]", "uint8[N]"),
        ("webgpu", "y = Add(x, x)", "int32[N]", "int64[N]"),
    ],
)
def test_a_presets_conditions(tmp_path, preset, body, taken, refused):
    assert is_offloaded(tmp_path, one(tmp_path, taken, body, taken.partition("[")[0]), preset)
    model = one(tmp_path, refused, body, refused.partition("[")[0])
    assert not is_offloaded(tmp_path, model, preset)


@pytest.mark.parametrize(("op", "is_taken"), [("Softmax", True), ("Tanh", False)])
def test_nnapi_runs_only_some_operators_quantized(tmp_path, op, is_taken):
    model = one(tmp_path, "uint8[2, 4]", QUANTIZED.format(op), "uint8")
    assert is_offloaded(tmp_path, model, "nnapi") == is_taken


@pytest.mark.parametrize("name", ["nnapi", "coreml-mlprogram", "coreml-neuralnetwork"])
def test_a_second_name_means_the_same(name):
    first, second = (devices_from([{"name": "npu", "preset": each}]) for each in (name, f"{name}-strict"))
    assert first == second


def test_a_device_can_lift_what_its_preset_demands(tmp_path):
    assert devices_from("qnn-htp").devices[0].static_shapes_only
    lifted = [{"name": "npu", "preset": "qnn-htp", "static_shapes_only": False, "ops": ["Abs"]}]
    assert is_offloaded(tmp_path, one(tmp_path, "double[N]", "y = Abs(x)", "double"), lifted)


def test_advice_extends_a_new_preset(tmp_path):
    partition(one(tmp_path, "float[1, 4096]", "a = Relu(x) b = Abs(a) y = Relu(b)"), "rknn", tmp_path / "bundle")
    assert 'preset: rknn, ops: ["Abs"]' in " ".join(partita("explain", tmp_path / "bundle").out.split())
