"""`--start` and `--end` plan a part of a model, which gives what the whole model computes there."""

import re

import numpy as np
import onnx
import pytest

import partita
from partita.bundles.bundle import read_plan
from tests.support import command
from tests.support.onnx_models import CPU, cut, floats, model_from, npu, refusal, saved
from tests.support.onnx_oracle import assert_same, run_bundle, run_whole, with_every_tensor_as_output
from tests.support.server import shared_server

STATIC = npu("MatMul", "Mul", "Add", "Relu", "Conv", static_shapes_only=True)
NARROW = npu("MatMul", "Mul", "Add", "Relu", computes_in=["float16"])
FEED = {"x": floats(5, 4), "gain": floats(4), "shift": floats(4, seed=1)}
ROWS = {"x": np.float32([[1, 2, 3, 4], [-1, 2, 3, 4], [5, -6, 7, 8]])}


def layers():
    text = """g (float[rows, 4] x, float[4] gain, float[4] shift) => (float[rows, 4] early, float[rows, 4] y) {
        [first] a = MatMul(x, w) early = Neg(a) b = Mul(a, gain) turned = Transpose(v) c = MatMul(b, turned)
        d = Relu(c) y = Add(d, shift) }"""
    return model_from(text, w=floats(4, 4), v=floats(4, 4, seed=1))


def selecting():
    """It keeps the rows that start with a positive number, so the data decides how many there are."""
    text = """g (float[rows, 4] x) => (float[?, 4] y) {
        head = Gather<axis=1>(x, zero) keep = Greater(head, nought) found = NonZero(keep) at = Gather(found, zero)
        kept = Gather(x, at) a = Abs(kept) b = Neg(kept) c = MatMul(a, w) y = Add(c, b) }"""
    return model_from(text, w=floats(4, 4), zero=np.int64(0), nought=np.float32(0))


def tensors_of(model, feed):
    return feed | run_whole(with_every_tensor_as_output(model), feed)


def shapes_of(plan):
    return {each.name: each.shape for each in plan.tensors if each.role == "input"}


@pytest.mark.parametrize(
    ("flags", "inputs", "outputs", "ops"),
    [
        ("--start a", ["a", "gain", "shift"], ["early", "y"], ["Add", "MatMul", "Mul", "Neg", "Relu"]),
        ("--start b", ["b", "shift"], ["y"], ["Add", "MatMul", "Relu"]),
        ("--end b", ["x", "gain"], ["b"], ["MatMul", "Mul"]),
        ("--start a --end d --end b --end d", ["a", "gain"], ["d", "b"], ["MatMul", "Mul", "Relu"]),
        ("--end ear* --end b", ["x", "gain"], ["early", "b"], ["MatMul", "Mul", "Neg"]),
        ("--start shift --start c", ["c", "shift"], ["y"], ["Add", "Relu"]),
        ("--start b --value gain=[1,2,3,4] --shape x=5x4", ["b", "shift"], ["y"], ["Add", "MatMul", "Relu"]),
    ],
)
def test_a_part_gives_what_the_whole_model_computes_there(tmp_path, flags, inputs, outputs, ops):
    values = tensors_of(layers(), FEED)
    feed, want = ({name: values[name] for name in names} for names in (inputs, outputs))
    made = cut(tmp_path, layers(), npu("MatMul", "Mul"), feed, *flags.split(), want=want)
    assert (made.plan["inputs"], made.plan["outputs"]) == (inputs, outputs)
    assert sorted(op for each in made.subgraphs for op in each["ops"] if op != "Transpose") == ops
    assert partita.verify(made.bundle, made.model).ok
    assert partita.verify(made.bundle, made.model, feed).ok


def test_what_is_outside_the_part_is_not_stored_and_explain_says_so(tmp_path):
    plan = partita.partition(layers(), [CPU], start="b", out=tmp_path)
    assert plan.instances[0].weight_bytes == floats(4, 4).nbytes
    assert partita.explain(tmp_path, "first").nodes[0].removed == "outside the part"
    assert "A part of the model, from b, shift to y." in plan.text()


