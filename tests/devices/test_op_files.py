"""Operator files, in the shapes that vendors publish. Every table here is made up."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partita.basics.errors import InputError
from partita.devices.op_files.op_lists import parse_op_list
from tests.support.command import partita, partition
from tests.support.onnx_models import model_from, saved

AMONG_OTHER_TABLES = """\
# Acme provider

| Release | SDK |
|---|---|
| v3.1 | Winter |

|`"speed"`|Description|
|---|---|
|'low'|Saves power.|

```python
# PyTorch users: flags = a | b
```

## Supported operators

|Operator|Notes|
|---|---|
|ai.onnx:Relu||
|ai.onnx:Gather|Indices can't be negative|
|com.microsoft.Gelu||
"""
ONLY_REFUSALS = """\
## What the ONNX importer takes

| **Operators** | **Remarks** |
| --- | --- |
| Abs | Not Supported |
| Not | Not Supported |
| Relu | |
| Tile | one batch<br />not support broadcast |

## What the Pytorch importer takes

| **Operators** | **Remarks** |
| --- | --- |
| aten::abs | like the ONNX one |

## What the Caffe importer takes

| **Operators** | **Remarks** |
| --- | --- |
| Sigmoid | |
| bn (two layers) | |
"""
NUMBERED = """\
## ONNX

### Operators

| No. | Onnx Operator | Acme Layer | Constraints | Notes |
|:-:|:--|:--|:--|:--|
| 1 | Max/Min | ACME_Pair | <ul> <li> Two inputs </li></ul> | |
| 2 | Concat | ACME_Join | <ul><li> Not supported along the first axis </li></ul> | |
| 3 | Erf/Identity | ACME_None | <ul> <li> Not supported as a lone operator </li></ul> | Fused only |
| 4 | Sigmoid/Logistic | ACME_Curve | <ul> </ul> | |

## TFLite

## Operators
| No. | TFLite Operator | Acme Layer | Constraints | Notes |
|:-:|:--|:--|:--|:--|
| 1 | Mean | ACME_Pool | | |
"""
YES_OR_NO = """\
Acme 2 reads these.

