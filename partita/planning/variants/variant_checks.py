"""What the variants of one bundle must have in common, and how they must differ."""

from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise

from partita.basics.errors import InputError, NoPlanError, printable, quoted
from partita.modelgraph.graph import Graph
from partita.planning.inputs.plan_options import StatePair
from partita.planning.plan import Plan


def check_distinct(graphs: Mapping[str, Graph]) -> None:
    """Refuses variants that the shapes of a request's inputs couldn't tell apart."""
    sizes = {
        variant: {
            (name, axis): size
            for name in graph.inputs
            for axis, size in enumerate(graph.tensors[name].shape or ())
            if isinstance(size, int) and name not in graph.fixed_values
        }
        for variant, graph in graphs.items()
    }
    for one, other in combinations(sizes, 2):
        if all(sizes[other].get(place, size) == size for place, size in sizes[one].items()):
            message = (
                f"One input could fit both of the variants {quoted(one)} and {quoted(other)}. "
                "Give some dimension a different size in each."
            )
            raise InputError("bad-option", message, "variant")


def check_fixed_state(graphs: Mapping[str, Graph], pairs: Sequence[StatePair]) -> None:
    """The state that one variant gives out must fit the input of every other."""
    for pair in pairs:
        if fault := _state_fault(graphs, pair):
            message = (
                f"With variants, state must have one fixed size in all of them, and {quoted(pair.input)} "
                f"{printable(fault)}. For a decoder whose cache grows, give --cache N in place of the variants. "
                "For other state, give its size with --dim."
            )
            raise InputError("bad-option", message, "state")


def check_state_stays(plans: Sequence[Plan]) -> None:
    """State that one variant leaves on an instance, any other must find there."""
    for first, second in pairwise(plans):
        one, other = first.variant.name, second.variant.name
        for ours, theirs in zip(first.state, second.state, strict=True):
            if ours.device != theirs.device:
                message = (
                    f"The variants {quoted(one)} and {quoted(other)} can't keep the state {quoted(ours.input)} on one "
                    f"instance, since in one of them {ours.reason or theirs.reason or 'other nodes use it'}. "
                    "Leave it out of --state."
                )
                raise NoPlanError("no-plan-found", message, "state")


def _state_fault(graphs: Mapping[str, Graph], pair: StatePair) -> str | None:
    shapes = {variant: graph.tensors[pair.input].shape or () for variant, graph in graphs.items()}
    first = next(iter(shapes))
    for variant, graph in graphs.items():
        shape, new = shapes[variant], graph.tensors[pair.output or pair.input].shape or ()
        if not graph.tensors[pair.input].is_static:
            return f"has the open shape {list(shape)} in {variant}. A cache that grows would fit no variant"
        if any(isinstance(size, int) and size != old for old, size in zip(shape, new, strict=False)):
            return f"grows from {list(shape)} to {list(new)} in {variant}, so it would fit no variant after one step"
        if shape != shapes[first]:
            return f"has the shape {list(shapes[first])} in {first}, but {list(shape)} in {variant}"
    return None
