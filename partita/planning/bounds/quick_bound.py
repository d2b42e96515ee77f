"""The bound that every plan gets: near-linear, and without a solver."""

import math
from collections.abc import Sequence

from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.instances import Instance
from partita.planning.inputs.topology import NO_WRITER

ROUNDING = 1 - 1e-12
"""Keeps a tight bound from passing the plan's time, which adds the same numbers in another order."""


def quick_bound(problem: IndexedProblem) -> float:
    """A time that no valid plan's objective is below. O(edges x devices)."""
    if not problem.nodes:
        return 0.0
    devices, options = _choices(problem)
    # The busiest instance's total bounds the latency too.
    bound = _shared_work(problem, devices, options)
    if not problem.objective.is_streamed:
        return max(bound, _critical_path(problem, devices, options)) * ROUNDING
    longest = max(
        min(devices[device].launch_ms + devices[device].node_ms[node] for device in choices)
        for node, choices in enumerate(options)
    )
    return max(bound, longest) * ROUNDING


def even_share(problem: IndexedProblem) -> float:
    """Each instance's time, were the work divided evenly and moves free."""
    return _shared_work(problem, *_choices(problem))


def _choices(problem: IndexedProblem) -> tuple[dict[int, Instance], list[tuple[int, ...]]]:
    """An instance of each device; and by node, the devices that may run it."""
    return {instance.device_index: instance for instance in problem.instances}, problem.allowed_devices


def _shared_work(problem: IndexedProblem, devices: dict[int, Instance], options: Sequence[tuple[int, ...]]) -> float:
    """The busiest instance has at least any weighted mean of the instances' totals.

    Each node is charged where it adds least to that mean. The weights tried are the devices' speeds, and each
    device by itself, which counts the nodes that can run nowhere else.
    """
    counts = dict.fromkeys(devices, 0)
    for index in set().union(*set(problem.allowed)):
        counts[problem.instances[index].device_index] += 1
    forced = dict.fromkeys(devices, 0.0)
    shared = []
    for node, choices in enumerate(options):
        if len(choices) == 1:
            forced[choices[0]] += devices[choices[0]].node_ms[node]
        else:
            shared.append(node)
    used = [device for device, count in counts.items() if count]
    totals = {device: sum(devices[device].node_ms[node] for node in shared) for device in used}
    speed = {device: 1 / totals[device] if min(totals.values()) > 1e-100 else 1.0 for device in used}
    work = sum(speed[device] * forced[device] for device in used)
    work += sum(min([speed[device] * devices[device].node_ms[node] for device in options[node]]) for node in shared)
    alone = [devices[device].launch_ms + forced[device] / counts[device] for device in used if forced[device]]
    return max([work / (sum(speed[device] * counts[device] for device in used) or 1.0), *alone])


def _critical_path(problem: IndexedProblem, devices: dict[int, Instance], options: Sequence[tuple[int, ...]]) -> float:
    """The earliest that each node can end on each device, were there no end to its instances.

    A path that changes device pays the move out, the launch and the move in.
    """
    topology = problem.topology
    writer = topology.writer
    ends = {device: [math.inf] * len(options) for device in devices}
    on_host = [0.0] * len(writer)
    bound = 0.0
    for node, choices in enumerate(options):
        written = topology.writes[node]
        for tensor in written:
            on_host[tensor] = math.inf
        earliest = math.inf
        for device in choices:
            instance, end = devices[device], ends[device]
            start = instance.launch_ms
            for tensor in topology.reads[node]:
                ready = on_host[tensor] + instance.launch_ms + instance.move_ms[tensor]
                if writer[tensor] != NO_WRITER and end[writer[tensor]] < ready:
                    ready = end[writer[tensor]]
                if ready > start:
                    start = ready
            end[node] = done = start + instance.node_ms[node]
            for tensor in written:
                move = instance.move_ms[tensor]
                on_host[tensor] = min(on_host[tensor], end[node] + move)
                if topology.is_output[tensor]:
                    done += move
            earliest = min(earliest, done)
        bound = max(bound, earliest)
    return bound
