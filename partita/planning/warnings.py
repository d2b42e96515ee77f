"""Warnings about a valid plan that is probably not what its user hoped for."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from partita.basics.errors import listed, printable, quoted
from partita.basics.quantities import counted, duration, size
from partita.devices.spec import Device
from partita.devices.support import Support
from partita.modelgraph.graph import Graph, Node
from partita.modelgraph.open_sizes import fixing_options
from partita.planning.held_back import held_nodes, most_held_back
from partita.planning.inputs.candidates import IN_PLACE, NO_MEMORY
from partita.planning.inputs.state_pairs import cache_options
from partita.planning.layout import Layout, Subgraph, assignment_of
from partita.planning.limits.violations import violations
from partita.planning.limits.weight_ledger import WeightLedger
from partita.planning.mismatches import mismatched_names
from partita.planning.plan import MoveReason
from partita.planning.ports import Ports, weights_of_piece
from partita.planning.problem import Problem
from partita.planning.simulation.simulator import Timing, simulate

_Moves = Mapping[int, tuple[int, MoveReason]]
# The thresholds for a warning. Lower ones would warn of more that doesn't matter.
_NOTICEABLY = 1.01
_MUCH_SLOWER = 1.1
_MUCH_LARGER = 3
_NOTABLE_BYTES = 4096
_MANY_SUBGRAPHS = 5
_BARRED_BY = {
    "rule": "the partition config sends all that it supports to the fallback",
    "pinned": "all that it supports is pinned elsewhere",
    "group": "all that it supports is grouped with nodes that it doesn't",
    "state": "all that it supports shares state with nodes that it doesn't",
    "last-resort": "it is a last resort, and other devices support all that it does",
    "shape-arithmetic": "all that it supports is arithmetic on shapes",
    "out-of-memory": "nothing that it supports fits in its memory",
    "below-minimum-size": "all its subgraphs would be below the minimum size",
    "too-many-subgraphs": "its max_subgraphs allows none",
}


def plan_warnings(problem: Problem, layout: Layout, moves: _Moves) -> Iterator[str]:
    yield from mismatched_names(problem)
    for device in problem.devices.devices:
        yield from (printable(f"{device.name}: {caveat}") for caveat in device.caveats)
    used = {problem.instances[instance].device_index for instance, _ in layout}
    for index, device in enumerate(problem.devices.devices[:-1]):
        if index not in used and problem.nodes:
            yield f"{printable(device.name)} got no nodes: {_why_idle(problem, device, moves)}."
    yield from _dynamic_decoder(problem, used)
    yield from _scales_by_chunk(problem.graph)
    yield from _spills(problem, layout, moves)
    small = [
        problem.nodes[nodes[0]].name
        for instance, nodes in layout
        if 0 < len(nodes) < problem.instances[instance].min_subgraph_size
    ]
    if small:
        yield f"The subgraphs of {listed(small)} are below the minimum size, since no other device may run them."
    yield from _free_cuts(problem, layout)
    yield from _shared_cores(problem, layout)
    yield from _moving_state(problem)
    yield from _unpriced_state(problem, layout)
    yield from _unread_state(problem)
    yield from _open_switches(problem.graph)
    if most := most_held_back(problem, held_nodes(problem, layout)):
        yield f"{most} A part that starts after it can have static shapes: partita explain has advice on --start."


def _dynamic_decoder(problem: Problem, used: set[int]) -> Iterator[str]:
    """Warns of a device that open sizes keep from some of a decoder. One that gets nothing has its own warning."""
    graph = problem.graph
    for index, device in enumerate(problem.devices.devices[:-1]):
        may_need_static = device.static_shapes_only or device.is_answered
        if index in used and may_need_static and (graph.cache or cache_options(graph)):
            refusals = map(Support(device).refusal, problem.nodes)
            if any(each and each.kind == "dynamic-shape" for each in refusals) and (flags := shape_flags(graph)):
                cause = "--cache leaves some open" if graph.cache else "the cache grows"
                yield printable(
                    f"{device.name} needs static shapes, and {cause}. Add {' '.join(flags)}, with your own sizes."
                )


def _scales_by_chunk(graph: Graph) -> Iterator[str]:
    cache = graph.cache
    scalers = [node for node in graph.nodes if "DynamicQuantize" in node.op] if cache else []
    if cache and scalers and any((graph.tensors[name].shape or ())[at] != 1 for name, at in cache.token_axes.items()):
        yield (
            f"Node {quoted(scalers[0].user_names[0])} ({printable(scalers[0].op)}) takes its scale from all the tokens "
            "of a run. So a prompt in chunks gives other results than in the original, and partita verify will fail. "
            "To avoid that, quantize only the weights, or with fixed scales."
        )


def _moving_state(problem: Problem) -> Iterator[str]:
    """Warns of state that other pins or operators could keep on a device. The summary tells of the rest."""
    avoidable = [pair for pair, reason in problem.split_state.items() if not reason.endswith((NO_MEMORY, IN_PLACE))]
    if moving := [pair for pair in avoidable if problem.state[pair]]:
        first, *others = moving
        more = f" So does {listed([pair.input for pair in others], 3)}." if others else ""
        yield f"The state {quoted(first.input)} moves at every step, since {problem.split_state[first]}.{more}"


def _unpriced_state(problem: Problem, layout: Layout) -> Iterator[str]:
    users = {node for pair in problem.split_state for node in problem.state[pair]}
    for index in sorted({problem.instances[at].device_index for at, nodes in layout if not users.isdisjoint(nodes)}):
        device, costs = problem.devices.devices[index], problem.costs[index]
        # Times that rest on assumed speeds aren't shown.
        if not (device.runtime.is_cpu or costs.link or costs.assumed):
            name = printable(device.name)
            yield f"State crosses to {name} at each step, and that was priced as free. Give {name} a link."


def _unread_state(problem: Problem) -> Iterator[str]:
    """Warns if no node reads the state, as in the branch of a merged decoder that is for the prompt."""
    read = {name for node in problem.graph.nodes for name in node.inputs} if problem.state else set()
    if problem.state and not any(pair.input in read for pair in problem.state):
        yield (
            f"No node reads the state ({listed([pair.input for pair in problem.state], 2)}), so no step depends on an "
            "earlier one. If --value chose a merged decoder's branch, choose the other one for the tokens."
        )


def _open_switches(graph: Graph) -> Iterator[str]:
    """Warns if most of the model is in one If. A merged decoder has a whole model in each branch."""
    for node in graph.nodes:
        switch = node.operands[0] if node.op == "If" and node.operands else None
        if switch and switch.name in graph.inputs and len(node.body) > len(graph.nodes):
            flag = printable(f"--value {shlex.quote(switch.name)}=")
            yield (
                f"Most of the model is inside the If node {quoted(node.name)}, which can't be split. Choose a "
                f"branch with {flag}true or {flag}false, and make a bundle for each that you need."
            )


def slower_than_fallback(ms: float, alone_ms: float | None, is_assumed: bool) -> Iterator[str]:
    if alone_ms is not None and ms > _NOTICEABLY * alone_ms:
        verdict = (
            "At the assumed speeds, this plan is slower than the fallback alone."
            if is_assumed
            else f"This plan is predicted slower than the fallback alone: {duration(ms)} against {duration(alone_ms)}."
        )
        yield f"{verdict} The cost-based partitioner offloads only what pays."


def _free_cuts(problem: Problem, layout: Layout) -> Iterator[str]:
    counts = Counter(problem.instances[instance].device_index for instance, _ in layout)
    unpriced = {instance.device_index for instance in problem.instances if instance.has_unpriced_cuts}
    for index, device in enumerate(problem.devices.devices[:-1]):
        if counts[index] >= _MANY_SUBGRAPHS and index in unpriced:
            yield (
                f"{printable(device.name)} has {counts[index]:,} subgraphs, and the cuts around them were priced as "
                "free. On a real device they can cost more than the nodes. Give it launch_ms and link."
            )


def _shared_cores(problem: Problem, layout: Layout) -> Iterator[str]:
    if not problem.overlap_costs:
        return
    shared, apart = (simulate(problem, layout, own_cores).of(problem.objective) for own_cores in (False, True))
    if shared > _MUCH_SLOWER * apart:
        names = dict.fromkeys(each.device.name for at, _ in layout if (each := problem.instances[at]).core_share)
        yield (
            f"The instances of {listed(list(names))} run at once on too few cores, which makes the plan "
            f"{shared / apart - 1:.0%} slower. Lower their runtime.threads, or stop other work, and profile "
            "again. If each instance will have a machine of its own, set core_share: 0."
        )


def grown_weights(problem: Problem, layout: Layout, ports: Sequence[Ports]) -> Iterator[str]:
    """Warns of each device's weights that are stored at several times the size of what they are computed from."""
    graph = problem.graph
    writers = {name: node for node in graph.weight_nodes for name in node.outputs}
    stored: dict[str, dict[str, None]] = {}
    for subgraph, own in zip(layout if writers else (), ports, strict=False):
        names = problem.copies(subgraph.instance).stored(weights_of_piece(problem, subgraph, own))
        stored.setdefault(problem.instances[subgraph.instance].device.name, {}).update(dict.fromkeys(names))
    answered = {device.name for device in problem.devices.devices if device.is_answered}
    for device, held in stored.items():
        grown = {name: found for name in held if (found := _small_sources(graph, writers, name)) is not None}
        if grown:
            sources = set[str]().union(*grown.values())
            before, after = (sum(graph.tensors[name].bytes for name in names) for names in (sources, grown))
            ops = dict.fromkeys(writers[name].op for name in grown)
            cause = (
                f"its provider isn't asked about nodes that compute weights, such as {listed(list(ops), 3)}"
                if device in answered
                else f"it doesn't take their {listed(list(ops), 3)} nodes, or needs those inputs to be constant"
            )
            yield (
                f"{printable(device)} stores {counted(len(grown), 'computed weight')} ({listed(list(grown), 3)}) in "
                f"{size(after)}, much larger than the {size(before)} of the sources. That is because {cause}."
            )


