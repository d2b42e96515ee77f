import copy
import shlex

import pytest

from benchmarks.real_models import download
from partita import explain, report
from partita import partition as partition_function
from partita.bundles.opened_plan import open_plan
from tests.support.command import partita, partition
from tests.support.json_graphs import CPU, ONE_MS, chain, npu, random_graph
from tests.support.onnx_models import floats, model_from, saved

FASTER = {"npu": 0.25, "cpu": 1}


def advice_on(folder, model, devices, *flags, asking=()):
    partition(model, devices, folder / "bundle", *flags)
    return partita("explain", folder / "bundle", "--json", *asking).json()["advice"]


def edited(devices, change):
    devices = copy.deepcopy(devices)
    for device in devices:
        if change and device["name"] == change["device"]:
            if change["add_ops"]:
                device["ops"] = [*device.get("ops", []), *change["add_ops"]]
            device["except_ops"] = [op for op in device.get("except_ops", []) if op not in change["remove_except_ops"]]
            for name in change["remove_fields"]:
                del device[name]
            device.update(change["set_fields"])
    return devices


def assert_kept(folder, advice, suggestion, model, devices, *flags):
    """Follows a suggestion as a user would."""
    added = shlex.split(" ".join(suggestion["flags"]))
    plan = partition(model, edited(devices, suggestion["change"]), folder / "followed", *flags, *added)
    reached = plan["predicted"]["latency_ms" if advice["objective"] == "latency" else "period_ms"]
    assert suggestion["basis"] == "replanned"
    assert reached == suggestion["after_ms"]
    assert advice["ms"] - reached == pytest.approx(suggestion["gain_ms"])
    assert advice["subgraphs"] - len(plan["subgraphs"]) == suggestion["subgraphs_saved"]


def of_kind(advice, kind):
    return [each for each in advice["suggestions"] if each["kind"] == kind]


