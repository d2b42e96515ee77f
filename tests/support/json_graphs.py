"""JSON graphs for tests, and a replay of a plan that follows its indexes alone."""

import random

from partita.modelgraph.trees import flatten
from tests.support.command import partita, write_json

CPU = {"name": "cpu", "ops": "*"}
ONE_MS = {"cost_ms": {"npu": 1, "cpu": 1}}
"""A node's default times, stated, so that they are reported."""


def node(name, op, *inputs, **fields):
    """A node that writes one tensor, of its own name."""
    return {"name": name, "op": op, "inputs": list(inputs), "outputs": [name], **fields}


def graph_of(*nodes, inputs=("x",), outputs=None, sizes=None):
    read = {name for each in nodes for name in each["inputs"]}
    ends = [name for each in nodes for name in each["outputs"] if name not in read]
    tensors = {name: {"bytes": size} for name, size in (sizes or {}).items()}
    return {"inputs": inputs, "outputs": ends if outputs is None else outputs, "nodes": list(nodes), "tensors": tensors}


def chain(*ops, **fields):
    return graph_of(*(node(f"n{at}", op, f"n{at - 1}" if at else "x", **fields) for at, op in enumerate(ops)))


def random_graph(seed, size, ops="ab"):
    dice, names, nodes = random.Random(seed), ["x", "y"], []
    for at in range(size):
        reads = dice.sample(names[-5:], dice.choice((0, 1, 1, 1, 2, 2)))
        nodes.append(node(f"n{at}", dice.choice(ops), *reads, weight_bytes=dice.choice((0, 0, 10, 40))))
        names.append(f"n{at}")
    graph = graph_of(*nodes, inputs=["x", "y"], sizes={name: dice.randrange(50) for name in names})
    graph["outputs"].append(dice.choice(names))
    dice.shuffle(graph["nodes"])
    return graph


def npu(*ops, **fields):
    return {"name": "npu", "ops": list(ops), **fields}


def layout(plan):
    return [(subgraph["device"], subgraph["nodes"]) for subgraph in plan["subgraphs"]]


def where(plan):
    return {name: device for device, names in layout(plan) for name in names}


def replay(graph, plan):
    """Passes tensor names along the indexes, and checks that each node and each output gets the right ones."""
    nodes = {each["name"]: each for each in graph["nodes"]}
    assert sorted(name for _, names in layout(plan) for name in names) == sorted(nodes)
    slots = {("in", -at - 1): name for at, name in enumerate(flatten(list(graph["inputs"])))}
    for subgraph in plan["subgraphs"]:
        assert [slots["in", index] for index in subgraph["input_indexes"]] == subgraph["input_names"]
        have = set(subgraph["input_names"])
        for name in subgraph["nodes"]:
            assert have.issuperset(nodes[name]["inputs"])
            have.update(nodes[name]["outputs"])
        for name, index in zip(subgraph["output_names"], subgraph["output_indexes"], strict=True):
            slot = ("out" if index < 0 else "in", index)
            assert name in have
            assert slot not in slots
            slots[slot] = name
    outputs = flatten(graph["outputs"])
    assert [slots["out", -at - 1] for at in range(len(outputs))] == outputs


def attempt(folder, graph, devices, *flags):
    """The command's outcome, whatever it is."""
    model = write_json(folder / "graph.json", graph) if isinstance(graph, dict) else graph
    listed = write_json(folder / "devices.json", {"devices": devices})
    return partita("partition", model, "--devices", listed, "--out", folder / "bundle", *flags)


def planned(folder, graph, devices, *flags):
    plan = attempt(folder, graph, devices, "--json", *flags).json()
    replay(graph, plan)
    return plan


def refused(folder, graph, devices, *flags, status=2):
    outcome = attempt(folder, graph, devices, *flags)
    assert outcome.status == status, outcome.err
    assert not (folder / "bundle").exists()
    return outcome.err
