"""`partita compile`, on a stand-in that writes what onnxruntime writes. test_qnn.py has a real provider."""

from pathlib import Path

import onnx
import pytest
from onnx import helper, numpy_helper

import partita
from partita.runtime.sessions import ort
from tests.support.bundles import bundle_of, layers
from tests.support.onnx_models import floats, npu
from tests.support.stand_in_providers import stand_in  # noqa: F401


@pytest.fixture
def compiler(stand_in, monkeypatch):  # noqa: F811
    """Compiles a piece into one EPContext node, and loads that as the piece. It fails to if `fault` is set."""
    stand_in.fault, sources = None, {}

    class Session(ort.InferenceSession):
        def __init__(self, model, options, **keywords):
            name = Path(model).name
            if "EPContext" not in Path(model).read_text("latin-1"):
                sources[name] = model
                write_context(onnx.load(model).graph, options.get_session_config_entry("ep.context_file_path"))
            elif stand_in.fault:
                raise RuntimeError(stand_in.fault)
            super().__init__(sources[name], ort.SessionOptions(), **keywords)

    monkeypatch.setattr(ort, "InferenceSession", Session)
    return stand_in


def write_context(source, path):
    node = helper.make_node(
        "EPContext", [source.input[0].name, "kept"], [source.output[0].name], domain="com.microsoft", embed_mode=1
    )
    kept = numpy_helper.from_array(floats(2), "kept")
    graph = helper.make_graph([node], "compiled", source.input[:1], source.output, [kept])
    opsets = [helper.make_opsetid(*each) for each in (("ai.onnx.ml", 5), ("com.microsoft", 1), ("", 18))]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=14), path)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(("fields", "wanted"), [({"max_ir_version": 8}, 8), ({"max_ir_version": 3}, 3), ({}, 10)])
def test_a_compiled_piece_keeps_its_ir_version(fields, wanted, tmp_path):
    bundle = bundle_of(tmp_path, layers(), npu("MatMul", runtime={"provider": "openvino"}, **fields))
    assert partita.compile(bundle, tmp_path / "compiled").subgraphs == [0, 2, 4]
    piece = onnx.load(tmp_path / "compiled" / "subgraph_000.onnx")
    assert (piece.ir_version, [each.domain for each in piece.opset_import]) == (wanted, ["", "com.microsoft"])
    onnx.checker.check_model(piece)


def test_what_does_not_load_is_not_written(compiler, tmp_path):
    compiler.fault = "Unhandled exception type: 1"
    bundle = bundle_of(tmp_path, layers(), npu("MatMul", runtime={"provider": "openvino"}))
    with pytest.raises(partita.PartitaError, match=r"can't load what it compiled.*subgraph 0.*Unhandled exception"):
        partita.compile(bundle, tmp_path / "compiled")
    assert not (tmp_path / "compiled").exists()
