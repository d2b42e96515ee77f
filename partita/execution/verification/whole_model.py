"""The model as it was before it was cut: the reference for `verify`, `bench` and `profile`."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from partita.basics.errors import InputError, listed
from partita.execution.editable_model import EditableModel
from partita.execution.feeds import FeedChecker, input_specs
from partita.execution.loaded_piece import load_fault
from partita.planning.plan import Plan
from partita.runtime.made_up_inputs import made_up_feed
from partita.runtime.reference import ReferenceModel, SessionError
from partita.runtime.runtime_settings import Runtime
from partita.runtime.values import Shape


class Sample(NamedTuple):
    """A feed, with any state, and the whole model's outputs for it."""

    feed: dict[str, Any]
    wanted: dict[str, Any]


class WholeModel:
    def __init__(
        self,
        file: EditableModel,
        plan: Plan,
        runtime: Runtime,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
        adjust: Callable[[Any], None] | None = None,
        alone: bool = False,
    ) -> None:
        _check_same_inputs_and_outputs(file, plan)
        try:
            self.model = ReferenceModel(partial(file.open, runtime, custom_ops, adjust, alone))
        except SessionError as error:
            message = f"onnxruntime can't load the whole model: {load_fault(error)}"
            raise InputError("bad-model", message, "model") from None
        self._plan = plan
        self._checker = FeedChecker(plan)

    def feed(self, inputs: Mapping[str, Any] | None, as_priced: bool = False) -> dict[str, Any]:
        """Every input: those given, checked and completed, or else made-up ones that the model runs on.

        With `as_priced`, or if the user stated any sizes, made-up ones have those that the plan assumed, if they run.
        """
        plan = self._plan
        if inputs is not None:
            return dict(zip(plan.inputs, self._checker.checked(inputs), strict=True))
        if as_priced or plan.assumptions.stated:
            with suppress(InputError):
                return self.made_up(
                    {name: _assumed_shape(name, spec.shape, plan) for name, spec in input_specs(plan).items()}
                )
        return self.made_up()

    def made_up(self, shapes: Mapping[str, Shape | None] | None = None) -> dict[str, Any]:
        """Inputs of these shapes, or else of the plan's, with small sizes for the dimensions that they leave open."""
        plan = self._plan
        shapes = shapes or {name: spec.shape for name, spec in input_specs(plan).items()}
        return made_up_feed(self.model, shapes, plan.fixed_values, self._checker.checked if plan.up_to else None)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self.model.run(feed)
        except SessionError as error:
            message = f"The whole model fails on these inputs: {error} Give inputs that it runs on."
            raise InputError("bad-input", message, "inputs") from None


def _assumed_shape(name: str, shape: Shape | None, plan: Plan) -> Shape | None:
    sizes = plan.assumptions.dimensions
    return shape and [
        size if isinstance(size, int) else sizes.get(size or f"{name}[{axis}]", size) for axis, size in enumerate(shape)
    ]


def _check_same_inputs_and_outputs(file: EditableModel, plan: Plan) -> None:
    graph = file.proto.graph
    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    inputs = {each.name for each in graph.input} - weights
    unshared = (inputs ^ set(plan.inputs)) | (set(plan.outputs) - {each.name for each in graph.output})
    if unshared:
        message = (
            f"The bundle is not of this model: only one of them has the input or output {listed(sorted(unshared))}. "
            "Give the model that was partitioned."
        )
        raise InputError("wrong-model", message, "model")
