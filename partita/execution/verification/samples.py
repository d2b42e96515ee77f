"""Chooses the feeds on which a bundle is checked, and says whether an output shows anything on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from partita.basics.errors import InputError
from partita.execution.verification.criteria import DEFAULT_TOLERANCE
from partita.feeds.part_feeds import is_of_whole_model
from partita.feeds.reference import Reference, Sample
from partita.feeds.starting_state import with_state
from partita.planning.plan import Plan
from partita.runtime.comparison.differences import compare
from partita.runtime.made_up_inputs import TriedFeed
from partita.runtime.values import Array, is_float


def choose_samples(
    whole: Reference, plan: Plan, given: Sequence[Mapping[str, Any]], varying: Sequence[str]
) -> list[Sample]:
    """The given feeds, or else several made-up ones. More are made up for as long as an output shows nothing."""
    feeds = [whole.feed(each if is_of_whole_model(plan, each) else with_state(plan, each)) for each in given]
    samples = [Sample(feed, whole.run(feed), is_given=True) for feed in feeds]
    blank = showing_nothing(varying, samples)
    if samples and not blank:
        return samples
    maker = whole.feed_maker()
    try:
        first = maker.first()
    except InputError:
        if samples:
            return samples
        raise
    trials = [first, *maker.varied(first)]
    if plan.assumptions.stated:
        with suppress(InputError):
            trials.insert(0, whole.feed_maker(whole.assumed_shapes()).first())
    samples += map(_sample_of, trials)
    tests_for_nan = any(op in ("IsNaN", "IsInf") for subgraph in plan.subgraphs for op in subgraph.ops)
    blank, others = showing_nothing(varying, samples), maker.other_values(trials[-3:], tests_for_nan)
    while blank and (trial := next(others, None)):
        if (left := showing_nothing(blank, [*samples, _sample_of(trial)])) != blank:
            samples, blank = [*samples, _sample_of(trial)], left
    return samples


def _sample_of(trial: TriedFeed) -> Sample:
    return Sample(trial.feed, trial.outputs)


def showing_nothing(names: Sequence[str], samples: Sequence[Sample]) -> list[str]:
    """Those of these outputs for which a wrong bundle would pass on every sample."""

    def passes(got: Array, wanted: Array) -> bool:
        return compare(got, wanted, DEFAULT_TOLERANCE).passed

    return [name for name in names if not any(shows(name, each, samples, passes) for each in samples)]


def shows(name: str, sample: Sample, samples: Sequence[Sample], passes: Callable[[Array, Array], bool]) -> bool:
    """Whether the check of this output on this sample would fail a bundle that ignores its inputs.

    `passes` is that check. It must fail zeros, and also what another sample gives. The user's own inputs need no
    other: the check must then fail one number repeated. Only finite numbers count.
    """
    wanted = _flat(sample.wanted[name])
    counts = np.isfinite(wanted) if is_float(wanted.dtype) else np.ones(wanted.shape, bool)
    if not counts.any():
        return False

    def would_pass(other: Array) -> bool:
        with np.errstate(all="ignore"):
            repeated = np.resize(other, wanted.shape).astype(wanted.dtype)
        return passes(repeated[counts], wanted[counts])

    zeros = np.zeros(1, wanted.dtype)
    if would_pass(zeros):
        return False
    if sample.is_given and (wanted.size == 1 or not would_pass(wanted[counts][:1])):
        return True
    return not all(would_pass(_flat(each.wanted[name])) for each in samples if each is not sample)


def _flat(value: Any) -> Array:
    parts = list(_arrays_in(value))
    return parts[0].ravel() if len(parts) == 1 else np.concatenate([each.ravel() for each in parts] or [np.zeros(0)])


def _arrays_in(value: Any) -> Iterator[Array]:
    if isinstance(value, dict):
        yield np.array(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _arrays_in(item)
    elif value is not None:
        yield value
