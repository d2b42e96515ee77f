"""A plan's accuracy in words: what it reached, on what evidence, and what that cost."""

from collections.abc import Iterator

from partita.analysis.offloading import offloaded_share
from partita.analysis.phrases import some
from partita.basics.errors import listed, printable, quoted
from partita.basics.quantities import counted, duration, percent
from partita.devices.number_types import narrowed_types, narrows_floats
from partita.planning.plan import EXACT_DB, Accuracy, Plan, PlanFigures


def decibels(sqnr_db: float | None) -> str:
    return "-" if sqnr_db is None else "exact" if sqnr_db >= EXACT_DB else f"{sqnr_db:.1f} dB"


def evidence(accuracy: Accuracy) -> str:
    """Where the pieces ran, and on what."""
    where = "run on the device" if accuracy.basis == "device" else "emulated"
    return f"{where}, on {counted(accuracy.samples, 'sample') if accuracy.samples else 'made-up inputs'}"


def accuracy_lines(plan: Plan) -> Iterator[str]:
    """Sentences on the plan's accuracy. There are none if no device narrows."""
    if (accuracy := plan.accuracy) is None:
        yield from not_checked(plan)
        return
    narrowing = _narrowing(plan).values()
    has_error = any(db < EXACT_DB for db in accuracy.sqnr_db.values())
    was_run = any(map(narrows_floats, narrowing)) or accuracy.samples or accuracy.basis == "device"
    if has_error or (narrowing and was_run):
        yield f"Accuracy: {_reached(accuracy)}; {evidence(accuracy)}."
    elif narrowing:
        yield "Accuracy: only integers are narrowed, and the graph shows that those fit."
    else:
        yield "Accuracy: no node is on a device that narrows."
    if not accuracy.samples and any(map(narrows_floats, narrowing)) and (inputs := _float_inputs(plan)):
        yield f"Made-up values of {listed(inputs, 3)} are near 1. If yours are larger, like raw pixels, give --samples."
    yield from _cost(plan, accuracy)
    if accuracy.with_rewrite:
        figures = some(_figures(plan, accuracy.with_rewrite))
        yield f"With --rewrite, rescaling should give {figures}. That plan was not checked for accuracy."


def not_checked(plan: Plan) -> Iterator[str]:
    """A sentence for an ONNX plan that has no `accuracy`, though it has nodes on a device that narrows."""
    narrowing = _narrowing(plan)
    if narrowing and plan.accuracy is None and all(each.file for each in plan.subgraphs):
        facts = [f"{name} computes in {' and '.join(types)}" for name, types in narrowing.items()]
        yield printable(f"Accuracy was not checked, though {some(facts)}.")


def _narrowing(plan: Plan) -> dict[str, tuple[str, ...]]:
    """The narrow types of each device that has both such types and nodes."""
    return {each.device: types for each in plan.instances if each.nodes and (types := narrowed_types(each.computes_in))}


def _float_inputs(plan: Plan) -> list[str]:
    """Those whose scale the model doesn't tell. State and a part's start tensors are made by the model itself."""
    left_out = {*(each.input for each in plan.state), *plan.fixed_values}
    inputs = [each for each in plan.tensors if each.role == "input"]
    if plan.part:
        inputs = plan.part.model_inputs
        left_out.update(plan.part.unneeded_inputs, plan.part.fixed_values)
    return [each.name for each in inputs if "float" in (each.dtype or "") and each.name not in left_out]


def _reached(accuracy: Accuracy) -> str:
    if not accuracy.sqnr_db:
        return "the model has no output to measure"
    worst = min(accuracy.sqnr_db, key=accuracy.sqnr_db.__getitem__)
    if accuracy.sqnr_db[worst] >= EXACT_DB:
        return "the outputs are exact"
    output = f" in {quoted(worst)}" if len(accuracy.sqnr_db) > 1 else ""
    return f"{decibels(accuracy.worst_db)} at worst{output}, where {accuracy.min_sqnr_db:g} dB is required"


def _cost(plan: Plan, accuracy: Accuracy) -> Iterator[str]:
    changes = []
    if free := accuracy.unconstrained:
        brief = [f"{free.subgraphs:,}", percent(free.offloaded, 1), duration(free.ms)]
        rows = zip(_figures(plan, PlanFigures.of(plan)), _figures(plan, free), brief, strict=False)
        changes = [f"{ours} instead of {other}" for ours, theirs, other in rows if ours != theirs]
    counts = [f"{counted(count, 'node')} off {name}" for name, count in accuracy.kept_off.items()]
    cause = printable(f"It keeps {some(counts)}") if counts else "It changes the plan"
    if changes:
        yield f"{cause}: {some(changes)}."
    elif counts:
        yield f"{cause}."


def _figures(plan: Plan, figures: PlanFigures) -> list[str]:
    """Phrases for the subgraphs, the share that is offloaded and, unless the speeds are assumed, the time."""
    time = [] if plan.has_assumed_times else [f"a {plan.objective.measure} of {duration(figures.ms)}"]
    return [counted(figures.subgraphs, "subgraph"), f"{offloaded_share(plan, figures)} offloaded", *time]
