"""The whole model of a plan: its feeds, given or made up, and its outputs for them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from partita.basics.errors import InputError, listed
from partita.feeds.checker import FeedChecker, input_specs
from partita.feeds.part_feeds import computed_inputs, is_of_whole_model, resized, without_unneeded
from partita.planning.plan import Plan
from partita.runtime.made_up_inputs import DeclaredInput, FeedMaker
from partita.runtime.reference import SessionError
from partita.runtime.values import Shape


class Sample(NamedTuple):
    """A feed, with any state, and the whole model's outputs for it."""

    feed: dict[str, Any]
    wanted: dict[str, Any]
    is_given: bool = False
    """Whether the feed is the user's."""
    step: int = 0
    """Its number in a sequence, from 1. A request by itself has 0."""


class Reference:
    def __init__(
        self,
        plan: Plan,
        run: Callable[[dict[str, Any]], dict[str, Any]],
        inputs: Sequence[DeclaredInput],
        tables: Mapping[str, int],
        before: "Reference | None" = None,
        check: Callable[[Mapping[str, Any]], object] | None = None,
    ) -> None:
        """`run` raises `SessionError`. `tables` has the number of rows of the table that an input's ids are for.

        For a part, `before` computes the start tensors from the whole model's inputs, if the CPU can.
        `check` raises `InputError` for a feed that the bundle would refuse, though it has the plan's shapes.
        """
        self._before = before
        self.notes: dict[str, None] = {}
        """Sentences on the start tensors that aren't as the whole model computes them."""
        self._plan, self._run, self._inputs, self._tables = plan, run, inputs, tables
        self._checker, self._check = FeedChecker(plan), check
        self._shapes: Mapping[str, Shape | None] = {name: spec.shape for name, spec in input_specs(plan).items()}

    def feed(self, inputs: Mapping[str, Any] | None, as_priced: bool = False) -> dict[str, Any]:
        """Every input: those given, checked and completed, or else made-up ones that the model runs on.

        With `as_priced`, or if the user stated any sizes, made-up ones have those that the plan assumed, if they run.
        """
        plan = self._plan
        if inputs is not None:
            inputs = without_unneeded(plan, inputs)
            if is_of_whole_model(plan, inputs):
                inputs = self._of_part(inputs)
            return self._checked(inputs)
        if as_priced or plan.assumptions.stated:
            with suppress(InputError):
                return self.made_up(self.assumed_shapes())
        return self.made_up()

    def made_up(self, shapes: Mapping[str, Shape | None] | None = None) -> dict[str, Any]:
        """Inputs of these shapes, or else of the plan's, with small sizes for the dimensions that they leave open."""
        return self.feed_maker(shapes).first().feed

    def feed_maker(self, shapes: Mapping[str, Shape | None] | None = None) -> FeedMaker:
        """Start tensors come from the nodes before them where those run, since noise is unlike real activations."""
        plan = self._plan
        shapes = shapes or self._shapes
        if before := self._before:

            def of_part(feed: dict[str, Any]) -> dict[str, Any]:
                values = feed | before.run(feed)
                return self.feed({name: resized(name, values[name], shapes[name], plan.up_to) for name in plan.inputs})

            maker = before.feed_maker().feeding(of_part, self._run)
            with suppress(InputError):
                maker.first()
                return maker
        if start := computed_inputs(plan):
            why = "since the nodes before the start can't be run on made-up inputs"
            self.notes[f"Made-up values of {listed(start, 3)} are noise, {why}. Give real ones with --samples."] = None
        check = self._checked if plan.up_to or self._check else None
        return FeedMaker(self._run, self._inputs, shapes, plan.fixed_values, plan.up_to, self._tables, check)

    def _of_part(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The part's feed for one of the whole model."""
        plan = self._plan
        if self._before is None:
            message = f"onnxruntime can't load the nodes before the start. Give a feed with {listed(plan.inputs)}."
            raise InputError("bad-input", message, "inputs")
        feed = self._before.feed(inputs)
        made = self._before.run(feed)
        fitted = {name: resized(name, made[name], self._shapes[name], plan.up_to) for name in computed_inputs(plan)}
        if changed := [name for name, value in fitted.items() if value is not made[name]]:
            self.notes[f"On some samples, {listed(changed, 3)} had to be cut short or repeated to fit the part."] = None
        return {name: feed[name] for name in plan.inputs if name in feed} | fitted

    def assumed_shapes(self) -> dict[str, Shape | None]:
        """The inputs' shapes, with the sizes that the plan assumed."""
        return {name: _assumed_shape(name, spec.shape, self._plan) for name, spec in input_specs(self._plan).items()}

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._run(dict(feed))
        except SessionError as error:
            message = f"The whole model fails on these inputs: {error} Give inputs that it runs on."
            raise InputError("bad-input", message, "inputs") from None

    def _checked(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        feed = dict(zip(self._plan.inputs, self._checker.checked(inputs), strict=True))
        if self._check:
            self._check(feed)
        return feed


def _assumed_shape(name: str, shape: Shape | None, plan: Plan) -> Shape | None:
    sizes = plan.assumptions.dimensions
    return shape and [
        size if isinstance(size, int) else sizes.get(size or f"{name}[{axis}]", size) for axis, size in enumerate(shape)
    ]
