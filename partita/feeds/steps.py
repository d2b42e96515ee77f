"""The steps of a sequence, as the whole model makes them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from partita.basics.errors import InputError
from partita.feeds.checker import input_specs
from partita.feeds.reference import Reference, Sample
from partita.feeds.starting_state import with_state
from partita.planning.plan import Plan
from partita.runtime.made_up_inputs import TOKEN_COUNTS, token_count

# The third step is the first to read state that was itself made from handed-on state.
STEPS = 3
_POSITION = re.compile("position")


def steps_of_model(whole: Reference, plan: Plan, request: Sample) -> list[Sample]:
    """The whole model's steps from the first start that allows `STEPS` of them, or else from that which allows most."""
    longest: list[Sample] = []
    for first in _first_steps(whole, plan, request):
        longest = max(longest, _steps_from(whole, plan, first), key=len)
        if len(longest) == STEPS:
            break
    return [step._replace(step=number) for number, step in enumerate(longest, 1)]


def _first_steps(whole: Reference, plan: Plan, request: Sample) -> Iterator[Sample]:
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


def _steps_from(whole: Reference, plan: Plan, first: Sample) -> list[Sample]:
    steps = [first]
    with suppress(InputError):
        while len(steps) < STEPS:
            steps.append(_next_step(whole, plan, steps[-1]))
    return steps


def _next_step(whole: Reference, plan: Plan, last: Sample) -> Sample:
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
