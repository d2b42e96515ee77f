"""The changes that advice tries, other than to a device's support."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from partita.analysis.advice.static_shapes import with_fixed_inputs
from partita.analysis.advice.support_gaps import changed_devices, instruction, keeping_speeds, lost_speeds
from partita.analysis.phrases import op_counts, some
from partita.analysis.results import DeviceChange, Kind
from partita.basics.errors import NoPlanError, listed, printable, quoted
from partita.basics.options.declaration import declared_options
from partita.devices.spec import MAX_INSTANCES
from partita.modelgraph.graph import Graph
from partita.modelgraph.open_sizes import fixing_options
from partita.planning.inputs.plan_options import AUTO_STATE, PlanOptions
from partita.planning.inputs.state_pairs import cache_options, usual_pairs
from partita.planning.layout import Layout
from partita.planning.limits.repair import fit
from partita.planning.limits.violations import amount_text, caps_of, peak_usage
from partita.planning.problem import Problem
from partita.planning.warnings import shape_flags

# Each pin or device costs a trial, so only the first few are tried.
_MOST_PINS = 4
_MOST_DEVICES = 4
# Beyond this, one more instance is under 1% more hardware.
_MOST_COUNT = 100


@dataclass(frozen=True, slots=True)
class Proposal:
    kind: Kind
    title: str
    how: str
    problem: Callable[[], Problem]
    """Makes the changed problem. It is not kept, since that of a large graph takes much memory."""
    change: DeviceChange | None = None
    flags: list[str] = field(default_factory=list)
    add_options: dict[str, list[str]] = field(default_factory=dict)
    set_options: dict[str, Any] = field(default_factory=dict)
    left_out_ms: float = 0.0
    """The time of the nodes that the changed problem lacks, and which must still run somewhere."""


def device_proposal(problem: Problem, kind: Kind, title: str, change: DeviceChange) -> Proposal:
    change = keeping_speeds(problem, change)
    changed = partial(problem.with_devices, changed_devices(problem.devices, change))
    is_answered = any(each.is_answered for each in problem.devices.devices if each.name == change.device)
    return Proposal(kind, title, instruction(change, is_answered), changed, change)


def raised_limits(problem: Problem) -> Iterator[Proposal]:
    """Proposes to raise each accelerator's limits to what it needs to take all that it may."""
    limited = [(index, device) for index, device in enumerate(problem.devices.devices[:-1]) if caps_of(device)]
    for index, device in limited[:_MOST_DEVICES]:
        stated = caps_of(device)
        free = problem.with_devices(
            changed_devices(problem.devices, DeviceChange(device=device.name, remove_fields=list(stated)))
        )
        try:
            layout = fit(free, [allowed[0] for allowed in free.allowed]).layout
        except NoPlanError:
            continue
        needed = {name: peak_usage(free, layout, index, name) for name in stated}
        if raised := {name: needed[name] for name in stated if needed[name] > stated[name]}:
            amounts = [f"{name} to {amount_text(name, value)}" for name, value in raised.items()]
            title = printable(f"Raise {' and '.join(amounts)} on {device.name}")
            yield device_proposal(problem, "limit", title, DeviceChange(device=device.name, set_fields=dict(raised)))
    for device in problem.devices.devices[:-1][:_MOST_DEVICES]:
        if (device.min_subgraph_size or 1) > 1:
            change = DeviceChange(device=device.name, set_fields={"min_subgraph_size": 1})
            yield device_proposal(problem, "limit", printable(f"Allow small subgraphs on {device.name}"), change)


def more_hardware(problem: Problem, layout: Layout) -> Iterator[Proposal]:
    """Proposes another instance of each device whose instances all have work, and each link at twice its speed."""
    used = Counter(problem.instances[instance].device_index for instance in {instance for instance, _ in layout})
    for index, (device, costs) in enumerate(zip(problem.devices.devices[:_MOST_DEVICES], problem.costs, strict=False)):
        # Nobody adds to the host, or to a device that they have said nothing about.
        is_host = index == len(problem.costs) - 1 and device.is_called_cpu
        is_described = "gflops" not in costs.assumed or costs.link or caps_of(device)
        may_grow = (device.count > 1 or (is_described and not is_host)) and len(problem.instances) < MAX_INSTANCES
        if may_grow and used[index] == device.count <= _MOST_COUNT:
            title = printable(f"Use {device.count + 1} instances of {device.name}")
            change = DeviceChange(device=device.name, set_fields={"count": device.count + 1})
            proposal = device_proposal(problem, "hardware", title, change)
            options = " Give the new one its runtime.instance_options." if device.runtime.instance_options else ""
            yield replace(proposal, how=proposal.how + options)
        if costs.link:
            link = costs.link.model_copy(update={"gb_per_s": 2 * costs.link.gb_per_s})
            change = keeping_speeds(problem, DeviceChange(device=device.name, set_fields={"link": link.model_dump()}))
            # An edit is to one device, so it can't state the speeds of another.
            if lost_speeds(problem, change).keys() - {device.name}:
                continue
            priced = [replace(each, link=link) if at == index else each for at, each in enumerate(problem.costs)]
            made = partial(
                Problem,
                problem.graph,
                problem.devices,
                priced,
                problem.options,
                topology=problem.topology,
                moving=problem.moving,
            )
            title = printable(f"Double the speed of the link to {device.name}, to {link.gb_per_s:.4g} GB/s")
            yield Proposal("hardware", title, instruction(change), made, change)


