import random

import pytest

from tests.support.command import partita, partition
from tests.support.json_graphs import CPU, chain, graph_of, node, npu, random_graph


def difference(folder, before, after):
    partition(*before, folder / "a")
    partition(*after, folder / "b")
    return partita("diff", folder / "a", folder / "b", "--json").json()


def renamed(graph, seed):
    """The graph with its nodes' names and their order shuffled, and each new name's old one."""
    dice = random.Random(seed)
    olds = [each["name"] for each in graph["nodes"]]
    names = dict(zip(olds, dice.sample(olds, len(olds)), strict=True))
    nodes = [
        node(names[each["name"]], each["op"], *(names.get(name, name) for name in each["inputs"]))
        | {"weight_bytes": each.get("weight_bytes", 0)}
        for each in dice.sample(graph["nodes"], len(olds))
    ]
    outputs = [names.get(name, name) for name in graph["outputs"]]
    return graph_of(*nodes, inputs=graph["inputs"], outputs=outputs), {new: old for old, new in names.items()}


def attention_layers(count, inserted=(), dropped=()):
    nodes, last = [], "x"
    for at in range(count):
        nodes += [node(f"{role}{at}", "matmul", last) for role in "qkv"]
        nodes.append(node(f"score{at}", "matmul", f"q{at}", f"k{at}"))
        if at in inserted:
            nodes.append(node(f"clip{at}", "clip", nodes[-1]["name"]))
        if at not in dropped:
            nodes.append(node(f"soft{at}", "softmax", nodes[-1]["name"]))
        nodes.append(node(f"mix{at}", "matmul", nodes[-1]["name"], f"v{at}"))
        nodes.append(node(f"sum{at}", "add", f"mix{at}", last))
        last = f"sum{at}"
    return graph_of(*nodes)


def test_moves_come_with_their_cost_and_reason(tmp_path):
    graph = chain("a", "b", "a", cost_ms={"npu": 1, "cpu": 4})
    found = difference(tmp_path, (graph, [npu("a", "b", launch_ms=2), CPU]), (graph, [npu("a", launch_ms=2), CPU]))
    (move,) = found["moved"]
    assert (move["before"]["instance"], move["after"]["instance"], move["after"]["name"]) == ("npu", "cpu", "n1")
    assert move["reason"]["cause"] == "unsupported"
    assert found["latency_change_ms"] == 5
    assert [found["after"][part] - found["before"][part] for part in ("node_ms", "launch_ms")] == [3, 2]
    text = partita("diff", tmp_path / "a", tmp_path / "b").out
    assert "From npu to cpu: 1 node (b), +3 ms in nodes\n  n1  b  +3 ms  unsupported: not in its ops\n" in text


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
def test_shuffled_names_are_seen_through(tmp_path, seed):
    graph = random_graph(seed, 40)
    other, old_name = renamed(graph, seed)
    found = difference(tmp_path, (graph, [npu("*"), CPU]), (other, [CPU]))
    assert len(found["moved"]) == 40
    assert all(old_name[move["after"]["name"]] == move["before"]["name"] for move in found["moved"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_inserted_and_removed_nodes_among_repeated_layers(tmp_path, seed):
    other, old_name = renamed(attention_layers(40, inserted=(0, 7, 8, 30), dropped=(19, 39)), seed)
    found = difference(tmp_path, (attention_layers(40), [npu("*"), CPU]), (other, [CPU]))
    assert {old_name[each["name"]] for each in found["added"]} == {"clip0", "clip7", "clip8", "clip30"}
    assert {each["name"] for each in found["removed"]} == {"soft19", "soft39"}
    assert all(old_name[move["after"]["name"]] == move["before"]["name"] for move in found["moved"])


def test_a_renumbered_chain_has_one_new_node_and_no_moves(tmp_path):
    devices, ops = [npu("a"), CPU], ["a", "b"] * 10
    found = difference(tmp_path, (chain(*ops), devices), (chain(*ops[:5], "new", *ops[5:]), devices))
    assert ([each["name"] for each in found["added"]], found["moved"], found["removed"]) == (["n5"], [], [])
    assert found["renamed"] == 15


@pytest.mark.slow
def test_names_decide_where_structure_cannot(tmp_path):
    longer = chain("a", "a", "a")
    longer["nodes"] += [node("new", "a", "n0")]
    longer["nodes"][1]["inputs"] = ["new"]
    found = difference(tmp_path, (chain("a", "a", "a"), [CPU]), (longer, [CPU]))
    assert ([each["name"] for each in found["added"]], found["renamed"]) == (["new"], 0)


def test_more_instances_move_nothing_by_themselves(tmp_path):
    found = difference(tmp_path, (chain("a"), [npu("a"), CPU]), (chain("a"), [npu("a", count=2), CPU]))
    assert (found["moved"], found["stayed"]) == ([], 1)
