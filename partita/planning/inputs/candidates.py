"""Which instances may run each node: support first, then rules, pins, groups, state and last resorts."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from partita.basics.errors import NoPlanError, listed, printable, quoted
from partita.devices.support import Support
from partita.modelgraph.graph import Graph, Node, Tensor
from partita.planning.inputs.fallback_rules import apply_rules
from partita.planning.inputs.instances import Instance
from partita.planning.inputs.pins import apply_pins
from partita.planning.inputs.plan_options import PlanOptions, StatePair
from partita.planning.inputs.state_pairs import left_out_state, state_pairs
from partita.planning.inputs.topology import Topology
from partita.runtime.runtime_settings import Runtime, device_memory, short_name

RestrictionKind = Literal["rule", "pinned", "group", "state", "last-resort", "shape-arithmetic"]
FASTER_TO_MOVE = "its nodes do better on different instances"
"""The reason of a state that moves by choice. Stored plans are recognized by it, so it may never change."""
NO_MEMORY = "has no memory of its own"
"""How the reason of a state ends if a provider couldn't keep it."""
IN_PLACE = "the rows of a fixed cache are written in host memory"
_REGARDLESS = "To accept the error, give --min-sqnr-db none."
_BINDABLE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
"""The types that IO binding takes."""
_LARGEST_SHAPE_BYTES = 256
"""A result of up to 32 int64 values is taken for a shape. A larger one may be real work, such as a mask."""


class Restriction(NamedTuple):
    """A reason why some instances may not run a node, though they support it."""

    kind: RestrictionKind
    detail: str
    """The rule, the pin, the group or the state's input."""
    removed: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Candidates:
    allowed: list[tuple[int, ...]]
    """The instances that may run each node, in priority order."""
    restrictions: dict[int, list[Restriction]]
    warnings: list[str]
    barred_copies: dict[str, frozenset[int]]
    """For each weight node, the instances that a rule or a pin keeps its copies off."""
    state: dict[StatePair, list[int]] = field(default_factory=dict)
    """Each state's readers and writer."""
    split_state: dict[StatePair, str] = field(default_factory=dict)
    """The states that no instance can keep, and why."""
    groups: list[list[int]] = field(default_factory=list)
    """The graph's groups, joined with the nodes of each state that is kept."""


def find_candidates(
    graph: Graph, topology: Topology, instances: Sequence[Instance], options: PlanOptions, moving: Collection[str] = ()
) -> Candidates:
    """`moving` has the inputs of the states that pass through the host by choice."""
    whole = replace(graph, nodes=graph.nodes + graph.weight_nodes)
    forced, rule_warnings = apply_rules(whole, options["partition_config"])
    pins, pin_warnings = apply_pins(whole, instances, options["pin"])
    found = Candidates(_supporting(graph, instances), {}, rule_warnings + pin_warnings, {})

    def restrict(node: int, keep: frozenset[int], kind: RestrictionKind, detail: str) -> None:
        if node >= len(graph.nodes):
            name, others = whole.nodes[node].name, frozenset(range(len(instances))) - keep
            found.barred_copies[name] = others.union(found.barred_copies.get(name, ()))
            return
        before = found.allowed[node]
        if keep.issuperset(before):
            return
        removed = tuple(instance for instance in before if instance not in keep)
        found.restrictions.setdefault(node, []).append(Restriction(kind, detail, removed))
        found.allowed[node] = tuple(instance for instance in before if instance in keep)
        if not found.allowed[node]:
            raise _contradiction(graph.nodes[node], found.restrictions[node], instances)

    fallback = frozenset(index for index, instance in enumerate(instances) if instance.is_fallback)
    for node, rule in sorted(forced.items()):
        restrict(node, fallback, "rule", rule)
    for node, node_pins in pins.items():
        for pin in node_pins:
            restrict(node, pin.instances, "pinned", str(pin.pin))
    for members in topology.groups:
        shared = frozenset.intersection(*(frozenset(found.allowed[node]) for node in members))
        if not shared:
            raise _split_group([graph.nodes[node] for node in members])
        for node in members:
            restrict(node, shared, "group", graph.nodes[node].group or "")
    if options["state"] or graph.cache:
        found.state.update(topology.nodes_of(state_pairs(graph, options["state"])))
        found.warnings.extend(left_out_state(graph, options["state"], found.state))
        found.split_state.update({pair: FASTER_TO_MOVE for pair in found.state if pair.input in moving})
        _join_state(graph, topology, instances, found, restrict)
    grouped = {node for members in found.groups for node in members}
    for node, keep, kind in _preferences(graph, instances, found.allowed):
        if kind == "last-resort" or node not in grouped:
            restrict(node, keep, kind, "")
    return found


