"""Models that a provider fails to compile, without a word about which node is at fault."""

import numpy as np
import pytest

import partita
from partita.runtime.provider_process import ProviderProcess
from tests.support.asked_devices import asking, ops_on, reasons, use_mock
from tests.support.onnx_models import floats, model_from
from tests.support.providers import require

NORMS = 9


def norms():
    """RMS norms as the dynamo exporter writes them, and at the end a Reciprocal that is in none."""
    layers = " ".join(
        f"""q{n} = Pow(h{n}, two) v{n} = ReduceMean(q{n}, last) e{n} = Add(v{n}, two) side{n} = Tanh(h{n})
        s{n} = Sqrt(e{n}) r{n} = Reciprocal(s{n}) n{n} = Mul(h{n}, r{n}) g{n} = Mul(gain, n{n})
        h{n + 1} = Add(g{n}, side{n})"""
        for n in range(NORMS)
    )
    end = f"mean = ReduceMean(h{NORMS}, last) y = Reciprocal(mean)"
    text = f"g (float[1, 8, 64] h0) => (float[1, 8, 1] y) {{ {layers} {end} }}"
    return model_from(text, two=np.float32(2), last=np.array([-1]), gain=floats(64))


@pytest.fixture(params=["mock", pytest.param("qnn", marks=pytest.mark.slow)])
def devices(request, monkeypatch):
    if request.param == "qnn":
        require("qnn")
        return asking("qnn", {"soc_model": 57})
    use_mock(monkeypatch, fails_on_chain=["Pow", "ReduceMean", "Add", "Sqrt", "Reciprocal", "Mul", "Mul"])
    return asking()


@pytest.fixture
def loads(monkeypatch):
    seen, load = [], ProviderProcess.load
    monkeypatch.setattr(ProviderProcess, "load", lambda *arguments: seen.append(arguments) or load(*arguments))
    return seen


def test_the_same_node_of_each_copy_is_blamed(devices, tmp_path):
    plan = partita.partition(norms(), devices, min_sqnr_db="none", out=tmp_path / "b")
    assert ops_on(plan, "cpu") == ["Reciprocal"] * NORMS
    assert plan.subgraphs[-1].ops[-1] == "Reciprocal"
    assert plan.subgraphs[-1].device == "npu"
    reason = reasons(partita.explain(tmp_path / "b", advice=False))["Reciprocal"]
    assert 'together with "Pow", "ReduceMean", "Add", "Sqrt"' in reason


def test_rewriting_mends_every_copy_after_few_compiles(devices, loads):
    plan = partita.partition(norms(), devices, min_sqnr_db="none", rewrite=True)
    assert [subgraph.device for subgraph in plan.subgraphs] == ["npu"]
    assert [rewrite.ops for rewrite in plan.rewrites] == [["Reciprocal"]] * NORMS
    assert len(loads) < 30


def test_copies_that_overlap_share_a_culprit(monkeypatch):
    use_mock(monkeypatch, fails_on_chain=["Tanh"] * 3)
    body = " ".join(f"t{at + 1} = Tanh(t{at})" for at in range(8))
    plan = partita.partition(model_from(f"g (float[4] t0) => (float[4] t8) {{ {body} }}"), asking())
    assert [len(subgraph.ops) for subgraph in plan.subgraphs] == [2, 1, 2, 1, 2]


def test_nodes_that_fail_only_far_apart_are_cut_apart(monkeypatch, loads):
    use_mock(monkeypatch, fails_on_both=["Neg", "Abs"])
    ops = ["Neg", *["Relu"] * 200, "Abs", "Tanh"]
    body = " ".join(f"t{at + 1} = {op}(t{at})" for at, op in enumerate(ops))
    plan = partita.partition(model_from(f"g (float[4] t0) => (float[4] t{len(ops)}) {{ {body} }}"), asking())
    assert ops_on(plan, "cpu") == ["Abs"]
    assert len(loads) < 30


@pytest.mark.slow
def test_a_last_dequantization_joins_the_norm_that_is_rewritten_before_it():
    require("qnn")
    text = """g (float[1, 8, 64] x) => (float[1, 8, 64] y) {
        a = QuantizeLinear(x, scale, zero) b = DequantizeLinear(a, scale, zero) t = Tanh(b)
        c = QuantizeLinear(t, scale, zero) d = DequantizeLinear(c, scale, zero) gain = DequantizeLinear(stored, scale)
        n = LayerNormalization(d, gain) e = QuantizeLinear(n, scale, zero) y = DequantizeLinear(e, scale, zero) }"""
    weights = {"scale": np.float32(0.01), "zero": np.uint16(32768), "stored": np.full(64, 100, np.int8)}
    devices = asking("qnn", {"soc_model": 57})
    plan = partita.partition(model_from(text, opset=21, **weights), devices, min_sqnr_db="none", rewrite=True)
    assert [rewrite.ops for rewrite in plan.rewrites] == [["LayerNormalization"]]
    assert [subgraph.device for subgraph in plan.subgraphs] == ["npu"]
