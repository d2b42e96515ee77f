"""A plan as the short table that the command and the server print."""

from collections import Counter
from collections.abc import Iterator

from partita.analysis.accuracy_text import accuracy_lines
from partita.analysis.offloading import how_to_get_times, offloading_text
from partita.analysis.state_text import crossing_lines
from partita.basics.errors import printable
from partita.basics.quantities import counted, duration, size
from partita.basics.text_tables import text_table
from partita.planning.plan import Plan, PlannedInstance

_MAX_LISTED = 6


def summary(plan: Plan, with_warnings: bool = True) -> str:
    header = ("device", "nodes", "subgraphs", "weights", "peak memory", "tensors moved", "busy")
    lines = [
        f"Plan {plan.id} by {printable(plan.partitioner)}: {counted(len(plan.subgraphs), 'subgraph')}",
        text_table([row[:-1] if plan.has_assumed_times else row for row in (header, *map(_row, plan.instances))]),
        offloading_text(plan),
        times_text(plan),
        *accuracy_lines(plan),
        *_notes(plan),
        *_variants(plan),
        *(f"warning: {printable(warning)}" for warning in plan.warnings if with_warnings),
    ]
    return "\n".join(lines) + "\n"


def _variants(plan: Plan) -> Iterator[str]:
    if plan.variants:
        rows: list[tuple[str, ...]] = [
            ("variant", "subgraphs", "fallback nodes", "peak memory", plan.objective.measure)
        ]
        for variant in plan.variants:
            ms = plan.objective.ms(variant.predicted)
            fallback = sum(each.nodes for each in variant.instances if each.fallback)
            peak = size(max((each.peak_bytes for each in variant.instances), default=0))
            rows.append((printable(str(variant)), f"{len(variant.subgraphs):,}", f"{fallback:,}", peak, duration(ms)))
        yield "The weights above are those of all variants, and the other figures are the first's."
        yield text_table([row[:-1] if plan.has_assumed_times else row for row in rows])


def _row(instance: PlannedInstance) -> tuple[str, ...]:
    return (
        instance.name,
        f"{instance.nodes:,}",
        f"{instance.subgraphs:,}",
        size(instance.weight_bytes),
        size(instance.peak_bytes),
        f"{instance.moved_tensors:,} ({size(instance.moved_bytes)})",
        duration(instance.busy_ms),
    )


def times_text(plan: Plan) -> str:
    """A sentence with the predicted times, or with why there are none to show."""
    if plan.has_assumed_times:
        names = f" of {_some(list(plan.assumptions.speeds))}" if plan.assumptions.speeds else ""
        return f"No times are shown, since the speeds{names} had to be assumed. {how_to_get_times(plan)}"
    predicted = plan.predicted
    bound = f" (no plan is below {duration(predicted.lower_bound_ms)})"
    for_latency, for_period = (
        ("", f"{bound}, {plan.in_flight} in flight") if plan.objective.is_streamed else (bound, "")
    )
    basis = f", from {predicted.basis} costs" if predicted.basis else ""
    latency, period = duration(predicted.latency_ms) + for_latency, duration(predicted.period_ms) + for_period
    return f"Predicted latency {latency}, period {period}{basis}."


def _notes(plan: Plan) -> Iterator[str]:
    if plan.part:
        yield f"A part of the model, from {_some(plan.inputs)} to {_some(plan.outputs)}."
    if plan.rewrites:
        rules = Counter(rewrite.rule for rewrite in plan.rewrites)
        yield f"Rewrites: {_some([f'{count} {rule}' for rule, count in rules.most_common()])}."
    every = [rewrite for variant in plan.by_variant().values() for rewrite in variant.rewrites]
    errors = {rewrite.rule: rewrite.max_error for rewrite in every if rewrite.max_error}
    if errors:
        yield f"Approximate: {_some([f'{rule}, by up to {error:.2g}' for rule, error in errors.items()])}."
    if plan.cache:
        yield f"The cache is fixed at {counted(plan.cache.length, 'token')}."
    if plan.state:
        places = Counter(each.device or "the host" for each in plan.state)
        yield "State: " + _some([f"{counted(count, 'tensor')} on {name}" for name, count in places.items()]) + "."
        yield from crossing_lines(plan)
    if plan.assumptions.dimensions:
        yield f"Assumed sizes: {_some([f'{name}={value}' for name, value in plan.assumptions.dimensions.items()])}."
    if plan.up_to:
        yield f"Largest sizes: {_some([f'{name}={value}' for name, value in plan.up_to.items()])}."
    sources = sum((Counter(counts) for counts in plan.priced_by.values()), Counter[str]())
    if sources.keys() - {"cost_ms", "roofline"}:
        yield f"Node times by source: {_some([f'{name} {count:,}' for name, count in sources.items()])}."


def _some(items: list[str]) -> str:
    more = f", and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return printable(", ".join(items[:_MAX_LISTED])) + more
