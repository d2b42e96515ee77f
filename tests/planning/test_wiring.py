from partita.modelgraph.trees import restore
from tests.support.json_graphs import CPU, graph_of, node, npu, planned


def ports(subgraph, side):
    return list(zip(subgraph[f"{side}_names"], subgraph[f"{side}_indexes"], strict=True))


def test_indexes_follow_the_declaration_and_an_unused_input_keeps_its_own(tmp_path):
    graph = graph_of(node("y", "a", "last", "first"), inputs=["first", "unused", "last"])
    [subgraph] = planned(tmp_path, graph, [CPU])["subgraphs"]
    assert ports(subgraph, "input") == [("first", -1), ("last", -3)]
    assert subgraph["file"] is None


def test_an_output_that_a_later_subgraph_reads_is_listed_for_each_role(tmp_path):
    graph = graph_of(node("p", "a", "x"), node("q", "b", "p", "p"), node("r", "b", "p"), outputs=["q", "p", "p"])
    plan = planned(tmp_path, graph, [npu("a"), CPU])
    first, second = plan["subgraphs"]
    assert ports(first, "output") == [("p", 0), ("p", -2), ("p", -3)]
    assert ports(second, "input") == [("p", 0)]
    assert second["nodes"] == ["q", "r"]
    [passed] = [tensor for tensor in plan["tensors"] if tensor["role"] == "internal"]
    assert (passed["writer"], passed["readers"]) == (0, [1])


def test_nested_inputs_and_outputs_flatten_depth_first_and_can_be_restored(tmp_path):
    outputs = ["y", {"z": "b", "a": ["a", []]}]
    graph = graph_of(*(node(name, "op", "x", "w") for name in "aby"), inputs=[["w"], "x"], outputs=outputs)
    plan = planned(tmp_path, graph, [CPU])
    assert (plan["inputs"], plan["outputs"]) == (["w", "x"], ["y", "b", "a"])
    assert list(plan["output_tree"][1]) == ["z", "a"]
    assert restore(plan["output_tree"], {"y": 0, "b": 1, "a": 2}) == [0, {"z": 1, "a": [2, []]}]


def test_a_graph_with_no_nodes_passes_its_input_through(tmp_path):
    [subgraph] = planned(tmp_path, graph_of(outputs=["x"]), [npu("a"), CPU])["subgraphs"]
    assert (subgraph["device"], ports(subgraph, "output")) == ("cpu", [("x", -1)])
