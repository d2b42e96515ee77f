"""Small random problems in which any field of a device, of its link and of its cost table may be set."""

import json
import random
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from partita.devices.cost_tables import CostLayers, CostTable, KindCosts
from partita.devices.devices_file import load_devices
from partita.devices.node_prices import price_graph
from partita.devices.table_builder import node_costs
from partita.modelgraph.graph import Node, Tensor
from partita.modelgraph.model import Target
from partita.planning.layout import Subgraph
from partita.planning.problem import Problem
from tests.support.search_problems import CPU, MB, Sketch

OPS = ("Relu", "Add", "Erf")
_SIGNATURES = {op: f"{op}-{number:016x}" for number, op in enumerate(OPS)}


def _one_of(*values):
    return lambda dice, nodes: dice.choice(values)


def _answers(dice, nodes):
    accepted = dice.sample(list(_SIGNATURES.values()), 2)
    return {"provider": "mock", "version": "1", "model_sha256": "0", "accepted": accepted}


def _findings(dice, nodes):
    kept_off = {dice.choice(("n0", "n1", "n2")): {"cause": "overflow", "tensor": "t"}}
    return {"model_sha256": "0", "basis": "emulated", "min_sqnr_db": 30, "kept_off": kept_off}


def _times(dice, nodes):
    return node_costs((node, dice.choice((0, 0.4, 1, 3))) for node in nodes if dice.random() < 0.7)


# How to draw each field. A name with a dot is a field of the link, or of the device's entry in a cost table.
SUPPORT = {
    "ops": _one_of(["Relu", "Add"], ["Add", "Erf"]),
    "preset": _one_of("nnapi"),
    "ops_file": _one_of("ops.txt"),
    "nodes": _one_of(["n0"], ["n1", "n2"]),
    "ask_provider": _one_of(True),
    "answers": _answers,
    "findings": _findings,
    "except_ops": _one_of(["Erf"], ["Add"]),
    "require": _one_of([{"op": "*", "dtypes": ["int8"]}]),
    "static_shapes_only": _one_of(True),
    "opset": _one_of(11),
    "max_ir_version": _one_of(7),
}
PRICED = {
    "name": lambda dice, nodes: f"device{dice.getrandbits(32)}",
    "kind": _one_of("npu", "gpu"),
    "count": _one_of(2),
    "last_resort": _one_of(True),
    "runtime": _one_of({"threads": 2}, {"provider": "qnn"}),
    "gflops": _one_of(40, 100, 300),
    "tops": _one_of(0.2, 1),
    "memory_gb_per_s": _one_of(3, 20),
    "launch_ms": _one_of(0, 0.05, 0.5),
    "link": _one_of({"gb_per_s": 2}),
    "link.gb_per_s": _one_of(1, 8),
    "link.latency_ms": _one_of(0.1, 0.3),
    "core_share": _one_of(0.5, 0.75, 1),
    "max_weight_bytes": _one_of(2 * MB, 4 * MB, 6 * MB),
    "max_memory_bytes": _one_of(5 * MB, 8 * MB, 11 * MB),
    "min_subgraph_size": _one_of(2, 3),
    "max_subgraphs": _one_of(0, 1, 1, 2),
    "table.kind": _one_of("npu", "gpu"),
    "table.runtime": _one_of({"threads": 2}),
    "table.nodes": _times,
    "table.launch_ms": _one_of(0.02, 0.3),
    "table.link": _one_of({"gb_per_s": 5}, {"gb_per_s": 3, "latency_ms": 0.2}),
    "table.core_share": _one_of(0.6, 1),
    "table.wake_ms": _one_of(0.1, 1),
}
UNPRICED = {
    "resources": _one_of({"GPU": 1}),
    "caveats": _one_of(["It is a prototype."]),
    "ops_from_file": _one_of(["Relu"]),
    "ask_timeout_s": _one_of(5),
    "computes_in": _one_of(["float16", "int32"]),
    "table.source": _one_of("a bench"),
    "table.stand_in": _one_of("cpu", "simulator"),
}
DRAWS = SUPPORT | PRICED | UNPRICED

# These shut a device or its table out of most plans, so the other fields would seldom count.
_RARE = {*SUPPORT, "last_resort", "name", "table.kind", "table.runtime"}


@dataclass(frozen=True)
class Case:
    plain: Problem
    """The graph and the options, on one device."""
    devices: list[dict]
    """Each device's drawn fields, under the names in `DRAWS`."""

    def with_field(self, device, name, value):
        """A value of None leaves the field out."""
        fields = {key: each for key, each in (self.devices[device] | {name: value}).items() if each is not None}
        return replace(self, devices=[*self.devices[:device], fields, *self.devices[device + 1 :]])

    def problem(self, devices=None):
        """`devices` stand in for the drawn ones, under the same cost table."""
        names = ["npu", "gpu", "cpu"][-len(self.devices) :]
        entries, kinds = zip(*map(_entries, names, self.devices), strict=True)
        devices = devices or _loaded(entries)
        layers = CostLayers(tables=(CostTable(format_version=1, kinds=list(kinds)),))
        return Problem(self.plain.graph, devices, price_graph(self.plain.graph, devices, layers), self.plain.options)