def _preferences(
    graph: Graph, instances: Sequence[Instance], allowed: Sequence[tuple[int, ...]]
) -> Iterator[tuple[int, frozenset[int], RestrictionKind]]:
    """Restrictions that never take a node's last instance. Each is applied to `allowed` before the next is sought."""
    willing = frozenset(index for index, instance in enumerate(instances) if not instance.device.last_resort)
    if len(willing) < len(instances):
        yield from ((node, willing, "last-resort") for node, left in enumerate(allowed) if not willing.isdisjoint(left))
    for device in dict.fromkeys(each.device_index for each in instances if each.device.is_answered):
        others = frozenset(index for index, each in enumerate(instances) if each.device_index != device)
        yield from ((node, others, "shape-arithmetic") for node in _shape_arithmetic(graph, allowed, others))


def _shape_arithmetic(graph: Graph, allowed: Sequence[tuple[int, ...]], others: frozenset[int]) -> Iterator[int]:
    """The nodes that only compute on what a Shape gives, where that runs on the `others` and they can too.

    A provider takes them, since their own shapes are fixed, and each run of them would be a partition without work.
    """
    sizes: set[str] = set()
    for position, node in enumerate(graph.nodes):
        if node.op in ("Shape", "Size") and others.issuperset(allowed[position]):
            sizes.update(node.outputs)
        elif node.inputs and sizes.issuperset(node.inputs) and not others.isdisjoint(allowed[position]):
            results = map(graph.tensors.__getitem__, node.outputs)
            if all(each.is_static and each.bytes <= _LARGEST_SHAPE_BYTES for each in results):
                sizes.update(node.outputs)
                yield position


def _join_state(
    graph: Graph,
    topology: Topology,
    instances: Sequence[Instance],
    found: Candidates,
    restrict: Callable[[int, frozenset[int], RestrictionKind, str], None],
) -> None:
    """Makes a group of each state's nodes, where some instance may run them all.

    If one of those instances couldn't keep the state, the host does. Its moves then have their price wherever the nodes
    go, which is nothing on an instance without a link.
    """
    fixed = {each.input for each in graph.cache.tensors} if graph.cache else set()
    made = {name for node in graph.nodes for name in node.outputs}
    outputs = set(graph.outputs)
    mates = {node: members for members in topology.groups for node in members}
    for pair, nodes in found.state.items():
        if pair in found.split_state:
            continue
        members = sorted({mate for node in nodes for mate in mates.get(node, (node,))})
        choices = {found.allowed[node]: node for node in members}
        shared = frozenset(range(len(instances))).intersection(*choices)
        runtimes = [instances[each].device.runtime for each in sorted(shared)]
        unable = next(filter(None, (_why_not_kept(graph.tensors[pair.input], each) for each in runtimes)), None)
        if not nodes or (pair.output is not None and pair.output not in made):
            found.split_state[pair] = "no node computes its new value" if pair.output else "no node reads it"
        elif pair.input in outputs:
            found.split_state[pair] = "its old value is an output of the model too"
        elif unable:
            found.split_state[pair] = unable
        elif pair.input in fixed:
            found.split_state[pair] = IN_PLACE
        elif shared:
            for node in members:
                mates[node] = members
                restrict(node, shared, "state", pair.input)
        else:
            found.split_state[pair] = ", and ".join(
                f"{_named(graph.nodes[node])} may run only on {listed([instances[each].name for each in allowed])}"
                for allowed, node in choices.items()
            )
    found.groups.extend(members for node, members in sorted(mates.items()) if members[1:] and node == members[0])


