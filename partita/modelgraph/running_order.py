"""Sorts a model's nodes into an order that runs, and refuses graphs that have none."""

import heapq
from collections.abc import Collection, Sequence

from partita.basics.errors import InputError, did_you_mean, quoted


def running_order(
    names: Sequence[str],
    reads: Sequence[Collection[str]],
    writes: Sequence[Collection[str]],
    given: Collection[str],
    outputs: Collection[str],
) -> list[int]:
    """The nodes' positions in topological order, as close to the file's order as can be.

    `given` are the tensors that exist from the start. Kahn's algorithm with a heap: O(E + N log N).
    """
    writer = _writers(names, writes, given)
    for tensor in outputs:
        if tensor not in writer and tensor not in given:
            raise _no_writer(tensor, "is a model output", [*writer, *given])
    waiting = [0] * len(names)
    readers: list[list[int]] = [[] for _ in names]
    for node, tensors in enumerate(reads):
        for tensor in tensors:
            if tensor in writer:
                readers[writer[tensor]].append(node)
                waiting[node] += 1
            elif tensor not in given:
                raise _no_writer(tensor, f"is read by node {quoted(names[node])}", [*writer, *given])
    ready = [node for node, count in enumerate(waiting) if not count]
    order = []
    while ready:
        node = heapq.heappop(ready)
        order.append(node)
        for reader in readers[node]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(names):
        raise _cycle(names, reads, writer, waiting)
    return order


def _writers(names: Sequence[str], writes: Sequence[Collection[str]], given: Collection[str]) -> dict[str, int]:
    writer: dict[str, int] = {}
    for node, tensors in enumerate(writes):
        for tensor in tensors:
            if tensor in writer or tensor in given:
                first = f"node {quoted(names[writer[tensor]])}" if tensor in writer else "the model's inputs or weights"
                message = (
                    f"Tensor {quoted(tensor)} has two writers: {first} and node {quoted(names[node])}. "
                    "Give each output a name of its own."
                )
                raise InputError("two-writers", message, "model")
            writer[tensor] = node
    return writer


def _no_writer(tensor: str, role: str, known: list[str]) -> InputError:
    message = (
        f"Tensor {quoted(tensor)} {role}, but no node writes it and it is not a model input."
        f"{did_you_mean(tensor, known[:5000]) or ' Add it to the inputs, or add the node that makes it.'}"
    )
    return InputError("no-writer", message, "model")


def _cycle(
    names: Sequence[str], reads: Sequence[Collection[str]], writer: dict[str, int], waiting: list[int]
) -> InputError:
    # Every node that still waits has a writer that does too, so walking back must come round.
    node = next(node for node, count in enumerate(waiting) if count)
    visited: dict[int, int] = {}
    while node not in visited:
        visited[node] = len(visited)
        node = next(writer[tensor] for tensor in reads[node] if tensor in writer and waiting[writer[tensor]])
    ring = [quoted(names[member]) for member in reversed(list(visited)[visited[node] :])]
    shown = " -> ".join([*ring[:8], *(["..."] if len(ring) > 8 else []), ring[0]])
    return InputError("cycle", f"The graph has a cycle: {shown}. Remove one of these connections.", "model")
