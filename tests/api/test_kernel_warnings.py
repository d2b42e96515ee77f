"""A plan says which nodes onnxruntime's CPU provider can't run. Loading the bundle is the oracle."""

import onnx.parser
import pytest

import partita
from partita.runtime.operator_schemas import cpu_kernels
from tests.support.onnx_models import CPU, model_from, npu


def unary(op, dtype, opset=18):
    return model_from(f"g ({dtype}[2, 3] x) => ({dtype}[2, 3] y) {{ t = Identity(x) [gate] y = {op}(t) }}", opset)


def said(model, devices, **keywords):
    return [each for each in partita.partition(model, devices, **keywords).warnings if "no kernel" in each]


@pytest.mark.parametrize(
    ("op", "dtype", "opset", "loads"),
    [
        ("Sigmoid", "bfloat16", 18, False),
        ("Relu", "int16", 18, False),
        ("HardSwish", "bfloat16", 22, False),
        ("Sigmoid", "float", 18, True),
        # Through casts, and through its function body.
        ("Sigmoid", "float16", 18, True),
        ("HardSwish", "float", 18, True),
    ],
)
def test_the_plan_warns_exactly_if_the_piece_does_not_load(op, dtype, opset, loads, tmp_path):
    warnings = said(unary(op, dtype, opset), npu("Identity"), out=tmp_path / "bundle")
    if loads:
        assert warnings == []
        partita.Executor.open(tmp_path / "bundle").close()
    else:
        assert f'{op} on {dtype}, in "gate"' in warnings[0]
        with pytest.raises(partita.PartitaError, match="Could not find an implementation"):
            partita.Executor.open(tmp_path / "bundle")


def test_a_function_body_that_needs_shapes_is_not_taken_for_missing(tmp_path):
    text = """g (float[2, 4, 8] x, float[4, 1, 3] w) => (float[2, 4, 8] y, float[2, 4, 2] s) {
        y, s = CausalConvWithState(x, w)
    }"""
    if not onnx.defs.has("CausalConvWithState"):
        pytest.skip("This onnx lacks the operator.")
    assert said(model_from(text, onnx.defs.get_schema("CausalConvWithState").since_version), [CPU]) == []


def test_a_node_in_a_body_or_a_function_is_found():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "own": 1]>
        g (bfloat16[2] x, bool c) => (bfloat16[2] y) {
            [call] t = own.Gate(x)
            [choice] y = If(c) <
                then_branch = a () => (bfloat16[2] p) { p = Tanh(t) },
                else_branch = b () => (bfloat16[2] q) { q = Identity(t) }
            >
        }
        <domain: "own", opset_import: ["": 18]> Gate (v) => (w) { w = Sigmoid(v) }""")
    (warning,) = said(model, [CPU])
    assert 'Sigmoid on bfloat16, in "call"; Tanh on bfloat16, in "choice"' in warning


@pytest.mark.parametrize("devices", [npu("Sigmoid"), [{**CPU, "runtime": {"provider": "cuda"}}]])
def test_only_the_cpu_provider_of_a_cpu_is_judged(devices):
    assert said(unary("Sigmoid", "bfloat16"), devices) == []


def test_a_custom_operator_is_not_judged():
    assert said(model_from("g (float[2] x) => (float[2] y) { y = acme.Frob(x) }", domains=["acme"]), [CPU]) == []


def test_a_build_with_other_providers_is_not_asked_for_its_kernels(monkeypatch, request):
    """Asking starts every provider of the build, and onnxruntime-openvino dies of it."""
    providers = ["OpenVINOExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: providers)
    monkeypatch.setattr(
        "onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def", lambda: pytest.fail("It would crash.")
    )
    cpu_kernels.cache_clear()
    request.addfinalizer(cpu_kernels.cache_clear)
    assert said(unary("Sigmoid", "float"), [CPU]) == []
    assert "Sigmoid on bfloat16" in said(unary("Sigmoid", "bfloat16"), [CPU])[0]
