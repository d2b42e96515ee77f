"""`ask_provider`: support is what the provider answers, and the plan is repaired until its pieces load."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import partita
from tests.support import command
from tests.support.asked_devices import asking, ops_on, reasons, use_mock
from tests.support.onnx_models import floats, model_from, saved
from tests.support.onnx_oracle import assert_same, run_bundle, run_whole

pytestmark = pytest.mark.slow


def chain(*ops, size="2"):
    names = ["x", *(f"t{index}" for index in range(len(ops) - 1)), "y"]
    body = " ".join(f"{names[index + 1]} = {op}({names[index]})" for index, op in enumerate(ops))
    return model_from(f"net (float[{size},4] x) => (float[{size},4] y) {{ {body} }}")


def failure(model, devices, **options):
    with pytest.raises(partita.PartitaError) as caught:
        partita.partition(model, devices, **options)
    return caught.value


def test_the_cpu_takes_all_that_the_file_leaves_it_and_is_strict(tmp_path):
    model, earlier = chain("Relu", "Erf", "Neg"), set(psutil.Process().children())
    with ThreadPoolExecutor(1) as pool:
        plan = pool.submit(partita.partition, model, asking("cpu", except_ops=["Erf"]), out=tmp_path / "b").result()
    assert (ops_on(plan, "npu"), ops_on(plan, "cpu")) == (["Relu", "Neg"], ["Erf"])
    assert [instance.runtime.strict for instance in plan.instances] == [True, None]
    assert plan.warnings[-1].startswith("The answers for npu are those of the CPU")
    assert partita.verify(tmp_path / "b", model).ok
    assert {path.name for path in (tmp_path / "b").iterdir()} == {"plan.json", *plan.sha256}
    assert not [child for child in set(psutil.Process().children()) - earlier if "load_tester" in str(child.cmdline())]


def test_a_provider_that_takes_nothing_gets_nothing_and_fails_the_gate():
    # onnxruntime inlines the HardSwish, so that no declined node has its name.
    plan = partita.partition(chain("Relu", "HardSwish"), asking("azure"), require_device="npu")
    assert not ops_on(plan, "npu")
    assert not plan.ok
    assert "its provider declines it" in plan.warnings[0]
    assert "took no node and gave no reason" in plan.warnings[-1]


def test_an_operator_that_onnxruntime_lacks_is_found_among_the_others(tmp_path):
    text = "net (float[4] x) => (float[4] y) <float[4] b> { a = Relu(x) b = own.Magic(a) c = Neg(b) y = Abs(c) }"
    plan = partita.partition(model_from(text, domains=["own"]), asking("cpu"), out=tmp_path / "b")
    assert ops_on(plan, "cpu") == ["own:Magic"]
    assert "not a registered function" in reasons(partita.explain(tmp_path / "b", advice=False))["own:Magic"]


def test_a_node_that_is_declined_only_in_its_piece_is_moved_and_its_like_stay(tmp_path, monkeypatch):
    use_mock(monkeypatch, lacks=["Erf"], lacks_at_a_cut=["Neg", "Abs"])
    model = chain("Relu", "Neg", "Erf", "Neg", "Abs", "Tanh")
    plan = partita.partition(model, asking(), out=tmp_path / "b")
    assert [subgraph.ops for subgraph in plan.subgraphs] == [["Relu", "Neg"], ["Erf", "Neg", "Abs"], ["Tanh"]]
    feed = {"x": floats(2, 4)}
    assert_same(run_bundle(tmp_path / "b", feed), run_whole(model, feed))
    compared = {each.partitioner: each.figures for each in partita.compare(model, asking()).results}
    assert compared["greedy-first-support"].fallback_nodes == 3


@pytest.mark.parametrize(
    ("habits", "moved", "reason"),
    [
        ({"fails_on": ["Erf"]}, ["Erf", "Erf"], "loading fails: Can't compile the subgraph"),
        ({"renames": ["Erf"]}, ["Erf", "Erf"], "other nodes, and Erf stays on the CPU"),
        ({"fails_on_both": ["Neg", "Abs"]}, ["Abs"], 'together with "Neg", loading fails'),
        ({"fails_on_both": ["Relu", "Tanh"]}, ["Tanh"], "with the nodes before it, loading fails"),
    ],
)
def test_a_fault_that_names_no_node_is_traced_to_one(tmp_path, monkeypatch, habits, moved, reason):
    use_mock(monkeypatch, **habits)
    plan = partita.partition(chain("Relu", "Erf", "Neg", "Abs", "Erf", "Tanh"), asking(), out=tmp_path / "b")
    assert ops_on(plan, "cpu") == moved
    assert reason in reasons(partita.explain(tmp_path / "b", advice=False))[moved[0]]


def test_arithmetic_on_a_shape_stays_with_it_unless_it_is_pinned(tmp_path, monkeypatch):
    use_mock(monkeypatch, lacks=["Shape", "Expand"])
    text = "net (float[n] x) => (float[?] y) { a = Relu(x) s = Shape(a) t = Abs(s) u = Max(t, s) y = Expand(a, u) }"
    plan = partita.partition(model_from(text), asking(), out=tmp_path / "b")
    assert [subgraph.ops for subgraph in plan.subgraphs] == [["Relu"], ["Shape", "Abs", "Max", "Expand"]]
    assert "only computes on a shape" in reasons(partita.explain(tmp_path / "b", advice=False))["Max"]
    assert ops_on(partita.partition(model_from(text), asking(), pin={"Abs": "npu"}), "npu") == ["Relu", "Abs", "Max"]


@settings(max_examples=8)
@given(st.lists(st.tuples(st.sampled_from(["Add", "Sub", "Mul", "Max"]), st.integers(0, 20)), min_size=4))
def test_no_piece_of_a_random_graph_keeps_a_node_that_would_be_declined(tmp_path_factory, steps):
    names = ["x", *(f"t{index}" for index in range(len(steps) - 1)), "y"]
    body = [f"{names[at]} = {op}({names[at - 1]}, {names[other % at]})" for at, (op, other) in enumerate(steps, 1)]
    model, bundle = model_from(f"net (float[4] x) => (float[4] y) {{ {' '.join(body)} }}"), tmp_path_factory.mktemp("b")
    with pytest.MonkeyPatch.context() as patch:
        use_mock(patch, lacks=["Max"], lacks_at_a_cut=["Sub"])
        plan = partita.partition(model, asking(), out=bundle)
    assert not {"Add", "Mul"} & {*ops_on(plan, "cpu")}
    for subgraph in plan.subgraphs:
        for node in onnx.load(bundle / subgraph.file).graph.node if subgraph.device == "npu" else ():
            assert node.op_type != "Max"
            assert node.op_type != "Sub" or not {*node.input} & {*subgraph.input_names} - {"x"}
    assert_same(run_bundle(bundle, {"x": floats(4)}), run_whole(model, {"x": floats(4)}))


def test_the_id_covers_the_version_and_the_answers(monkeypatch):
    ids = []
    for habits in ({}, {}, {"version": "1.1"}, {"lacks": ["Erf"]}):
        use_mock(monkeypatch, **habits)
        ids.append(partita.partition(chain("Relu", "Erf"), asking()).id)
    assert ids[0] == ids[1]
    assert len(set(ids)) == 3


def test_the_bundle_is_explained_without_the_provider(tmp_path, monkeypatch):
    model, before, after = chain("Relu", "Erf", "Neg"), tmp_path / "before", tmp_path / "after"
    with monkeypatch.context() as patch:
        for bundle, lacks in ((before, []), (after, ["Erf"])):
            use_mock(patch, lacks=lacks)
            partita.partition(model, asking(), out=bundle)
    explained = partita.explain(after)
    assert reasons(explained) == {"Erf": "its provider declines it"}
    [advice] = [each for each in explained.advice.suggestions if each.kind == "support"]
    assert advice.subgraphs == 1
    assert "to ops" not in advice.how
    assert "its provider declines it" in partita.diff(before, after).text()
    assert b"its provider declines it" in partita.report(after).content
    assert "onnxruntime_ep_mock" not in sys.modules


def test_rewriting_asks_about_its_new_nodes_and_tries_another_rule(tmp_path, monkeypatch):
    use_mock(monkeypatch, lacks=["HardSwish", "HardSigmoid", "Softsign", "Div", "Reciprocal", "Pow"])
    model = chain("Tanh", "HardSwish", "Tanh", "Softsign", size="4096")
    plan = partita.partition(model, asking(launch_ms=0.01), rewrite=True, out=tmp_path / "b")
    assert [rewrite.ops for rewrite in plan.rewrites] == [["HardSwish"]]
    assert not {"HardSigmoid", "Div"} & {*ops_on(plan, "npu")}
    assert "its provider declines it" in plan.skipped_rewrites[0].reason
    feed = {"x": floats(4096, 4)}
    assert_same(run_bundle(tmp_path / "b", feed), run_whole(model, feed))


@pytest.mark.parametrize(
    ("habit", "words"), [("crashes_on", "crashed while it was asked"), ("hangs_on", "raise ask_timeout_s")]
)
def test_a_crash_or_a_hang_is_a_clear_error(tmp_path, monkeypatch, habit, words):
    use_mock(monkeypatch, **{habit: ["Erf"]})
    devices = command.write_json(tmp_path / "devices.json", asking(ask_timeout_s=2 if habit == "hangs_on" else 200))
    model = saved(chain("Relu", "Erf"), tmp_path)
    outcome = command.partita("partition", model, "--devices", devices, "--out", tmp_path / "b")
    assert (outcome.status, outcome.out) == (1, "")
    assert words in outcome.err
    assert '"mock" of device "npu"' in outcome.err
    assert {path.name for path in tmp_path.iterdir()} == {"devices.json", "model.onnx"}


def test_what_except_ops_names_is_never_shown_to_the_provider(tmp_path, monkeypatch):
    use_mock(monkeypatch, crashes_on=["Erf"])
    devices = command.write_json(tmp_path / "devices.json", asking(except_ops=["Erf"]))
    words = ("partition", saved(chain("Relu", "Erf"), tmp_path), "--devices", devices, "--out", tmp_path / "b")
    assert [each["ops"] for each in command.partita(*words, "--json").json()["subgraphs"]] == [["Relu"], ["Erf"]]


def test_a_compiled_node_is_never_shown_to_the_provider(tmp_path, monkeypatch):
    use_mock(monkeypatch, crashes_on=["EPContext", "Hidden"])
    text = """net (float[4] x) => (float[4] y) <float[4] a, float[4] b> {
        a = com.microsoft.EPContext <ep_cache_context = "other.bin", embed_mode = 0> (x) b = own.Hidden(a) y = Relu(b) }
        <domain: "own", opset_import: ["com.microsoft": 1]> Hidden (p) => (q) { q = com.microsoft.EPContext(p) }"""
    plan = partita.partition(model_from(text, domains=["com.microsoft", "own"]), asking())
    assert ops_on(plan, "npu") == ["Relu"]


def test_nor_is_a_function_that_has_its_name():
    text = """net (float[4] x) => (float[4] y) { a = own.EPContext(x) y = Relu(a) }
        <domain: "own", opset_import: ["": 17]> EPContext (p) => (q) { q = Neg(p) }"""
    model = model_from(text, domains=["own"])
    assert ops_on(partita.partition(model, asking("cpu")), "npu") == ["Neg", "Relu"]
    # A call that a device names is not inlined.
    devices = [asking("cpu")[0], {"name": "cpu", "ops": ["own:EPContext"]}]
    assert ops_on(partita.partition(model, devices), "npu") == ["Relu"]


def test_a_weight_that_grew_is_not_blamed_on_the_provider():
    text = """net (float[2, 64] x) => (float[2, 64] y) <float one = {1}, int64[2] shape = {64, 64}> {
        w = Expand(one, shape) y = MatMul(x, w) }"""
    plan = partita.partition(model_from(text), asking("cpu"))
    assert "isn't asked about nodes that compute weights" in " ".join(plan.warnings)


def test_an_option_that_may_name_a_file_needs_provider_option(tmp_path, monkeypatch):
    use_mock(monkeypatch)
    model, devices = chain("Relu"), asking(options={"library": "/opt/vendor.so"})
    assert failure(model, devices).code == "untrusted-option"
    partita.partition(model, devices, provider_option={"npu.library": "/opt/mine.so"}, out=tmp_path / "b")
    assert "mine.so" not in json.dumps([path.read_text() for path in (tmp_path / "b").glob("*.json")])


def test_bad_requests_name_their_fix(monkeypatch):
    assert "in place of ops" in failure(chain("Relu"), asking("cpu", ops=["Relu"])).message
    assert "list the ops" in failure({"inputs": ["x"], "outputs": ["x"], "nodes": []}, asking("cpu")).message
    assert failure(chain("Relu"), asking("nonesuch")).code == "missing-provider"
    use_mock(monkeypatch, fails_on=["Relu"])
    assert "doesn't start" in failure(chain("Neg"), asking()).message


def test_a_model_without_nodes_has_nothing_to_ask():
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]> net (float[4] x) => (float[4] x) {}')
    assert partita.partition(model, asking("cpu")[:1]).outputs == ["x"]
