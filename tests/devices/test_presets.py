import numpy as np
import pytest
from onnx import defs
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from benchmarks.real_models import download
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


@pytest.mark.parametrize("preset", ["nnapi", "coreml-mlprogram", "coreml-neuralnetwork"])
def test_a_provider_goes_by_the_operators_own_version(tmp_path, preset):
    text = "g (float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y) { a = Conv(x, w) y = Relu(a) }"
    assert is_offloaded(tmp_path, saved(model_from(text, 26, 13, w=floats(4, 4, 1, 1)), tmp_path), preset)
    newer = [schema for schema in defs.get_all_schemas_with_history() if 25 < schema.since_version <= 29]
    for entry in preset_ops(preset):
        changes = [schema.since_version for schema in newer if schema.name == operator_of(entry)]
        assert getattr(entry, "max_opset", None) == (min(changes) - 1 if changes else None), entry


@pytest.mark.parametrize(
    ("preset", "group", "dilation", "kernel", "is_taken"),
    [
        *(("nnapi", 2, 2, 3, False), ("nnapi", 2, 1, 3, True), ("nnapi", 1, 2, 3, True), ("nnapi", 4, 2, 3, True)),
        *(("tidl", 4, 1, 3, True), ("tidl", 4, 1, 9, False), ("tidl", 1, 1, 9, True)),
    ],
)
def test_grouped_convolutions(tmp_path, preset, group, dilation, kernel, is_taken):
    attributes = f"group = {group}, dilations = [{dilation}, {dilation}]"
    text = f"g (float[1, 4, 16, 16] x) => (float[1, 4, h, w] y) {{ y = Conv <{attributes}> (x, k) }}"
    model = model_from(text, k=floats(4, 4 // group, kernel, kernel))
    assert is_offloaded(tmp_path, saved(model, tmp_path), preset) == is_taken


@pytest.mark.parametrize(
    ("given", "weights", "is_taken"),
    [("int64[2] i", {"t": floats(8, 4)}, False), ("float[8, 4] t", {"i": np.array([1, 5])}, True)],
)
def test_tidl_gathers_from_no_constant_table(tmp_path, given, weights, is_taken):
    model = model_from(f"g ({given}) => (float[2, 4] y) {{ y = Gather(t, i) }}", **weights)
    assert is_offloaded(tmp_path, saved(model, tmp_path), "tidl") == is_taken


@pytest.mark.parametrize(
    ("body", "is_taken"),
    [
        ("y = Attention(x, x, x)", True),
        ("y = Attention <softcap = 2.0> (x, x, x)", False),
        ('y, k, v = Attention(x, x, x, "", x, x)', False),
        ("y = RMSNormalization(x, scale)", True),
        ("y = RotaryEmbedding(x, turns, turns, positions)", True),
    ],
)
def test_tensorrt_takes_the_operators_of_transformers(tmp_path, body, is_taken):
    weights = {"scale": floats(8), "turns": floats(4, 4), "positions": np.arange(4)[None]}
    model = model_from(f"g (float[1, 2, 4, 8] x) => (float[1, 2, 4, 8] y) {{ {body} }}", 23, 11, **weights)
    assert is_offloaded(tmp_path, saved(model, tmp_path), "tensorrt") == is_taken


@pytest.mark.parametrize(("preset", "newest"), [("rknn", 19), ("tidl", 21)])
def test_no_piece_is_too_new_for_the_vendors_tools(tmp_path, preset, newest):
    model = saved(model_from("g (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }", newest + 1, 11), tmp_path)
    assert not is_offloaded(tmp_path, model, preset)
    assert f"opset: {newest} on the device" in " ".join(partita("explain", tmp_path / "bundle").out.split())
    assert is_offloaded(tmp_path, model, [{"name": "npu", "preset": preset, "opset": newest}])


@pytest.mark.slow
@pytest.mark.downloads
def test_a_gate_fails_for_what_nnapi_would_refuse(tmp_path):
    allowed = [f"--allow-fallback={op}" for op in ("Erf", "Gather", "Shape")]
    flags = ["--devices", "nnapi", "--require-device", "nnapi", *allowed, "--out", tmp_path / "bundle"]
    outcome = partita("partition", download("minilm"), *flags)
    assert outcome.status == 1
    assert "nnapi got no nodes: it needs static shapes" in outcome.err


@pytest.mark.parametrize(
    ("preset", "body", "is_taken"),
    [
        ("nnapi", "y = Clip(x, zero, six)", True),
        ("nnapi", "y = Clip(x, zero, one)", False),
        ("nnapi", 'y = Clip(x, "", six)', False),
        ("nnapi", "low = ReduceMean <keepdims = 0> (x) y = Clip(x, low, six)", False),
        ("tidl", "y = Slice(x, first, last, last)", True),
        ("tidl", "y = Slice(x, first, last, last, first)", True),
        ("tidl", "y = Slice(x, first, last, last, last)", False),
    ],
)
def test_the_values_of_constants_count(tmp_path, preset, body, is_taken):
    weights = {"zero": np.float32(0), "one": np.float32(1), "six": np.float32(6), "first": [1], "last": [3]}
    model = model_from(f"g (float[1, 2, 4, 4] x) => (float[1, 2, 4, w] y) {{ {body} }}", **weights)
    assert is_offloaded(tmp_path, saved(model, tmp_path), preset) == is_taken
    assert ("must be" in partita("explain", tmp_path / "bundle").out) != is_taken


def test_a_device_can_lift_what_its_preset_demands(tmp_path):
    assert devices_from("qnn-htp").devices[0].static_shapes_only
    lifted = [{"name": "npu", "preset": "qnn-htp", "static_shapes_only": False, "ops": ["Abs"]}]
    assert is_offloaded(tmp_path, one(tmp_path, "double[N]", "y = Abs(x)", "double"), lifted)


def test_advice_extends_a_new_preset(tmp_path):
    partition(one(tmp_path, "float[1, 4096]", "a = Relu(x) b = Abs(a) y = Relu(b)"), "rknn", tmp_path / "bundle")
    assert 'preset: rknn, ops: ["Abs"]' in " ".join(partita("explain", tmp_path / "bundle").out.split())
