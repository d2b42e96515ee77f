"""Sorts a model's nodes topologically, and refuses graphs that have a cycle or a tensor without exactly one writer."""

from collections.abc import Collection, Sequence

from partita.basics.errors import InputError, did_you_mean, quoted
from partita.basics.topological_order import topological_order


def running_order(
    names: Sequence[str],
    reads: Sequence[Collection[str]],
    writes: Sequence[Collection[str]],
    given: Collection[str],
    outputs: Collection[str],
) -> list[int]:
    """Return the nodes' positions in topological order, as close to the file's order as possible.

    `given` has the tensors that exist from the start.
    """
    writer = _writers(names, writes, given)
    for tensor in outputs:
        if tensor not in writer and tensor not in given:
            raise _no_writer(tensor, "is a model output", [*writer, *given])
    readers: list[list[int]] = [[] for _ in names]
    for node, tensors in enumerate(reads):
        for tensor in tensors:
            if tensor in writer:
                readers[writer[tensor]].append(node)
            elif tensor not in given:
                raise _no_writer(tensor, f"is read by node {quoted(names[node])}", [*writer, *given])
    order = topological_order({node: node for node in range(len(names))}, readers)
    if len(order) < len(names):
        raise _cycle(names, readers, set(range(len(names))).difference(order))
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


def _cycle(names: Sequence[str], readers: list[list[int]], stuck: set[int]) -> InputError:
    # Imported here, since a sound model is read without it.
    import networkx as nx

    # Every stuck node has a writer that is stuck too, so walking back must come round.
    backwards = nx.DiGraph([(reader, node) for node in sorted(stuck) for reader in readers[node]])
    ring = [quoted(names[edge[0]]) for edge in reversed(nx.find_cycle(backwards, min(stuck)))]
    shown = " -> ".join([*ring[:8], *(["..."] if len(ring) > 8 else []), ring[0]])
    return InputError("cycle", f"The graph has a cycle: {shown}. Remove one of these connections.", "model")
