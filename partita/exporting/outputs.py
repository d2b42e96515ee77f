"""Compares an exported model's outputs with the bundle's. The two are never loaded at the same time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from onnx import TypeProto

from partita.basics.errors import InputError, RunError, listed, quoted
from partita.bundles.bundle import Bundle
from partita.execution.cache_engine import cache_steps
from partita.execution.declined_nodes import Declined
from partita.execution.engine import EngineOptions
from partita.execution.executor import Executor
from partita.execution.verification.criteria import GATES_BY_PRECISION, Criteria, UserCriteria, criteria_for
from partita.execution.verification.samples import choose_samples, showing_nothing
from partita.exporting.app_session import PIECES_ADVICE, open_as_app
from partita.exporting.session_file import SessionFile
from partita.feeds.cache_rows import CacheRows
from partita.feeds.original_form import original_form
from partita.feeds.reference import Reference, Sample
from partita.feeds.steps import steps_of_model
from partita.modelgraph.fixed_cache import FixedCache
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dependencies import reached_from, table_rows
from partita.modelgraph.onnx_model.dtypes import SCHEMA_NAMES
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.modelgraph.onnx_model.random_operators import may_be_random
from partita.planning.plan import Plan
from partita.runtime.comparison.differences import ValueDifference
from partita.runtime.made_up_inputs import DeclaredInput
from partita.runtime.reference import ReferenceModel, SessionError

Run = Callable[[Mapping[str, Any]], dict[str, Any]]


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
            f"On made-up inputs, {listed(blank)} would hide a fault, so the export can't be checked. "
            "Give real inputs with --samples."
        )
        raise InputError("inputs-needed", message, "samples")
    warnings = [f"{listed(blank)} would hide a fault even on the samples, so its check shows little."] if blank else []
    outputs = BundleOutputs(bundle, options, samples, declined, warnings)
    # Trying inputs drew random numbers. The export will draw its first.
    return _replayed(outputs, options) if options.is_seeded else outputs


def _declared_inputs(model: EditableModel, plan: Plan) -> list[DeclaredInput]:
    types = {value.name: _type_text(value.type) for value in model.proto.graph.input}
    return [DeclaredInput(name, types[name]) for name in plan.inputs if name in types]


def _type_text(declared: TypeProto) -> str:
    """onnxruntime's name for a type."""
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(declared.optional_type.elem_type)})"
        case "map_type":
            key = SCHEMA_NAMES[declared.map_type.key_type].removeprefix("tensor(").removesuffix(")")
            return f"map({key},{_type_text(declared.map_type.value_type)})"
    return SCHEMA_NAMES[declared.tensor_type.elem_type]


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


def _replayed(outputs: BundleOutputs, options: EngineOptions) -> BundleOutputs:
    with Executor(outputs.bundle, options) as executor:
        samples = [each._replace(wanted=executor.run(each.feed)) for each in outputs.samples]
    return replace(outputs, options=options, samples=samples)


def check_outputs(
    wanted: BundleOutputs, files: Sequence[Path], settings: SessionFile, custom_ops: Sequence[Path]
) -> None:
    """Raises unless the exported files give what the bundle gave.

    Joined pieces fuse where the bundle's can't, and so round otherwise. Outputs beyond the tolerance must then be as
    near as a narrow type allows, and within the tolerance once neither side is optimized.
    """
    plan = wanted.bundle.plan

    def sessions(settings: SessionFile) -> list[Any]:
        models = map(_seeded, files) if wanted.options.is_seeded else files
        return [open_as_app(model, settings, custom_ops) for model in models]

    criteria = criteria_for(plan, wanted.options.runtimes, UserCriteria())
    faults = _differences(wanted, sessions(settings), criteria)
    is_quantized = any("Quantize" in op or "QLinear" in op for each in plan.subgraphs for op in each.ops)
    gates = GATES_BY_PRECISION["int8" if is_quantized else "float16"]
    if faults and all(gates.apply_to(each) and not gates.failed_by(each) for _, each in faults):
        if any(each.role == "internal" and each.dtype == "float16" for each in plan.tensors):
            # A cut rounds to float16, where one session on the CPU stays in float32, optimized or not.
            return
        runtimes = {name: each.model_copy(update={"fuser": "none"}) for name, each in wanted.options.runtimes.items()}
        plain = _replayed(wanted, replace(wanted.options, runtimes=runtimes))
        unoptimized = settings.model_copy(update={"graph_optimization_level": "disabled"})
        faults = _differences(plain, sessions(unoptimized), criteria)
    for name, difference in faults[:1]:
        message = f"The joined model's output {quoted(name)} is not the bundle's: {difference}. {PIECES_ADVICE}"
        raise RunError("export-differs", message, "bundle")


def _seeded(path: Path) -> EditableModel:
    model = EditableModel(path)
    model.seed()
    return model


def _differences(
    wanted: BundleOutputs, sessions: Sequence[Any], criteria: Criteria
) -> list[tuple[str, ValueDifference]]:
    plan = wanted.bundle.plan
    runs = [_session_run(session) for session in sessions]
    run = _with_fixed_cache(plan, plan.cache, runs) if plan.cache else runs[0]
    faults = []
    for sample in wanted.samples:
        got = run(sample.feed)
        differences = [(name, criteria.compare(name, got[name], sample.wanted[name])) for name in plan.outputs]
        faults += [(name, difference) for name, difference in differences if not difference.passed]
    return faults


def _session_run(session: Any) -> Run:
    model, inputs = ReferenceModel(lambda: session), [each.name for each in session.get_inputs()]

    def run(feed: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return model.run({name: feed[name] for name in inputs if name in feed})
        except SessionError as error:
            message = f"The joined model fails where the bundle runs: {error} {PIECES_ADVICE}"
            raise RunError("export-differs", message, "bundle") from None

    return run


def _with_fixed_cache(plan: Plan, cache: FixedCache, runs: Sequence[Run]) -> Run:
    """Takes and gives what the original decoder does, as the executor does."""
    steps = cache_steps(plan, cache)

    def run(feed: Mapping[str, Any]) -> dict[str, Any]:
        made = steps.step(feed, lambda chunk: runs[chunk.variant](chunk.feed))
        return {name: value.to_array() if isinstance(value, CacheRows) else value for name, value in made.items()}

    return run
