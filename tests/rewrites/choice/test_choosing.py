import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.rewrite_models import mobilenet_v3
from partita.api.examples import example_bytes
from partita.partitioners.cost_based import CostBased
from partita.planning import clock
from tests.support.command import partita, partition, write_json
from tests.support.onnx_models import CPU, cut, floats, model_from, npu, refusal, saved
from tests.support.server import shared_server

OPS = ("Tanh", "Mul", "Add", "Clip", "Relu")
FEED = {"x": floats(4, 64)}


def chain(*calls, shape="4,64", **weights):
    """Node n0 reads x, and each later one the result before it. `Op` stands for `Op(@)`."""
    names = ["x", *(f"t{at}" for at in range(len(calls) - 1)), "y"]
    lines = [
        f"[n{at}] {names[at + 1]} = {(call if '@' in call else call + '(@)').replace('@', names[at])}"
        for at, call in enumerate(calls)
    ]
    return model_from(f"g (float[{shape}] x) => (float[{shape}] y) {{ {' '.join(lines)} }}", **weights)


def rewritten_nodes(result):
    return [name for rewrite in result.plan["rewrites"] for name in rewrite["nodes"]]


def reasons(result):
    return {skipped["node"]: skipped["reason"] for skipped in result.plan["skipped_rewrites"]}


def test_the_plan_lists_each_rewrite_under_the_users_names(tmp_path):
    result = cut(tmp_path, chain("Tanh", "HardSwish", "Tanh"), npu(*OPS, launch_ms=1), FEED, "--rewrite")
    new = ["n1/Mul", "n1/Add", "n1/Clip", "n1/Mul_1"]
    rule = "hardswish-by-onnx-body+hardsigmoid-by-clip"
    assert result.plan["rewrites"] == [
        {"rule": rule, "nodes": ["n1"], "ops": ["HardSwish"], "new_nodes": new, "max_error": None}
    ]
    assert [subgraph["nodes"] for subgraph in result.subgraphs] == [["n0", *new, "n2"]]
    assert partita("verify", result.bundle, "--model", result.model).status == 0


@pytest.mark.slow
def test_mobilenet_goes_to_one_subgraph(tmp_path):
    devices = [{"name": "nnapi", "preset": "nnapi", "launch_ms": 0.05}, {"name": "cpu", "ops": "*"}]
    result = cut(tmp_path, mobilenet_v3(32), devices, {"x": floats(1, 3, 32, 32)}, "--rewrite")
    assert [subgraph["device"] for subgraph in result.subgraphs] == ["nnapi"]


def test_rewrites_that_pay_only_together_are_found_and_harmful_ones_left(tmp_path):
    # Each is slower on the device. n1 and n2 together save a launch; n5 lies among nodes that stay on the CPU.
    model = chain("Tanh", "HardSwish", "LeakyRelu", "Tanh", "Sin", "HardSwish", "Sin")
    devices = npu(*OPS, "Max", launch_ms=1, memory_gb_per_s=1)
    result = cut(tmp_path, model, devices, FEED, "--rewrite")
    assert rewritten_nodes(result) == ["n1", "n2"]
    assert reasons(result) == {"n5": "npu: the plan would be no better"}


@pytest.mark.slow
@settings(max_examples=25)
@given(
    calls=st.lists(
        st.sampled_from(["Tanh", "Sin", "HardSwish", "HardSigmoid", "Identity", "Neg"]), min_size=1, max_size=6
    ),
    strategy=st.sampled_from(["greedy-first-support", "branch-parallel", "cost-based"]),
    objective=st.sampled_from(["latency", "throughput"]),
    costs=st.fixed_dictionaries(
        {"launch_ms": st.sampled_from([0, 1e-4, 1]), "memory_gb_per_s": st.sampled_from([5, 500])}
    ),
)
def test_the_plan_is_never_worse(tmp_path_factory, calls, strategy, objective, costs):
    # The exact search needs no compiler, as long as the rewritten model is small too.
    calls = calls[:2] if strategy == "cost-based" else calls
    folder, flags = tmp_path_factory.mktemp("case"), ("--partitioner", strategy, "--objective", objective)
    plain, result = (
        cut(folder, chain(*calls), npu(*OPS, **costs), FEED, *flags, *more) for more in ([], ["--rewrite"])
    )
    key = "latency_ms" if objective == "latency" else "period_ms"
    before, after = ((each.plan["predicted"][key], len(each.subgraphs)) for each in (plain, result))
    assert after < before if result.plan["rewrites"] else after == before


def test_the_searches_share_one_deadline(tmp_path, monkeypatch):
    given, place = [], CostBased.place

    def use_it_all(self, problem):
        given.append(problem.options["deadline_s"])
        return place(self, problem)

    monkeypatch.setattr(CostBased, "place", use_it_all)
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: sum(given)))
    flags = ("--rewrite", "--partitioner", "cost-based", "--deadline-s", "600")
    result = cut(tmp_path, chain("Tanh", "HardSwish"), npu(*OPS), FEED, *flags)
    assert len(given) > 1
    assert sum(given) <= 600
    assert json.loads((result.bundle / "problem.json").read_text())["options"]["deadline_s"] == 600


@pytest.mark.parametrize("measures_new_node", [False, True])
def test_an_estimate_that_beat_a_measurement_is_warned_of(tmp_path, measures_new_node):
    data = "float32[4x64]"
    old = {"op": "Neg", "inputs": [data], "outputs": [data], "ms": 2}
    new = {"op": "Mul", "inputs": [data, "const float32[]"], "outputs": [data], "ms": 1}
    kinds = [{"kind": "cpu", "nodes": [old]}, {"kind": "npu", "nodes": [new] * measures_new_node}]
    table = write_json(tmp_path / "costs.json", {"format_version": 1, "kinds": kinds})
    result = cut(tmp_path, chain("Neg"), npu(*OPS), FEED, "--rewrite", "--costs", table)
    assert rewritten_nodes(result) == ["n0"]
    assert any('1 rewrite ("n0")' in warning for warning in result.plan["warnings"]) != measures_new_node


