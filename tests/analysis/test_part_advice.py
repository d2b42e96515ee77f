"""Where a size depends on the data, advice says where to start or end, and following it gives what it says."""

import shlex

import numpy as np
import pytest

import partita
from tests.support import command
from tests.support.onnx_models import CPU, floats, model_from, saved

OPS = ["Conv", "Relu", "MatMul", "Mul", "Add", "Reshape", "Transpose", "Split", "Sigmoid", "Gather", "Cast", "Less"]
DEVICES = [{"name": "npu", "ops": OPS, "static_shapes_only": True}, CPU]


def speech(batch="1"):
    """Like a speech model: the data decides how many frames there are, and most of the work is done on those."""
    text = f"""g (float[{batch}, 8] x, float[{batch}, 1] gain) => (float[?, ?] y, float length) {{
        e = MatMul(x, w) a = Abs(e) length = ReduceSum<keepdims=0>(a) count = Cast<to=7>(length)
        [frames] steps = Range(zero, count, one) time = Cast<to=1>(steps) column = Reshape(time, tall)
        first = Gather(e, zero) wave = Sin(column) spread = Mul(wave, first)
        h = MatMul(spread, up) r = Relu(h) o = MatMul(r, square) own = Gather(gain, zero) loud = Mul(o, own)
        shape = Shape(loud) y = Reshape(loud, shape) }}"""
    weights = {"w": floats(8, 8), "up": floats(8, 256), "square": floats(256, 256)}
    return model_from(text, **weights, zero=np.int64(0), one=np.int64(1), tall=[-1, 1])


def detector():
    text = """g (float[1, 3, 32, 32] image) => (float[?, 4] found) {
        c = Conv(image, k1) r = Relu(c) head = Conv(r, k2) flat = Reshape(head, rows)
        corners, logits = Split<axis=1>(flat, parts) boxes = Transpose<perm=[0, 2, 1]>(corners) scores = Sigmoid(logits)
        [nms] picked = NonMaxSuppression(boxes, scores, most) at = Gather<axis=1>(picked, two)
        all = Gather(boxes, zero) chosen = Gather(all, at) found = Mul(chosen, scale) }"""
    weights = {"k1": floats(32, 3, 3, 3), "k2": floats(6, 32, 3, 3), "scale": np.float32(32)}
    return model_from(text, **weights, rows=[1, 6, -1], parts=[4, 2], most=[10], two=np.int64(2), zero=np.int64(0))


def advised(folder, model, devices, *flags):
    """The plan, and the advice on a part of it."""
    plan = command.partition(model, devices, folder / "whole", *flags)
    advice = partita.explain(folder / "whole").advice
    return plan, [each for each in advice.suggestions if each.kind == "part"]


def followed(folder, model, devices, suggestion, *flags):
    """The plan for the flags in the suggestion's text, which must have the figures that it promised."""
    typed = suggestion.how.removeprefix("Add ").partition(", ")[0].partition(". ")[0]
    assert typed == " ".join(suggestion.flags)
    plan = command.partition(model, devices, folder / "part", *flags, *shlex.split(typed))
    on_fallback = sum(each["nodes"] for each in plan["instances"] if each["fallback"])
    assert (len(plan["subgraphs"]), on_fallback) == (suggestion.subgraphs, suggestion.fallback_nodes)
    assert not any("depends on the data" in each for each in plan["warnings"])
    return plan


