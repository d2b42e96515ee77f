"""How findings bind a plan, how `probe` saves them, and how they are shown."""

import re

import numpy as np
import pytest
import yaml

import partita
from tests.support import command
from tests.support.asked_devices import asking, ops_on
from tests.support.onnx_models import CPU, floats, model_from, refusal, saved
from tests.support.report_text import words_of

pytestmark = pytest.mark.slow

SPEEDS = {"gflops": 1000, "memory_gb_per_s": 100, "launch_ms": 0.001, "link": {"gb_per_s": 100}}
SLOW_CPU = CPU | {"gflops": 1, "memory_gb_per_s": 1, "launch_ms": 0}
PROBED = asking("cpu", computes_in=["float16"])
"""The CPU's provider stands in for the device, so a piece on it is right wherever the emulation overflows."""


def narrowing(name="npu", **fields):
    return {"name": name, "ops": "*", "computes_in": ["float16"], **SPEEDS, **fields}


def with_norm(gain=300, rows=4):
    """An RMS norm between two products. With the default gain, its square overflows float16."""
    text = f"""g (float[{rows},32] x) => (float[{rows},32] y) {{
        [first] h = MatMul(x, w)
        [square] squares = Mul(h, h)
        [mean] mean = ReduceMean(squares, axes)
        [add] sum = Add(mean, epsilon)
        [root] root = Sqrt(sum)
        [divide] normed = Div(h, root)
        [second] z = MatMul(normed, v)
        [last] y = Abs(z)
    }}"""
    weights = {"w": gain * floats(32, 32), "v": floats(32, 32, seed=1) / 8}
    return model_from(text, axes=np.array([-1]), epsilon=np.float32(1e-5), **weights)


def shown_wrong(*nodes):
    """Findings that only a device could have shown, which therefore hold for any model."""
    kept_off = {name: {"cause": "wrong-result", "tensor": "y", "basis": "device"} for name in nodes}
    return {"model_sha256": "0", "basis": "device", "min_sqnr_db": 30, "kept_off": kept_off}


def nodes_on(plan, device="npu"):
    return {name for each in plan.all_subgraphs if each.device == device for name in each.nodes}


def finding_warnings(plan):
    return [each for each in plan.warnings if each.startswith("The findings saved")]


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """The folder with the bundles "right" and "unchecked" of the overflowing model, on a device that lacks Abs."""
    folder = tmp_path_factory.mktemp("findings")
    devices = [narrowing(except_ops=["Abs"]), SLOW_CPU]
    partita.partition(with_norm(), devices, out=folder / "right")
    partita.partition(with_norm(), devices, min_sqnr_db="none", out=folder / "unchecked")
    return folder


def test_a_plan_without_a_narrowing_device_has_no_accuracy(tmp_path):
    plan = command.partition(saved(with_norm(), tmp_path), [CPU], tmp_path / "bundle")
    assert plan["accuracy"] is None
    assert "ccuracy" not in partita.explain(tmp_path / "bundle").text()


def test_a_device_that_narrows_only_integers_needs_no_samples_for_an_output_of_zeros():
    model = model_from("g (float[4] x) => (float[4] y) { [zeros] y = Sub(x, x) }")
    assert nodes_on(partita.partition(model, [narrowing(computes_in=["int32"]), CPU])) == {"zeros"}


@pytest.mark.parametrize(
    ("support", "options"),
    [
        ({}, {}),
        ({"ops": ["MatMul"], "nodes": ["last"]}, {}),
        ({"except_ops": ["Abs"]}, {"rewrite": True}),
        ({}, {"rewrite": True}),
        ({}, {"partitioner": "cost-based"}),
        ({}, {"variant": ["one:rows=1", "many:rows=4"]}),
    ],
    ids=str,
)
def test_nothing_gets_a_node_back_onto_the_device(support, options):
    def last_nodes(**fields):
        plan = partita.partition(with_norm(1, "rows"), [narrowing(**support, **fields), SLOW_CPU], **options)
        return {name for name in nodes_on(plan) if name.startswith("last")}

    assert last_nodes()
    assert not last_nodes(findings=shown_wrong("last"))


@pytest.mark.parametrize("named", ["product", "quantize"])
def test_a_finding_for_any_node_of_a_quantized_unit_keeps_off_all_of_it(named):
    text = """g (uint8[4,8] x) => (uint8[4,8] y) {
        a = DequantizeLinear(x, scale, zero)
        b = DequantizeLinear(w, scale, zero)
        [product] c = MatMul(a, b)
        [quantize] y = QuantizeLinear(c, scale, zero)
    }"""
    model = model_from(text, scale=np.float32(0.125), zero=np.uint8(0), w=np.eye(8, dtype=np.uint8))
    assert "MatMul" in ops_on(partita.partition(model, [narrowing(), CPU]), "npu")
    assert not nodes_on(partita.partition(model, [narrowing(findings=shown_wrong(named)), CPU]))


