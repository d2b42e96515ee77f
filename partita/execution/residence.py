"""Which tensors stay in an instance's own memory, by the rule that the simulator and the memory limits assume.

A tensor goes to an instance once, and is there from the first subgraph that makes or reads it to the last. It comes
to the host only if the caller or another instance reads it. The copy on an instance has an index of its own, so each
copy is freed after its own last reader. State never comes to the host: it leaves one request, and enters the next, as a
value on its instance.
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


def state_slots(plan: Plan) -> list[int]:
    """By state: the output index of its next value. State that stays has one beyond the model's outputs."""
    positions: dict[str | None, int] = {name: position for position, name in enumerate(plan.outputs)}
    return [-positions.get(each.output, len(plan.outputs) + at) - 1 for at, each in enumerate(plan.state)]


def keeping_state(plan: Plan, wirings: list[Wiring], with_memory: Collection[str]) -> list[Wiring]:
    """`wirings`, but with the state left on those instances."""
    own = [(each, slot) for each, slot in zip(plan.state, state_slots(plan), strict=True) if each.device in with_memory]
    inputs, renewed = {each.input for each, _ in own}, {slot for each, slot in own if each.output}
    staying = {each.input: slot for each, slot in own if not each.output}
    changed = []
    for subgraph, wiring in zip(plan.subgraphs, wirings, strict=True):
        written = list(zip([*wiring.fetched, *wiring.kept], wiring.writes, strict=True))
        outputs, kept = written[: len(wiring.fetched)], written[len(wiring.fetched) :]
        fetched = [each for each in outputs if each[1] not in renewed]
        kept += [each for each in outputs if each[1] in renewed]
        kept += [(name, staying.pop(name)) for name in subgraph.input_names if name in staying]
        changed.append(
            Wiring(
                wiring.reads,
                [name for name, _ in fetched],
                [name for name, _ in kept],
                [index for _, index in (*fetched, *kept)],
                wiring.is_bound or bool(kept) or not inputs.isdisjoint(subgraph.input_names),
            )
        )
    return changed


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
