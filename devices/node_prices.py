"""Prices a graph's nodes on each device: from the graph itself, from cost tables, or by the roofline."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from partita.basics.errors import listed, quoted
from partita.devices.cost_tables import CostLayers, CostTable, KindCosts, NodeKey, StandIn, fastest, node_key
from partita.devices.costs import DeviceCosts
from partita.devices.spec import Device, DeviceList, Link
from partita.migrations.cost_tables import earlier_forms
from partita.modelgraph.graph import Graph, Node

# The speeds of devices that state none. They are only meant to make an accelerator worth using.
FALLBACK_SPEEDS = {"gflops": 50.0, "memory_gb_per_s": 10.0}
ACCELERATOR_SPEEDS = {"gflops": 1000.0, "memory_gb_per_s": 50.0}
UNSTATED_COST_MS = 1.0

# The share of `tops` that each type of activation gets: 16 bits take two passes through an 8-bit multiplier.
_INTEGER_RATES = {f"{sign}int{bits}": min(8 / bits, 1.0) for sign in ("", "u") for bits in (2, 4, 8, 16)}
# These take floats, and quantize them to 8 bits before they multiply.
_DYNAMICALLY_QUANTIZED = ("com.microsoft:DynamicQuantizeMatMul", "com.microsoft:DynamicQuantizeLSTM")
_Layer = tuple[str, KindCosts]


def price_graph(graph: Graph, devices: DeviceList, layers: CostLayers) -> tuple[DeviceCosts, ...]:
    """Each device's costs, in the devices' order."""
    fallback = devices.devices[-1]
    stacks = [_layers_for(device, layers) if graph.runnable else [] for device in devices.devices]
    keys = _keys(graph) if any(stacks) else []
    costs = [
        _price(graph, keys, device, stack, assumed_speeds(device, fallback))
        for device, stack in zip(devices.devices, stacks, strict=True)
    ]
    costs[0] = replace(costs[0], warnings=(*_unused_tables(graph, devices, layers), *costs[0].warnings))
    return tuple(costs)


def assumed_speeds(device: Device, fallback: Device) -> dict[str, float]:
    """The speeds of a device that states none. Two CPUs that are listed apart are no faster than each other."""
    return FALLBACK_SPEEDS if device.is_same_hardware(fallback) else ACCELERATOR_SPEEDS


def roofline_ms(node: Node, gflops: float, memory_gb_per_s: float) -> float:
    """The longer of the node's arithmetic and its memory traffic, which overlap (Williams et al., CACM 2009)."""
    return 1e-6 * max(node.flops / gflops, node.accessed_bytes / memory_gb_per_s)


def link_of(device: Device, layers: CostLayers) -> Link | None:
    """The device's own link, or else the one that the cost tables measured."""
    return _link(device, _layers_for(device, layers))


def _link(device: Device, stack: list[_Layer]) -> Link | None:
    return device.link or next((kind.link for _, kind in stack if kind.link), None)


def _keys(graph: Graph) -> list[list[NodeKey]]:
    """The keys under which a cost table may list each node, best first."""
    keys = [[node_key(node)] for node in graph.nodes]
    for position, node in earlier_forms(graph).items():
        keys[position].append(node_key(node))
    return keys


def _integer_speed(node: Node, device: Device) -> float:
    """What `tops` gives the node, in 10^9 operations a second. 0 unless it computes on small integers."""
    if device.tops is None:
        return 0.0
    data = node.operands[node.data_operands[0]] if node.data_operands else None
    dtype = "int8" if node.op in _DYNAMICALLY_QUANTIZED else data and data.dtype
    return 1000 * device.tops * _INTEGER_RATES.get(dtype or "", 0.0)


