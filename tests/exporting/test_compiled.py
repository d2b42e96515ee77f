"""Exports for a provider that compiles, on a stand-in. test_on_providers.py has a real one."""

from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
from onnx import helper

import partita
from partita.runtime.sessions import ort
from tests.support.bundles import contents, layers
from tests.support.exported import planned
from tests.support.onnx_models import npu
from tests.support.stand_in_providers import stand_in  # noqa: F401

PROVIDER = "OpenVINOExecutionProvider"
DEVICES = npu("MatMul", runtime={"provider": "openvino"})


@pytest.fixture(autouse=True)
def compiler(stand_in, monkeypatch):  # noqa: F811
    """A piece's binary is the piece itself. A joined model's other nodes go to the CPU, but for those in `grabs`."""
    stand_in.grabs = ()

    class Session(ort.InferenceSession):
        def __init__(self, source, options, providers, **keywords):
            model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
            is_joined = any(node.op_type == "EPContext" for node in model.graph.node)
            taken = ("EPContext", *stand_in.grabs) if is_joined else ("MatMul",)
            self.entries = [
                SimpleNamespace(
                    ep_name=PROVIDER if node.op_type in taken else "CPUExecutionProvider", get_nodes=[node].copy
                )
                for node in model.graph.node
            ]
            if is_joined:
                model = expanded(model, Path(config(options, "ep.context_file_path") or source).parent)
            elif target := config(options, "ep.context_file_path"):
                write_context(model, Path(target))
            super().__init__(model.SerializeToString(), ort.SessionOptions(), providers=providers, **keywords)

        def get_provider_graph_assignment_info(self):
            return self.entries

    monkeypatch.setattr(ort, "InferenceSession", Session)
    return stand_in


def config(options, key):
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:
        return None


def write_context(piece, target):
    onnx.save(piece, binary := target.with_suffix(".bin"), "protobuf")
    ends = [[value.name for value in values] for values in (piece.graph.input, piece.graph.output)]
    attributes = {"embed_mode": 0, "ep_cache_context": binary.name}
    node = helper.make_node("EPContext", *ends, target.stem, domain="com.microsoft", **attributes)
    graph = helper.make_graph([node], "compiled", piece.graph.input, piece.graph.output)
    onnx.save(
        helper.make_model(graph, opset_imports=[*piece.opset_import, helper.make_opsetid(node.domain, 1)]), target
    )


def expanded(model, folder):
    whole = onnx.ModelProto()
    whole.CopyFrom(model)
    del whole.graph.node[:]
    for node in model.graph.node:
        if node.op_type == "EPContext":
            piece = onnx.load(folder / helper.get_node_attr_value(node, "ep_cache_context").decode(), "protobuf").graph
            whole.graph.node.extend(piece.node)
            whole.graph.initializer.extend(piece.initializer)
        else:
            whole.graph.node.append(node)
    return whole


@pytest.mark.parametrize("is_compiled", [False, True])
def test_pieces_become_context_nodes_with_binaries_of_the_exports_name(is_compiled, tmp_path):
    bundle = planned(tmp_path, layers(), DEVICES)
    if is_compiled:
        bundle = partita.compile(bundle, tmp_path / "compiled").out
    result = partita.export(bundle, tmp_path / "app" / "app.onnx")
    binaries = [f"app.subgraph_00{number}.bin" for number in (0, 2, 4)]
    assert contents(tmp_path / "app").keys() == {*result.files} == {"app.onnx", "app.session.json", *binaries}
    graph = onnx.load(result.out).graph
    assert [node.op_type for node in graph.node] == ["EPContext", "Tanh"] * 3
    assert [value.name for value in graph.value_info] == ["m0", "m1", "m2"]


def test_a_provider_that_takes_the_cpus_nodes_too_is_noticed(compiler, tmp_path):
    compiler.grabs = ["Tanh"]
    with pytest.raises(partita.PartitaError, match=rf"\(Tanh\) runs on {PROVIDER}, and not on CPU"):
        partita.export(planned(tmp_path, layers(), DEVICES), tmp_path / "app" / "app.onnx")
    assert not (tmp_path / "app").exists()


def test_options_are_kept_but_for_paths(tmp_path):
    options = {"npu.cache_dir": tmp_path, "npu.precision": "FP32"}
    result = partita.export(
        planned(tmp_path, layers(), DEVICES), tmp_path / "app" / "app.onnx", provider_option=options
    )
    assert ['leaves out "cache_dir"' in each for each in result.warnings] == [True]
    assert '"precision": "FP32"' in Path(result.session_file).read_text()
    assert not any(str(tmp_path).encode() in content for content in contents(tmp_path / "app").values())
