"""Every plan for a small graph, priced apart from the simulator: all orders, assignments and cuts."""

import itertools
import math
from functools import cache

import numpy as np

from partita.planning.layout import Subgraph
from partita.planning.limits.violations import violations


def least_ms(problem):
    """The best valid plan's objective; infinite if there is none."""
    where, starts = _choices(len(problem.nodes), len(problem.instances))
    best = math.inf
    for order in _orders(problem.topology.predecessors, ()):
        kept = _keeps_plain_limits(problem, order, where, starts)
        rows, cuts = where[kept], starts[kept]
        times = _times(problem, order, rows, cuts)
        faster = np.flatnonzero(times < best - 1e-12)
        for row in faster[np.argsort(times[faster])]:
            if not violations(problem, _layout(order, rows[row], cuts[row])):
                best = times[row]
                break
    return best


def every_layout(problem):
    where, starts = _choices(len(problem.nodes), len(problem.instances))
    for order in _orders(problem.topology.predecessors, ()):
        for row in np.flatnonzero(_keeps_plain_limits(problem, order, where, starts)):
            yield _layout(order, where[row], starts[row])


def _layout(order, where, starts):
    edges = [*np.flatnonzero(starts), len(order)]
    return [Subgraph(int(where[first]), order[first:last]) for first, last in itertools.pairwise(edges)]


def _orders(predecessors, done):
    if len(done) == len(predecessors):
        yield done
    for node, before in enumerate(predecessors):
        if node not in done and set(before) <= set(done):
            yield from _orders(predecessors, (*done, node))


@cache
def _choices(count, instances):
    """By row and position in the order: the instance, and whether a subgraph starts there."""
    picks = np.array(list(itertools.product(range(instances), *[range(-1, instances)] * (count - 1))))
    where = picks.copy()
    for position in range(1, count):
        where[:, position] = np.where(picks[:, position] < 0, where[:, position - 1], picks[:, position])
    return where, picks >= 0


def _keeps_plain_limits(problem, order, where, starts):
    """Support, and those limits that are quick to check for all rows at once."""
    topology = problem.topology
    kept = np.ones(len(where), bool)
    for position, node in enumerate(order):
        kept &= np.isin(np.arange(len(problem.instances)), problem.allowed[node])[where[:, position]]
    for members in topology.groups:
        kept &= np.ptp(where[:, [order.index(node) for node in members]], axis=1) == 0
    for index, instance in enumerate(problem.instances):
        if (most := instance.device.max_subgraphs) is not None:
            kept &= ((where == index) & starts).sum(axis=1) <= most
        if (room := instance.device.max_weight_bytes) is not None:
            used = 0
            for weight, size in enumerate(topology.weight_bytes):
                users = [position for position, node in enumerate(order) if weight in topology.weights[node]]
                used += size * (where[:, users] == index).any(axis=1)
            kept &= used <= room
    return kept


def _times(problem, order, where, starts):
    topology, instances = problem.topology, problem.instances
    rows, subgraph = np.arange(len(where)), starts.cumsum(axis=1) - 1
    at = {node: where[:, position] for position, node in enumerate(order)}
    free, busy, ends = (
        np.zeros((len(where), len(instances))),
        np.zeros((len(where), len(instances))),
        np.zeros(where.shape),
    )
    start, span = np.zeros(len(where)), np.zeros(len(where))
    for position, node in enumerate(order):
        here, is_new = at[node], starts[:, position]
        ms = np.array([each.node_ms[node] for each in instances])[here]
        ms += np.array([each.launch_ms for each in instances])[here] * is_new
        start, span = np.where(is_new, free[rows, here], start), np.where(is_new, 0, span)
        for tensor in topology.reads[node] + topology.writes[node]:
            writer = topology.writer[tensor]
            if writer == node:
                is_moved = topology.is_output[tensor] | np.any(
                    [at[each] != here for each in topology.readers[tensor]], axis=0
                )
            else:
                holders = [each for each in order[:position] if each == writer or each in topology.readers[tensor]]
                is_moved = np.all([at[each] != here for each in holders], axis=0)
                if writer >= 0:
                    source = subgraph[:, order.index(writer)]
                    start = np.maximum(start, ends[rows, source] * (source != subgraph[:, position]))
            ms += np.array([each.move_ms[tensor] for each in instances])[here] * is_moved
        span = span + ms
        free[rows, here] = ends[rows, subgraph[:, position]] = start + span
        busy[rows, here] += ms
    return (free if problem.objective == "latency" else busy).max(axis=1, initial=0)
