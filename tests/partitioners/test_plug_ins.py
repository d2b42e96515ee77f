import json
import os
import tomllib
from pathlib import Path

import pytest

from tests.support.command import partita_process, write_json
from tests.support.json_graphs import CPU, chain, layout, npu, planned, refused
from tests.support.server import Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "plug_in"
GRAPH, DEVICES = chain("a", "a", "b", weight_bytes=5), [npu("a", count=2, max_weight_bytes=8), CPU]
ON_CPU = "{node.name: 'cpu' for node in problem.nodes}"


def plug_in(folder, line):
    (folder / "mine.py").write_text(
        "from partita import ModelPartitioner, Placement\n"
        "class Mine(ModelPartitioner):\n"
        "    name = 'mine'\n"
        "    def place(self, problem):\n"
        f"        {line}\n"
    )
    return "--partitioner", f"{folder / 'mine.py'}:Mine"


def test_a_file_is_a_strategy_and_its_source_is_in_the_id(tmp_path):
    line = "return Placement({node.name: problem.candidates(node)[-1] for node in problem.nodes})"
    plan = planned(tmp_path, GRAPH, DEVICES, *plug_in(tmp_path, line))
    assert (plan["partitioner"], layout(plan)) == ("mine", [("cpu", ["n0", "n1", "n2"])])
    assert planned(tmp_path, GRAPH, DEVICES, *plug_in(tmp_path, line))["id"] == plan["id"]
    assert planned(tmp_path, GRAPH, DEVICES, *plug_in(tmp_path, f"{line} # edited"))["id"] != plan["id"]


def test_given_subgraphs_are_neither_merged_nor_reordered(tmp_path):
    flags = plug_in(tmp_path, f"return Placement({ON_CPU}, [['n0'], ['n1', 'n2']])")
    assert layout(planned(tmp_path, GRAPH, DEVICES, *flags)) == [("cpu", ["n0"]), ("cpu", ["n1", "n2"])]


def test_without_subgraphs_limits_move_nodes_to_later_candidates(tmp_path):
    flags = plug_in(tmp_path, "return Placement({'n0': 'npu:1', 'n1': 'npu:1', 'n2': 'cpu'})")
    assert layout(planned(tmp_path, GRAPH, DEVICES, *flags)) == [("npu:1", ["n0"]), ("cpu", ["n1", "n2"])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "mistake"),
    [
        ("pass", "gave a NoneType"),
        ("return 1 / 0", "raised ZeroDivisionError: division by zero (line 5 of mine.py)"),
        ("raise SystemExit(0)", "raised SystemExit"),
        ("return Placement({'n0': 'cpu'})", 'left out "n1", "n2"'),
        ("problem.price(Placement({}))", 'left out "n0"'),
        (f"return Placement({{**{ON_CPU}, 'n9': 'cpu'}})", 'placed "n9"'),
        (f"return Placement({{**{ON_CPU}, 'n0': 'npu'}})", 'which is no instance. Did you mean "npu:'),
        (f"return Placement({{**{ON_CPU}, 'n2': 'npu:0'}})", "which doesn't support it: not in its ops"),
        (f"return Placement({ON_CPU}, [['n1'], ['n0', 'n2']])", 'listed node "n1" before "n0"'),
        (f"return Placement({ON_CPU}, [['n0', 'n1']])", 'left "n2" out of its subgraphs'),
        (f"return Placement({ON_CPU}, [['n0', 'n0']])", "twice"),
        (f"return Placement({ON_CPU}, ['n0', 'n1', 'n2'])", "no list of node names"),
        (f"return Placement({{**{ON_CPU}, 'n0': 'npu:0'}}, [['n0', 'n1', 'n2']])", "several instances"),
        (
            "return Placement({'n0': 'npu:0', 'n1': 'npu:0', 'n2': 'cpu'}, [['n0', 'n1'], ['n2']])",
            "npu:0 is over its max_weight_bytes by 2",
        ),
    ],
)
def test_a_broken_plug_in_is_named_with_its_mistake(tmp_path, line, mistake):
    message = refused(tmp_path, GRAPH, DEVICES, *plug_in(tmp_path, line))
    assert message.startswith('error: Partitioner "mine" ')
    assert mistake in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        ("def (", "bad.py:X", "SyntaxError"),
        ("import no_such_module", "bad.py:X", "ModuleNotFoundError"),
        ("", "bad.py:X", "no subclass"),
        ("class X: pass", "bad.py:X", "not a subclass"),
        ("import partita\nclass X(partita.ModelPartitioner): name = 'x'", "bad.py:X", "no place"),
        ("", "bad.py", "FILE.py:Class"),
        ("", "missing.py:X", "No such file"),
        ("", "cost_based", 'Did you mean "cost-based"?'),
    ],
)
def test_a_strategy_that_cannot_be_loaded(tmp_path, monkeypatch, source, name, cause):
    monkeypatch.chdir(tmp_path)
    Path("bad.py").write_text(source)
    assert cause in refused(tmp_path, GRAPH, DEVICES, "--partitioner", name)


def test_the_example_prices_placements_and_takes_an_option(tmp_path):
    graph = chain("a", "a", cost_ms={"npu": 9})
    flags = ("--partitioner", f"{EXAMPLE / 'heavy_first.py'}:HeavyFirst", "--partitioner-option")
    assert "takes a value like 8" in refused(tmp_path, graph, DEVICES, *flags, "steps=many")
    assert 'one of "steps"' in refused(tmp_path, graph, DEVICES, *flags, "step=2")
    assert layout(planned(tmp_path, graph, DEVICES, *flags, "steps=2")) == [("cpu", ["n0", "n1"])]


@pytest.mark.slow
def test_an_entry_point_works_in_the_command_and_the_server(tmp_path):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    [(group, points)] = project["entry-points"].items()
    installed = tmp_path / "site" / "example-1.0.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
    lines = [f"[{group}]", "broken = no_such_module:X", *(f"{name} = {value}" for name, value in points.items())]
    (installed / "entry_points.txt").write_text("\n".join(lines))
    env = {"PYTHONPATH": os.pathsep.join([str(installed.parent), str(EXAMPLE)])}
    graph, devices = write_json(tmp_path / "g.json", GRAPH), write_json(tmp_path / "d.json", {"devices": DEVICES})
    flags = ("--devices", devices, "--out", tmp_path / "out", "--partitioner", "heavy-first", "--json")
    plan = partita_process("partition", graph, *flags, env=os.environ | env).json()
    assert plan["partitioner"] == "heavy-first"
    with Server(tmp_path, env=env) as server:
        listed = {each["name"]: each for each in server.http.get("/v1/partitioners").json()}
        reply = server.http.post(
            "/v1/partitions", json={"graph": GRAPH, "devices": DEVICES, "partitioner": "heavy-first"}
        )
    assert listed["heavy-first"]["options"] == {"steps": 8}
    assert "no_such_module" in listed["broken"]["error"]
    assert json.loads(reply.content)["subgraphs"] == plan["subgraphs"]