def other_strategy(problem: Problem, name: str) -> Proposal:
    flag, options = f"--partitioner {name}", dict[str, Any](partitioner=name)
    if problem.options["partitioner_option"]:
        options["partitioner_option"] = []
    how = f"Add {flag}{', and leave out --partitioner-option' if len(options) > 1 else ''}."
    return Proposal("strategy", f"Use the {name} partitioner", how, lambda: problem, flags=[flag], set_options=options)


def dropped_constraints(problem: Problem) -> Iterator[Proposal]:
    options = problem.options

    def without(title: str, flag: str, name: str, value: Any) -> Proposal:
        changed = cast(PlanOptions, {**options, name: value})
        made = partial(
            Problem,
            problem.graph,
            problem.devices,
            problem.costs,
            changed,
            topology=problem.topology,
            moving=problem.moving,
        )
        in_json = declared_options(PlanOptions)[name].to_json(value)
        return Proposal("constraint", title, printable(f"Leave out {flag}."), made, set_options={name: in_json})

    for pin in list(dict.fromkeys(options["pin"]))[:_MOST_PINS]:
        others = [other for other in options["pin"] if other != pin]
        yield without(f"Drop the pin {quoted(str(pin))}", f"--pin {shlex.quote(str(pin))}", "pin", others)
    if options["partition_config"]:
        yield without("Drop the partition config", "--partition-config", "partition_config", "")
    if options["min_subgraph_size"] > 1:
        yield without("Allow small subgraphs", "--min-subgraph-size", "min_subgraph_size", 1)


def rewriting(problem: Problem) -> Iterator[Proposal]:
    """Proposes --rewrite. It is priced as if each device supported the nodes that could be rewritten for it."""
    if not problem.graph.runnable or problem.options["rewrite"]:
        return
    # The rules take onnx along, which no JSON graph needs.
    from partita.rewrites.choice.estimates import rewritable_nodes

    *accelerators, fallback = problem.devices.devices
    found = [rewritable_nodes(problem.graph, device) for device in accelerators]
    ops = Counter(node.op for node in problem.nodes if any(node.name in names for names in found))
    if ops:
        devices = [
            device.model_copy(update={"nodes": [*device.nodes, *names]})
            for device, names in zip(accelerators, found, strict=True)
        ]
        made = partial(problem.with_devices, problem.devices.model_copy(update={"devices": [*devices, fallback]}))
        title = printable(f"Rewrite {op_counts(dict(ops.most_common()))} into supported operators")
        yield Proposal("rewrite", title, "Add --rewrite.", made, flags=["--rewrite"], set_options={"rewrite": True})


def keeping_state(problem: Problem) -> Iterator[Proposal]:
    if not problem.options["state"] and (pairs := usual_pairs(problem.graph)):
        changed = problem.options | {"state": [AUTO_STATE]}
        made = partial(Problem, problem.graph, problem.devices, problem.costs, changed, topology=problem.topology)
        title = f"Keep the state ({listed([pair.input for pair in pairs], 2)}) on its device"
        yield Proposal(
            "state", title, "Add --state auto.", made, flags=["--state auto"], add_options={"state": ["auto"]}
        )


def stated_sizes(graph: Graph) -> list[str]:
    """Those of the options `assume` and `up_to` that were given. A fixed dimension can't have them too."""
    return [name for name, given in (("assume", graph.stated_dimensions), ("up_to", graph.size_limits)) if given]


def in_place_of(options: list[str]) -> str:
    return f", in place of {some(['--' + name.replace('_', '-') for name in options], 6)}" if options else ""


def fixed_shapes(problem: Problem) -> Iterator[Proposal]:
    graph = problem.graph
    if graph.runnable and (flags := shape_flags(graph)):
        stated, decoder = stated_sizes(graph), cache_options(graph)
        dims = {"dim": decoder["dim"]} if decoder.get("dim") else {}
        yield Proposal(
            "static-shapes",
            "Give the decoder a fixed cache" if decoder else "Fix the inputs' shapes",
            printable(f"Add {' '.join(flags)}, with your own sizes{in_place_of(stated)}."),
            partial(with_fixed_inputs, problem),
            flags=flags,
            add_options=dims if decoder else fixing_options(graph),
            set_options={name: [] for name in stated} | ({"cache": decoder["cache"]} if decoder else {}),
        )
