from tests.support.command import partita, partition, write_json
from tests.support.json_graphs import CPU, chain, graph_of, node, npu

BUILT_IN = ["greedy-first-support", "branch-parallel", "cost-based"]


def compared(folder, graph, devices, *flags):
    files = write_json(folder / "graph.json", graph), "--devices", write_json(folder / "devices.json", devices)
    return partita("compare", *files, *flags)


def test_each_row_is_what_partition_gives(tmp_path):
    graph = graph_of(node("l", "a", "x"), node("r", "a", "x"), node("sum", "b", "l", "r"), sizes={"l": 3, "r": 4})
    devices = [npu("a", count=2, launch_ms=0.5), CPU]
    comparison = compared(tmp_path, graph, devices, "--json").json()
    assert [each["partitioner"] for each in comparison["results"]] == BUILT_IN
    for each in comparison["results"]:
        plan = partition(graph, devices, tmp_path / "bundle", "--partitioner", each["partitioner"])
        assert each["figures"]["latency_ms"] == plan["predicted"]["latency_ms"]
        assert each["figures"]["subgraphs"] == len(plan["subgraphs"])
    assert comparison["results"][0]["figures"]["moved_bytes"] == 7
    assert (comparison["best"], comparison["fallback_alone"]["latency_ms"]) == ("branch-parallel", 3)
    assert "Best for latency: branch-parallel." in compared(tmp_path, graph, devices).out


def test_a_failing_plug_in_costs_only_its_row(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from partita import ModelPartitioner\n"
        "class Mine(ModelPartitioner):\n"
        "    name = 'mine'\n"
        "    def place(self, problem):\n"
        "        raise KeyError('oops')\n"
    )
    outcome = compared(tmp_path, chain("a"), [CPU], "--json", "--partitioner", f"{tmp_path / 'mine.py'}:Mine")
    *others, mine = outcome.json()["results"]
    assert "oops" in mine["error"]
    assert all(each["figures"] for each in others)
    assert compared(tmp_path, chain("a"), [CPU], "--partitioner", "misspelt").status == 2


def test_no_plan_at_all_is_status_3(tmp_path):
    outcome = compared(tmp_path, chain("a", weight_bytes=10), [{**CPU, "max_weight_bytes": 5}])
    assert outcome.status == 3
    assert "No plan exists" in outcome.err
