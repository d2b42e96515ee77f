"""`require`, the conditions on sizes, forms and opsets, and `tops`, from a model to its plan, reasons and advice."""

import numpy as np
import pytest

from partita.basics.errors import InputError
from partita.devices.devices_file import devices_from
from tests.support.command import partita, partition
from tests.support.onnx_models import floats, model_from, saved

CPU = {"name": "cpu", "ops": "*"}
WIDE = "g (float[2, 20000] x, float[1, 1, 1, 1, 1, 2] v) => (float[2, 20000] y, float[1, 1, 1, 1, 1, 2] z) "
WIDE += "{ a = Relu(x) y = Abs(a) z = Neg(v) }"
QUANTIZED = """g (uint8[64, 256] x) => (uint8[64, 256] q, float[64, 256] y) {
    a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, s, z) c = MatMul(a, b) q = QuantizeLinear(c, s, z)
    y = MatMul(a, f) }"""


def quantized():
    weights = {"w": np.ones((256, 256), np.uint8), "f": floats(256, 256)}
    return model_from(QUANTIZED, s=np.float32(0.1), z=np.uint8(0), **weights)


def planned(folder, model, *flags, **npu):
    path = saved(model_from(model) if isinstance(model, str) else model, folder)
    return partition(path, [{"name": "npu", **npu}, CPU], folder / "bundle", *flags)


def offloaded(folder, model, *flags, **npu):
    subgraphs = planned(folder, model, *flags, **npu)["subgraphs"]
    return sorted(op for subgraph in subgraphs if subgraph["device"] == "npu" for op in subgraph["ops"])


def explained(folder):
    return " ".join(partita("explain", folder / "bundle").out.split())


@pytest.mark.slow
@pytest.mark.parametrize("grant", [{"ops": "*"}, {"ops": ["Relu", "Abs", "Neg"]}, {"preset": "tensorrt"}])
def test_require_narrows_whatever_grants_support(tmp_path, grant):
    require = [{"op": "*", "max_rank": 5}, {"op": "Abs", "max_dim": 16384}, {"op": "Relu", "max_dim": 20000}]
    assert offloaded(tmp_path, WIDE, **grant, require=require) == ["Relu"]
    assert "it takes dimensions up to 16,384, not 20,000 (under require)" in explained(tmp_path)
    assert "it takes ranks up to 5, not 6 (under require)" in explained(tmp_path)


def test_require_grants_nothing_and_binds_named_nodes_and_bodies(tmp_path):
    assert offloaded(tmp_path, WIDE, ops=["Neg"], require=[{"op": "Relu", "max_rank": 5}]) == ["Neg"]
    names = [name for subgraph in planned(tmp_path, WIDE, ops="*")["subgraphs"] for name in subgraph["nodes"]]
    assert offloaded(tmp_path, WIDE, nodes=names, require=[{"op": "*", "max_dim": 8}]) == ["Neg"]
    branch = "b () => (float[9] r) { r = Abs(x) }"
    model = f"g (bool c, float[9] x) => (float[9] y) {{ y = If <then_branch = {branch}, else_branch = {branch}> (c) }}"
    assert offloaded(tmp_path, model, ops="*", require=[{"op": "Abs", "max_dim": 9}]) == ["If"]
    assert offloaded(tmp_path, model, ops="*", require=[{"op": "Abs", "max_dim": 8}]) == []


def test_an_open_dimension_meets_only_max_fixed_dim(tmp_path):
    model = "g (float[N, 8] x) => (float[N, 8] y) { y = Relu(x) }"
    plan = planned(tmp_path, model, ops=[{"op": "Relu", "max_dim": 8}])
    assert "--shape x=1x8" in plan["warnings"][0]
    assert offloaded(tmp_path, model, "--dim", "N=8", ops=[{"op": "Relu", "max_dim": 8}]) == ["Relu"]
    assert offloaded(tmp_path, model, ops=[{"op": "Relu", "max_fixed_dim": 8}]) == ["Relu"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("met", "unmet", "reason"),
    [
        ({"output_dtypes": ["float32"]}, {"output_dtypes": ["int8"]}, "it gives int8, not float32"),
        ({"max_fixed_dim": 6}, {"max_fixed_dim": 5}, "dimensions up to 5, not 6"),
        ({"min_dim": 2}, {"min_dim": 3}, "dimensions from 3, not 2"),
        ({"input_sizes": {1: {-1: [3]}}}, {"input_sizes": {0: {1: [1]}}}, "axis 1 of input 0 must have size 1, not 2"),
        ({"axes": [-1]}, {"axes": [-2, 0]}, "axis must be -2 or 0, not 2"),
        ({"input_counts": [2]}, {"input_counts": [3]}, "number of inputs must be 3, not 2"),
        ({"output_counts": [1]}, {"output_counts": [2]}, "number of outputs must be 2, not 1"),
        ({"quantized": False}, {"quantized": True}, "must be between DequantizeLinear and QuantizeLinear"),
        ({"min_opset": 13}, {"min_opset": 23}, "opsets from 23"),
        ({"max_opset": 23}, {"max_opset": 12}, "opset: 12 on the device converts it"),
        ({"static_shapes": False}, {"static_shapes": True}, '"x" has the shape [N, 2, 3]'),
    ],
)
def test_each_condition(tmp_path, met, unmet, reason):
    model = "g (float[N, 2, 3] x) => (float[N, 2, 6] y) { y = Concat <axis = 2> (x, x) }"
    assert offloaded(tmp_path, model, ops=[{"op": "Concat", **met}]) == ["Concat"]
    assert offloaded(tmp_path, model, ops=[{"op": "Concat", **unmet}]) == []
    assert reason in explained(tmp_path)


