"""Checks a plan against the gates: conditions that fail a build in CI."""

import fnmatch
from collections import Counter
from collections.abc import Collection, Iterator

from pydantic import BaseModel

from partita.analysis.gates.baseline import added_fallback_nodes, other_sizes, placed_nodes
from partita.analysis.gates.gate_options import Gates
from partita.analysis.offloading import how_to_get_times
from partita.analysis.phrases import some
from partita.basics.errors import InputError, did_you_mean, listed, printable, quoted
from partita.basics.options.declaration import default_options
from partita.basics.quantities import counted, duration
from partita.planning.plan import Plan

_ROUNDING_TOLERANCE = 1e-9
_ASSUMED = "These times rest on assumed speeds, and say nothing of a real device."


class GateResult(BaseModel):
    gate: str
    passed: bool
    message: str
    nodes: list[str] = []
    """The nodes that make the gate fail."""


def has_gates(gates: Gates) -> bool:
    return gates != default_options(Gates)


def refuse_bad_gates(gates: Gates, device_names: Collection[str]) -> None:
    """Refuses the mistakes in the gates that show without a plan, so that they are reported before a long search."""
    if gates["allow_fallback"] and not gates["require_device"]:
        message = "allow_fallback makes exceptions to require_device, which is not set. Add that, or leave both out."
        raise InputError("bad-option", message, "allow_fallback")
    for name in gates["require_device"]:
        if name not in device_names:
            hint = did_you_mean(name, device_names) or " Use a name from the devices file."
            raise InputError("bad-option", f"There is no device {quoted(name)} to require.{hint}", "require_device")
    if gates["baseline"] is not None and not gates["baseline"].instances:
        message = "The baseline lists no instances. Give a plan.json as `partita partition` wrote it."
        raise InputError("bad-baseline", message, "baseline")


def check_gates(plan: Plan, gates: Gates) -> list[GateResult]:
    """One result for each gate. Every variant must pass, and a message is about the first variant that fails."""
    refuse_bad_gates(gates, {name for each in plan.instances for name in (each.name, each.device)})
    baseline = gates["baseline"]
    found: dict[str, GateResult] = {}
    for name, variant in plan.by_variant().items():
        for each in _check_variant(variant, gates, baseline and baseline.by_variant().get(name, baseline)):
            if each.gate not in found or (found[each.gate].passed and not each.passed):
                found[each.gate] = each.model_copy(update={"message": f"Variant {name}: " * bool(name) + each.message})
    return list(found.values())


def _check_variant(plan: Plan, gates: Gates, baseline: Plan | None) -> list[GateResult]:
    results = [_required_device(plan, gates)] if gates["require_device"] else []
    if gates["max_subgraphs"] is not None:
        count = _accelerator_subgraphs(plan)
        message = f"{counted(count, 'accelerator subgraph')}; the limit is {gates['max_subgraphs']:,}."
        results.append(GateResult(gate="max-subgraphs", passed=count <= gates["max_subgraphs"], message=message))
    for name, ms, limit in (
        ("latency", plan.predicted.latency_ms, gates["max_latency_ms"]),
        ("period", plan.predicted.period_ms, gates["max_period_ms"]),
    ):
        if limit is not None:
            results.append(_time_limit(plan, name, ms, limit))
    if baseline is not None:
        results += _against_baseline(plan, baseline, 1 + gates["baseline_tolerance"])
    return results


def _time_limit(plan: Plan, name: str, ms: float, limit: float) -> GateResult:
    gate = f"max-{name}-ms"
    if plan.has_assumed_times:
        message = f"The {name} can't be held to {duration(limit)}, since the plan's times rest on assumed speeds."
        return GateResult(gate=gate, passed=False, message=f"{message} {how_to_get_times(plan)}")
    message = f"The predicted {name} is {duration(ms)}; the limit is {duration(limit)}."
    if name == "period" and not plan.objective.is_streamed and not _within(ms, limit):
        message += " The plan was made for latency: try --objective throughput."
    return GateResult(gate=gate, passed=_within(ms, limit), message=message)


def _within(value: float, limit: float) -> bool:
    return value <= limit * (1 + _ROUNDING_TOLERANCE)