def test_a_node_that_makes_a_start_tensor_stays_for_its_other_result(tmp_path):
    model = model_from("g (float[4] x) => (float[2] y) { a, b = Split<num_outputs=2>(x) y = Sub(a, b) }")
    feed = {"a": np.float32([10, 20]), "x": np.float32([1, 2, 3, 4])}
    made = cut(tmp_path, model, [CPU], feed, "--start", "a", want={"y": np.float32([7, 16])})
    assert partita.verify(made.bundle, made.model, feed).ok


def test_a_tensor_that_leads_around_the_start_is_named():
    plan = partita.partition(selecting(), [CPU], start="a")
    assert plan.inputs == ["a", "x"]
    assert any('it also reads "kept"' in each for each in plan.warnings)
    assert partita.partition(selecting(), [CPU], start=["a", "kept"]).inputs == ["a", "kept"]


@pytest.mark.parametrize("sizes", [{"dim": "a[0]=6"}, {"dim": ["b[0]=6", "b[1]=4"]}, {"shape": "b=6x4"}])
def test_a_size_that_depended_on_the_data_can_be_fixed(sizes):
    assert shapes_of(partita.partition(selecting(), STATIC, start=["a", "b"])) == {"a": ["a[0]", 4], "b": ["a[0]", 4]}
    plan = partita.partition(selecting(), STATIC, start=["a", "b"], **sizes)
    assert shapes_of(plan) == {"a": [6, 4], "b": [6, 4]}
    assert [each.device for each in plan.subgraphs] == ["npu"]


def test_variants_and_limits_take_the_sizes_of_a_start_tensor(tmp_path):
    model, variants = selecting(), ["two:kept[0]=2", "seven:kept[0]=7"]
    plan = partita.partition(model, STATIC, start="kept", variant=variants, out=tmp_path / "variants")
    assert [shapes_of(each)["kept"] for each in plan.by_variant().values()] == [[2, 4], [7, 4]]
    result = partita.verify(tmp_path / "variants", model, samples=[ROWS])
    assert result.ok
    assert [each.samples for each in result.variants.values()] == [1, 1]
    assert ["cut short or repeated" in " ".join(each.notes) for each in result.variants.values()] == [False, True]

    assert partita.partition(model, [CPU], start="kept", up_to="kept[0]=3", out=tmp_path / "up").up_to == {"kept[0]": 3}
    assert partita.verify(tmp_path / "up", model).ok
    with pytest.raises(partita.PartitaError, match="up to 3"):
        partita.run(tmp_path / "up", {"kept": floats(4, 4)})


def test_a_start_tensor_is_priced_at_the_size_that_the_whole_model_gives_it():
    text = """g (float[batch, 3, height, width] x) => (float[?, ?, ?, ?] y) {
        small = MaxPool<kernel_shape=[4, 4], strides=[4, 4]>(x) y = Relu(small) }"""
    for assume, side in (([], 56), (["height=40", "width=40"], 10)):
        plan = partita.partition(model_from(text), [CPU], start="small", assume=assume)
        assert plan.assumptions.dimensions == {"batch": 1, "small[2]": side, "small[3]": side}
    fixed = partita.partition(model_from(text), [CPU], start="small", dim=["height=8", "width=12"])
    assert shapes_of(fixed) == {"small": ["batch", 3, 2, 3]}


def test_samples_of_the_whole_model_measure_what_those_of_the_part_do(tmp_path):
    of_part = {name: tensors_of(layers(), FEED)[name] for name in ("b", "shift")}
    whole, part = (
        partita.partition(layers(), NARROW, start="b", samples=[each], out=tmp_path / name).accuracy
        for name, each in (("whole", FEED), ("part", of_part))
    )
    assert whole == part
    assert whole.samples == 1
    assert partita.verify(tmp_path / "whole", layers(), FEED).outputs == (
        partita.verify(tmp_path / "whole", layers(), of_part).outputs
    )
    assert partita.partition(layers(), NARROW, end="b", samples=[FEED]).accuracy.samples == 1
    with pytest.raises(partita.PartitaError, match='Missing input: "gain"'):
        partita.partition(layers(), NARROW, start="b", samples=[{"x": FEED["x"], "shift": FEED["shift"]}])


