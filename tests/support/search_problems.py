"""Planning problems for the searches' tests, built without files."""

import random

from partita.basics.options.parsing import parse_options
from partita.devices.cost_tables import CostLayers
from partita.devices.devices_file import devices_from
from partita.devices.node_prices import price_graph
from partita.modelgraph.graph import Graph, Node, Tensor
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.planner import plan_of, solve
from partita.planning.problem import Problem

CPU = {"name": "cpu", "ops": "*"}
MB = 1_000_000


class Sketch:
    """A graph, node by node. Each node writes one tensor, of its own name, unless it is given more."""

    def __init__(self, *inputs, input_bytes=0):
        self.inputs = list(inputs or ["x"])
        self.nodes = []
        self.tensors = {name: Tensor(name, bytes=input_bytes) for name in self.inputs}

    def add(self, name, *reads, op="op", ms=None, size=0, weights=None, more=(), **fields):
        """`ms` is by device, or one time for npu and cpu. `weights` has the bytes of weights that can be shared."""
        self.tensors |= {each: Tensor(each, bytes=size) for each in (name, *more)}
        self.tensors |= {each: Tensor(each, bytes=count, constant=True) for each, count in (weights or {}).items()}
        cost_ms = ms if isinstance(ms, dict) else {} if ms is None else {"npu": ms, "cpu": ms}
        reads = tuple(dict.fromkeys(reads))
        self.nodes.append(Node(name, op, reads, (name, *more), tuple(weights or ()), cost_ms=cost_ms, **fields))
        return name

    def chain(self, prefix, source, length, **fields):
        for index in range(length):
            source = self.add(f"{prefix}{index}", source, **fields)
        return source

    def problem(self, devices, outputs=None, runnable=False, **options):
        read = {name for node in self.nodes for name in node.inputs}
        outputs = outputs or [node.name for node in self.nodes if node.name not in read]
        graph = Graph(
            tuple(self.nodes), self.tensors, tuple(self.inputs), tuple(outputs), self.inputs, outputs, runnable
        )
        devices = devices_from(devices)
        return Problem(graph, devices, price_graph(graph, devices, CostLayers()), parse_options(PlanOptions, options))


def instances_by_node(plan):
    return {node: subgraph.device for subgraph in plan.subgraphs for node in subgraph.nodes}


def random_problem(seed, size, objective, limits=(), most_instances=3, **options):
    """A random graph on random devices with launches and links, under some of these `limits`."""
    dice = random.Random(seed)
    sketch = Sketch("x", "y", input_bytes=dice.randrange(MB))
    names = ["npu", "gpu", "cpu"][dice.randrange(2) :]
    for index in range(size):
        recent = [name for name, tensor in sketch.tensors.items() if not tensor.constant][-4:]
        base = dice.choice((0, 0.3, 1, 2, 5)) * dice.uniform(0.5, 1.5)
        sketch.add(
            f"n{index}",
            *dice.sample(recent, dice.choice((1, 1, 2, 2))),
            op=dice.choice(("a", "a", "b", "c")),
            ms={name: round(base * dice.uniform(0.3, 2 if name == "cpu" else 1), 2) for name in names},
            size=dice.choice((0, MB // 10, MB, 2 * MB)),
            weights={"tied": 2 * MB} if dice.random() < 0.25 else None,
            more=[f"n{index}b"] if dice.random() < 0.15 else [],
            weight_bytes=dice.randrange(4) * MB,
            group=dice.choice(("g", "h")) if "group" in limits and dice.random() < min(0.3, 4 / size) else None,
        )
    devices = [{"name": name, "ops": dice.choice(("*", ["a", "b"], ["a", "c"]))} for name in names[:-1]] + [dict(CPU)]
    devices[0]["count"] = dice.randint(1, most_instances - len(devices) + 1)
    for device in devices:
        device["launch_ms"] = dice.choice((0, 0.05, 0.5))
        if dice.random() < (0.2 if device["name"] == "cpu" else 0.8):
            device["link"] = {"gb_per_s": dice.choice((1, 4)), "latency_ms": dice.choice((0, 0.1))}
        values = {
            "max_weight_bytes": int(dice.uniform(0.4, 1.4) * size * MB),
            "max_memory_bytes": int((dice.uniform(0.5, 1.6) * size + 3) * MB),
            "min_subgraph_size": dice.randint(2, 3),
            "max_subgraphs": dice.randint(1, 2 + size // 10),
        }
        chance = 0.3 if device["name"] == "cpu" else 0.7
        device |= {limit: values[limit] for limit in limits if limit in values and dice.random() < chance}
    last = [node.name for node in sketch.nodes[-2:]]
    return sketch.problem(devices, sorted({*last, dice.choice(sketch.nodes).name}), objective=objective, **options)


def make_plan(problem, partitioner):
    return plan_of(problem, partitioner.name, solve(problem, partitioner))
