"""Runs a bundle on given or made-up inputs, and keeps the outputs that its export must give."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from partita.accuracy.declared_inputs import type_name
from partita.basics.errors import InputError, RunError, listed
from partita.bundles.bundle import Bundle
from partita.execution.declined_nodes import Declined
from partita.execution.engine import EngineOptions
from partita.execution.executor import Executor
from partita.execution.verification.samples import choose_samples, showing_nothing
from partita.feeds.original_form import original_form
from partita.feeds.reference import Reference, Sample
from partita.feeds.steps import steps_of_model
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dependencies import reached_from, table_rows
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.modelgraph.onnx_model.random_operators import may_be_random
from partita.planning.plan import Plan
from partita.runtime.made_up_inputs import DeclaredInput
from partita.runtime.reference import SessionError


@dataclass(frozen=True)
class BundleOutputs:
    """What a bundle gave: one variant of it, or with a fixed cache all of them together."""

    bundle: Bundle
    options: EngineOptions
    samples: list[Sample]
    declined: list[Declined]
    warnings: list[str]


def run_bundle(
    bundle: Bundle, options: EngineOptions, exported: Path, given: Sequence[Mapping[str, Any]]
) -> BundleOutputs:
    """Runs the bundle on the given feeds, or on made-up ones. `exported` only tells what kinds of inputs it takes."""
    plan, model = original_form(bundle.plan), EditableModel(exported)
    graph, inputs = ir.read_body(model.proto.graph), _declared_inputs(model, plan)
    options = replace(options, is_seeded=any(map(may_be_random, model.nodes())))
    del model
    empty = {each.name for each in plan.tensors if 0 in (each.shape or ())}
    reached = reached_from(graph, set(graph.inputs) - empty)
    varying = [name for name in plan.outputs if name in reached and name not in empty]
    tables = table_rows(graph, [each.name for each in inputs if "int" in each.type])
    with Executor(bundle, options) as executor, _asking_for_samples():
        reference = Reference(plan, partial(_run, executor), inputs, tables)
        samples = choose_samples(reference, plan, given, varying)
        blank = showing_nothing(varying, samples)
        samples += steps_of_model(reference, plan, samples[0]) if plan.state else []
        declined = executor.declined
    if blank and not given:
        message = (
            f"On made-up inputs, {listed(blank)} hardly varies or is not finite, so the export can't be checked. "
            "Give real inputs with --samples."
        )
        raise InputError("inputs-needed", message, "samples")
    warning = f"Even on the samples, {listed(blank)} hardly varies or is not finite, so the check may miss a fault."
    outputs = BundleOutputs(bundle, options, samples, declined, [warning] if blank else [])
    # Trying inputs drew random numbers, so only new sessions draw the same ones as the export will.
    return replayed(outputs, options) if options.is_seeded else outputs


def _declared_inputs(model: EditableModel, plan: Plan) -> list[DeclaredInput]:
    types = {value.name: type_name(value.type) for value in model.proto.graph.input}
    return [DeclaredInput(name, types[name]) for name in plan.inputs if name in types]


def _run(executor: Executor, feed: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return executor.run(feed)
    except RunError as error:
        raise SessionError(str(error)) from None


@contextmanager
def _asking_for_samples() -> Iterator[None]:
    """Puts an error about `verify`'s inputs in this command's words."""
    try:
        yield
    except InputError as error:
        if error.field != "inputs":
            raise
        message = str(error).replace("--inputs", "--samples").replace("The whole model", "The bundle")
        raise InputError(error.code, message, "samples") from None


def replayed(outputs: BundleOutputs, options: EngineOptions) -> BundleOutputs:
    """Runs the same feeds again, in new sessions with these options."""
    with Executor(outputs.bundle, options) as executor:
        samples = [each._replace(wanted=executor.run(each.feed)) for each in outputs.samples]
    return replace(outputs, options=options, samples=samples)