def test_the_devices_own_opset_is_the_one_that_counts(tmp_path):
    assert offloaded(tmp_path, WIDE, ops=[{"op": "Abs", "max_opset": 12}], opset=12) == ["Abs"]


@pytest.mark.parametrize(
    ("require", "words"),
    [([{"op": "Conv"}], "has no condition"), (["Conv"], "named fields"), ([{"op": "*", "max_dim": 0}], "max_dim")],
)
def test_a_bad_requirement(require, words):
    with pytest.raises(InputError, match=words):
        devices_from([{"name": "npu", "require": require}])


def test_a_misspelt_requirement_is_an_error_and_not_a_rule_for_nothing(tmp_path):
    with pytest.raises(AssertionError, match='Did you mean "Relu"'):
        planned(tmp_path, WIDE, ops="*", require=[{"op": "Rleu", "max_rank": 1}])


def test_advice_names_the_requirement_to_drop_and_following_it_gives_its_figure(tmp_path):
    narrow, harmless = {"op": "Abs", "max_dim": 16384}, {"op": "*", "max_rank": 6}
    planned(tmp_path, WIDE, ops="*", require=[harmless, narrow])
    [advice] = partita("explain", tmp_path / "bundle", "--json").json()["advice"]["suggestions"][:1]
    assert "take {op: Abs, max_dim: 16384} out of require" in advice["how"]
    after = planned(tmp_path, WIDE, ops="*", require=[harmless])
    assert after["predicted"]["latency_ms"] == pytest.approx(advice["after_ms"])


def test_tops_prices_quantized_work_and_gflops_the_rest(tmp_path):
    def ms(is_quantized, **speeds):
        npu = {"ops": [{"op": "MatMul", "quantized": is_quantized}], "memory_gb_per_s": 1e9, **speeds}
        [piece] = [each for each in planned(tmp_path, quantized(), **npu)["subgraphs"] if each["device"] == "npu"]
        return piece["end_ms"] - piece["start_ms"]

    operations = 2 * 64 * 256 * 256
    assert ms(True, gflops=10, tops=2) == pytest.approx(operations / 2e9)
    assert ms(True, gflops=10) == ms(False, gflops=10, tops=2) == pytest.approx(operations / 1e7)


@pytest.mark.parametrize(
    "fields",
    [
        lambda order: {"ops": [{"op": "Abs", "input_ranks": dict([(0, [2]), (1, [1])][::order])}]},
        lambda order: {"require": [{"op": "Abs", "input_sizes": {0: dict([(0, [2]), (1, [1])][::order])}}]},
        lambda order: {"ops": [{"op": "Abs", "attributes": dict([("a", [1]), ("b", [1])][::order])}]},
        lambda order: {"resources": dict([("GPU", 1), ("CPU", 2)][::order])},
    ],
)
def test_the_order_of_a_mappings_keys_changes_no_byte(tmp_path, fields):
    def files(order):
        planned(tmp_path, WIDE, **fields(order))
        return {path.name: path.read_bytes() for path in (tmp_path / "bundle").iterdir()}

    assert files(1) == files(-1)


@pytest.mark.parametrize("name", ["شتاب\u200cگر", "👩\u200d💻"])
def test_a_name_may_have_a_zero_width_joiner(tmp_path, name):
    model = saved(model_from(WIDE), tmp_path)
    plan = partition(model, [{"name": name, "ops": ["Abs"]}, CPU], tmp_path / "bundle", "--pin", f"Abs={name}")
    assert name in {subgraph["device"] for subgraph in plan["subgraphs"]}
    assert partita("verify", tmp_path / "bundle", "--model", model).status == 0
    for invisible in ("\u200d", "a\u202eb"):
        with pytest.raises(InputError, match="printable"):
            devices_from([{"name": invisible}])
