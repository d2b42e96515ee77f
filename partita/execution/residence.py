"""Which tensors stay in an instance's own memory, by the rule that the simulator and the memory limits assume.

A tensor goes to an instance once, and is there from the first subgraph that makes or reads it to the last. It comes
to the host only if the caller or another instance reads it. The copy on an instance has an index of its own, so each
copy is freed after its own last reader.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import count

from partita.planning.plan import Plan


@dataclass(frozen=True)
class Wiring:
    """One subgraph's indexes."""

    reads: list[int]
    """For each of its `input_names`."""
    fetched: list[str]
    """The outputs that it gives on the host."""
    kept: list[str]
    """The inputs and outputs that it leaves on its instance."""
    writes: list[int]
    """For `fetched`, and then for `kept`."""
    is_bound: bool
    """Whether it reads or leaves anything on its instance."""


def wirings_of(plan: Plan, with_memory: Collection[str]) -> list[Wiring]:
    """`with_memory` are the instances that have memory of their own. O(edges)."""
    last_readers: dict[int, dict[str, int]] = {}
    for number, subgraph in enumerate(plan.subgraphs):
        for index in subgraph.input_indexes:
            last_readers.setdefault(index, {})[subgraph.device] = number
    unused = count(1 + max([0, *(index for each in plan.subgraphs for index in each.output_indexes)]))
    copies: dict[tuple[str, int], int] = {}
    wirings = []
    for number, subgraph in enumerate(plan.subgraphs):
        here = subgraph.device
        inputs = list(zip(subgraph.input_names, subgraph.input_indexes, strict=True))
        outputs = list(zip(subgraph.output_names, subgraph.output_indexes, strict=True))
        reads = [copies.get((here, index), index) for _, index in inputs]
        kept = []
        if here in with_memory:
            # Among outputs, a negative index is the model's output, and not its input.
            for name, index in [*inputs, *(each for each in outputs if each[1] >= 0)]:
                if (here, index) not in copies and last_readers.get(index, {}).get(here, -1) > number:
                    copies[here, index] = next(unused)
                    kept.append((name, copies[here, index]))
            outputs = [each for each in outputs if each[1] < 0 or last_readers.get(each[1], {}).keys() != {here}]
        wirings.append(
            Wiring(
                reads,
                [name for name, _ in outputs],
                [name for name, _ in kept],
                [index for _, index in (*outputs, *kept)],
                bool(kept) or reads != subgraph.input_indexes,
            )
        )
    return wirings