| Operator | Supported | Supported Types | Restrictions |
|---|---|---|---|
| Abs | Y | FP32 |
| Det | N |
| MaxPool | Y | FP32 | A second output is unsupported. `dilations` is not supported
| Xor | Y | BOOL
"""
WITH_DOMAINS = """\
| Operator | Opset | Comments |
|:-:|:-:|---|
| Attention | com.microsoft(1+) | no mask yet |
| Conv | ai.onnx(1-10,11+); com.ms.internal.nhwc(11+) | slow; conv3d is not supported |
| Gelu | ai.onnx(20+); com.microsoft(1+) | |
"""
SHAPES = [
    (AMONG_OTHER_TABLES, ["Relu", "Gather", "com.microsoft:Gelu"], 1),
    (ONLY_REFUSALS, ["Relu", "Tile"], 1),
    (NUMBERED, ["Max", "Min", "Concat", "Sigmoid"], 2),
    (YES_OR_NO, ["Abs", "MaxPool", "Xor"], 3),
    (WITH_DOMAINS, ["com.microsoft:Attention", "Conv", "Gelu", "com.microsoft:Gelu"], 3),
]


def read(text):
    return parse_op_list(text, "ops")


def table(header, *rows):
    return "\n".join(f"| {row} |" for row in (header, "---", *rows))


def as_csv(markdown, separator):
    lines = [line for line in markdown.splitlines() if not line or line.strip("|-: ")]
    rows = [line.strip("|").split("|") if line.startswith("|") else [line.lstrip("# ")] for line in lines]
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([*row, *[""] * (5 - len(row))] for row in rows)
    return out.getvalue()


@pytest.mark.parametrize(("text", "ops", "notes"), SHAPES)
@pytest.mark.parametrize("separator", [None, ",", ";", "\t"])
def test_each_vendors_shape_reads_the_same_in_markdown_and_csv(text, ops, notes, separator):
    found = read(as_csv(text, separator) if separator else text)
    assert (found.entries, len(found.ignored_notes)) == (ops, notes)


@pytest.mark.parametrize("header", ["Supported", "Status", "NPU support", "RK9000", "**Supported?**", "Ja/Nein"])
@pytest.mark.parametrize(
    ("yes", "no"),
    [
        *(("Y", "N"), ("yes", "NO"), ("✅", "❌"), ("✔️", "✗"), ("TRUE", "FALSE"), ("Supported", "Unsupported")),
        *(("Ja", "Nein"), ("WAHR", "FALSCH"), ("Oui", "Non"), ("Sí", "No"), ("Да", "Нет"), ("対応", "未対応")),
    ],
)
def test_a_column_that_says_yes_or_no(header, yes, no):
    assert read(table(f"Operator | {header}", f"Abs | {yes}", f"Det | {no}", "Erf | ")).entries == ["Abs"]
    assert read(table(f"Operator | {header}", f"Det | {no}", "Erf | ")).entries == ["Erf"]


@pytest.mark.parametrize("mark", ["?", "partial", "x", "-", "see below", "n/a", "planned", "", "Yes (CPU only)"])
def test_an_answer_that_is_not_a_yes_is_no_support(mark):
    assert read(table("Operator | Supported", "Abs | Yes (2D only)", f"Det | {mark}")).entries == ["Abs"]


@pytest.mark.parametrize(
    "note",
    [
        *("Not supported.", "**unsupported**", "not yet implemented", "Det is not supported", "Currently unsupported"),
        *("This operator isn't supported", "Not supported, use MatMul", "Slow. Not supported on the NPU", "不支持"),
        *("Falls back to CPU", "CPU only", "Planned", "❌", "No", "Not supported in v2.1", "❌ Not supported"),
        *("Planned for v3", "Runs on the CPU", "Not supported in the NPU", "Unsupported operator"),
        *("Not supported: use MatMul", "We do not support this operator", "Will be supported in v3", "Disabled"),
        *("Executed on the CPU", "not-supported", "No longer supported", "Nicht unterstützt"),
    ],
)
def test_a_note_that_refuses_the_operator(note):
    assert read(table("Operator | Notes", "Abs |", f"Det | {note}")).entries == ["Abs"]


@pytest.mark.parametrize(
    "note",
    [
        *("Not supported for int64", "3D is not supported", "not support broadcast", "No bias", "N/A"),
        *("Not supported on the batch axis", "Unsupported when training", "Not supported in training mode"),
    ],
)
def test_a_note_that_rules_out_one_form(note):
    assert read(table("Operator | Notes", f"Det | {note}")).entries == ["Det"]


@pytest.mark.parametrize(
    "refusals",
    [
        "## Unsupported operators\n\n### Algebra\n\n" + table("Operator | Why", "Det | rare"),
        "These are not supported:\n\n" + table("Operator", "Det"),
        table("Unsupported operators | Since", "Det | 2.0"),
        table("Operator | CPU fallback", "Det | yes"),
        table("Operator | Not supported", "Det | x"),
        table("Operator | Nicht unterstützt", "Det | Ja"),
        table("Operator | Notes", "~~Det~~ |"),
        table("Operator | Notes", "<del>Det</del> |"),
        *(f"## {title}\n" + table("Operator", "Det") for title in ("CPU fallback operators", "Roadmap", "Missing")),
        "## Other unsupported operators\n" + table("Operator", "Det"),
        "Unsupported\n---\nThey are rare, and we have no plans at all to add any of them.\n" + table("Operator", "Det"),
        "<!-- not supported -->\n" + table("Operator", "Det"),
        "**Unsupported**\n" + table("Operator", "Det") + "\nSigns\n" + table("Operator", "Neg"),
        "These are not supported:\n\nSee the FAQ.\n" + table("Operator", "Det"),
        "The operators in the following table are not supported by this release.\n" + table("Operator", "Det"),
        table("Group | Operator", "Unsupported | Det"),
        "| Not supported | |\n| Det | |",
        table("Operator | Notes", "Det |") + "\n\n" + table("Operator | Supported", "Det | no"),
    ],
)
def test_other_ways_to_refuse(refusals):
    assert read(table("Operator | Notes", "Abs |") + "\n\n" + refusals).entries == ["Abs"]


@pytest.mark.parametrize(
    ("header", "yes", "no"),
    [
        *(("Runs on", "NPU", "CPU"), ("Opsets", "1-10, 11+", ""), ("Data types", "fp16", "None")),
        *(("A1", "🟢", "🔴"), ("A1", "1", "0"), ("Test", "Pass", "Fail"), ("A1", "![yes](y.png)", "![no](n.png)")),
        *(("Supported Opsets (inclusive)", "6 - *", "none"), ("Up to Opset", "13", ""), ("ONNX opset", "all", "never")),
        *(("Precision", "FP16", "-"), ("Since", "v1.2", "n/a"), ("Acme layer", "ACME_Abs", "\u2014")),
        ("Supported", "Yes", "Yes (CPU)"),
        ("Implemented | Supported on the NPU", "Y | Y", "Y | N"),
        ("Implemented | Shape inference supported", "Y | ", " | Y"),
        ("Dynamic shape support | Supported | INT8 support", "N | Y | N", "Y | N | Y"),
        ("Supported | Accelerated", "Y | Y", "Y | N"),
        ("Support | ", "Y | Y", "Y | N"),
    ],
)
def test_other_columns_that_answer(header, yes, no):
    assert read(table(f"Operator | {header}", f"Abs | {yes}", f"Det | {no}")).entries == ["Abs"]


@pytest.mark.parametrize(("one", "other"), [(":green_heart:", ":broken_heart:"), ("[x]", "[ ]"), ("◆", "◇")])
def test_signs_of_unknown_meaning_give_no_support(one, other):
    with pytest.raises(InputError, match="neither yes nor no"):
        read(table("Operator | A1", f"Abs | {one}", f"Det | {other}"))


@pytest.mark.parametrize(
    "text",
    [
        *(table("Operator | Notes", "Abs |", f"Det | Rare{end}") for end in (" (not supported)", ", unsupported")),
        table("Operator | Notes", "Abs |", "Det | Rare - not supported."),
        table("Operator | Notes", "Abs |", "Det | 少见\uff08不支持\uff09"),
        table("Operator | Notes", "Abs |", "Det (3D) (not supported) |"),
        table("Operator | Acme layer", "Abs | ABS", "Det | DET (not supported)"),
        "Acme\nOperator,Notes\nAbs,\nDet,rare # not supported",
        *(f"# Acme\n\nAbs\nDet  # {note}" for note in ("not supported", "rare (unsupported)", "CPU only", "no")),
        *(f"# Acme\n\nAbs <!-- fast -->\nDet <!-- {note} -->" for note in ("not supported", "TODO", "partial")),
        table("Operator | Notes", "Abs <!-- fast --> |", "Det <!-- not supported --> |"),
        table("Operator | Supported", "Abs | Y", "Det | Y") + " <!-- falls back to CPU -->",
    ],
)
def test_a_refusal_at_the_end_of_a_line_gives_no_support_and_names_the_line(text):
    found = read(text)
    assert found.entries == ["Abs"]
    assert "line 4: " in next(found.caveats("ops"))


@pytest.mark.parametrize(
    "comments",
    ["# 3D is not supported", "# not supported: Det", "# Not supported\n# Det", "# Unsupported:\n# Supported:"],
)
def test_comments_about_other_things_refuse_nothing(comments):
    found = read(f"Abs  # not supported for int64\n{comments}\nConv  # no bias")
    assert (found.entries, list(found.caveats("ops"))) == (["Abs", "Conv"], [])


def test_a_column_of_two_unknown_words_is_named():
    caveats = read(table("Operator | A1", "Abs | Bai", "Det | Ez")).caveats("ops")
    assert any('the column "A1" holds only "Bai", "Ez"' in each for each in caveats)


@pytest.mark.parametrize("header", ["Attributes", "Limitations", "Link"])
def test_a_column_that_a_supported_operator_may_leave_empty(header):
    assert read(table(f"Operator | {header}", "Conv | groups", "Relu | ")).entries == ["Conv", "Relu"]


def test_a_footnote_counts_as_an_ignored_note():
    rows = ["Abs*", "**Det**", "Erf<sup>2</sup>", "Neg"]
    assert read(table("Operator", *rows)).ignored_notes == ["Abs", "Erf"]


def test_a_stray_bar_in_a_note_makes_no_column_of_answers():
    assert read(table("Operator | Supported | Notes", "Abs | Y | It is |x|", "Neg | Y |")).entries == ["Abs", "Neg"]


def test_a_cpus_own_list_may_say_cpu_in_every_row():
    assert read(table("Operator | Runs on", "Abs | CPU", "Det | CPU")).entries == ["Abs", "Det"]


def test_a_blank_is_no_yes_in_a_part_of_the_table_that_happens_to_have_none():
    rows = ["Abs | Y", "Linear algebra |", "Det | N", "Einsum |"]
    assert read(table("Operator | Supported", *rows)).entries == ["Abs"]


def test_columns_for_several_chips_must_agree():
    found = read(table("Operator | A1 | B2", "Abs | Y | Y", "Det | Y | N", "Erf | N | N"))
    assert found.entries == ["Abs"]
    assert 'line 4: "A1" and "B2" disagree' in next(found.caveats("ops"))


def test_one_form_in_brackets_is_refused_alone():
    assert read(table("Op | Supported", "Conv (2D) | Y", "Conv (3D) | N", "[Abs](abs.md)* | Y")).entries == [
        "Conv",
        "Abs",
    ]


def test_tables_that_were_always_read_keep_their_meaning():
    assert read("|Conv|Only 2D Conv is supported.|\n\n|Abs|").entries == ["Conv", "Abs"]
    assert read("# Our PyTorch NPU\n" + table("Op | Note", "aten::relu |")).entries == ["aten::relu"]
    assert read(table("What | Note", "conv2d |") + "\n\n" + table("More | Note", "relu |")).entries == [
        "conv2d",
        "relu",
    ]
    assert read(table("Operator", "Abs") + "\n\n" + table("Extras", "com.acme:Warp")).entries == [
        "Abs",
        "com.acme:Warp",
    ]
    assert read("Abs # fast, fused op\nRelu").entries == ["Abs", "Relu"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Abs\nUnsupported:\nDet", "Line 2 .* should name one operator"),
        ("Abs\n# not supported\nDet", 'Line 2 .* line 3 lists "Det"'),
        ("Abs\n## These are not supported:\n# Algebra\nDet", 'Line 2 .* line 4 lists "Det"'),
        ("Abs\nDet (not supported)", "Line 2 .* should name one operator"),
        ("Abs\n<!-- not supported -->\nDet", 'Line 2 .* line 3 lists "Det"'),
        (table("Op | Supported Opsets (inclusive)", "Cos | none"), "lists no operators"),
        ("Abs,Y\nDet,N", 'an "Operator" column'),
        (table("Operator | Supported", "Det | N"), "lists no operators"),
        ('Operator,Note\nAbs,"' + "x" * 200_000, "not valid CSV"),
        ('Operator,Note,Supported\nDet,"rare,N\nAbs,,Y\n', "not valid CSV"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_read(text, words):
    with pytest.raises(InputError, match=words):
        read(text)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(st.sampled_from([*'|,;\t\n\n"#()/<>`-: ', "Operator", "Abs", "N", "not supported", "---"])))
def test_any_text_loads_or_is_an_input_error(parts):
    try:
        assert read("".join(parts)).entries
    except InputError as error:
        assert error.code == "bad-devices"  # noqa: PT017


@pytest.mark.slow
def test_a_refused_row_fails_the_gate_and_the_plan_counts_ignored_notes(tmp_path):
    model = saved(model_from("g (float[2, 2] x) => (float y) { a = Abs(x) y = Det(a) }"), tmp_path)
    (tmp_path / "ops.csv").write_text("Acme operators;;\n\nOp;Supported;Note\nAbs;Y;even sizes\nDet;N;\nErf;?;\n")
    devices = [{"name": "npu", "ops_file": "ops.csv"}, {"name": "cpu", "ops": "*"}]
    plan = partition(model, devices, tmp_path / "bundle")
    assert [(each["device"], each["ops"]) for each in plan["subgraphs"]] == [("npu", ["Abs"]), ("cpu", ["Det"])]
    assert plan["warnings"][0].startswith('npu: 1 note in "ops.csv" was ignored')
    assert 'line 6: "?" under "Supported" is neither yes nor no' in plan["warnings"][1]
    gate = ["--out", tmp_path / "gated", "--require-device", "npu"]
    assert partita("partition", model, "--devices", tmp_path / "bundle.devices.json", *gate).status == 1


@pytest.mark.parametrize(
    "text", ["Abs\nInverseSigmoid\nSilu\ndet", table("Op", "Abs", "InverseSigmoid", "Silu", "det")]
)
def test_a_vendors_own_names_cost_one_warning(tmp_path, text):
    model = saved(model_from("g (float[2, 2] x) => (float y) { a = Abs(x) y = Det(a) }"), tmp_path)
    (tmp_path / "ops.md").write_text(text)
    plan = partition(model, [{"name": "npu", "ops_file": "ops.md"}, {"name": "cpu", "ops": "*"}], tmp_path / "bundle")
    assert [(each["device"], each["ops"]) for each in plan["subgraphs"]] == [("npu", ["Abs"]), ("cpu", ["Det"])]
    (warning,) = [each for each in plan["warnings"] if "Silu" in each]
    assert '"InverseSigmoid", "Silu", "det"' in warning
    assert json.loads((tmp_path / "bundle" / "problem.json").read_text())["format_version"] == 1


def test_a_name_that_the_user_typed_is_still_checked(tmp_path):
    model = saved(model_from("g (float[2] x) => (float[2] y) { y = Abs(x) }"), tmp_path)
    (tmp_path / "ops.txt").write_text("Abs\nSilu")
    (tmp_path / "devices.yaml").write_text("[{name: npu, ops_file: ops.txt, except_ops: [Sofmax]}]")
    outcome = partita("partition", model, "--devices", tmp_path / "devices.yaml", "--out", tmp_path / "bundle")
    assert outcome.status == 2
    assert 'Did you mean "Softmax"' in outcome.err
