"""The two MiniLM models: few subgraphs, true sizes, and pieces that a strict compiler takes."""

import onnx
import pytest

from benchmarks.real_model_subgraphs import ORT_SUBGRAPHS
from benchmarks.real_models import download, inputs_for, nnapi_operator_names
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from tests.support.onnx_models import cut, npu
from tests.support.onnx_oracle import contradictions, run_whole, with_every_tensor_as_output

pytestmark = [pytest.mark.slow, pytest.mark.downloads]
BOTH = pytest.mark.parametrize("name", ["minilm", "minilm-quantized"])


@BOTH
def test_the_nnapi_preset_with_a_cpu(tmp_path, name):
    assert cut(tmp_path, download(name), "nnapi", inputs_for(name), "--shape", "input_ids=1x16").on("nnapi")
    dynamic = cut(tmp_path, download(name), "nnapi", inputs_for(name, 7))
    # Only the quantized model's products of two scales have fixed shapes.
    assert set(dynamic.ops_on("nnapi")) == ({"Mul"} if "quantized" in name else set())


@BOTH
def test_no_more_subgraphs_than_onnxruntime_makes(tmp_path, name):
    result = cut(tmp_path, download(name), npu(*nnapi_operator_names()), inputs_for(name))
    assert 0 < len(result.on("npu")) <= ORT_SUBGRAPHS[name]
    assert not result.plan["unknown_ranks"]


@BOTH
def test_every_tensor_has_its_real_size(name):
    graph = read_onnx(download(name), ReadOptions()).graph
    assert graph.assumed_dimensions == {"batch_size": 1, "sequence_length": 128}
    values = run_whole(with_every_tensor_as_output(onnx.load(download(name))), inputs_for(name, 128))
    assert not contradictions(graph, values)
    assert {key: graph.tensors[key].bytes for key in values} == {key: value.nbytes for key, value in values.items()}
    # 6 layers of 12 x 384 x 384 multiply-adds a token, and attention over 128 tokens.
    assert sum(node.flops for node in graph.nodes) == pytest.approx(6 * 128 * 2 * 384 * (12 * 384 + 2 * 128), rel=0.02)


def test_fixed_shapes_are_all_declared_on_a_static_device(tmp_path):
    devices = npu(*nnapi_operator_names(), static_shapes_only=True)
    flags = ["--dim", "batch_size=1", "--dim", "sequence_length=16"]
    result = cut(tmp_path, download("minilm"), devices, inputs_for("minilm"), *flags)
    assert "Shape" not in result.ops_on("cpu")
    assert result.on("npu")
    for subgraph in result.subgraphs:
        onnx.checker.check_model(result.bundle / subgraph["file"], full_check=True)
    for subgraph in result.on("npu"):
        graph = result.piece(subgraph).graph
        declared = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
        assert declared.keys() >= {name for node in graph.node for name in node.output}
        assert all(t.HasField("shape") and all(dim.dim_value > 0 for dim in t.shape.dim) for t in declared.values())
