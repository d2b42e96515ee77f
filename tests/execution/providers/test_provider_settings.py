"""What the providers that need a GPU or a Mac are told, as their stand-ins hear it."""

from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

import partita
from partita.runtime.sessions import ort
from tests.support.bundles import bundle_of, layers
from tests.support.command import partita as command
from tests.support.onnx_models import floats, model_from, npu
from tests.support.stand_in_providers import stand_in  # noqa: F401

pytestmark = pytest.mark.usefixtures("stand_in")
ONE_EACH = ("--pin", "MatMul=npu:0", "--pin", "Tanh=npu:1")


@pytest.fixture
def opened(stand_in):  # noqa: F811
    """Opens a bundle, and gives the sessions of its accelerators."""

    def sessions_of(bundle, **keywords):
        stand_in.sessions.clear()
        partita.Executor.open(bundle, **keywords).close()
        return list(stand_in.sessions)

    return sessions_of


@pytest.mark.parametrize(
    ("runtime", "wanted"),
    [
        ({"provider": "cuda"}, [{"device_id": "0"}, {"device_id": "1"}]),
        ({"provider": "TensorrtExecutionProvider"}, [{"device_id": "0"}, {"device_id": "1"}]),
        ({"provider": "dml"}, [{"device_id": "0"}, {"device_id": "1"}]),
        ({"provider": "cuda", "options": {"device_id": 3}}, [{"device_id": "3"}, {"device_id": "3"}]),
        ({"provider": "cuda", "instance_options": [{"device_id": 1}, {}]}, [{"device_id": "1"}, {}]),
        (
            {"provider": "cuda", "instance_options": [{"use_tf32": 0}, {}]},
            [{"use_tf32": "0", "device_id": "0"}, {"device_id": "1"}],
        ),
        (
            {"provider": "tensorrt", "options": {"trt_dla_enable": True}},
            [{"trt_dla_enable": "true", "trt_dla_core": core} for core in "01"],
        ),
        (
            {"provider": "openvino", "options": {"device_type": "GPU"}},
            [{"device_type": "GPU.0"}, {"device_type": "GPU.1"}],
        ),
        ({"provider": "coreml"}, [{}, {}]),
    ],
)
def test_each_instance_gets_a_gpu_of_its_own(runtime, wanted, tmp_path, opened):
    devices = npu("MatMul", "Tanh", count=2, runtime=runtime)
    bundle = bundle_of(tmp_path, layers(), devices, *ONE_EACH, "--min-sqnr-db", "none")
    assert [each.options for each in sorted(opened(bundle), key=lambda each: each.model)[:2]] == wanted


def test_the_flag_puts_instances_on_one_gpu(tmp_path, opened):
    bundle = bundle_of(tmp_path, layers(), npu("MatMul", "Tanh", count=2, runtime={"provider": "cuda"}), *ONE_EACH)
    assert {each.options["device_id"] for each in opened(bundle, provider_option="npu.device_id=0")} == {"0"}


@pytest.mark.parametrize(
    ("provider", "key", "given", "wanted"),
    [
        ("tensorrt", "trt_fp16_enable", True, "true"),
        ("tensorrt", "trt_layer_norm_fp32_fallback", False, "false"),
        ("tensorrt", "trt_min_subgraph_size", 1, "1"),
        ("openvino", "disable_dynamic_shapes", True, "true"),
        ("openvino", "num_streams", 1, "1"),
        ("coreml", "RequireStaticInputShapes", True, "1"),
        ("coreml", "RequireStaticInputShapes", "True", "1"),
        ("cuda", "use_tf32", False, "0"),
    ],
)
def test_a_boolean_is_spelled_as_its_provider_reads_it(provider, key, given, wanted, tmp_path, opened):
    bundle = bundle_of(tmp_path, layers(), npu("MatMul", runtime={"provider": provider, "options": {key: given}}))
    assert opened(bundle)[0].options == {key: wanted}
    assert opened(bundle, provider_option={f"npu.{key}": given})[0].options == {key: wanted}


def checkpoint(folder, seed, provider="cpu", shares_weight=False, key=None):
    """A bundle with two accelerator pieces. If they share their weight, it is in a data file."""
    second = "w" if shares_weight else "v"
    text = f"g (float[1, 32] x) => (float[1, 32] y) {{ m = MatMul(x, w) t = Tanh(m) y = MatMul(t, {second}) }}"
    model = model_from(text, w=floats(32, 32, seed=seed), v=floats(32, 32, seed=9))
    onnx.helper.set_model_props(model, {"COREML_CACHE_KEY": key, "author": "a"} if key else {})
    folder.mkdir(exist_ok=True)
    return bundle_of(folder, model, npu("MatMul", runtime={"provider": provider}))


