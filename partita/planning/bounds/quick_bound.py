"""The lower bound that every plan gets. It takes nearly linear time, and no solver."""

import math

from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.inputs.instances import Instance
from partita.planning.inputs.topology import NO_WRITER

ROUNDING = 1 - 1e-12
"""Keeps a tight bound from passing the plan's time, which adds the same numbers in another order."""


def quick_bound(problem: IndexedProblem) -> float:
    """A time that no valid plan's objective is below. O(edges x devices)."""
    if not problem.nodes:
        return 0.0
    # The busiest instance's total and the cores' work bound the latency too.
    bound = max(even_share(problem), _least_core_work(problem))
    longest = _slowest_node(problem) if problem.objective.is_streamed else _critical_path(problem)
    return max(bound, longest) * ROUNDING


def even_share(problem: IndexedProblem) -> float:
    """Each instance's time, if the work were divided evenly and moves were free.

    The busiest instance has at least any weighted mean of the instances' totals. Each node counts where it adds least
    to that mean. The weights tried are the devices' speeds, and each device by itself, which counts the nodes that
    can run nowhere else.
    """
    devices, choices = _devices(problem), problem.allowed_devices
    counts = _running_at_once(problem)
    forced = dict.fromkeys(devices, 0.0)
    shared = []
    for node, allowed in enumerate(choices):
        if len(allowed) == 1:
            forced[allowed[0]] += devices[allowed[0]].node_ms[node]
        else:
            shared.append(node)
    used = [device for device, count in counts.items() if count]
    totals = {device: sum(devices[device].node_ms[node] for node in shared) for device in used}
    speed = {device: 1 / totals[device] if min(totals.values()) > 1e-100 else 1.0 for device in used}
    work = sum(speed[device] * forced[device] for device in used)
    work += sum(min([speed[device] * devices[device].node_ms[node] for device in choices[node]]) for node in shared)
    alone = [devices[device].launch_ms + forced[device] / counts[device] for device in used if forced[device]]
    return max([work / (sum(speed[device] * counts[device] for device in used) or 1.0), *alone])


def _devices(problem: IndexedProblem) -> dict[int, Instance]:
    """One instance of each device, by the device's index."""
    return {instance.device_index: instance for instance in problem.instances}


def _running_at_once(problem: IndexedProblem) -> dict[int, float]:
    """For each device, how many of its instances may run some node, up to as many as the cores can keep going."""
    devices = _devices(problem)
    counts = dict.fromkeys(devices, 0.0)
    for index in set().union(*set(problem.allowed)):
        counts[problem.instances[index].device_index] += 1
    for device, instance in devices.items():
        if problem.overlap_costs and instance.core_share:
            counts[device] = min(counts[device], 1 / instance.core_share)
    return counts


def _least_core_work(problem: IndexedProblem) -> float:
    """What the host's cores need for all nodes, if each ran where it takes the least of them."""
    if not problem.overlap_costs:
        return 0.0
    devices = _devices(problem)
    return sum(
        min([devices[device].core_share * devices[device].node_ms[node] for device in allowed])
        for node, allowed in enumerate(problem.allowed_devices)
    )


def _slowest_node(problem: IndexedProblem) -> float:
    """The longest time that a node and its launch take, on the device that is best for it."""
    devices = _devices(problem)
    return max(
        min(devices[device].launch_ms + devices[device].node_ms[node] for device in allowed)
        for node, allowed in enumerate(problem.allowed_devices)
    )


def _critical_path(problem: IndexedProblem) -> float:
    """The latency if each device had any number of instances, and a node could run on several.

    It finds the earliest that each node can end on each device. A path that changes device pays the move out, the
    launch and the move in.
    """
    topology, devices = problem.topology, _devices(problem)
    writer = topology.writer
    ends = {device: [math.inf] * len(problem.nodes) for device in devices}
    on_host = [0.0] * len(writer)
    bound = 0.0
    for node, allowed in enumerate(problem.allowed_devices):
        written = topology.writes[node]
        for tensor in written:
            on_host[tensor] = math.inf
        earliest = math.inf
        for device in allowed:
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
