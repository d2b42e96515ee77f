"""Measures plans on the emulation, against the user's model in full precision."""

import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from partita.accuracy.emulation.emulator import MAX_BYTES, Emulator, Narrowed
from partita.accuracy.emulation.survey import Survey
from partita.accuracy.feeds import WITHOUT_ACCURACY, Feeds
from partita.accuracy.scores import Scores, shows_something, worst_of
from partita.accuracy.stored_samples import SampleStore, StoredSteps
from partita.accuracy.suspects import HEADROOM
from partita.basics.errors import InputError
from partita.basics.progress import Progress
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.missing_kernels import is_for_lack_of_kernel
from partita.rewrites.choice.candidates import Variants
from partita.rewrites.rescaling.ranges import Range
from partita.runtime.reference import SessionError

# The share of a limited memory that the emulator may keep between runs. More is faster, and leaves less for the runs.
_CACHE_SHARE = 0.25
# Beyond this, the samples and their outputs go to disk. More spares reading them back.
_SAMPLE_BYTES = 1 << 25


class Case(NamedTuple):
    """One feed of a variant, or the steps of one sequence."""

    variant: int
    number: int


class _NoKernelError(Exception):
    """The CPU can't run the model on any feed, so other feeds are neither tried nor asked for."""


class Meter:
    """It remembers every result, so plans that narrow the same nodes of the same model are measured once."""

    def __init__(self, variants: Variants, feeds: Feeds, memory_bytes: int | None, progress: Progress) -> None:
        """`memory_bytes` is the limit of the whole process, if it has one."""
        self.feeds = feeds
        self._variants, self._progress = variants, progress
        self._cache_bytes = min(MAX_BYTES, int(memory_bytes * _CACHE_SHARE)) if memory_bytes else MAX_BYTES
        self._loaded: tuple[OnnxModel, Emulator] | None = None
        self._scores: dict[Hashable, Scores] = {}
        self._with_given: set[int] = set()
        self._blank: dict[int, set[str]] = {}
        self._measured: set[tuple[Case, int]] = set()
        self._surveys: dict[Hashable, tuple[Narrowed, Survey]] = {}

    @property
    def cases(self) -> list[Case]:
        return list(self._steps)

    @cached_property
    def can_measure(self) -> bool:
        """Whether there are feeds on which the CPU runs the model."""
        try:
            return bool(self._steps)
        except InputError:
            return False

    def has_given_samples(self, variant: int) -> bool:
        return bool(self._steps) and variant in self._with_given

    def steps(self, case: Case) -> StoredSteps:
        return self._steps[case]

    def blank_outputs(self, variant: int) -> set[str]:
        """The outputs that all the variant's feeds leave empty, zero or NaN."""
        return self._blank[variant] if self._steps else set()

    def scores(self, case: Case, model: OnnxModel, narrowed: Narrowed, headroom: float = 1) -> Scores:
        """The worst score of each output over the case's steps. `model` is the case's variant, perhaps rewritten."""
        if not narrowed and model is self._variants[case.variant].model:
            return dict.fromkeys(self._steps[case][0].wanted, math.inf)
        form = (case, identity_of(model))
        key = (*form, _hash_of(narrowed))
        # A first plan that is right is then asked for its headroom, which costs little alongside.
        if form not in self._measured and headroom == 1:
            self._measured.add(form)
            with suppress(SessionError):
                self._scores[key, 1], self._scores[key, HEADROOM] = self._run_twice(case, model, narrowed)
        if (key, headroom) not in self._scores:
            self._scores[key, headroom] = worst_of(self._run(case, model, narrowed, headroom))
        return self._scores[key, headroom]

    def survey(self, variant: int, model: OnnxModel, narrowed: Narrowed) -> Survey:
        """The worst that the variant's samples show of each tensor, and of each narrowed node."""
        # One with more nodes serves as well, since each node's error is measured by itself.
        key = (variant, identity_of(model))
        known, survey = self._surveys.get(key, ({}, None))
        if survey is None or not narrowed.items() <= known.items():
            with _as_unknown():
                survey = _worst(self._each_survey(variant, model, {**known, **narrowed}))
            self._surveys[key] = ({**known, **narrowed}, survey)
        return survey

    def ranges(self) -> dict[str, Range]:
        """The magnitudes of the tensors of the user's model, over all variants and samples."""
        return _worst(self.survey(index, each.model, {}) for index, each in enumerate(self._variants)).ranges

    @cached_property
    def _steps(self) -> dict[Case, StoredSteps]:
        """It also notes what is asked of all samples together, so that they need not be read for that."""
        store, cases = SampleStore(_SAMPLE_BYTES), dict[Case, StoredSteps]()
        for index, variant in enumerate(self._variants):
            self._progress("running the model", index / len(self._variants))
            with _as_unknown():
                for sample in self.feeds.of_variant(index, partial(self._reference, variant.model)):
                    goes_on = sample.step > 1
                    cases.setdefault(Case(index, len(cases) - goes_on), StoredSteps(store)).append(sample)
                    blank = self._blank.get(index, sample.wanted)
                    self._blank[index] = {name for name in blank if not shows_something(sample.wanted[name])}
                    if sample.is_given:
                        self._with_given.add(index)
        return cases

    def _reference(self, model: OnnxModel, feed: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._emulator(model).run(feed)
        except SessionError as error:
            if is_for_lack_of_kernel(error):
                raise _NoKernelError(error) from None
            raise

    def _each_survey(self, variant: int, model: OnnxModel, narrowed: Narrowed) -> Iterator[Survey]:
        cases = [steps for case, steps in self._steps.items() if case.variant == variant]
        for done, steps in enumerate(cases):
            self._progress("surveying the values", done / len(cases))
            for sample in steps:
                yield self._emulator(model).survey(sample.feed, narrowed)

    def _run(self, case: Case, model: OnnxModel, narrowed: Narrowed, headroom: float) -> Iterator[Scores]:
        outputs: dict[str, Any] = {}
        for sample in self._steps[case]:
            feed = self.feeds.with_own_state(case.variant, sample, outputs)
            try:
                outputs = feed | self._emulator(model).run(feed, narrowed, headroom=headroom)
            except SessionError:
                # The reference ran, so a wrong number has become a size or an index that can't be.
                yield dict.fromkeys(sample.wanted, -math.inf)
                return
            yield self.feeds.scores(outputs, sample)

    def _run_twice(self, case: Case, model: OnnxModel, narrowed: Narrowed) -> tuple[Scores, Scores]:
        """The case's worst scores without headroom, and with it."""
        outputs: list[dict[str, Any]] = [{}, {}]
        scores = []
        for sample in self._steps[case]:
            feeds = [self.feeds.with_own_state(case.variant, sample, last) for last in outputs]
            results = self._emulator(model).run_twice(feeds[0], feeds[1], narrowed, HEADROOM)
            outputs = [feed | result for feed, result in zip(feeds, results, strict=True)]
            scores.append([self.feeds.scores(each, sample) for each in outputs])
        plain, with_headroom = map(worst_of, zip(*scores, strict=True))
        return plain, with_headroom

    def _emulator(self, model: OnnxModel) -> Emulator:
        """Only one is kept, since each may hold the model's weights."""
        if self._loaded is None or self._loaded[0] is not model:
            self._loaded = (model, Emulator(model, self._cache_bytes))
        return self._loaded[1]


def identity_of(model: OnnxModel) -> int:
    """Tells the rewritten forms of one variant apart. Planning builds each of them anew."""
    return hash(tuple((node.name, node.op, node.inputs, node.outputs, node.weights) for node in model.graph.nodes))


def _hash_of(narrowed: Narrowed) -> int:
    """A search makes hundreds of these sets, which would be large to keep."""
    return hash(tuple((name, *types) for name, types in narrowed.items()))


def _worst(surveys: Iterable[Survey]) -> Survey:
    """Each tensor's widest range, and each node's largest error."""
    worst = Survey()
    for survey in surveys:
        for name, new in survey.ranges.items():
            old = worst.ranges.get(name, new)
            typical = min(old.typical, new.typical) or max(old.typical, new.typical)
            smallest = min(old.smallest, new.smallest) or max(old.smallest, new.smallest)
            worst.ranges[name] = Range(max(old.largest, new.largest), typical, smallest)
        worst.errors.update((name, max(error, worst.errors.get(name, 0.0))) for name, error in survey.errors.items())
    return worst


@contextmanager
def _as_unknown() -> Iterator[None]:
    try:
        yield
    except (SessionError, _NoKernelError) as error:
        message = f"Accuracy can't be measured, since the CPU can't run the model: {error}"
        raise InputError("accuracy-unknown", f"{message}\nYou can {WITHOUT_ACCURACY}.", "model") from None