def _loaded(entries):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ops.txt").write_text("Relu\nAdd\n")
        Path(folder, "devices.json").write_text(json.dumps(entries))
        return load_devices(str(Path(folder, "devices.json")))


def _entries(name, fields):
    """The device's entries in the devices file and in the cost table."""
    parts = {"": {}, "link": {}, "table": {}}
    for key, value in fields.items():
        owner, _, field = key.rpartition(".")
        parts[owner][field] = value
    device = {"name": name, **parts[""]}
    if "link" in device:
        device["link"] = device["link"] | parts["link"]
    listed = {"ops", "preset", "ops_file", "nodes"}
    if device.keys() & {"ask_provider", "answers"}:
        device = {key: value for key, value in device.items() if key not in listed}
    elif not device.keys() & listed:
        device["ops"] = "*"
    return device, KindCosts(**{"kind": name, **parts["table"]})


def drawn_case(seed, objective, size=4):
    """It has at most three instances, so that all its layouts can be tried."""
    dice = random.Random(seed)
    plain = _plain_problem(dice, objective, size)
    devices = [dict(_drawn_fields(seed, index, plain.nodes)) for index in range(dice.choice((2, 2, 2, 3)))]
    devices[-1] = {name: value for name, value in devices[-1].items() if name not in SUPPORT}
    for fields in devices:
        if sum(each.get("count", 1) for each in devices) > 3:
            fields.pop("count", None)
    return Case(plain, devices)


def _drawn_fields(seed, device, nodes):
    for name, draw in DRAWS.items():
        # Each field has dice of its own, so that a new one leaves the others as they were.
        dice = random.Random(f"{seed} {device} {name}")
        # A case has a field on none, some or all of its devices, since some faults need it on all.
        chance = 0.07 if name in _RARE else random.Random(f"{seed} {name}").choice((0, 0, 0.5, 1))
        if dice.random() < chance:
            yield name, draw(dice, nodes)


def _plain_problem(dice, objective, size):
    sketch = Sketch("x", "y", input_bytes=dice.randrange(MB))
    for index in range(size):
        recent = [name for name, tensor in sketch.tensors.items() if not tensor.constant][-4:]
        op, length = dice.choice(OPS), dice.choice((8, 8, "batch"))
        operand = Tensor("operand", dice.choice(("float32", "int8")), (length,), (8,))
        too_old = [Target(opset, version) for opset, version in ((11, None), (None, 7), (11, 7))]
        sketch.add(
            f"n{index}",
            *dice.sample(recent, dice.choice((1, 1, 2))),
            op=op,
            size=dice.choice((0, MB // 10, MB, 2 * MB)),
            weights={"tied": 2 * MB} if dice.random() < 0.3 else None,
            weight_bytes=dice.randrange(3) * MB,
            group="g" if dice.random() < 0.15 else None,
            flops=dice.choice((0, 2e7, 2e8)),
            accessed_bytes=dice.choice((MB, 8 * MB)),
            attributes={"position": index},
            operands=(operand,),
            data_operands=(0,),
            signature=_SIGNATURES[op],
            obstacles={target.key: "too new" for target in too_old if op == "Erf"},
        )
    sketch.nodes = [replace(node, cost_ms=None) for node in sketch.nodes]
    last = sketch.nodes[-1].name
    state = [f"{last}=y"] if dice.random() < 0.2 else []
    outputs = sorted({last, dice.choice(sketch.nodes).name})
    problem = sketch.problem([CPU], outputs, runnable=True, objective=objective, state=state)
    if "tied" not in sketch.tensors or dice.random() < 0.6:
        return problem
    # The model computes the shared weight, as by dequantizing it.
    tensors = {**sketch.tensors, "stored": Tensor("stored", bytes=MB // 2, constant=True)}
    maker = Node("dequantize", "Relu", (), ("tied",), ("stored",))
    graph = replace(problem.graph, tensors=tensors, weight_nodes=(maker,))
    return Problem(graph, problem.devices, problem.costs, problem.options)


def random_layout(problem, dice, choices=None):
    """In a random running order, with any number of subgraphs on an instance. `choices` has each node's instances."""
    layout, done, stays = [], set(), dice.random()
    while len(done) < len(problem.nodes):
        ready = [node for node, before in enumerate(problem.topology.predecessors) if done.issuperset(before)]
        node = dice.choice([node for node in ready if node not in done])
        instances = choices[node] if choices else range(len(problem.instances))
        if not layout or dice.random() > stays or layout[-1].instance not in instances:
            layout.append(Subgraph(dice.choice(instances), []))
        layout[-1].nodes.append(node)
        done.add(node)
    return layout