def test_the_device_gets_no_copy_of_a_weight_node_that_it_would_get_wrong():
    text = "g (float[4,8] x) => (float[4,8] y) { [weight] t = Tanh(w)\n [product] y = MatMul(x, t) }"
    model = model_from(text, w=floats(8, 8))
    assert nodes_on(partita.partition(model, [narrowing(), CPU])) == {"weight", "product"}
    assert nodes_on(partita.partition(model, [narrowing(findings=shown_wrong("weight")), CPU])) == {"product"}


@pytest.mark.parametrize(
    ("devices", "flags", "fix"),
    [
        ([narrowing(), CPU], ["--pin", "square=npu"], '"square" can\'t leave'),
        ([narrowing()], [], "add a last one"),
        ([narrowing(), narrowing("dsp")], [], "add a last one"),
    ],
    ids=["pinned", "alone", "two"],
)
def test_a_node_that_cannot_leave_is_an_error_that_names_the_ways_out(tmp_path, devices, flags, fix):
    message = refusal(tmp_path, with_norm(), *flags, devices=devices, status=3)
    assert fix in message
    assert "--min-sqnr-db none" in message
    plan = command.partition(tmp_path / "model.onnx", devices, tmp_path / "bundle", *flags, "--min-sqnr-db", "none")
    assert plan["accuracy"] is None
    assert "square" in plan["subgraphs"][0]["nodes"]


@pytest.mark.parametrize(
    ("others", "flags", "fix"),
    [([CPU], ["--pin", "last=npu"], "No pin or rule overrides accuracy"), ([], [], "Add a last device")],
    ids=["pinned", "alone"],
)
def test_so_is_one_with_a_saved_finding(tmp_path, others, flags, fix):
    devices = [narrowing(findings=shown_wrong("last")), *others]
    message = refusal(tmp_path, with_norm(1), *flags, devices=devices, status=3)
    assert all(words in message for words in ('node "last"', 'computes "y" wrongly', fix, "--min-sqnr-db none"))


def test_explain_names_the_tensor_and_the_fault(bundles):
    explanation = partita.explain(bundles / "right")
    (reason,) = next(node for node in explanation.nodes if node.name == "square").reasons
    assert (reason.cause, reason.fault, reason.tensor) == ("accuracy", "overflow", "squares")
    kept_off = {name for group in explanation.groups if group.cause == "accuracy" for name in group.nodes}
    assert explanation.accuracy.kept_off == {"npu": len(kept_off)}
    assert f"Not on npu, for accuracy: {len(kept_off)} nodes" in explanation.text()


def test_the_cost_and_the_gain_of_rescaling_are_those_of_real_plans(bundles):
    accuracy = partita.explain(bundles / "right", advice=False).accuracy
    devices = [narrowing(except_ops=["Abs"]), SLOW_CPU]
    unchecked = partita.partition(with_norm(), devices, min_sqnr_db="none")
    assert accuracy.unconstrained.ms == unchecked.predicted.latency_ms
    assert accuracy.unconstrained.subgraphs == len(unchecked.subgraphs) == 2
    assert len(partita.partition(with_norm(), devices, rewrite=True).subgraphs) <= accuracy.with_rewrite.subgraphs == 2


def test_every_view_shows_the_accuracy_and_its_basis(bundles):
    right, unchecked = bundles / "right", bundles / "unchecked"
    reached = f"{partita.explain(right, advice=False).accuracy.worst_db:.1f} dB"
    devices = command.write_json(bundles / "devices.json", {"devices": [narrowing(except_ops=["Abs"]), SLOW_CPU]})
    model = saved(with_norm(), bundles)
    partita.report(right, out=bundles / "report.html")
    in_full = [
        command.partita("partition", model, "--devices", devices, "--out", bundles / "again").out,
        partita.explain(right).text(),
        words_of((bundles / "report.html").read_text()),
    ]
    for text in (*in_full, partita.diff(unchecked, right).text(), partita.compare(model, devices).text()):
        assert reached in text
        assert "emulated, on made-up inputs" in text
    assert all(
        "4 subgraphs instead of 2" in text and "rescaling should give 2 subgraphs" in text for text in in_full[:2]
    )
    assert all(f"{plan} 2 " in re.sub(r"\S+ ms ", "", in_full[2]) for plan in ("by --rewrite", "regard to accuracy"))
    assert "Accuracy was not checked, though npu computes in float16." in partita.explain(unchecked).text()


def test_advice_leaves_out_the_nodes_that_are_kept_off_and_says_what_it_did_not_check(tmp_path):
    devices = [narrowing(except_ops=["Abs", "Sqrt"], findings=shown_wrong("root")), SLOW_CPU]
    partita.partition(with_norm(1), devices, out=tmp_path / "bundle")
    explanation = partita.explain(tmp_path / "bundle")
    assert "Sqrt" not in explanation.advice.model_dump_json()
    (support,) = [each for each in explanation.advice.suggestions if each.kind == "support"]
    assert (support.change.remove_except_ops, support.accuracy_unchecked) == (["Abs"], True)
    assert "not checked for accuracy" in explanation.text()