def _layers_for(device: Device, layers: CostLayers) -> list[_Layer]:
    """The layers that know the device, strongest first."""
    named: list[tuple[str, Sequence[CostTable | None]]] = [
        ("preferred", [layers.preferred]),
        ("costs", layers.tables),
        ("fallback", [layers.fallback]),
    ]
    found = [
        (name, [kind for table in tables if table for kind in table.kinds if kind.prices(device)])
        for name, tables in named
    ]
    return [(name, fastest(kinds)) for name, kinds in found if kinds]


def _price(
    graph: Graph, keys: list[list[NodeKey]], device: Device, stack: list[_Layer], defaults: dict[str, float]
) -> DeviceCosts:
    """Turns a device's fields and its tables into the terms of time, which all of planning takes from here."""
    measured = {cost.key: (cost.ms, name) for name, kind in reversed(stack) for cost in kind.nodes}
    gflops = device.gflops or defaults["gflops"]
    memory_gb_per_s = device.memory_gb_per_s or defaults["memory_gb_per_s"]
    times, sources = [], []
    for index, node in enumerate(graph.nodes):
        if node.cost_ms is not None:
            ms, source = node.cost_ms.get(device.name, UNSTATED_COST_MS), "cost_ms"
        elif measured and (found := next(filter(None, map(measured.get, keys[index])), None)):
            ms, source = found
        else:
            ms, source = roofline_ms(node, _integer_speed(node, device) or gflops, memory_gb_per_s), "roofline"
        times.append(ms)
        sources.append(source)
    priced_by = dict(Counter(sources))
    unstated = {name: speed for name, speed in defaults.items() if getattr(device, name) is None}
    kinds = [kind for _, kind in stack]
    stand_ins = {kind.stand_in for name, kind in stack if name in priced_by and kind.stand_in}
    is_unmatched = bool(measured) and priced_by.keys() == {"roofline"}
    return DeviceCosts(
        node_ms=tuple(times),
        launch_ms=_first_stated(device.launch_ms, *(kind.launch_ms for kind in kinds)),
        link=_link(device, stack),
        core_share=_first_stated(device.core_share, *(kind.core_share for kind in kinds)),
        wake_ms=_first_stated(*(kind.wake_ms for kind in kinds)),
        priced_by=priced_by,
        assumed=unstated if "roofline" in priced_by else {},
        warnings=tuple(_table_warnings(device, is_unmatched, stand_ins)),
        measured=tuple(index for index, key in enumerate(keys) if not measured.keys().isdisjoint(key)),
        simulated="simulator" in stand_ins,
    )


def _first_stated(*values: float | None) -> float:
    return next((value for value in values if value is not None), 0.0)


def _table_warnings(device: Device, is_unmatched: bool, stand_ins: set[StandIn]) -> Iterator[str]:
    if is_unmatched:
        yield (
            f"The cost tables for {quoted(device.name)} hold none of this model's nodes, so the roofline priced them. "
            "Give the --shape or --dim that was profiled, or profile again."
        )
    if stand_ins:
        place = "a simulator" if "simulator" in stand_ins else "the CPU"
        yield (
            f"The cost tables for {quoted(device.name)} were measured on {place} in its place. "
            "For a real device's times, profile there, or import its profile with `partita costs import`."
        )


def _unused_tables(graph: Graph, devices: DeviceList, layers: CostLayers) -> list[str]:
    tables = layers.all_tables
    if tables and not graph.runnable:
        return ["The cost tables were not used: a JSON graph is priced by its nodes' cost_ms."]
    warnings = []
    for table in tables:
        if not table.kinds:
            warnings.append("A cost table was not used, because its list of kinds is empty. Profile again.")
        elif not any(kind.prices(device) for kind in table.kinds for device in devices.devices):
            kinds = listed(list(dict.fromkeys(kind.kind for kind in table.kinds)))
            warnings.append(
                f"A cost table for {kinds} was not used: no device has that name or kind, with the runtime settings "
                "that it was measured under. Set a device's kind, or profile again."
            )
    return list(dict.fromkeys(warnings))
