"""Provider options, EPContext nodes, and finding a provider."""

from importlib import metadata

import numpy as np
import pytest
from onnx import helper

import partita
from partita.runtime import providers
from partita.runtime.sessions import ort
from tests.support.bundles import bundle_of, layers
from tests.support.command import partita as command
from tests.support.onnx_models import CPU, floats, model_from, npu, refusal, saved
from tests.support.server import Server


@pytest.fixture
def given_to_azure(monkeypatch):
    """The options of each session that is opened on it."""
    seen, session = [], ort.InferenceSession

    def watched(*arguments, providers, **keywords):
        seen.extend(options for name, options in providers if name == "AzureExecutionProvider")
        return session(*arguments, providers=providers, **keywords)

    monkeypatch.setattr(ort, "InferenceSession", watched)
    return seen


def fault_of(bundle, **keywords):
    with pytest.raises(partita.PartitaError) as caught:
        partita.Executor.open(bundle, **keywords)
    return caught.value


def test_each_instance_gets_its_own_options(tmp_path, given_to_azure):
    runtime = {"provider": "azure", "options": {"device_id": 7}, "instance_options": [{}, {"device_id": 1}]}
    devices = npu("MatMul", "Tanh", count=2, runtime=runtime)
    bundle = bundle_of(tmp_path, layers(), devices, "--pin", "MatMul=npu:0", "--pin", "Tanh=npu:1")
    partita.Executor.open(bundle, provider_option=["npu.a.b=c=d", "npu:1.path=/x"], on_warning=print).close()
    assert given_to_azure[::3] == [{"device_id": "7", "a.b": "c=d"}, {"device_id": "1", "a.b": "c=d", "path": "/x"}]


def test_instance_options_are_one_for_each(tmp_path):
    devices = npu("MatMul", count=2, runtime={"instance_options": [{"device_id": 0}]})
    assert "instance_options lists 1" in refusal(tmp_path, layers(), devices=devices)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("provider", "key", "value"),
    [
        ("qnn", "backend_path", "libOther.so"),
        ("qnn", "backend_type", "saver"),
        ("qnn", "soc_model", "../57"),
        ("webgpu", "dawnProcTable", "4096"),
        ("cuda", "gpu_external_alloc", "4096"),
        ("tensorrt", "trt_engine_cache_enable", "1"),
        ("azure", "anything", "1"),
    ],
)
def test_a_bundle_is_not_trusted_with_other_options(provider, key, value, tmp_path):
    bundle = bundle_of(tmp_path, layers(), npu("MatMul", runtime={"provider": provider, "options": {key: value}}))
    fault = fault_of(bundle)
    assert fault.code == "untrusted-option"
    assert key in fault.message
    assert "--provider-option" in fault.message


def test_the_flag_replaces_an_untrusted_option(tmp_path, given_to_azure):
    bundle = bundle_of(tmp_path, layers(), npu("MatMul", runtime={"provider": "azure", "options": {"cache": "theirs"}}))
    outcome = command("verify", bundle, "--model", tmp_path / "model.onnx", "--provider-option", "npu.cache=ours")
    assert outcome.status == 0
    assert given_to_azure == [{"cache": "ours"}] * 3


@pytest.mark.parametrize(("option", "said"), [("npu=1", "DEVICE.KEY=VALUE"), ("nup.a=1", 'Did you mean "npu"')])
def test_a_mistyped_flag_is_refused(option, said, tmp_path):
    assert said in fault_of(bundle_of(tmp_path, layers(), npu("MatMul")), provider_option=option).message


def compiled_elsewhere(**attributes):
    model = model_from("g (float[2] x) => (float[2] y) { y = com.microsoft.EPContext(x) }", domains=["com.microsoft"])
    model.graph.node[0].attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    return model


@pytest.mark.parametrize("name", ["../context.bin", "context.bin"])
def test_a_context_must_be_a_file_of_the_bundle(name, tmp_path, given_to_azure):
    model = compiled_elsewhere(embed_mode=0, ep_cache_context=name)
    fault = fault_of(bundle_of(tmp_path, model, [{**CPU, "runtime": {"provider": "azure"}}]))
    assert (fault.code, given_to_azure) == ("untrusted-context", [])


@pytest.mark.slow
def test_a_server_trusts_only_its_own_flags(tmp_path):
    def infer(model, feed, **runtime):
        devices = [{"name": runtime.pop("name", "npu"), "ops": "*", "runtime": {"provider": "azure", **runtime}}]
        plan = partita.partition(saved(model, tmp_path), devices, server=server.url)
        tensor = {"name": "x", "datatype": "FP32", "shape": feed.shape, "data": feed.ravel().tolist()}
        return server.http.post(f"/v2/models/{plan.id}/infer", json={"inputs": [tensor]}).json()

    x = floats(1, 8)
    with Server(tmp_path, "--provider-option", "npu.cache=ours", "--provider-option", "absent.a=1") as server:
        assert "declined 6 nodes" in infer(layers(), x, options={"cache": "theirs"})["parameters"]["warning"]
        assert "harmless" in str(infer(layers(), x, name="other", options={"cache": "theirs"}))
        assert "runtime.strict" in str(infer(layers(), x, strict=True))
        assert "no uploaded binary" in str(infer(compiled_elsewhere(ep_cache_context="binary"), np.ones(2)))


def test_two_flavours_of_onnxruntime_are_named(tmp_path, monkeypatch):
    if "CUDAExecutionProvider" in ort.get_available_providers():
        pytest.skip("CUDA is here.")
    bundle = bundle_of(tmp_path, layers(), npu("MatMul", runtime={"provider": "cuda"}))
    assert "over each other" not in fault_of(bundle).message
    (tmp_path / "onnxruntime_gpu-1.0.dist-info").mkdir()
    (tmp_path / "onnxruntime_gpu-1.0.dist-info" / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.version("onnxruntime-gpu") == "1.0"
    fix = "Run `pip uninstall -y onnxruntime onnxruntime-gpu`, and then `pip install onnxruntime-gpu`."
    assert fault_of(bundle).message.endswith(f"installed over each other, and only the last one works. {fix}")


def test_a_provider_name_imports_only_a_plug_in(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_other.py").write_text("raise SystemExit")
    (tmp_path / "onnxruntime_ep_new_chip.py").write_text("raise OSError('no driver')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(partita.PartitaError, match="has no execution provider"):
        providers.find_provider("other")
    for name in ("NewChipExecutionProvider", "new_chip"):
        with pytest.raises(partita.PartitaError, match=r"onnxruntime_ep_new_chip.*no driver"):
            providers.find_provider(name)