def test_made_up_start_tensors_come_from_the_nodes_before_them(tmp_path):
    text = """g (float[8, 4] x) => (float[8, 4] y) {
        large = Mul(x, scale) squared = Mul(large, large) y = Relu(squared) }"""
    model = model_from(text, scale=np.float32(1000))
    # Noise of the usual size would fit float16.
    plan = partita.partition(model, NARROW, start="large", out=tmp_path)
    assert plan.accuracy.kept_off["npu"]
    assert 'Made-up values of "x", "gain", "shift" are near 1' in partita.partition(layers(), NARROW, start="b").text()
    assert partita.verify(tmp_path, model).outputs["y"].peak > 1e5


def custom():
    text = "g (float[2, 4] x) => (float[2, 4] y) { a = acme.Prepare(x) b = MatMul(a, w) c = acme.Finish(b) y = Neg(c) }"
    return model_from(text, domains=["acme"], w=floats(4, 4))


def test_operators_that_nothing_runs_can_be_cut_off(tmp_path):
    options = {"start": "a", "end": "b", "tensor_type": "a=float32[2x4]"}
    plan = partita.partition(custom(), NARROW, **options, out=tmp_path)
    assert plan.accuracy.worst_db > 30
    assert any('"a" are noise' in each for each in plan.warnings)
    assert partita.verify(tmp_path, custom()).ok
    assert_same(run_bundle(tmp_path, {"a": np.eye(2, 4, dtype="f")}), {"b": floats(4, 4)[:2]})


def test_verify_finds_a_wrong_part_and_refuses_another_model(tmp_path):
    partita.partition(layers(), npu("Relu"), start="b", end="d", out=tmp_path / "bundle")
    other = layers()
    other.graph.node[5].op_type = "Abs"
    result = partita.verify(tmp_path / "bundle", other)
    assert not result.ok
    assert result.culprit.node == "Relu_5"
    with pytest.raises(partita.PartitaError, match="not of this model"):
        partita.verify(tmp_path / "bundle", model_from("g (float[4] x) => (float[4] y) { y = Neg(x) }"))


def quantized():
    text = """g (float[2, 4] x) => (float[2, 4] y) {
        q = QuantizeLinear(x, scale, zero) f = DequantizeLinear(q, scale, zero) w = DequantizeLinear(qw, scale, zero)
        [product] p = MatMul(f, w) r = Relu(p) qr = QuantizeLinear(r, scale, zero) g = DequantizeLinear(qr, scale, zero)
        y = Softmax(g) }"""
    return model_from(text, scale=np.float32(0.1), zero=np.int8(0), qw=np.eye(4, dtype=np.int8))


@pytest.mark.parametrize("flags", ["--start q --end qr", "--start q --end g", "--start r", "--end f", "--start g"])
def test_a_quantized_model_can_be_cut_around_its_units(tmp_path, flags):
    made = cut(tmp_path, quantized(), npu("MatMul", "Relu"), None, *flags.split())
    assert partita.verify(made.bundle, made.model).ok


def branching():
    text = """g (float[4] x, bool c) => (float[4] y) {
        list = SequenceConstruct(x) item = SequenceAt(list, zero)
        [choice] y = If(c) <then_branch = t () => (float[4] u) { inner = Neg(item) u = Abs(inner) },
                            else_branch = e () => (float[4] v) { v = Abs(item) }> }"""
    return model_from(text, zero=np.int64(0))


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (layers, "--start earli", 'no tensor named "earli". Did you mean "early"?'),
        (layers, "--end first", '"first" is a node, and --end takes a tensor. That node reads "x", and makes "a"'),
        (layers, "--start w", '"w" is a weight'),
        (layers, "--start turned", '"turned" is a weight'),
        (layers, "--end turned", '"turned" is a weight'),
        (layers, "--end x", '"x" is an input'),
        (layers, "--start b --end b", 'start and end at "b"'),
        (layers, "--start c --end b", 'The end "b" doesn\'t depend on the start, "c"'),
        (layers, "--start y", 'No output depends on the start "y"'),
        (layers, "--start b --start c", 'the start "b", except through a later start'),
        (layers, "--start b --dim rows=2 --dim b[0]=3", '"b[0]" is already 2'),
        (selecting, "--start kept --dim frames=2", '"kept[0]"'),
        (selecting, "--up-to found[1]=2", "depends on the data"),
        (branching, "--end inner", 'inside node "choice" (If)'),
        (branching, "--start list", "is a sequence"),
        (custom, "--start a", '--tensor-type "a=float32'),
        (custom, "--end c", '--tensor-type "c=float32'),
        (quantized, "--start f", 'quantized unit of node "product", which must stay whole. Start at "q"'),
        (quantized, "--start p", 'Start at "qr"'),
        (quantized, "--end r", 'End at "qr"'),
    ],
)
def test_a_part_that_cant_be_cut_is_refused_with_the_fix(tmp_path, model, flags, words):
    assert words in refusal(tmp_path, model(), *flags.split())