def _small_sources(graph: Graph, writers: Mapping[str, Node], weight: str) -> set[str] | None:
    """The stored weights that `weight` is computed from, if they are much smaller than it."""
    room = graph.tensors[weight].bytes
    seen, pending = {weight}, [weight]
    if weight not in writers or room < _NOTABLE_BYTES:
        return None
    while pending and room >= 0:
        if (name := pending.pop()) in writers:
            pending += (new := set(writers[name].weights) - seen)
            seen |= new
        else:
            room -= _MUCH_LARGER * graph.tensors[name].bytes
    return seen - writers.keys() if room >= 0 else None


def fallback_alone(problem: Problem) -> Timing | None:
    """The times with every node on one fallback instance. None where that is not a valid plan."""
    fallback = problem.fallback
    layout = [Subgraph(fallback, range(len(problem.nodes)))]
    if not all(fallback in allowed for allowed in problem.allowed) or violations(problem, layout):
        return None
    return simulate(problem, layout)


def shape_flags(graph: Graph) -> list[str]:
    """The flags that would fix every dynamic input, with the assumed sizes, quoted for a shell."""
    if decoder := cache_options(graph):
        return [f"--cache {decoder['cache']}", *(f"--dim {shlex.quote(text)}" for text in decoder["dim"])]
    return [f"--{name} {shlex.quote(text)}" for name, texts in fixing_options(graph).items() for text in texts]