@pytest.mark.parametrize("shares_weight", [False, True])
@pytest.mark.parametrize(
    ("provider", "given", "key"),
    [
        ("tensorrt", {"trt_engine_cache_enable": True, "trt_engine_cache_prefix": "mine"}, "trt_engine_cache_prefix"),
        ("coreml", {"ModelCacheDirectory": "mine"}, "ModelCacheDirectory"),
        ("migraphx", {"migraphx_model_cache_dir": "mine"}, "migraphx_model_cache_dir"),
    ],
)
def test_a_cache_has_a_place_for_each_content(provider, given, key, shares_weight, tmp_path, opened, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def places(folder, seed):
        bundle = checkpoint(tmp_path / folder, seed, provider, shares_weight)
        options = {f"npu.{name}": value for name, value in given.items()}
        return [each.options[key] for each in opened(bundle, provider_option=options)]

    first, same, other = places("a", 0), places("b", 0), places("a", 1)
    assert first == same
    assert len({*first, *other}) == (4 if shares_weight else 3)
    assert all(place.startswith("mine") for place in first)
    assert provider == "tensorrt" or Path(first[0]).is_dir()


def test_a_cache_that_cannot_be_keyed_is_refused(tmp_path, opened, monkeypatch):
    monkeypatch.setenv("ORT_MIGRAPHX_MODEL_CACHE_PATH", str(tmp_path))
    with pytest.raises(partita.PartitaError, match="migraphx_model_cache_dir"):
        opened(checkpoint(tmp_path, 0, "migraphx"))


@pytest.mark.parametrize("shares_weight", [False, True])
def test_a_piece_names_its_content_for_the_caches_of_other_programs(shares_weight, tmp_path):
    def keys(seed):
        bundle = checkpoint(tmp_path, seed, shares_weight=shares_weight, key="whole")
        pieces = [onnx.load(bundle / f"subgraph_00{number}.onnx") for number in (0, 2)]
        for piece in pieces:
            onnx.checker.check_model(piece, full_check=True)
        metadata = [{entry.key: entry.value for entry in piece.metadata_props} for piece in pieces]
        assert all(each["author"] == "a" for each in metadata)
        return [piece.graph.name for piece in pieces], [each["COREML_CACHE_KEY"] for each in metadata]

    (names, coreml), (other_names, other_coreml) = keys(0), keys(1)
    assert keys(0) == (names, coreml)
    assert len({*names, *other_names}) == len({*coreml, *other_coreml}) == (4 if shares_weight else 3)
    assert all(key.isalnum() and len(key) <= 64 for key in coreml)


def intel(*names):
    return [
        SimpleNamespace(
            ep_name="OpenVINOExecutionProvider",
            ep_metadata={"library_path": "plugin.so", "ov_device": name},
            device=SimpleNamespace(type=getattr(ort.OrtHardwareDeviceType, name[:3])),
        )
        for name in names
    ]


@pytest.mark.parametrize(
    ("present", "device_type", "wanted"),
    [
        (["CPU", "GPU", "NPU"], "NPU", "NPU"),
        (["NPU", "GPU"], "GPU.0", "GPU"),
        (["CPU", "GPU.0", "GPU.1"], "GPU", "GPU.0"),
        (["CPU", "GPU.0", "GPU.1"], "GPU.1", "GPU.1"),
        (["CPU", "GPU"], "NPU", None),
        (["CPU", "GPU"], "GPU.1", None),
        (["CPU", "GPU"], "AUTO:GPU,CPU", None),
    ],
)
def test_the_openvino_plug_in_gets_the_device_type(present, device_type, wanted, tmp_path, opened, stand_in):  # noqa: F811
    stand_in.devices += intel(*present)
    runtime = {"provider": "openvino", "options": {"device_type": device_type}}
    bundle = bundle_of(tmp_path, layers(), npu("MatMul", runtime=runtime))
    if wanted is None:
        with pytest.raises(partita.PartitaError, match=f'no device_type "{device_type}" .* only "CPU"'):
            opened(bundle)
    else:
        session = opened(bundle)[0]
        assert (session.device.ep_metadata["ov_device"], session.options) == (wanted, {})


@pytest.mark.parametrize(("provider", "calls"), [("cuda", [0]), ("tensorrt", [0]), ("coreml", [])])
def test_the_cuda_libraries_from_pip_are_loaded_first(provider, calls, tmp_path, stand_in, monkeypatch):  # noqa: F811
    sessions_before = []

    def preload_dlls():
        print("Failed to load libcudnn.so.9")
        sessions_before.append(len(stand_in.sessions))

    monkeypatch.setattr(ort, "preload_dlls", preload_dlls)
    bundle = bundle_of(tmp_path, layers(), npu("MatMul", runtime={"provider": provider}))
    assert command("verify", bundle, "--model", tmp_path / "model.onnx", "--json").json()["passed"]
    assert sessions_before == calls


@pytest.mark.parametrize(
    ("preset", "runtime", "wanted"),
    [
        ("coreml-mlprogram", {"provider": "coreml"}, {"ModelFormat": "MLProgram"}),
        ("coreml-mlprogram-strict", {"provider": "CoreMLExecutionProvider"}, {"ModelFormat": "MLProgram"}),
        ("coreml-mlprogram", {"provider": "coreml", "options": {"ModelFormat": "Own"}}, {"ModelFormat": "Own"}),
        ("coreml-mlprogram", {"provider": "cuda"}, {}),
        ("coreml-neuralnetwork", {"provider": "coreml"}, {}),
    ],
)
def test_core_ml_runs_in_the_format_of_its_preset(preset, runtime, wanted, tmp_path, opened):
    bundle = bundle_of(tmp_path, layers(), npu(preset=preset, runtime=runtime), "--dim", "N=1")
    assert opened(bundle)[0].options == wanted
