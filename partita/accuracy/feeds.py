"""The feeds on which each variant's accuracy is measured: the samples that fit it, or made-up ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, TypeAlias, cast

import numpy as np

from partita.accuracy.cache_feeds import CacheFeeds
from partita.accuracy.declared_inputs import declared_inputs, type_name
from partita.accuracy.emulation.emulator import Emulator
from partita.accuracy.scores import Scores, scores_of
from partita.basics.errors import InputError, listed
from partita.basics.options.declaration import default_options
from partita.devices.cost_tables import CostLayers
from partita.devices.devices_file import devices_from
from partita.devices.node_prices import price_graph
from partita.feeds.cache_steps import Chunk, token_counts
from partita.feeds.given_samples import GivenFeed, checked_samples
from partita.feeds.original_form import original_form
from partita.feeds.part_feeds import computed_inputs, plan_before
from partita.feeds.reference import Reference, Sample
from partita.feeds.steps import STEPS, steps_of_model
from partita.modelgraph.fixed_cache import FixedCache
from partita.modelgraph.graph import Graph
from partita.modelgraph.onnx_model.dependencies import table_rows
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.shapes.tensor_info import to_type
from partita.partitioners.greedy import GreedyFirstSupport
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.plan import Plan
from partita.planning.problem import Problem
from partita.planning.variants.joint_problem import plan_variants
from partita.planning.variants.variant import Variant
from partita.runtime.made_up_inputs import DeclaredInput, TriedFeed
from partita.runtime.sample_files import SampleFile

WITHOUT_ACCURACY = "plan without regard to accuracy with --min-sqnr-db none"


_Run: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


def feeds_for(variants: Sequence[Variant[OnnxModel]], options: Mapping[str, Any]) -> "Feeds":
    """Checks the samples, and runs nothing. Of a request's `options`, it reads `samples` and `state`."""
    plan = _plan_on_one_device(variants, options)
    given = checked_samples(original_form(plan), cast(Sequence[SampleFile], options["samples"]))
    return _FixedCacheFeeds(variants, plan, given, plan.cache) if plan.cache else Feeds(variants, plan, given)


class Feeds:
    def __init__(self, variants: Sequence[Variant[OnnxModel]], plan: Plan, given: Sequence[GivenFeed]) -> None:
        self._variants, self._given = variants, given
        self._plans = list(plan.by_variant().values())
        self._notes: dict[str, None] = {}

    @property
    def count(self) -> int:
        """How many samples the user gave."""
        return len(self._given)

    @property
    def warnings(self) -> list[str]:
        fitted = {index for each in self._given for index in each.variants}
        others = [variant.name for index, variant in enumerate(self._variants) if index not in fitted]
        note = f"No sample has the sizes of the variant {listed(others)}, so its accuracy is that on made-up inputs."
        return [*[note] * bool(fitted and others), *self._notes]

    def of_variant(self, index: int, run: _Run) -> Iterator[Sample]:
        """The variant's feeds with their outputs from `run`, which raises `SessionError` if the model fails.

        With state, a sequence's steps come last. They go on from the first sample, if that allows enough of them.
        """
        model, plan = self._variants[index].model, self._plans[index]
        reference = Reference(plan, run, *declared_inputs(model, plan.inputs), _before(model, plan))
        given = [each for each in self._given if index in each.variants]
        made_up = [] if given else [Sample(each.feed, each.outputs) for each in _made_up(reference, plan)]
        samples = chain((_sample_of(each, reference) for each in given), made_up)
        steps: list[Sample] = []
        if plan.state:
            first = next(samples)
            steps = steps_of_model(reference, plan, first)
            if first.is_given and steps[0].feed is not first.feed:
                yield first
        yield from chain(samples, steps)
        self._notes |= reference.notes

    def with_own_state(self, index: int, sample: Sample, last: Mapping[str, Any]) -> dict[str, Any]:
        """The sample's feed. In a later step, the state follows from the `last` one's own, so that errors add up.

        `last` has that step's outputs, and the state that it started with.
        """
        return sample.feed | (self._next_state(index, last) if sample.step > 1 else {})

    def scores(self, outputs: Mapping[str, Any], sample: Sample) -> Scores:
        return scores_of(outputs, sample.wanted)

    def _next_state(self, index: int, last: Mapping[str, Any]) -> dict[str, Any]:
        return {each.input: last[each.output] for each in self._plans[index].state if each.output}