def _why_idle(problem: Problem, device: Device, moves: _Moves) -> str:
    support = Support(device)
    refusals = [support.refusal(node) for node in problem.nodes]
    dynamic = sum(refusal is not None and refusal.kind == "dynamic-shape" for refusal in refusals)
    if dynamic and problem.graph.runnable and (flags := shape_flags(problem.graph)):
        return f"it needs static shapes. Add {printable(' '.join(flags))}, with your own sizes"
    if all(refusals):
        if any(refusal and refusal.kind == "accuracy" for refusal in refusals):
            return "accuracy keeps all that it supports off it, as partita explain shows"
        # A listed operator that fails on a detail tells more than the many that aren't listed.
        near = [refusal for refusal in refusals if refusal and refusal.kind != "operator"]
        causes = Counter((refusal.op, refusal.message) for refusal in near or refusals if refusal)
        shown = "; ".join(f"{printable(op)}: {message.rstrip('.')}" for (op, message), _ in causes.most_common(3))
        return f"it supports none of them ({shown})"
    own = {index for index, instance in enumerate(problem.instances) if instance.device is device}
    reasons: Counter[str] = Counter(reason for instance, reason in moves.values() if instance in own)
    if not any(own.intersection(allowed) for allowed in set(problem.allowed)):
        reasons.update(each.kind for found in problem.restrictions.values() for each in found if own & {*each.removed})
    if reasons:
        return _BARRED_BY[reasons.most_common(1)[0][0]]
    return "the partitioner chose other devices for all that it supports"


def _spills(problem: Problem, layout: Layout, moves: _Moves) -> Iterator[str]:
    assignment = assignment_of(layout)
    spilled = {
        node: instance
        for node, (instance, reason) in moves.items()
        if reason == "out-of-memory" and not problem.instances[instance].is_fallback
    }
    # A search moves nothing, so what it left on the fallback for want of room is found by looking.
    spilled = {**_without_room(problem, layout, assignment, spilled), **spilled}
    by_device: dict[str, list[int]] = {}
    for node, instance in sorted(spilled.items()):
        if problem.instances[assignment[node]].is_fallback:
            by_device.setdefault(problem.instances[instance].device.name, []).append(node)
    for name, nodes in by_device.items():
        weights = {node: problem.topology.weight_bytes_of([node]) for node in nodes}
        largest = max(nodes, key=weights.__getitem__)
        remedy = "Raise its limit or its count"
        if weights[largest] > problem.weight_room[spilled[largest]]:
            alone = f"{quoted(problem.nodes[largest].name)} alone has {size(weights[largest])} of weights"
            remedy = f"{alone}, more than an instance holds. Raise its limit"
        yield (
            f"Memory limits on {printable(name)} spilled {counted(len(nodes), 'node')} to the fallback. "
            f"{remedy}, or set last_resort on the fallback to make this an error."
        )


def _without_room(problem: Problem, layout: Layout, assignment: list[int], known: dict[int, int]) -> dict[int, int]:
    """The nodes on the fallback whose weights fit on no accelerator that may run them, each with the first of those."""
    if min(problem.weight_room) == math.inf:
        return {}
    ledger = WeightLedger(problem, layout)
    found = {}
    for node, instance in enumerate(assignment):
        if problem.instances[instance].is_fallback and problem.topology.weights[node] and node not in known:
            weights = problem.topology.weights_of([node])
            others = [other for other in problem.allowed[node] if not problem.instances[other].is_fallback]
            if others and not any(ledger.fits(other, weights) for other in others):
                found[node] = others[0]
    return found
