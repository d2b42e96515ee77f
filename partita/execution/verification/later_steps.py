"""Checks a bundle that has state over several steps, as a sequence runs them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from partita.basics.errors import InputError, quoted
from partita.execution.executor import Executor
from partita.execution.feeds import FeedChecker, input_specs
from partita.execution.sequence import starting_state
from partita.execution.verification.whole_model import Sample, WholeModel
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dependencies import reached_from
from partita.planning.plan import Plan
from partita.runtime.made_up_inputs import TOKEN_COUNTS, token_count

# The third step is the first to read state that was itself made from handed-on state.
STEPS = 3
_POSITION = re.compile("position")


def with_state(plan: Plan, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """The given inputs with the state that they leave out, which starts as it does in a sequence."""
    if not plan.state:
        return inputs
    state = [each.input for each in plan.state]
    feed = dict(zip(plan.inputs, FeedChecker(plan, optional=state).checked(inputs), strict=True))
    return {**inputs, **starting_state(plan, {name: feed[name] for name in state if name in inputs}, feed)}


def state_faults(graph: ir.Graph, plan: Plan) -> list[str]:
    """A message for each growing state whose next value has nothing of the last, so that a sequence would lose it."""
    return [
        f"The state {quoted(each.input)} is taken to grow, but its next value, {quoted(each.output)}, is not made "
        "from it. Partition again with the right pairs in --state."
        for each in plan.state
        if each.output and each.growing_axes and any(each.input in node.reads for node in graph.nodes)
        if each.output not in reached_from(graph, [each.input])
    ]


def stays_empty(plan: Plan, steps: Sequence[Sample]) -> list[str]:
    """A message for each state that is taken to grow, and is still empty after the last step."""
    return [
        f"The state {quoted(each.input)} starts empty and stays so, so a sequence keeps nothing in it."
        for each in plan.state
        if each.output and steps and any(not steps[-1].wanted[each.output].shape[at] for at in each.growing_axes)
    ]


def steps_of_model(whole: WholeModel, plan: Plan, request: Sample) -> list[Sample]:
    """The whole model's steps from the first start that allows `STEPS` of them, or else from that which allows most."""
    longest: list[Sample] = []
    for first in _first_steps(whole, plan, request):
        longest = max(longest, _steps_from(whole, plan, first), key=len)
        if len(longest) == STEPS:
            break
    return [step._replace(step=number) for number, step in enumerate(longest, 1)]


def outputs_of_sequence(executor: Executor, plan: Plan, steps: Sequence[Sample]) -> Iterator[dict[str, Any]]:
    """The outputs of each step, with the new state under its outputs' names. Only the first is given the state."""
    names = {each.input for each in plan.state}
    with executor.sequence({name: steps[0].feed[name] for name in names}) as sequence:
        for step in steps:
            outputs = sequence.run({name: value for name, value in step.feed.items() if name not in names})
            state = sequence.state
            yield outputs | {each.output: state[each.input] for each in plan.state if each.output}


def _first_steps(whole: WholeModel, plan: Plan, request: Sample) -> Iterator[Sample]:
    """The user's feed, then made-up ones with the state that a sequence starts with, then with made-up state."""
    if request.is_given:
        yield request
    renewed = {each.input for each in plan.state if each.output}
    for trial in whole.feed_maker().first_steps():
        with suppress(InputError):
            feed = whole.feed(with_state(plan, {name: trial.feed[name] for name in trial.feed.keys() - renewed}))
            yield Sample(feed, whole.run(feed))
        yield Sample(trial.feed, trial.outputs)
    yield request


def _steps_from(whole: WholeModel, plan: Plan, first: Sample) -> list[Sample]:
    steps = [first]
    with suppress(InputError):
        while len(steps) < STEPS:
            steps.append(_next_step(whole, plan, steps[-1]))
    return steps


def _next_step(whole: WholeModel, plan: Plan, last: Sample) -> Sample:
    """The last step's inputs again, with the new state. A decoder's mask, positions and lengths move on."""
    state = {each.input: last.wanted[each.output] for each in plan.state if each.output}
    growth = [
        state[each.input].shape[at] - last.feed[each.input].shape[at] for each in plan.state for at in each.growing_axes
    ]
    others = {name: value for name, value in last.feed.items() if isinstance(value, np.ndarray) and name not in state}
    # A cache of a fixed size doesn't grow. It fills up, or else it slides, and then its mask stays as it is.
    tokens = max(growth) if growth else token_count({name: value.shape for name, value in others.items()}) or 0
    specs = input_specs(plan)
    moved = {
        name: _moved_on(name.lower(), value, tokens, specs[name].shape)
        for name, value in others.items()
        if tokens > 0 and name not in plan.fixed_values
    }
    try:
        feed = whole.feed(last.feed | moved | state)
        return Sample(feed, whole.run(feed), last.is_given)
    except InputError:
        if growth:
            raise
    feed = whole.feed(last.feed | state)
    return Sample(feed, whole.run(feed), last.is_given)


def _moved_on(name: str, value: Any, tokens: int, declared: Sequence[object] | None) -> Any:
    if "mask" in name and "encoder" not in name and declared:
        if not isinstance(declared[-1], int):
            return np.concatenate([np.repeat(value[..., -1:], tokens, -1), value], -1)
        is_next = (value == 0) & (np.cumsum(value == 0, -1) <= tokens)
        return np.where(is_next, np.ones_like(value), value)
    if value.dtype.kind == "i" and (_POSITION.search(name) or TOKEN_COUNTS.search(name)):
        return np.asarray(value + tokens, value.dtype)
    return value