class _FixedCacheFeeds(Feeds):
    """A sample is a feed of the original decoder, and serves every variant.

    The first variant is measured on the sample's first chunks, and `token` on its last tokens. Padding doesn't count.
    `token` is also measured on the token that fills the cache, since narrow types lose most at large positions.
    """

    def __init__(
        self, variants: Sequence[Variant[OnnxModel]], plan: Plan, given: Sequence[GivenFeed], cache: FixedCache
    ) -> None:
        super().__init__(variants, plan, given)
        self._feeds = CacheFeeds(variants, cache)
        for each in given:
            with each.file.named_in_errors():
                token_counts(cache, each.feed)
        self._endings: list[Mapping[str, Any]] = []
        """For each sample, the feed of its last tokens, once the first variant has made their cache."""

    @property
    def warnings(self) -> list[str]:
        return []

    def of_variant(self, index: int, run: _Run) -> Iterator[Sample]:
        """The variants must be asked for in their order."""
        feeds = self._feeds
        prompts = [each.feed for each in self._given] or [feeds.made_up(feeds.two_chunks)]
        endings = []
        for feed in self._endings if index else prompts:
            steps, ending = self._steps(index, feed, run, bool(self._given))
            yield from steps
            endings.append(ending)
        self._endings = endings
        if index == len(self._variants) - 1 and feeds.past_count(endings[0]):
            yield from self._steps(index, feeds.filling(endings[0]), run, is_given=False)[0]

    def scores(self, outputs: Mapping[str, Any], sample: Sample) -> Scores:
        first = self._feeds.cache.tensors[0]
        count = sample.wanted[first.output].shape[first.axis]
        return scores_of(self._feeds.without_padding(outputs, count), sample.wanted)

    def _steps(
        self, index: int, feed: Mapping[str, Any], run: _Run, is_given: bool
    ) -> tuple[list[Sample], Mapping[str, Any]]:
        """The variant's first runs on the feed's tokens, and the feed of the last few of those."""
        feeds, width, count = self._feeds, self._feeds.widths[index], self._feeds.token_count(feed)
        tensors, samples = feeds.cache.tensors, list[Sample]()

        def run_chunk(chunk: Chunk) -> dict[str, Any]:
            outputs = run(chunk.feed)
            if len(samples) < STEPS:
                # The cache is a view of memory that later chunks write to.
                own = chunk.feed | {each.input: chunk.feed[each.input].copy() for each in tensors}
                wanted = feeds.without_padding(outputs, min(width, count - width * len(samples)))
                samples.append(Sample(own, wanted, is_given, len(samples) + 1))
            return outputs

        if index == len(self._variants) - 1 and count > STEPS * width:
            count = STEPS * width
            feed = feeds.part_of(feed, range(count), {})
        made = feeds.steps_at([width]).step(feed, run_chunk)
        # The first token stays in the cache, so that there is a row to repeat.
        last = range(max(min(1, count - 1), count - STEPS), count)
        rows = range(feeds.past_count(feed) + last.start)
        past = {each.input: made[each.output].to_array().take(rows, each.axis) for each in tensors}
        return samples, feeds.part_of(feed, last, past)

    def _next_state(self, index: int, last: Mapping[str, Any]) -> dict[str, Any]:
        """Only a sequence's last chunk has padding, so all the new rows are kept."""
        cache, width = self._feeds.cache, self._feeds.widths[index]
        kept = range(width, width + cache.length)
        return {
            each.input: np.concatenate([last[each.input], last[each.output]], each.axis).take(kept, each.axis)
            for each in cache.tensors
        }


def _plan_on_one_device(variants: Sequence[Variant[OnnxModel]], options: Mapping[str, Any]) -> Plan:
    """A plan says which feeds a bundle takes, whatever its placement. This one is quick, and no device can fail it."""
    devices = devices_from([{"name": "cpu", "ops": "*"}])
    only_state = default_options(PlanOptions) | {"state": options["state"]}

    def problem_of(graph: Graph) -> Problem:
        return Problem(graph, devices, price_graph(graph, devices, CostLayers()), only_state)

    return plan_variants(variants, devices, problem_of, GreedyFirstSupport()).plan


def _before(model: OnnxModel, plan: Plan) -> Reference | None:
    """What computes the start tensors of a part."""
    if not (model.ir.surroundings and computed_inputs(plan)):
        return None
    around, own = model.ir.surroundings, plan_before(plan)
    before = model.after(around.before)
    declared = [DeclaredInput(name, type_name(to_type(around.model_inputs[name]))) for name in own.inputs]
    integers = [each.name for each in declared if "int" in each.type]
    tables = table_rows(model.ir.graph, integers) | table_rows(before.ir.graph, integers)
    # It runs once for each feed, so it keeps nothing, and leaves the memory to the part.
    return Reference(own, Emulator(before, max_bytes=0).run, declared, tables)


def _sample_of(given: GivenFeed, reference: Reference) -> Sample:
    with given.file.named_in_errors():
        feed = reference.feed(given.feed)
        return Sample(feed, reference.run(feed), is_given=True)


def _made_up(reference: Reference, plan: Plan) -> list[TriedFeed]:
    if plan.assumptions.stated:
        with suppress(InputError):
            return reference.feed_maker(reference.assumed_shapes()).typical()
    try:
        return reference.feed_maker().typical()
    except InputError as error:
        cause = error.message.rpartition("\n")[0]
        fix = f"Give real ones with --samples, or {WITHOUT_ACCURACY}."
        raise InputError("accuracy-unknown", f"Accuracy can't be measured. {cause}\n{fix}", "samples") from None