def _accelerator_subgraphs(plan: Plan) -> int:
    return sum(instance.subgraphs for instance in plan.instances if not instance.fallback)


def _required_device(plan: Plan, gates: Gates) -> GateResult:
    wanted = {each.name for each in plan.instances if {each.name, each.device} & set(gates["require_device"])}
    originals = {new: rewrite.nodes for rewrite in plan.rewrites for new in rewrite.new_nodes}

    def is_allowed(name: str, op: str) -> bool:
        texts = (name, op, f"op:{op}", *originals.get(name, ()))
        return any(
            text == each or fnmatch.fnmatchcase(text, each) for each in gates["allow_fallback"] for text in texts
        )

    elsewhere = {
        name: op
        for subgraph in plan.subgraphs
        if subgraph.device not in wanted
        for name, op, _ in placed_nodes(subgraph)
        if not is_allowed(name, op)
    }
    where = printable(" or ".join(gates["require_device"]))
    if not elsewhere:
        exceptions = ", or is allowed to fall back" if gates["allow_fallback"] else ""
        return GateResult(gate="require-device", passed=True, message=f"Every node is on {where}{exceptions}.")
    message = (
        f"{counted(len(elsewhere), 'node')} not on {where} ({_by_operator(elsewhere)}): {listed(list(elsewhere))}."
    )
    return GateResult(gate="require-device", passed=False, message=message, nodes=list(elsewhere))


def _by_operator(nodes: dict[str, str]) -> str:
    return printable(", ".join(f"{count} {op}" for op, count in Counter(nodes.values()).most_common(8)))


def _against_baseline(plan: Plan, baseline: Plan, factor: float) -> Iterator[GateResult]:
    # Every message states the tolerance, since a 5 that was meant as 5% lets nearly anything pass.
    slack = f" The tolerance is {(factor - 1) * 100:,.4g}%." if factor > 1 else ""
    added = added_fallback_nodes(baseline, plan, factor * (1 + _ROUNDING_TOLERANCE))
    message = (
        f"More nodes fall back than in the baseline ({_by_operator(added)}): {listed(list(added))}."
        if added
        else "No operator falls back more often than the baseline allows."
    )
    yield GateResult(gate="baseline-fallback", passed=not added, message=message + slack, nodes=list(added))
    now, before = _accelerator_subgraphs(plan), _accelerator_subgraphs(baseline)
    message = f"{counted(now, 'accelerator subgraph')}; the baseline has {before:,}.{slack}"
    yield GateResult(gate="baseline-subgraphs", passed=_within(now, before * factor), message=message)
    yield _baseline_time(plan, baseline, factor, slack)


def _baseline_time(plan: Plan, baseline: Plan, factor: float, slack: str) -> GateResult:
    """Fails if the plan is slower than the baseline, or if their times are of different things."""
    name = plan.objective.measure
    new_ms, old_ms = (plan.objective.ms(each.predicted) for each in (plan, baseline))
    growth = f" ({new_ms / old_ms - 1:+.2%})" if old_ms else ""
    message = f"The predicted {name} is {duration(new_ms)}; the baseline's is {duration(old_ms)}{growth}.{slack}"
    passed = _within(new_ms, old_ms * factor)
    if differences := _why_incomparable(plan, baseline):
        message += f" The two can't be compared: {differences}. Plan as for the baseline, or save a new one."
        passed = False
    elif plan.has_assumed_times:
        # Like is compared with like, so a slower plan still shows.
        message += f" {_ASSUMED} {how_to_get_times(plan)}"
    if plan.predicted.pricing_version != baseline.predicted.pricing_version:
        message += " The pricing changed too: the baseline is from a release of Partita that priced plans otherwise."
        message += "" if passed else " If the model and the devices are the same, save this plan as the baseline."
    return GateResult(gate="baseline-time", passed=passed, message=message)


def _why_incomparable(plan: Plan, baseline: Plan) -> str:
    """A clause that says why the times of the two plans can't be compared, or "" if they can."""
    if sizes := other_sizes(baseline, plan):
        return f"the baseline was made for other sizes ({some(sizes, 3)})"
    if plan.has_assumed_times != baseline.has_assumed_times:
        whose = "this plan's" if plan.has_assumed_times else "the baseline's"
        return f"only {whose} times rest on assumed speeds"
    return ""