def test_probe_saves_what_an_emulation_found_on_the_samples(tmp_path):
    model, devices = with_norm(1), [narrowing(), CPU]
    result = partita.probe(model, devices, samples=[{"x": 300 * floats(4, 32)}], out=tmp_path / "probed.yaml")
    findings = yaml.safe_load((tmp_path / "probed.yaml").read_text())["devices"][0]["findings"]
    assert (findings["basis"], findings["samples"], result.accuracy.samples) == ("emulated", 1, 1)
    assert "square" in nodes_on(partita.partition(model, devices))
    plan = partita.partition(model, tmp_path / "probed.yaml")
    assert "square" not in nodes_on(plan)
    assert (plan.accuracy.basis, finding_warnings(plan)) == ("emulated", [])


def test_a_probed_file_gives_the_same_accuracy_whatever_the_nodes_are_called(tmp_path):
    model = with_norm()
    for node, name in zip(model.graph.node[1:], ("<<", "1e3", "null", "x: y # z"), strict=False):
        node.name = name
    accuracy = partita.probe(model, [narrowing(), SLOW_CPU], out=tmp_path / "probed.yaml").accuracy
    assert accuracy.kept_off == {"npu": 4}
    assert partita.partition(model, tmp_path / "probed.yaml").accuracy == accuracy


def test_probe_refuses_devices_of_which_there_is_nothing_to_save():
    with pytest.raises(partita.PartitaError, match="or accuracy to check"):
        partita.probe(with_norm(), [narrowing(), CPU], min_sqnr_db="none")


@pytest.fixture(scope="module")
def probed():
    return partita.probe(with_norm(rows="rows"), PROBED, dim={"rows": 4}, samples=[{"x": floats(4, 32)}])


def test_the_plan_that_was_probed_keeps_the_last_word_of_the_device(probed):
    plan = partita.partition(with_norm(rows="rows"), probed.devices, dim={"rows": 4})
    assert plan.accuracy == probed.accuracy
    assert (plan.accuracy.basis, plan.accuracy.samples, finding_warnings(plan)) == ("device", 1, [])
    assert "square" in nodes_on(plan)


@pytest.mark.parametrize(
    ("gain", "options", "doubt"),
    [
        (301, {}, "another model"),
        (300, {"min_sqnr_db": 35}, "a limit of only 30 dB"),
        (300, {"rewrite": True}, "a plan without --rewrite"),
        (300, {"pin": ["last=cpu"]}, "other pieces"),
        (300, {"samples": [{"x": floats(4, 32, seed=1)}]}, "other inputs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_other_plan_does(probed, gain, options, doubt):
    plan = partita.partition(with_norm(gain, "rows"), probed.devices, **{"dim": {"rows": 4}} | options)
    assert plan.accuracy.basis == "emulated"
    assert plan.accuracy.worst_db >= plan.accuracy.min_sqnr_db
    (warning,) = finding_warnings(plan)
    assert f"are for {doubt}" in warning


@pytest.mark.parametrize(("gain", "rows", "doubt"), [(2, 4, "another model"), (1, 2, "other sizes")])
def test_only_what_the_device_showed_is_kept_for_another_request(gain, rows, doubt):
    large = [{"x": 300 * floats(4, 32)}]
    devices = partita.probe(with_norm(1, "rows"), [narrowing(), CPU], dim={"rows": 4}, samples=large).devices
    assert "square" in devices[0]["findings"]["kept_off"]
    devices[0]["findings"]["kept_off"] |= shown_wrong("last")["kept_off"]
    plan = partita.partition(with_norm(gain, "rows"), devices, dim={"rows": rows})
    assert nodes_on(plan, "cpu") == {"last"}
    (warning,) = finding_warnings(plan)
    assert f"are for {doubt}" in warning
    assert "the 1 node that only the device showed" in warning


def test_rescaling_that_a_probe_chose_on_samples_needs_them_again():
    large = [{"x": 300 * floats(4, 32)}]
    devices = partita.probe(with_norm(1), [narrowing(), CPU], rewrite=True, samples=large).devices
    plan = partita.partition(with_norm(1), devices, rewrite=True, samples=large)
    assert plan.rewrites
    assert (len(plan.subgraphs), plan.accuracy.kept_off, finding_warnings(plan)) == (1, {}, [])
    (warning,) = finding_warnings(partita.partition(with_norm(1), devices, rewrite=True))
    assert "Give the same --samples" in warning


def test_a_probe_that_chose_to_rescale_is_followed_though_the_emulation_would_do_without():
    devices = partita.probe(with_norm(), [narrowing(), CPU], rewrite=True).devices
    devices[0]["findings"]["kept_off"] = shown_wrong("square", "mean", "add", "root")["kept_off"]
    assert partita.partition(with_norm(), devices, rewrite=True).rewrites
    devices[0]["findings"]["rescaled"] = False
    assert not partita.partition(with_norm(), devices, rewrite=True).rewrites
