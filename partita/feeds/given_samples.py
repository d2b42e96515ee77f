"""Checks the user's samples against a plan."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from partita.feeds.part_feeds import is_of_whole_model, variants_for, without_unneeded
from partita.feeds.starting_state import with_state
from partita.feeds.variant_picker import VariantPicker
from partita.planning.plan import Plan
from partita.runtime.sample_files import SampleFile


class GivenFeed(NamedTuple):
    file: SampleFile
    variants: Sequence[int]
    """The positions in `Plan.by_variant` of the variants that it is for."""
    feed: Mapping[str, Any]
    """The sample's inputs, with any state that it leaves out. For a part, they may be those of the whole model."""


def checked_samples(plan: Plan, samples: Sequence[SampleFile]) -> list[GivenFeed]:
    """Reads the samples. An error names the first that the model doesn't take."""
    picker = VariantPicker(plan, optional=[each.input for each in plan.state])
    plans = list(plan.by_variant().values())
    given = []
    for sample in samples:
        with sample.named_in_errors():
            inputs = without_unneeded(plan, sample.read(plan.inputs))
            if is_of_whole_model(plan, inputs):
                given.append(GivenFeed(sample, variants_for(plan, inputs), inputs))
            else:
                _, variant = picker.checked(inputs)
                given.append(GivenFeed(sample, [variant], with_state(plans[variant], inputs)))
    return given
