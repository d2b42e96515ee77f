import json

import pytest

from tests.support.json_graphs import CPU, attempt, chain, graph_of, layout, node, npu, planned, refused

GRAPH = graph_of(node("\u5377\u79ef", "a", "x"), node("y", "b", "\u5377\u79ef"))


def saved(folder, data):
    (folder / "model").write_bytes(data)
    return folder / "model"


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encoding_and_spacing_change_nothing(tmp_path, encoding):
    text = "\n " + json.dumps(GRAPH, indent=3, ensure_ascii=False) + "\n"
    file = saved(tmp_path, text.replace("\n", "\r\n").encode(encoding))
    assert attempt(tmp_path, file, [CPU], "--json").json() == planned(tmp_path, GRAPH, [CPU])


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (graph_of(node("p", "a", "q"), node("q", "a", "p"), node("r", "a", "q")), 'cycle: "q" -> "p" -> "q"'),
        (graph_of(node("p", "a", "p")), "cycle"),
        (graph_of(node("p", "a", "xx")), 'Tensor "xx" is read by node "p", but no node writes it'),
        (graph_of(node("p", "a", "x"), outputs=["pp"]), 'Did you mean "p"?'),
        (graph_of(node("p", "a"), {**node("q", "a"), "outputs": ["p"]}), 'two writers: node "p" and node "q"'),
        (graph_of(node("x", "a")), "two writers"),
        (graph_of(node("p", "a"), {**node("p", "a"), "outputs": ["q"]}), 'More than one node is named "p"'),
        (chain("a", weight_byte=1), 'nodes[0]: unknown field "weight_byte". Did you mean "weight_bytes"?'),
        (chain("a", cost_ms={"cpu": -1}), "nodes[0].cost_ms.cpu"),
        (graph_of(outputs=[["x", 3]]), "outputs: should hold only tensor names"),
        ({"devices": []}, 'unknown field "devices"'),
    ],
)
def test_a_bad_graph_is_refused_with_its_cause(tmp_path, graph, cause):
    assert cause in refused(tmp_path, graph, [CPU])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"nodes": [\n', "line 2"),
        (b'{"inputs": [], "inputs": []}', "twice"),
        (b'{"inputs": NaN}', "NaN"),
        (b'{"inputs": "\\ud800"}', "surrogate"),
        (b'{"inputs": "caf\xe9"}', "Save it as UTF-8"),
        (b'{"inputs": ' + b"[" * 70 + b"]" * 70 + b"}", "64 levels"),
        (b"[" * 100_000, "64 levels"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, data, cause):
    assert cause in refused(tmp_path, saved(tmp_path, data), [CPU])


def test_conditions_test_the_types_that_a_graph_gives(tmp_path):
    graph = chain("a", "a", "a")
    graph["tensors"] = {"x": {"dtype": "int8"}, "n0": {"dtype": "float32"}}
    devices = [npu({"op": "a", "dtypes": ["int8"]}), CPU]
    assert layout(planned(tmp_path, graph, devices)) == [("npu", ["n0"]), ("cpu", ["n1", "n2"])]


def test_sizes_and_times_under_names_that_nothing_has_are_reported(tmp_path):
    graph = chain("a", cost_ms={"CPU": 5})
    graph["tensors"] = {"N0": {"bytes": 4}}
    sizes, times = planned(tmp_path, graph, [CPU])["warnings"]
    assert sizes.endswith('never uses. Did you mean "n0"?')
    assert times.endswith('Did you mean "cpu"?')