def test_a_limit_that_no_rewrite_meets_is_named(tmp_path):
    devices = [{"name": "npu", "ops": list(OPS), "max_weight_bytes": 100}]
    model = chain("Mul(@, w)", "HardSwish", w=floats(64))
    assert "npu has max_weight_bytes 100" in refusal(tmp_path, model, "--rewrite", devices=devices, status=3)


def test_a_later_device_gets_what_the_first_cannot_take(tmp_path):
    devices = [{"name": "dsp", "ops": ["Sin"]}, *npu(*OPS, launch_ms=1)]
    result = cut(tmp_path, chain("Tanh", "HardSwish", "Tanh"), devices, FEED, "--rewrite")
    assert [subgraph["device"] for subgraph in result.subgraphs] == ["npu"]


@pytest.mark.parametrize(
    ("pin", "reason"),
    [("n1=cpu", "pinned"), ("HardSwish=cpu", "pinned"), ("*1=cpu", "pinned"), ("Add=cpu", "HardSigmoid")],
)
def test_a_pin_is_not_rewritten_away(tmp_path, pin, reason):
    result = cut(tmp_path, chain("Tanh", "HardSwish", "Tanh"), npu(*OPS, launch_ms=1), FEED, "--rewrite", "--pin", pin)
    assert result.ops_on("cpu") == ["HardSwish"]
    assert reason in reasons(result)["n1"]


@pytest.mark.parametrize("pin", ["n1=npu", "HardSwish=npu"])
@pytest.mark.parametrize("strategy", ["greedy-first-support", "cost-based"])
def test_a_pin_to_a_device_that_lacks_the_node_is_met_by_rewriting(tmp_path, pin, strategy):
    flags = ("--rewrite", "--pin", pin, "--partitioner", strategy)
    result = cut(tmp_path, chain("Sin", "HardSwish", "Sin"), npu(*OPS, launch_ms=1), FEED, *flags)
    assert result.ops_on("npu") == ["Mul", "Add", "Clip", "Mul"]
    assert not [warning for warning in result.plan["warnings"] if "matches no node" in warning]


@pytest.mark.parametrize(("rule", "on_cpu"), [("HardSwish", ["HardSwish"]), ("Relu:t2", ["Identity", "Relu"])])
def test_the_partition_config_still_holds(tmp_path, rule, on_cpu):
    (tmp_path / "rules.txt").write_text(rule)
    flags = ("--rewrite", "--partition-config", tmp_path / "rules.txt")
    result = cut(tmp_path, chain("HardSwish", "Tanh", "Identity", "Relu"), npu(*OPS), FEED, *flags)
    assert result.ops_on("cpu") == on_cpu


def test_a_node_that_a_device_lists_by_name_stays(tmp_path):
    devices = [{"name": "npu", "ops": list(OPS)}, {"name": "dsp", "ops": [], "nodes": ["n1"], "launch_ms": 1}, CPU]
    result = cut(tmp_path, chain("Tanh", "HardSwish"), devices, FEED, "--rewrite")
    assert result.ops_on("dsp") == ["HardSwish"]


def test_copies_go_but_the_outputs_keep_their_names(tmp_path):
    text = "g (float[4,64] x) => (float[4,64] a) { i = Identity(x) t = Tanh(i) d, m = Dropout(t) a = Identity(d) }"
    assert cut(tmp_path, model_from(text), npu("Tanh"), FEED, "--rewrite").layout == [("npu", ["Tanh"])]


def test_a_copy_between_two_outputs_stays(tmp_path):
    text = "g (float[4,64] x) => (float[4,64] a, float[4,64] b) { a = Tanh(x) [copy] b = Identity(a) }"
    assert "Identity" in reasons(cut(tmp_path, model_from(text), npu("Tanh"), FEED, "--rewrite"))["copy"]


@pytest.mark.slow
def test_the_same_request_gives_the_same_bytes(tmp_path):
    model = saved(chain("Tanh", "HardSwish", "Neg", "HardSigmoid", "Tanh"), tmp_path)
    first = partition(model, npu(*OPS), tmp_path / "a", "--rewrite")
    flags = ["--devices", tmp_path / "a.devices.json", "--out", tmp_path / "b", "--rewrite", "--json"]
    again = subprocess.check_output([sys.executable, "-m", "partita", "partition", model, *flags])
    assert json.loads(again)["sha256"] == first["sha256"]
    assert first["id"] != partition(model, npu(*OPS), tmp_path / "c")["id"]


def test_a_json_graph_is_never_rewritten(tmp_path):
    plan = partition(json.loads(example_bytes("two-branches.graph.json")), [CPU], tmp_path / "out", "--rewrite")
    assert any("never rewritten" in warning for warning in plan["warnings"])


def test_approximate_needs_rewrite(tmp_path):
    assert "--rewrite" in refusal(tmp_path, chain("Erf"), "--approximate")


@pytest.mark.slow
def test_the_server_rewrites_too():
    files = {
        "model": chain("Tanh", "Erf", "Tanh").SerializeToString(),
        "devices": json.dumps({"devices": npu(*OPS, launch_ms=1)}).encode(),
    }
    reply = shared_server().http.post("/v1/partitions", files=files, data={"rewrite": "true", "approximate": "true"})
    assert [rewrite["rule"] for rewrite in reply.json()["rewrites"]] == ["erf-by-tanh"]
