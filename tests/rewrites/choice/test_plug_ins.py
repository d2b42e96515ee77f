import importlib
import json
import sys

import pytest

import partita
from partita.rewrites.installed_rules import installed_rules, installed_rules_version
from tests.support.onnx_models import cut, floats, model_from, npu, refusal, saved

MODEL = model_from("g (float[64] x) => (float[64] y) { [tan] y = Tan(x) }")
DEVICES = npu("Sin", "Cos", "Div", "Min", "Max")
FEED = {"x": floats(64)}
RIGHT = 'site.op("Div", site.op("Sin", site.inputs[0]), site.op("Cos", site.inputs[0]))'


def rule_returning(expression):
    return f'from partita import RewriteRule\nRULE = RewriteRule("tan-by-sin", "Tan", lambda site: {expression})\n'


@pytest.fixture
def install(tmp_path, monkeypatch):
    info = tmp_path / "site" / "my_rules-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my_rules\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[partita.rewrites]\nmine = my_rules:RULE\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        sys.modules.pop("my_rules", None)
        importlib.invalidate_caches()
        installed_rules.cache_clear()
        installed_rules_version.cache_clear()

    def write(source):
        (info.parent / "my_rules.py").write_text(source)
        forget()

    yield write
    forget()


def test_a_packages_rule_is_used_and_its_source_is_in_the_id(tmp_path, install):
    install(rule_returning(RIGHT))
    first = cut(tmp_path, MODEL, DEVICES, FEED, "--rewrite")
    assert first.layout == [("npu", ["Sin", "Cos", "Div"])]
    assert first.plan["rewrites"][0]["rule"] == "tan-by-sin"
    install(rule_returning(RIGHT) + "# Changed.\n")
    assert cut(tmp_path, MODEL, DEVICES, FEED, "--rewrite").plan["id"] != first.plan["id"]


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ('site.op("Sin", site.inputs[0])', "its result would differ"),
        ('site.op("Div", site.inputs[0])', "not valid"),
        ('site.op("Sine", site.inputs[0])', "no Sine"),
        ('site.require(False, "the moon is full")', "the moon is full"),
    ],
)
def test_a_wrong_rule_is_dropped_with_the_reason(tmp_path, install, expression, reason):
    install(rule_returning(expression))
    result = cut(tmp_path, MODEL, DEVICES, FEED, "--rewrite")
    assert result.layout == [("cpu", ["Tan"])]
    assert reason in result.plan["skipped_rewrites"][0]["reason"]


@pytest.mark.parametrize(
    ("expression", "reasons"), [(RIGHT, []), ('site.op("Sin", site.inputs[0])', ["too large to be checked"])]
)
def test_a_large_node_is_checked_on_smaller_inputs(tmp_path, install, expression, reasons):
    install(rule_returning(expression))
    model = saved(model_from("g (float[n, 8192, 8192] x) => (y) { y = Tan(x) }"), tmp_path)
    partita.partition(model, DEVICES, out=tmp_path / "bundle", rewrite=True)
    plan = json.loads((tmp_path / "bundle" / "plan.json").read_text())
    assert len(plan.get("rewrites", ())) == (not reasons)
    for skipped, reason in zip(plan.get("skipped_rewrites", ()), reasons, strict=True):
        assert reason in skipped["reason"]


def test_a_rewrite_that_can_not_be_checked_is_dropped(tmp_path, install):
    install(rule_returning("site.inputs[0]").replace('"Tan"', '"vendor:Secret"'))
    model = model_from("g (float[64] x) => (float[64] y) { y = vendor.Secret(x) }", domains=["vendor"])
    partita.partition(saved(model, tmp_path), DEVICES, out=tmp_path / "bundle", rewrite=True)
    [skipped] = json.loads((tmp_path / "bundle" / "plan.json").read_text())["skipped_rewrites"]
    assert "can't be run alone" in skipped["reason"]


def test_a_rule_that_overflows_is_dropped(tmp_path, install):
    naive = 'site.op("Log", site.op("Add", site.op("Exp", site.inputs[0]), 1.0))'
    install(rule_returning(naive).replace('"Tan"', '"Softplus"'))
    model = model_from("g (float[64] x) => (float[64] y) { y = Softplus(x) }")
    result = cut(tmp_path, model, npu("Log", "Add", "Exp"), FEED, "--rewrite")
    assert "differ on huge" in result.plan["skipped_rewrites"][0]["reason"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import no_such_module", ['"mine"', "no_such_module"]),
        ("RULE = 3", ['"mine"', "RewriteRule"]),
        (rule_returning("1 / 0"), ['"tan-by-sin"', "ZeroDivisionError", "my_rules.py"]),
        (rule_returning("None"), ['"tan-by-sin"', "must return"]),
    ],
)
def test_a_broken_rule_is_named(tmp_path, install, source, words):
    install(source)
    message = refusal(tmp_path, MODEL, "--rewrite", devices=DEVICES)
    assert all(word in message for word in words)
    assert cut(tmp_path, MODEL, DEVICES, FEED).layout == [("cpu", ["Tan"])]
