"""The model as it was before it was cut: the reference for `verify` and `bench`."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from partita.basics.errors import InputError, PartitaError, listed
from partita.execution.editable_model import EditableModel
from partita.execution.feeds import FeedChecker, input_specs
from partita.execution.loaded_piece import load_fault
from partita.execution.verification.made_up_inputs import Shape, inputs_of, working_inputs
from partita.planning.plan import Plan
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import cause_of, run_options
from partita.runtime.values import Caller, for_python, for_session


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
        _check_same_ends(file, plan)
        try:
            session = file.open(runtime, custom_ops, adjust, alone)
        except PartitaError:
            raise
        except Exception as error:
            message = f"onnxruntime can't load the whole model: {load_fault(error)}"
            raise InputError("bad-model", message, "model") from None
        self._plan = plan
        self.call = Caller(session)

    def feed(self, inputs: Mapping[str, Any] | None, as_priced: bool = False, small: bool = False) -> dict[str, Any]:
        """Every input: those given, checked and completed, or else made-up ones that the model runs on.

        With `as_priced`, or if the user stated any, they have the sizes that the plan assumed, if the model runs so.
        `small` overrules both.
        """
        plan, checker = self._plan, FeedChecker(self._plan)
        if inputs is not None:
            return dict(zip(plan.inputs, checker.checked(inputs), strict=True))
        shapes = {name: spec.shape for name, spec in input_specs(plan).items()}

        def attempt(feed: Mapping[str, Any]) -> None:
            if plan.up_to:
                checker.checked(feed)
            self._run(feed)

        if (as_priced or plan.assumptions.stated) and not small:
            priced = {name: _assumed(name, shape, plan) for name, shape in shapes.items()}
            with suppress(InputError):
                return working_inputs(inputs_of(self.call.session, priced), attempt, plan.fixed_values)
        return working_inputs(inputs_of(self.call.session, shapes), attempt, plan.fixed_values)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._run(feed)
        except Exception as error:
            message = f"The whole model fails on these inputs: {cause_of(error)} Give inputs that it runs on."
            raise InputError("bad-input", message, "inputs") from None

    def _run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        made = self.call({name: for_session(value) for name, value in feed.items()}, run_options())
        return {name: for_python(value) for name, value in zip(self.call.outputs, made, strict=True)}


def _assumed(name: str, shape: Shape | None, plan: Plan) -> Shape | None:
    sizes = plan.assumptions.dimensions
    return shape and [
        size if isinstance(size, int) else sizes.get(size or f"{name}[{axis}]", size) for axis, size in enumerate(shape)
    ]


def _check_same_ends(file: EditableModel, plan: Plan) -> None:
    graph = file.proto.graph
    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    inputs = {each.name for each in graph.input} - weights
    strange = (inputs ^ set(plan.inputs)) | (set(plan.outputs) - {each.name for each in graph.output})
    if strange:
        message = (
            f"The bundle is not of this model: only one of them has the input or output {listed(sorted(strange))}. "
            "Give the model that was partitioned."
        )
        raise InputError("wrong-model", message, "model")
