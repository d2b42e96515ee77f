"""ONNX's own node tests and light models, with onnxruntime on the whole model as the judge."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from partita.basics.progress import no_progress
from partita.modelgraph.model import Piece, ReadOptions, Target
from partita.modelgraph.model_writer import write_pieces
from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from tests.support.onnx_cases import runnable_cases, with_dynamic_inputs, with_settings_frozen
from tests.support.onnx_models import cut, npu, saved
from tests.support.onnx_oracle import assert_same, contradictions, run_whole, session

pytestmark = pytest.mark.slow

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def failures_of(check, cases):
    failed = {}
    for case in cases:
        try:
            check(case)
        except Exception as error:
            failed[case.name] = repr(error)[:500]
    return failed


def test_cases_with_their_operator_types_dealt_between_two_devices(tmp_path):
    cases = [case for case in runnable_cases() if len(case.ops) > 1]
    assert len(cases) > 400
    assert not failures_of(
        lambda case: cut(tmp_path, case.model, npu(*case.ops[::2]), case.feed, want=case.want), cases
    )


def test_inferred_types_and_shapes_are_true(tmp_path):
    def check(case):
        for variant in (case, with_dynamic_inputs(case)):
            graph = read_onnx(saved(variant.model, tmp_path), ReadOptions()).graph
            assert not contradictions(graph, case.feed | case.want)

    assert not failures_of(check, [with_settings_frozen(case) for case in runnable_cases() if len(case.ops) == 1])


def convert(folder, case, opset):
    """The case at another opset, or None if Partita finds an obstacle."""
    model = read_onnx(saved(case.model, folder), ReadOptions(targets=(Target(opset),)))
    graph = model.graph
    if any(node.obstacles for node in graph.nodes):
        return None
    piece = Piece("piece.onnx", tuple(node.name for node in graph.nodes), graph.inputs, graph.outputs, Target(opset))
    write_pieces([(model, [piece])], folder, no_progress)
    return onnx.load(folder / "piece.onnx")


@pytest.mark.parametrize(("opset", "at_least"), [(9, 450), (13, 650)])
def test_a_node_converted_down_and_up_again_gives_the_same_outputs(tmp_path, opset, at_least):
    compared = []

    def check(case):
        for target in (opset, 21):
            if (model := convert(tmp_path, case, target)) is None:
                return
            onnx.checker.check_model(model, full_check=True)
            try:
                got = run_whole(model, case.feed)
            except Exception as error:
                if "NOT_IMPLEMENTED" not in str(error):  # onnxruntime has fewer types in older kernels.
                    raise
                return
            assert_same(got, case.want)
            case = case._replace(model=model)
        compared.append(case.name)

    is_single = [len(case.ops) == 1 and not case.name.endswith("_expanded") for case in runnable_cases()]
    cases = [with_settings_frozen(case) for case, wanted in zip(runnable_cases(), is_single, strict=True) if wanted]
    assert not failures_of(check, cases)
    assert len(compared) >= at_least


@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_light_models(tmp_path, path):
    # They make their weights with ConstantOfShape, which stays with the operators that read weights.
    ops = list(dict.fromkeys(node.op_type for node in onnx.load(path).graph.node))
    on_npu = [op for op in ops if op not in ("ConstantOfShape", "Conv", "Gemm")][::2]
    feed = {
        value.name: np.random.default_rng(0).random(value.shape, np.float32) for value in session(path).get_inputs()
    }
    assert len(cut(tmp_path, path, npu(*on_npu), feed).subgraphs) > 2
