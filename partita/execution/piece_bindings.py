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
class Bindings:
    """The tensor indexes that one subgraph reads and writes, and which of those tensors stay on its device."""

    reads: list[int]
    """The index that it reads for each of its `input_names`."""
    host_outputs: list[str]
    """The outputs that it gives on the host."""
    device_tensors: list[str]
    """The inputs and outputs that it leaves on its instance."""
    writes: list[int]
    """The indexes of `host_outputs`, and then those of `device_tensors`."""
    is_bound: bool
    """Whether it needs IO binding, because it reads or leaves a tensor on its instance."""


def state_indexes(plan: Plan) -> list[int]:
    """The output index of each state's next value. State that no output renews gets one beyond the model's outputs."""
    positions: dict[str | None, int] = {name: position for position, name in enumerate(plan.outputs)}
    return [-positions.get(each.output, len(plan.outputs) + at) - 1 for at, each in enumerate(plan.state)]


def with_state_on_devices(plan: Plan, all_bindings: list[Bindings], with_memory: Collection[str]) -> list[Bindings]:
    """The subgraphs' bindings, changed so that state stays on the instances in `with_memory`."""
    own = [
        (each, index) for each, index in zip(plan.state, state_indexes(plan), strict=True) if each.device in with_memory
    ]
    inputs, renewed = {each.input for each, _ in own}, {index for each, index in own if each.output}
    unchanging = {each.input: index for each, index in own if not each.output}
    changed = []
    for subgraph, bindings in zip(plan.subgraphs, all_bindings, strict=True):
        written = list(zip([*bindings.host_outputs, *bindings.device_tensors], bindings.writes, strict=True))
        outputs, device_tensors = written[: len(bindings.host_outputs)], written[len(bindings.host_outputs) :]
        host_outputs = [each for each in outputs if each[1] not in renewed]
        device_tensors += [each for each in outputs if each[1] in renewed]
        device_tensors += [(name, unchanging.pop(name)) for name in subgraph.input_names if name in unchanging]
        changed.append(
            Bindings(
                bindings.reads,
                [name for name, _ in host_outputs],
                [name for name, _ in device_tensors],
                [index for _, index in (*host_outputs, *device_tensors)],
                bindings.is_bound or bool(device_tensors) or not inputs.isdisjoint(subgraph.input_names),
            )
        )
    return changed


def bindings_of(plan: Plan, with_memory: Collection[str]) -> list[Bindings]:
    """Each subgraph's bindings, in O(edges). `with_memory` names the instances that have memory of their own."""
    last_readers: dict[int, dict[str, int]] = {}
    for number, subgraph in enumerate(plan.subgraphs):
        for index in subgraph.input_indexes:
            last_readers.setdefault(index, {})[subgraph.device] = number
    unused = count(1 + max([0, *(index for each in plan.subgraphs for index in each.output_indexes)]))
    copies: dict[tuple[str, int], int] = {}
    all_bindings = []
    for number, subgraph in enumerate(plan.subgraphs):
        here = subgraph.device
        inputs = list(zip(subgraph.input_names, subgraph.input_indexes, strict=True))
        outputs = list(zip(subgraph.output_names, subgraph.output_indexes, strict=True))
        reads = [copies.get((here, index), index) for _, index in inputs]
        device_tensors = []
        if here in with_memory:
            # Among outputs, a negative index is the model's output, and not its input.
            for name, index in [*inputs, *(each for each in outputs if each[1] >= 0)]:
                if (here, index) not in copies and last_readers.get(index, {}).get(here, -1) > number:
                    copies[here, index] = next(unused)
                    device_tensors.append((name, copies[here, index]))
            outputs = [each for each in outputs if each[1] < 0 or last_readers.get(each[1], {}).keys() != {here}]
        all_bindings.append(
            Bindings(
                reads,
                [name for name, _ in outputs],
                [name for name, _ in device_tensors],
                [index for _, index in (*outputs, *device_tensors)],
                bool(device_tensors) or reads != subgraph.input_indexes,
            )
        )
    return all_bindings