@pytest.mark.parametrize(
    ("batch", "given", "kept"),
    [
        ("1", "", ""),
        ("n", "", ""),
        ("n", "--dim n=2 --rewrite", "--dim n=2 --rewrite"),
        ("n", "--up-to n=3 --assume steps[0]=50", ""),
        ("n", "--variant one:n=1 --variant two:n=2", ""),
    ],
)
def test_starting_where_the_advice_says_offloads_what_a_size_held_back(tmp_path, batch, given, kept):
    model = saved(speech(batch), tmp_path)
    plan, (start,) = advised(tmp_path, model, DEVICES, *given.split())
    assert any('Node "frames" (Range)' in each and "--start" in each for each in plan["warnings"])
    assert '"frames"' in start.title
    assert start.saves_time
    assert ("in place of" in start.how) == (given != kept)
    assert (f"spread={50 if '50' in given else 128}x8") in start.add_options["shape"]
    part = followed(tmp_path, model, DEVICES, start, *kept.split())
    assert (part["inputs"], part["outputs"]) == (["spread", "gain"], ["y"])
    assert [each["device"] for each in part["subgraphs"]] == ["npu"]
    assert partita.verify(tmp_path / "part", model).ok
    before = shlex.split(start.how.rpartition("made with ")[2].removesuffix("."))
    assert command.partition(model, DEVICES, tmp_path / "before", *before)["outputs"] == ["spread", "length"]


@pytest.mark.parametrize("given", [{"up_to": "n=3"}, {"start": "e", "shape": "e=2x8"}])
def test_a_program_can_follow_the_advice_from_its_fields(tmp_path, given):
    model = saved(speech("n"), tmp_path)
    _, (start,) = advised(tmp_path, model, DEVICES, *(f"--{name.replace('_', '-')}={given[name]}" for name in given))
    plan = partita.partition(model, DEVICES, **given | start.set_options | start.add_options)
    assert (len(plan.subgraphs), plan.instances[-1].nodes) == (start.subgraphs, start.fallback_nodes)
    assert plan.subgraphs[-1].device == "npu"
    assert plan.subgraphs[-1].ops.count("MatMul") == 2


def test_ending_where_the_advice_says_leaves_a_detector_static(tmp_path):
    model = saved(detector(), tmp_path)
    plan, (end,) = advised(tmp_path, model, DEVICES)
    assert not any("depends on the data" in each for each in plan["warnings"])
    assert '"nms"' in end.title
    assert end.subgraphs_saved > 0
    part = followed(tmp_path, model, DEVICES, end)
    assert [each["device"] for each in part["subgraphs"]] == ["npu"]
    assert part["subgraphs"][0]["ops"].count("Conv") == 2
    assert partita.verify(tmp_path / "part", model).ok


@pytest.mark.parametrize("model", [speech, detector])
def test_a_device_that_takes_open_sizes_gets_no_such_advice(tmp_path, model):
    plan, suggestions = advised(tmp_path, saved(model(), tmp_path), [{"name": "npu", "ops": OPS}, CPU])
    assert not suggestions
    assert not any("depends on the data" in each for each in plan["warnings"])


def test_the_start_is_not_inside_a_function(tmp_path):
    text = """g (int64 count) => (float[?, 64] y) { [call] h = local.Frames(count, w) y = MatMul(h, square) }
        <domain: "local", opset_import: ["" : 18]> Frames (n, up) => (out) {
            zero = Constant<value_int=0>() one = Constant<value_int=1>() tall = Constant<value_ints=[-1, 1]>()
            steps = Range(zero, n, one) time = Cast<to=1>(steps) column = Reshape(time, tall) out = Mul(column, up) }"""
    model = saved(model_from(text, domains=["local"], w=floats(64), square=floats(64, 64)), tmp_path)
    _, (start,) = advised(tmp_path, model, DEVICES)
    assert followed(tmp_path, model, DEVICES, start)["inputs"] == ["h"]


def test_the_start_is_no_shape_since_the_data_would_still_decide_the_size(tmp_path):
    text = """g (int64 count) => (float[?, 64] y) {
        steps = Range(zero, count, one) sequence = SequenceConstruct(steps) again = SequenceAt(sequence, zero)
        shape = Shape(again) full = Concat<axis=0>(shape, wide) ones = ConstantOfShape(full) y = MatMul(ones, w) }"""
    model = saved(model_from(text, zero=np.int64(0), one=np.int64(1), wide=[64], w=floats(64, 64)), tmp_path)
    _, (start,) = advised(tmp_path, model, DEVICES)
    assert followed(tmp_path, model, DEVICES, start)["subgraphs"][-1]["device"] == "npu"
