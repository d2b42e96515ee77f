"""Checks a bundle that has state over several steps, as a sequence runs them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from partita.basics.errors import InputError
from partita.execution.executor import Executor
from partita.execution.feeds import FeedChecker, input_specs
from partita.execution.sequence import starting_state
from partita.execution.verification.whole_model import Sample, WholeModel
from partita.planning.plan import Plan

# The third step is the first to read state that was itself made from handed-on state.
STEPS = 3


def with_state(plan: Plan, inputs: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The given inputs with the state that they leave out, which starts as it does in a sequence."""
    if inputs is None or not plan.state:
        return inputs
    state = [each.input for each in plan.state]
    feed = dict(zip(plan.inputs, FeedChecker(plan, optional=state).checked(inputs), strict=True))
    return {**inputs, **starting_state(plan, {name: feed[name] for name in state if name in inputs}, feed)}


def steps_of_model(whole: WholeModel, plan: Plan, first: Sample, is_made_up: bool) -> list[Sample]:
    """Runs the whole model for up to `STEPS` steps, for as long as it and the bundle's limits take them."""
    steps = _steps_from(whole, plan, first)
    if len(steps) < STEPS and is_made_up and plan.assumptions.stated:
        # Inputs at the largest sizes leave a cache no room to grow.
        feed = whole.made_up()
        return _steps_from(whole, plan, Sample(feed, whole.run(feed)))
    return steps


def outputs_of_sequence(executor: Executor, plan: Plan, steps: Sequence[Sample]) -> Iterator[dict[str, Any]]:
    """The outputs of each step, with the new state under its outputs' names. Only the first is given the state."""
    names = {each.input for each in plan.state}
    with executor.sequence({name: steps[0].feed[name] for name in names}) as sequence:
        for step in steps:
            outputs = sequence.run({name: value for name, value in step.feed.items() if name not in names})
            state = sequence.state
            yield outputs | {each.output: state[each.input] for each in plan.state if each.output}


def _steps_from(whole: WholeModel, plan: Plan, first: Sample) -> list[Sample]:
    steps = [first]
    with suppress(InputError):
        while len(steps) < STEPS:
            feed = whole.feed(_next_feed(plan, steps[-1]))
            steps.append(Sample(feed, whole.run(feed)))
    return steps


def _next_feed(plan: Plan, last: Sample) -> dict[str, Any]:
    """The last step's inputs with the new state. If that grew, a decoder's mask grows, and its positions move on."""
    state = {each.input: last.wanted[each.output] for each in plan.state if each.output}
    growth = max(
        [
            state[each.input].shape[at] - last.feed[each.input].shape[at]
            for each in plan.state
            for at in each.growing_axes
        ],
        default=0,
    )
    feed = {**last.feed, **state}
    for name, spec in input_specs(plan).items():
        value = feed[name]
        if growth <= 0 or name in state or name in plan.fixed_values or not isinstance(value, np.ndarray):
            continue
        if "mask" in name and "encoder" not in name and spec.shape and not isinstance(spec.shape[-1], int):
            feed[name] = np.concatenate([np.repeat(value[..., -1:], growth, -1), value], -1)
        elif "position" in name and value.dtype.kind == "i":
            feed[name] = np.asarray(value + growth, value.dtype)
    return feed
