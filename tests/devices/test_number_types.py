"""Where a device's `computes_in` comes from."""

import pytest

from partita import PartitaError
from partita.devices.devices_file import devices_from, parse_devices
from partita.devices.presets import preset_file
from partita.devices.spec import PRESET_NAMES

NPU = ["float16", "int32"]


def device(**fields):
    return devices_from([{"name": "npu", **fields}, {"name": "cpu", "ops": "*"}]).devices[0]


@pytest.mark.parametrize(
    ("provider", "options", "want"),
    [
        ("cpu", {}, None),
        ("cuda", {}, None),
        ("QNNExecutionProvider", {"enable_htp_fp16_precision": 0}, NPU),
        ("qnn", {"htp_bf16_enable": True}, ["bfloat16", "int32"]),
        ("qnn", {"backend_type": "cpu"}, ["int32"]),
        ("coreml", {}, NPU),
        ("coreml", {"ModelFormat": "MLProgram"}, ["int32"]),
        ("coreml", {"MLComputeUnits": "CPUOnly"}, ["int32"]),
        ("openvino", {"device_type": "CPU"}, ["int32"]),
        ("openvino", {"device_type": "NPU"}, NPU),
        ("openvino", {"device_type": "HETERO:GPU.1,CPU"}, NPU),
        ("openvino", {"device_type": "GPU", "precision": "FP32"}, ["int32"]),
        ("tensorrt", {"trt_fp16_enable": False}, None),
        ("tensorrt", {"trt_fp16_enable": "True"}, ["float16"]),
        ("tensorrt", {"trt_bf16_enable": True}, ["bfloat16"]),
        ("migraphx", {"migraphx_fp16_enable": 1}, ["float16"]),
        ("webgpu", {}, ["int32"]),
    ],
)
def test_it_follows_the_providers_options(provider, options, want):
    found = device(ops="*", runtime={"provider": provider, "options": options})
    assert (found.computes_in, found.narrows) == (want, want is not None)


def test_the_narrowest_instance_counts():
    runtime = {"provider": "openvino", "instance_options": [{"device_type": "CPU"}, {"device_type": "NPU"}]}
    assert device(ops="*", count=2, runtime=runtime).computes_in == NPU


def test_a_known_provider_overrules_the_preset():
    assert device(preset="qnn-htp").computes_in == NPU
    assert device(preset="qnn-htp", runtime={"provider": "qnn", "options": {"backend_type": "gpu"}}).computes_in == [
        "int32"
    ]
    assert device(preset="coreml-mlprogram", runtime={"provider": "coreml"}).computes_in == ["int32"]


@pytest.mark.parametrize("own", [[], ["float32", "int64"], ["bfloat16"]])
def test_the_users_own_value_wins_and_survives_being_saved(own):
    found = device(preset="qnn-htp", runtime={"provider": "qnn"}, computes_in=own)
    for each in (found, device(**found.model_dump(mode="json", exclude_defaults=True))):
        assert (each.computes_in, each.narrows) == (own, own == ["bfloat16"])


@pytest.mark.parametrize("name", PRESET_NAMES)
def test_a_presets_file_computes_in_what_the_preset_does(name):
    assert parse_devices(preset_file(name).encode()).devices[0].computes_in == device(preset=name).computes_in


@pytest.mark.parametrize(
    ("given", "message"),
    [(["float16", "bfloat16"], "both bfloat16 and float16"), (["fp16"], "float16"), ("float16", "list")],
)
def test_a_bad_value_is_refused(given, message):
    with pytest.raises(PartitaError, match=f"computes_in.*{message}"):
        device(ops="*", computes_in=given)


def test_the_letter_case_does_not_matter():
    assert device(computes_in=["Float16", "INT32"]).computes_in == NPU