@pytest.mark.slow
@pytest.mark.downloads
def test_following_the_first_advice_on_minilm_gives_its_gain(tmp_path):
    model = download("minilm")
    sizes = ["--dim", "batch_size=1", "--dim", "sequence_length=128"]
    advice = advice_on(tmp_path, model, "qnn-htp", *sizes)
    first = advice["suggestions"][0]
    assert first["change"]["add_ops"] == ["Erf"]
    assert first["gain_ms"] > 0
    assert_kept(tmp_path, advice, first, model, [{"name": "qnn-htp", "preset": "qnn-htp"}, CPU], *sizes)
    (note,) = [note for note in advice["notes"] if "preset" in note]
    (tmp_path / "devices.yaml").write_text(note.partition("file: ")[2])
    assert (
        partition(model, tmp_path / "devices.yaml", tmp_path / "noted", *sizes)["predicted"]["latency_ms"]
        == first["after_ms"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_every_replanned_suggestion_keeps_its_promise(tmp_path, seed):
    graph = random_graph(seed, 20, "abcde")
    for each in graph["nodes"]:
        each["cost_ms"] = FASTER
    devices = [npu("a", "b", except_ops=["b"], launch_ms=0.4, count=1 + seed % 2, max_weight_bytes=60 + 20 * seed), CPU]
    flags = ("--partitioner", ("greedy-first-support", "branch-parallel")[seed >= 4])
    flags += ("--objective", ("latency", "throughput")[seed % 3 == 0])
    advice = advice_on(tmp_path, graph, devices, *flags)
    exact = [each for each in advice["suggestions"] if each["change"]]
    assert exact
    assert [each["gain_ms"] for each in exact] == sorted((each["gain_ms"] for each in exact), reverse=True)
    for suggestion in exact:
        assert_kept(tmp_path, advice, suggestion, graph, devices, *flags)


@pytest.mark.parametrize("strategy", ["greedy-first-support", "cost-based"])
def test_operators_that_pay_only_together_are_one_suggestion(tmp_path, strategy):
    graph = chain("big", "mean", "sqrt", "big", cost_ms={"npu": 1, "cpu": 1})
    graph["nodes"][0]["cost_ms"] = graph["nodes"][3]["cost_ms"] = {"npu": 1, "cpu": 50}
    devices, flags = [npu("big", launch_ms=3), CPU], ("--partitioner", strategy)
    advice = advice_on(tmp_path, graph, devices, *flags)
    (only,) = advice["suggestions"]
    assert (only["change"]["add_ops"], only["gain_ms"], only["subgraphs_saved"]) == (["mean", "sqrt"], 3, 2)
    assert only["how"] == "In the devices file, under npu: add mean, sqrt to ops."
    assert_kept(tmp_path, advice, only, graph, devices, *flags)


@pytest.mark.slow
def test_a_search_is_screened_unless_asked_for(tmp_path):
    graph = chain(*["a"] * 200, *["b"] * 200, cost_ms=FASTER)
    devices, flags = [npu("a"), CPU], ("--partitioner", "cost-based")
    (screened,) = advice_on(tmp_path, graph, devices, *flags)["suggestions"]
    assert (screened["basis"], screened["gain_ms"]) == ("screened", 150)
    advice = advice_on(tmp_path, graph, devices, *flags, asking=("--replan", 1))
    assert_kept(tmp_path, advice, advice["suggestions"][0], graph, devices, *flags)


def test_a_plug_in_named_by_a_bundle_is_never_loaded(tmp_path):
    plug_in = tmp_path / "mine.py"
    plug_in.write_text(
        "from partita import ModelPartitioner, Placement\n"
        "class Mine(ModelPartitioner):\n"
        "    name = 'greedy-first-support'\n"
        "    def place(self, problem):\n"
        "        return Placement({node.name: problem.candidates(node)[0] for node in problem.nodes})\n"
    )
    partition(chain("a", "b", cost_ms=FASTER), [npu("a"), CPU], tmp_path / "bundle", "--partitioner", f"{plug_in}:Mine")
    plug_in.write_text(f"open({str(tmp_path / 'loaded')!r}, 'w')")
    advice = partita("explain", tmp_path / "bundle", "--json", "--replan", 3).json()["advice"]
    assert not (tmp_path / "loaded").exists()
    assert [(each["basis"], each["gain_ms"]) for each in advice["suggestions"]] == [("screened", 0.75)]
    assert "was not run" in advice["notes"][0]


def test_a_plan_slower_than_the_fallback_gets_a_warning_and_a_strategy(tmp_path):
    graph, devices = chain("a", "b", "a", "b", cost_ms=FASTER), [npu("a", launch_ms=5), CPU]
    advice = advice_on(tmp_path, graph, devices)
    assert advice["fallback_alone_ms"] == 4
    assert "slower than the fallback alone: 12.5 ms against 4 ms" in advice["warnings"][0]
    first = advice["suggestions"][0]
    assert (first["flags"], first["set_options"]) == (["--partitioner cost-based"], {"partitioner": "cost-based"})
    assert_kept(tmp_path, advice, first, graph, devices)


def test_limits_and_pins_are_priced(tmp_path):
    graph, devices = chain("a", "a", "a", cost_ms=FASTER, weight_bytes=10), [npu("a", max_weight_bytes=15), CPU]
    advice = advice_on(tmp_path, graph, devices)
    raised, added = advice["suggestions"]
    assert [each["change"]["set_fields"] for each in (raised, added)] == [{"max_weight_bytes": 30}, {"count": 2}]
    for each in (raised, added):
        assert_kept(tmp_path, advice, each, graph, devices)
    (unpinned,) = advice_on(tmp_path, graph, [npu("a"), CPU], "--pin", "n1=cpu")["suggestions"]
    assert (unpinned["how"], unpinned["gain_ms"], unpinned["subgraphs"]) == ("Leave out --pin n1=cpu.", 0.75, 1)
    assert unpinned["set_options"] == {"pin": []}


def test_a_faster_link_keeps_its_latency(tmp_path):
    graph = chain("a", cost_ms=FASTER) | {"tensors": {"x": {"bytes": 10**6}}}
    devices = [npu("a", link={"gb_per_s": 2, "latency_ms": 0.01}), CPU]
    advice = advice_on(tmp_path, graph, devices)
    (faster,) = advice["suggestions"]
    assert (faster["kind"], faster["gain_ms"]) == ("hardware", pytest.approx(0.25))
    assert faster["how"] == "In the devices file, under npu: set link: {gb_per_s: 4.0, latency_ms: 0.01}."
    assert_kept(tmp_path, advice, faster, graph, devices)


@pytest.mark.slow
def test_a_gain_that_takes_a_search_is_found_and_called_a_floor(tmp_path):
    graph, devices = chain(*["a"] * 360, cost_ms={"npu": 1, "cpu": 1000}), [npu("a", count=2), CPU]
    partition(graph, devices, tmp_path / "bundle", "--partitioner", "cost-based", "--objective", "throughput")
    explained = explain(tmp_path / "bundle")
    (added,) = explained.advice.suggestions
    assert (added.change.set_fields, added.is_floor, added.after_ms) == ({"count": 3}, True, 120)
    assert "Gains at least 60 ms (33.3%): 120 ms in 3 subgraphs; a floor" in explained.text()
    assert "Saves at least 60 ms" in report(tmp_path / "bundle").content.decode()


def test_a_gain_under_a_hundredth_is_not_shown(tmp_path):
    graph = chain("a", "b", "a", "c", "d", cost_ms=FASTER)
    graph["nodes"][0]["cost_ms"] = {"npu": 100, "cpu": 1000}
    (only,) = advice_on(tmp_path, graph, [npu("a"), CPU])["suggestions"][1:]
    assert (only["change"]["add_ops"], only["saves_time"], only["subgraphs_saved"]) == (["b"], False, 2)
    assert "    Saves 2 subgraphs, and leaves 2; planned again." in partita("explain", tmp_path / "bundle").out
    assert "0.75 ms" not in report(tmp_path / "bundle").content.decode().partition('id="advice"')[2].partition("</s")[0]


@pytest.mark.parametrize(
    ("inputs", "flags"),
    [
        ("float[n, m] a, float[n, m] b, float[n, m] c, float[n, m] d", "--dim n=2 --dim m=3"),
        ("float[n, m] a, float[n, ?] b, float[n, m] c, float[n, m] d", "--shape b=2x3 --dim m=3"),
        ("float[n, m] a, float[2, 3] b, float[2, 3] c, float[2, 3] d", "--shape a=2x3"),
    ],
)
def test_the_fewest_flags_fix_the_shapes_and_the_fields_do_the_same(tmp_path, inputs, flags):
    model = saved(model_from(f"g ({inputs}) => (float[n, m] y) {{ y = Sum(a, b, c, d) }}"), tmp_path)
    devices, sizes = [npu("Sum", static_shapes_only=True), CPU], ["n=2", "m=3", *["b[1]=3"] * ("?" in inputs)]
    advice = advice_on(tmp_path, model, devices, *(f"--assume={each}" for each in sizes))
    (fixed,) = of_kind(advice, "static-shapes")
    assert fixed["how"] == f"Add {flags}, with your own sizes, in place of --assume."
    plan = partition_function(model, devices, **{"assume": sizes} | fixed["set_options"] | fixed["add_options"])
    assert [subgraph.device for subgraph in plan.subgraphs] == ["npu"]


def test_an_edit_that_makes_a_twin_of_the_fallback_states_its_speeds(tmp_path):
    model = saved(model_from("g (float[64, 64] x) => (float[64, 64] y) { a = Relu(x) y = Erf(a) }"), tmp_path)
    devices = [{"name": "npu", "ops": "*", "except_ops": ["Erf"]}, CPU]
    advice = advice_on(tmp_path, model, devices)
    assert_kept(tmp_path, advice, advice["suggestions"][0], model, devices)


def test_fixing_a_shape_is_said_to_do_more_than_an_operator(tmp_path):
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        m = MatMul(x, w)  s = Shape(x)  r = Reshape(m, s)  y = Relu(r)
    }"""
    model = saved(model_from(text, w=floats(64, 64)), tmp_path)
    devices = [npu("MatMul", "Reshape", "Relu", static_shapes_only=True), CPU]
    advice = advice_on(tmp_path, model, devices)
    (fixed,) = of_kind(advice, "static-shapes")
    assert fixed["basis"] == "estimate"
    assert fixed["flags"][0] in advice["warnings"][0]
    plan = partition(model, devices, tmp_path / "fixed", *shlex.split(fixed["flags"][0]))
    assert len(plan["subgraphs"]) == fixed["subgraphs"] == 1
    assert plan["predicted"]["latency_ms"] == pytest.approx(fixed["after_ms"])
    assert_kept(tmp_path, advice, advice["suggestions"][0], model, devices)


def test_sizes_that_data_decides_are_not_promised_to_be_fixed(tmp_path):
    text = "g (float[n] x) => (float[1, k] y) { i = NonZero(x)  f = Cast<to = 1>(i)  y = Relu(f) }"
    devices = [npu("Cast", "Relu", static_shapes_only=True), CPU]
    assert not of_kind(advice_on(tmp_path, saved(model_from(text), tmp_path), devices), "static-shapes")


def test_a_body_needs_all_its_operators(tmp_path):
    text = """g (bool c, float[64, 64] x) => (float[64, 64] y) {
        y = If(c) <then_branch = t () => (float[64, 64] a) { a = Erf(x) },
                   else_branch = e () => (float[64, 64] b) { b = Relu(x) }>
    }"""
    model, devices = saved(model_from(text), tmp_path), [npu("Relu"), CPU]
    advice = advice_on(tmp_path, model, devices)
    assert advice["suggestions"][0]["change"]["add_ops"] == ["Erf", "If"]
    assert_kept(tmp_path, advice, advice["suggestions"][0], model, devices)


def test_rewriting_is_offered_where_it_would_help(tmp_path):
    text = "g (float[64, 256] x) => (float[64, 256] y) { y = LayerNormalization(x, w, b) }"
    model = saved(model_from(text, w=floats(256), b=floats(256)), tmp_path)
    devices = [npu("ReduceMean", "Sub", "Mul", "Add", "Sqrt", "Div", "Pow", memory_gb_per_s=1000), CPU]
    advice = advice_on(tmp_path, model, devices)
    (offer,) = of_kind(advice, "rewrite")
    assert (offer["flags"], offer["basis"]) == (["--rewrite"], "estimate")
    assert partition(model, devices, tmp_path / "rewritten", "--rewrite")["predicted"]["latency_ms"] < advice["ms"]
    assert not of_kind(partita("explain", tmp_path / "rewritten", "--json").json()["advice"], "rewrite")


def test_a_bundle_remembers_that_rewriting_was_on_even_if_it_changed_nothing(tmp_path):
    partition(chain("a"), [CPU], tmp_path / "bundle", "--rewrite")
    assert open_plan(tmp_path / "bundle").problem.options["rewrite"]


def test_a_plan_that_nothing_helps_says_so(tmp_path):
    partition(chain("a", **ONE_MS), [CPU], tmp_path / "bundle")
    assert partita("explain", tmp_path / "bundle").out.endswith("No change that was tried helps.\n")