def _why_not_kept(state: Tensor, runtime: Runtime) -> str | None:
    """Why the executor can't leave this state with the provider between steps. None if it can."""
    if runtime.is_cpu:
        return None
    if not device_memory(runtime.provider):
        return f"the provider {quoted(short_name(runtime.provider))} {NO_MEMORY}"
    return None if _BINDABLE.fullmatch(state.dtype or "bool") else f"IO binding takes no {state.dtype}"


def _supporting(graph: Graph, instances: Sequence[Instance]) -> list[tuple[int, ...]]:
    devices = {instance.device_index: instance.device for instance in instances}.values()
    supports = [Support(device) for device in devices]
    settled = {op for op in {node.op for node in graph.nodes} if all(each.judges_by_name(op) for each in supports)}
    # Nodes share their tuples: there are few distinct ones, and there may be many instances.
    by_verdicts: dict[tuple[bool, ...], tuple[int, ...]] = {}
    by_operator: dict[str, tuple[int, ...]] = {}
    allowed = []
    for node in graph.nodes:
        is_plain = not (node.body or node.members or node.obstacles)
        choice = by_operator.get(node.op) if is_plain else None
        if choice is None:
            row = tuple([not support.refusal(node) for support in supports])
            if row not in by_verdicts:
                by_verdicts[row] = tuple(at for at, each in enumerate(instances) if row[each.device_index])
            choice = by_verdicts[row]
            if is_plain and node.op in settled:
                by_operator[node.op] = choice
        allowed.append(choice)
    unsupported = [node for node, left in zip(graph.nodes, allowed, strict=True) if not left]
    if unsupported:
        first = unsupported[0]
        reasons = "".join(
            f" {printable(device.name)}: {refusal.message.rstrip('.')}."
            for device, support in zip(devices, supports, strict=True)
            if (refusal := support.refusal(first))
        )
        operators = list(dict.fromkeys(node.op for node in unsupported[1:]))
        more = f" The same goes for {len(unsupported) - 1} more ({listed(operators)})." if operators else ""
        fix = 'Add a fallback device with ops: "*".'
        if any(support.finding(first) for support in supports):
            fix = f'Add a last device that narrows nothing, such as {{name: cpu, ops: "*"}}. {_REGARDLESS}'
        message = f"No device supports {_named(first)}.{reasons}{more} {fix}"
        raise NoPlanError("unsupported-node", message, "devices", first.name)
    return allowed


def _named(node: Node) -> str:
    return f"node {quoted(node.name)} ({printable(node.op)})"


def _contradiction(node: Node, restrictions: list[Restriction], instances: Sequence[Instance]) -> NoPlanError:
    causes = " and ".join(
        f"the {'pin' if kind == 'pinned' else 'rule'} {quoted(detail)}" for kind, detail, _ in restrictions
    )
    devices = {instance.device.name: instance.device for instance in instances}
    refusals = {name: refusal for name, device in devices.items() if (refusal := Support(device).refusal(node))}
    reasons = "".join(f" {printable(name)}: {refusal.message.rstrip('.')}." for name, refusal in refusals.items())
    message = f"No device that supports {_named(node)} is left after {causes}.{reasons} Change or remove that."
    if any(refusal.kind == "accuracy" for refusal in refusals.values()):
        message += f" No pin or rule overrides accuracy. {_REGARDLESS}"
    field = "pin" if restrictions[-1].kind == "pinned" else "partition_config"
    return NoPlanError("no-plan-exists", message, field, node.name)


def _split_group(members: list[Node]) -> NoPlanError:
    message = (
        f"No one device may run all of group {quoted(members[0].group or '')}: "
        f"{listed([node.name for node in members])}. Split the group, or change the pins or the devices."
    )
    return NoPlanError("no-plan-exists", message, "devices")