def test_a_cut_inside_a_function_is_refused_though_its_call_is_inlined(tmp_path):
    text = """g (float[4] x) => (float[4] y) { [call] y = local.Block(x) }
        <domain: "local", opset_import: ["" : 18]> Block (a) => (b) { t = Relu(a) b = Neg(t) }"""
    model = model_from(text, domains=["local"])
    assert "inside a function" in refusal(tmp_path, model, "--start", "call/t", devices=npu("Relu"))


SIZED = {
    "unnamed": "g (float[?, 4, ?] x) => (float[?, 4, ?] y) { y = Relu(x) }",
    "derived": """g (
        float[past] a, float[new] b, float["past + new"] mask, float["2*s"] c) => (float[?] y, float[?] z) {
        all = Concat<axis=0>(a, b) y = Mul(all, mask) z = Relu(c) }""",
    "from data": """g (float[n] x, int64 count) => (float[?, ?] y, int64[?] steps, float[?] set) {
        found = NonZero(x) y = Cast<to=1>(found) steps = Range(zero, count, one) set = Unique(x) }""",
}


@pytest.mark.parametrize("text", SIZED.values(), ids=SIZED)
def test_every_size_that_the_summary_prints_can_be_assumed(tmp_path, text):
    model = saved(model_from(text, zero=np.int64(0), one=np.int64(1)), tmp_path)

    def planned(*flags):
        outcome = command.partita("partition", model, "--devices", "nnapi", "--out", tmp_path / "out", *flags)
        assert outcome.status == 0, outcome.err
        sizes = re.search(r"Assumed sizes: (.*)\.\n", outcome.out)[1].split(", ")
        return sizes, sum(each.bytes for each in read_plan(tmp_path / "out").tensors)

    printed, usual_bytes = planned()
    assert len(printed) > 1
    assert planned(*(f"--assume={each}" for each in printed)) == (printed, usual_bytes)
    for each in printed:
        larger = f"{each.rpartition('=')[0]}=1000"
        sizes, larger_bytes = planned("--assume", larger)
        assert larger in sizes
        assert larger_bytes > usual_bytes


@pytest.mark.slow
def test_a_server_plans_the_same_part_and_its_bundle_verifies(tmp_path):
    options = {"start": "kept", "end": "c", "dim": "kept[0]=6", "samples": [ROWS]}
    served = partita.partition(selecting(), NARROW, **options, server=shared_server().url, out=tmp_path)
    assert served.id == partita.partition(selecting(), NARROW, **options).id
    assert any("cut short or repeated" in each for each in served.warnings)
    assert partita.verify(tmp_path, selecting(), ROWS).ok


@pytest.mark.slow
def test_the_other_jobs_take_a_part(tmp_path):
    model, part = saved(selecting(), tmp_path), {"start": "kept", "end": "c", "dim": "kept[0]=6"}
    plan = partita.partition(model, STATIC, **part, rewrite=True, out=tmp_path / "bundle")
    assert [value.name for value in onnx.load(tmp_path / "bundle" / plan.subgraphs[0].file).graph.input] == ["kept"]
    assert partita.compare(model, STATIC, **part).fallback_alone.fallback_nodes == 2
    assert len(partita.sweep(model, STATIC, vary="npu.launch_ms=0,1", **part).rows) == 2
    assert partita.probe(model, NARROW, **part).accuracy.sqnr_db.keys() == {"c"}
    assert partita.profile(model, STATIC, seconds=0.01, **part).table.kinds
    assert list(partita.bench(tmp_path / "bundle", model, seconds=0.01).inputs) == ["kept"]
    partita.export(tmp_path / "bundle", tmp_path / "part.onnx")
    assert run_whole(tmp_path / "part.onnx", {"kept": floats(6, 4)}).keys() == {"c"}
