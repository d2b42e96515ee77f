"""For the plan of a model's part: tells a feed of the whole model from one of the part, and fits values to the part."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from partita.basics.errors import InputError, quoted
from partita.feeds.checker import FeedChecker
from partita.modelgraph.open_sizes import open_axes
from partita.planning.plan import Plan, PlannedSubgraph
from partita.runtime.values import Shape


def computed_inputs(plan: Plan) -> list[str]:
    """The plan's inputs that nodes of the whole model compute."""
    own = {each.name for each in plan.part.model_inputs} if plan.part else set(plan.inputs)
    return [name for name in plan.inputs if name not in own]


def plan_before(plan: Plan) -> Plan:
    """A plan that takes the whole model's inputs. It serves only to check feeds and to make them up."""
    assert plan.part
    tensors = plan.part.model_inputs
    read = [each for each in tensors if each.name not in plan.part.unneeded_inputs]
    nodes = PlannedSubgraph(
        device="",
        file=None,
        nodes=[],
        input_names=[each.name for each in read],
        input_indexes=[each.index for each in read],
        output_names=[],
        output_indexes=[],
    )
    own = {"inputs": nodes.input_names, "tensors": read, "fixed_values": plan.part.fixed_values, "subgraphs": [nodes]}
    return plan.model_copy(update={**own, "state": [], "variants": [], "part": None})


def is_of_whole_model(plan: Plan, feed: Mapping[str, Any]) -> bool:
    """Whether the feed has the model's own inputs in place of the start tensors."""
    computed = computed_inputs(plan)
    if not (plan.part and computed and isinstance(feed, Mapping)) or not feed.keys().isdisjoint(computed):
        return False
    own = {each.name for each in plan.part.model_inputs}
    return feed.keys() <= own or not feed.keys().isdisjoint(own.difference(plan.inputs))


def without_unneeded(plan: Plan, feed: Mapping[str, Any]) -> Mapping[str, Any]:
    """The feed without the model's inputs that only nodes after the part, or beside it, read."""
    if not (plan.part and isinstance(feed, Mapping)):
        return feed
    return {name: value for name, value in feed.items() if name not in plan.part.unneeded_inputs}


def variants_for(plan: Plan, feed: Mapping[str, Any]) -> list[int]:
    """The positions of the variants that take this feed of the whole model. It raises the first's error if none does.

    Several do where they differ only in the sizes of start tensors.
    """
    fitting, errors = [], []
    for position, variant in enumerate(plan.by_variant().values()):
        try:
            FeedChecker(plan_before(variant)).checked(feed)
            fitting.append(position)
        except InputError as error:
            errors.append(error)
    if not fitting:
        raise errors[0]
    return fitting


def resized(name: str, value: Any, shape: Shape | None, up_to: Mapping[str, int]) -> Any:
    """The value, cut short or repeated along each axis whose size `shape` or `up_to` doesn't allow."""
    if not isinstance(value, np.ndarray) or shape is None or len(shape) != value.ndim:
        return value
    limits = {axis: up_to[label] for axis, label in open_axes(name, shape) if label in up_to}
    for axis, (has, wanted) in enumerate(zip(value.shape, shape, strict=True)):
        size = wanted if isinstance(wanted, int) else min(has, limits.get(axis, has))
        if size and not has:
            message = f"The start {quoted(name)} is empty on these inputs. Give others, or a feed of the part."
            raise InputError("bad-input", message, "inputs")
        if size != has:
            value = value.take(np.arange(size), axis, mode="wrap")
    return value
