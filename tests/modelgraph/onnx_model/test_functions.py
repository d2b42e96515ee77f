"""Calls of model-local functions, which are inlined where their nodes could go to several instances."""

import onnx
import pytest

import partita
from partita.api import request
from tests.support.asked_devices import asking, ops_on, use_mock
from tests.support.onnx_models import CPU, cut, floats, model_from, npu

FEED = {"x": floats(4, 64)}
HEADER = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
BLOCK = f"{HEADER} Block (a, m) => (out) {{ [in] p = MatMul(a, m) [erf] e = Erf(p) [out] out = MatMul(e, m) }}"


def with_functions(body, *functions):
    text = f"g (float[4, 64] x) => (float[4, 64] y) {{ {body} }}"
    return model_from("\n".join([text, *functions]), domains=["local"], w=floats(64, 64) / 8)


def one_block():
    return with_functions("[block] y = local.Block(x, w)", BLOCK)


def nodes_of(plan):
    return [(subgraph.device, subgraph.nodes) for subgraph in plan.subgraphs]


def test_a_function_is_split_between_devices(tmp_path):
    result = cut(tmp_path, one_block(), npu("MatMul"), FEED)
    assert [each["nodes"] for each in result.subgraphs] == [["block/in"], ["block/erf"], ["block/out"]]
    assert not onnx.load(result.bundle / result.subgraphs[1]["file"]).functions
    assert partita.verify(result.bundle, result.model).ok


def test_a_model_that_is_one_call_is_put_in_stages():
    outer = f"{HEADER} Net (a, m) => (out) {{ [first] h = local.Block(a, m) [second] out = local.Block(h, m) }}"
    model = with_functions("[net] y = local.Net(x, w)", outer, BLOCK)
    plan = partita.partition(model, [{**CPU, "count": 2}], objective="throughput", partitioner="cost-based")
    assert {subgraph.device for subgraph in plan.subgraphs} == {"cpu:0", "cpu:1"}
    assert plan.subgraphs[0].nodes[0] == "net/first/in"


def test_attributes_constants_and_omitted_arguments_survive(tmp_path):
    function = f"""{HEADER} Leaky <slope: float = 0.5> (a, high) => (out, same) {{
        k = Constant <value = float[2, 1, 1] {{1, 2}}> () first = Constant <value_ints = [0]> ()
        t = Mul(a, k) s = ReduceMax <keepdims = 0> (t, first) c = Clip(s, "", high)
        out = LeakyRelu <alpha: float = @slope> (c) same = Identity(a) }}"""
    body = """[one] a, b = local.Leaky(x) [two] c, f = local.Leaky(a) [three] d, e = local.Leaky <slope = 0.1> (c)
        y = Sum(b, d, e)"""
    cut(tmp_path, with_functions(body, function), npu("LeakyRelu", "Mul"), FEED)


@pytest.mark.parametrize(
    ("devices", "options", "device"),
    [
        (npu("local:Block", "MatMul", "Erf"), {}, "npu"),
        (npu("MatMul", except_ops=["local:Block"]), {}, "cpu"),
        (npu("MatMul"), {"pin": {"block": "cpu"}}, "cpu"),
        (npu("MatMul"), {"pin": {"op:local:*": "cpu"}}, "cpu"),
        (npu("Conv"), {}, "cpu"),
    ],
    ids=["supported", "excepted", "pinned", "pinned by operator", "nothing to offload"],
)
def test_a_call_stays_whole_if_it_is_named_or_nothing_is_gained(devices, options, device):
    assert nodes_of(partita.partition(one_block(), devices, **options)) == [(device, ["block"])]


def test_a_function_with_another_version_of_an_operator_stays_whole():
    old = '<domain: "local", opset_import: ["" : 11]> Old (a) => (out) { r = Erf(a) out = Softmax(r) }'
    assert nodes_of(partita.partition(with_functions("[old] y = local.Old(x)", old), npu("Erf"))) == [("cpu", ["old"])]


def test_names_stay_short_however_deep_the_calls():
    levels = [f"{HEADER} F{n} (a) => (b) {{ [{'call' * 10}] b = local.F{n + 1}(a) }}" for n in range(60)]
    model = with_functions("y = local.F0(x)", *levels, f"{HEADER} F60 (a) => (b) {{ b = Erf(a) }}")
    [(device, [name])] = nodes_of(partita.partition(model, npu("Erf")))
    assert (device, len(name) < 300) == ("npu", True)


@pytest.mark.parametrize(("lacks", "device"), [([], "npu"), (["Block"], "cpu")])
def test_saved_answers_about_whole_calls_still_hold(monkeypatch, lacks, device):
    use_mock(monkeypatch, lacks=lacks)
    model = with_functions("[first] h = MatMul(x, w) [block] y = local.Block(h, w)", BLOCK)
    with monkeypatch.context() as patch:
        patch.setattr(request, "InliningPolicy", lambda *_: None)
        earlier = partita.probe(model, asking()).devices
    plan = partita.partition(model, earlier)
    assert "local:Block" in ops_on(plan, device)
    assert not [each for each in plan.warnings if "probe again" in each]


@pytest.mark.parametrize(("kind", "nodes"), [("cpu", ["block"]), ("other", ["block/in", "block/erf", "block/out"])])
def test_a_cost_table_that_times_whole_calls_still_prices_them(kind, nodes):
    types = {"inputs": ["float32[4x64]", "const float32[64x64]"], "outputs": ["float32[4x64]"]}
    table = {"format_version": 1, "kinds": [{"kind": kind, "nodes": [{"op": "local:Block", **types, "ms": 7}]}]}
    plan = partita.partition(one_block(), [{**CPU, "count": 2}], costs=[table])
    assert [name for subgraph in plan.subgraphs for name in subgraph.nodes] == nodes
    assert (plan.predicted.latency_ms == 7) == (kind == "cpu")
