"""What `plan.json` tells an app that opens the pieces itself."""

import pytest

from tests.support.command import partition
from tests.support.onnx_models import CPU, model_from, npu, saved

RELU = "g (float[2] x) => (float[2] y) { y = Relu(x) }"
FILLED = {"backend_type": "htp", "offload_graph_io_quantization": "0"}


@pytest.mark.parametrize(
    ("provider", "options", "wanted"),
    [
        ("qnn", {"soc_model": 57}, {"soc_model": "57", **FILLED}),
        ("qnn", {"offload_graph_io_quantization": "true"}, FILLED | {"offload_graph_io_quantization": "1"}),
        ("qnn", {"backend_path": "/opt/libQnnHtp.so"}, FILLED),
        ("tensorrt", {"trt_fp16_enable": True}, {"trt_fp16_enable": "true"}),
    ],
)
def test_provider_options_are_filled_in_and_name_no_path(tmp_path, provider, options, wanted):
    devices = npu("Relu", runtime={"provider": provider, "options": options})
    plan = partition(saved(model_from(RELU), tmp_path), devices, tmp_path / "bundle", "--min-sqnr-db", "none")
    assert [instance["provider_options"] for instance in plan["instances"]] == [wanted, {}]


def test_each_instance_has_its_own_gpu(tmp_path):
    devices = npu("Relu", count=2, runtime={"provider": "cuda"})
    plan = partition(saved(model_from(RELU), tmp_path), devices, tmp_path / "bundle")
    assert [each["provider_options"] for each in plan["instances"]] == [{"device_id": "0"}, {"device_id": "1"}, {}]


def test_an_optimizer_is_off_only_for_the_piece_that_it_would_break(tmp_path):
    model = model_from("g (float[1] x, int64[1] n) => (float[m] y) { r = Relu(x) y = Expand(r, n) }")
    devices = [npu("Relu", runtime={"fuser": "all"})[0], CPU]
    first, second = partition(saved(model, tmp_path), devices, tmp_path / "bundle")["subgraphs"]
    assert first["session_config"] == {}
    assert second["session_config"] == {
        "session.qdq_matmulnbits_accuracy_level": "0",
        "optimization.disable_specified_optimizers": "ExpandElimination",
    }
