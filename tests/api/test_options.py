"""An option is declared once, and reaches the command, Python, HTTP, `--server` and the web page."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import partita
from partita.analysis.gates.gate_options import Gates
from partita.api.keywords import PartitionKeywords, parse_keywords
from partita.api.options import Options
from partita.basics.options.declaration import declared_options
from partita.basics.options.parsing import options_json, parse_options
from partita.basics.options.syntax import File
from partita.runtime.provider_options import TrustedOptions
from partita.service.jobs.request_fields import DECLARED_FIELDS, Fields
from partita.service.jobs.upload import Part, Upload
from tests.support import command
from tests.support.http_requests import ASYNC, chain, graph_request, post_model
from tests.support.onnx_models import CPU, floats, model_from, saved
from tests.support.server import shared_server

DEVICES = [{"name": "npu", "ops": ["MatMul", "Mul"]}, CPU]
TABLE = {"format_version": 1, "kinds": [{"kind": "npu", "launch_ms": 2}]}


class Received(BaseException):
    """Ends a call, with the options that it had parsed."""


def example_of(option, folder):
    """An option's example: as the command's words, as Python's value, and as a form's bytes."""
    if option.type is bool:
        return [option.flag], True, b"true"
    if not isinstance(option.syntax, File):
        return [option.flag, option.example], option.example, option.example.encode()
    path = folder / "example"
    if option.name == "baseline":
        path.write_bytes(partita.partition(chain("baseline"), [CPU]).to_json())
    elif option.name == "samples":
        with path.open("wb") as file:
            np.savez(file, x=floats(2))
    else:
        path.write_text(json.dumps(TABLE) if option.group == "costs" else option.example)
    return [option.flag, path], path, path.read_bytes()


def upload_of(encoding, name, content):
    return Upload(encoding=encoding, parts=(Part(name=name, size=len(content), content=content),))


def received_by(call):
    with pytest.raises(Received) as ended:
        call()
    return ended.value.args[0]


@pytest.mark.parametrize("name", [*declared_options(Options), *declared_options(Gates)])
def test_every_interface_gives_an_option_the_same_value(name, tmp_path, monkeypatch):
    def stop(gates, request):
        raise Received({**request.options, **gates})

    def on_the_server(upload):
        fields = Fields(upload, tmp_path)
        return {**fields.options(), **fields.gates()}

    words, value, content = example_of(DECLARED_FIELDS[name], tmp_path)
    graph = command.write_json(tmp_path / "graph.json", chain("interfaces"))
    monkeypatch.setattr("partita.api.partition.check_gates_fit", stop)
    expected = received_by(lambda: partita.partition(graph, "nnapi", **{name: value}))
    defaults = received_by(lambda: partita.partition(graph, "nnapi"))
    assert [key for key in expected if expected[key] != defaults[key]] == [name]

    flags = ["--devices", "nnapi", "--out", tmp_path / "out", *words]
    assert received_by(lambda: command.partita("partition", graph, *flags)) == expected
    assert on_the_server(upload_of("multipart", name, content)) == expected
    sent = options_json(Options, expected) | options_json(Gates, expected)
    assert on_the_server(upload_of("json", "body", json.dumps(sent).encode())) == expected


def test_every_option_is_a_keyword_that_type_checkers_see():
    assert DECLARED_FIELDS.keys() - PartitionKeywords.__annotations__.keys() == {"partitioner", "vary"}


@pytest.mark.slow
def test_every_option_is_in_the_help_the_schema_and_the_page():
    server = shared_server()
    schemas, page = server.http.get("/openapi.json").json()["components"]["schemas"], server.http.get("/").text
    manual = command.partita_process("sweep", "--help").out
    for name, option in DECLARED_FIELDS.items():
        assert f"\n  {option.flag}" in manual
        for body in ("SweepJson", "SweepForm"):
            assert option.help in schemas[body]["properties"][name]["description"]
        assert (f'"name": "{name}"' if option.is_uploaded else f'name="{name}"') in page


@pytest.mark.slow
def test_help_loads_no_large_library():
    script = (
        "import contextlib, sys; from partita.cli.main import main\n"
        "with contextlib.suppress(SystemExit): main(['sweep', '--help'])\n"
        "print({'numpy', 'onnx', 'onnxruntime', 'pydantic', 'yaml'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("\nset()\n")


def recurrent_model():
    text = """g (float[batch, 8] x, float[8] h, float gain) => (float[batch, 8] y, float[8] h_out) {
        a = MatMul(x, w) h_out = Add(h, h) y = Mul(a, gain) }"""
    return model_from(text, w=floats(8, 8))


@pytest.mark.slow
def test_one_request_has_one_id_through_every_interface(tmp_path):
    model, server = recurrent_model(), shared_server()
    texts = {
        "variant": ["one:batch=1", "two: batch = 2"],
        "value": ["gain=0.50"],
        "pin": ["Mul = cpu"],
        "state": ["h_out=h"],
        "effort": ["2"],
    }
    typed = {
        "variant": {"one": {"batch": np.int64(1)}, "two": {"batch": 2}},
        "value": {"gain": np.float32(0.5)},
        "pin": {"Mul": "cpu"},
        "state": {"h_out": "h"},
        "effort": np.float64(2),
    }
    flags = [word for name, values in texts.items() for text in values for word in (f"--{name}", text)]
    digest = server.http.post("/v1/models", files={"model": model.SerializeToString()}).json()["digest"]
    body = {"model": digest, "devices": DEVICES, **json.loads(json.dumps(typed, default=np.generic.item))}
    ids = {
        "command": command.partition(saved(model, tmp_path), DEVICES, tmp_path / "out", *flags)["id"],
        "python": partita.partition(model, DEVICES, **typed).id,
        "client": partita.partition(model, DEVICES, **typed, server=server.url).id,
        "form": post_model(server.http, model, devices=json.dumps(DEVICES), **texts).json()["id"],
        "json": server.http.post("/v1/partitions", json=body).json()["id"],
    }
    assert ids == dict.fromkeys(ids, ids["command"])
    reordered = {**typed, "variant": dict(reversed(typed["variant"].items()))}
    assert partita.partition(model, DEVICES, **reordered).id != ids["command"]


def test_the_id_tells_cost_tables_and_their_layers_apart():
    slower = {"format_version": 1, "kinds": [{"kind": "npu", "launch_ms": 3}]}
    layers = [{}, {"preferred_costs": TABLE}, {"preferred_costs": slower}, {"costs": TABLE}, {"fallback_costs": TABLE}]
    assert len({partita.partition(chain("priced"), DEVICES, **each).id for each in layers}) == len(layers)


@pytest.mark.slow
def test_names_in_a_dict_may_hold_the_separators(tmp_path):
    model = recurrent_model()
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "a=1,b:c"
    model.graph.input[1].name = "h=0"
    model.graph.node[1].input[:] = ["h=0", "h=0"]
    onnx.checker.check_model(model)
    devices = [{**DEVICES[0], "name": "npu=1"}, CPU]
    options = {"variant": {"v": {"a=1,b:c": 3}}, "state": {"h_out": "h=0"}, "pin": {"MatMul": "npu=1", "Mul": "cpu"}}
    plan = partita.partition(model, devices, **options, out=tmp_path / "bundle")
    assert plan.variants[0].dims == {"a=1,b:c": 3}
    assert [(each.output, each.input) for each in plan.state] == [("h_out", "h=0")]
    assert [each.ops for each in plan.subgraphs if each.device == "npu=1"] == [["MatMul"]]
    assert partita.partition(model, devices, **options, server=shared_server().url) == plan
    assert partita.explain(tmp_path / "bundle", "Mul").nodes[0].reasons[0].cause == "pinned"


def test_so_may_a_device_that_gets_a_provider_option():
    given = TrustedOptions.parse({"npu=1.path": "a=b", "npu=1.fast": True}, ["npu=1"])
    assert given.by_device == {"npu=1": {"path": "a=b", "fast": "1"}}


NAMES = st.text("ab =,:x", min_size=1, max_size=5)
WORDS = NAMES.map(str.strip).filter(bool)
SIZES = st.dictionaries(NAMES, st.integers(0, 9), min_size=1, max_size=3)
VALUES = st.recursive(st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | NAMES, st.lists, max_leaves=3)
KEYWORDS = {
    "dim": SIZES,
    "shape": st.dictionaries(NAMES, st.lists(st.integers(0, 9), max_size=3).map(tuple), max_size=3),
    "variant": st.dictionaries(st.sampled_from(["p", "t"]), SIZES),
    "value": st.dictionaries(NAMES, VALUES, max_size=3),
    "pin": st.dictionaries(NAMES, WORDS, max_size=3),
    "state": st.dictionaries(NAMES, st.none() | WORDS, max_size=3),
    "partitioner_option": st.dictionaries(NAMES, VALUES, max_size=3),
}


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.fixed_dictionaries(KEYWORDS))
def test_a_dict_goes_in_as_it_is_and_survives_json(keywords):
    options = parse_keywords(Options, keywords)
    for name in ("dim", "shape", "variant", "value", "partitioner_option"):
        assert options[name] == keywords[name]
    assert options["pin"] == list(keywords["pin"].items())
    assert repr(parse_options(Options, json.loads(json.dumps(options_json(Options, options))))) == repr(options)


def test_a_variant_may_be_named_by_a_numpy_number():
    options = parse_keywords(Options, {"variant": {size: {"n": size} for size in np.array([1, 8])}})
    assert options["variant"] == {"1": {"n": 1}, "8": {"n": 8}}


@pytest.mark.parametrize(
    ("given", "default", "expected"),
    [
        ("size=1.50", "", "1.50"),
        ("size=1.50", 1.0, 1.5),
        ("size=4", "", "4"),
        ('size="a"', "", '"a"'),
        ("size=a=b", None, "a=b"),
        ("size=[1,2]", None, [1, 2]),
        ({"size": np.int64(4)}, 1, 4),
        ({"size": (1, 2)}, None, [1, 2]),
    ],
)
def test_a_plug_in_gets_its_option_as_the_type_of_its_default(given, default, expected):
    seen = []

    class Looking(partita.ModelPartitioner):
        name = "looking"

        def __init__(self, size=default):
            seen.append(size)

        def place(self, problem):
            return partita.Placement({node.name: "cpu" for node in problem.nodes})

    partita.partition(chain("plug-in"), [CPU], partitioner=Looking, partitioner_option=given)
    assert repr(seen) == repr([expected])


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("dim", {"n": True}, '"n=true"'),
        ("dim", {"n": 1.5}, '"n=1.5"'),
        ("dim", {"": 1}, "Write it like batch_size=1"),
        ("dim", [3], 'the dim "3"'),
        ("dim", [{"n": 1}, "n=2"], "Two different"),
        ("shape", {"x": (1, None)}, "Write it like x=1x3x224x224"),
        ("value", {"x": np.nan}, '"x=NaN"'),
        ("variant", {"a": {}}, "Write it like prompt:length=64"),
        ("variant", {"a": {"n": -1}}, '"n=-1"'),
        ("pin", {"Conv": 0}, '"Conv=0"'),
        ("state", {"a*": "b"}, "Can't read the state"),
        ("partitioner_option", ["steps"], "Write it like steps=4"),
        ("partition_config", 3, "should be a path"),
        ("baseline", object(), "should be a path"),
        ("costs", [{}], "not a cost table"),
        ("provider_option", 3, "DEVICE.KEY=VALUE"),
    ],
)
def test_a_bad_entry_is_named(name, value, cause):
    with pytest.raises(partita.PartitaError) as refused:
        partita.partition(chain("refused"), [CPU], **{name: value})
    assert (refused.value.field, cause in refused.value.message) == (name, True), refused.value.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value", "code"),
    [
        ("partition_config", "rules.txt", "file-expected"),
        ("partition_config", ["Conv"], "bad-option"),
        ("costs", "costs.json", "file-expected"),
        ("costs", [None], "bad-costs"),
        ("baseline", 3, "bad-plan"),
        ("pin", [None], "bad-option"),
        ("variant", {"a": [1]}, "bad-option"),
        ("tensor_type", {"y": 1}, "bad-option"),
    ],
)
def test_a_server_refuses_a_bad_value_at_once(name, value, code):
    reply = shared_server().http.post("/v1/partitions", json=graph_request("refused", **{name: value}), headers=ASYNC)
    assert (reply.json().get("code"), reply.json().get("field")) == (code, name), reply.text


@pytest.mark.slow
def test_a_partition_that_varies_nothing_keeps_its_own_defaults():
    reply = shared_server().http.post("/v1/partitions", json=graph_request("no-sweep", vary=[]))
    assert reply.json()["partitioner"] == "greedy-first-support"
