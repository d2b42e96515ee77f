"""The report's first lines: whether the plan pays, and how much of the model left the fallback."""

from dataclasses import dataclass
from typing import Literal

from partita.analysis.accuracy_text import not_checked
from partita.analysis.offloading import offloaded_share
from partita.analysis.report.subgraph_details import brief_duration
from partita.basics.quantities import counted
from partita.planning.plan import Plan

# Predictions within this ratio count as equal. A lower one would announce gains that are only the model's error.
_NOTICEABLE_RATIO = 1.01


@dataclass(frozen=True, slots=True)
class Verdict:
    tone: Literal["good", "bad", "even"]
    headline: str
    detail: str


def verdict_of(plan: Plan, ms: float, alone_ms: float | None) -> Verdict:
    """`ms` is the plan's objective, and `alone_ms` that of the fallback alone, where that is a valid plan."""
    fallback = next(instance.device for instance in plan.instances if instance.fallback)
    used = [instance for instance in plan.instances if instance.nodes]
    total, left = sum(each.nodes for each in used), sum(each.nodes for each in used if each.fallback)
    if left == total and len(used) <= 1:
        return Verdict("even", f"Everything runs on {fallback}", "No other device got a node.")
    if left == total:
        detail = f"All nodes are on {counted(len(used), 'instance')} of {fallback}."
    elif not left:
        detail = f"No node is left on {fallback}."
    else:
        detail = f"{left:,} of {counted(total, 'node')} {'is' if left == 1 else 'are'} left on {fallback}."
    if plan.has_assumed_times:
        return Verdict(
            "even", f"Offloads {offloaded_share(plan)}, in {counted(len(plan.subgraphs), 'subgraph')}", detail
        )
    if not alone_ms or not ms:
        what = plan.objective.measure
        return Verdict("even", f"Predicted {what} {brief_duration(ms)}, on {counted(len(used), 'instance')}", detail)
    each = " a result" if plan.objective.is_streamed else ""
    detail = f"{brief_duration(ms)} against {brief_duration(alone_ms)}{each}. {detail}"
    alone = f"{'one ' if sum(instance.fallback for instance in plan.instances) > 1 else ''}{fallback} alone"
    if alone_ms > _NOTICEABLE_RATIO * ms:
        return Verdict("good", f"Predicted {_ratio_text(alone_ms / ms)} faster than {alone}", detail)
    if ms > _NOTICEABLE_RATIO * alone_ms:
        return Verdict("bad", f"Predicted {_ratio_text(ms / alone_ms)} slower than {alone}", detail)
    return Verdict("even", f"Predicted no faster than {alone}", detail)


def warnings_of(plan: Plan, advised: list[str]) -> list[str]:
    """The warnings of the plan and of its advice, and those for unchecked accuracy and approximate rewrites."""
    warnings = [*plan.warnings, *(new for new in advised if new not in plan.warnings), *not_checked(plan)]
    if errors := [each.max_error for each in plan.rewrites if each.max_error]:
        warnings.append(
            f"The results will differ from the model's, because of {counted(len(errors), 'approximate rewrite')}. "
            f"The largest error of one is {max(errors):.2g}."
        )
    return warnings


def _ratio_text(ratio: float) -> str:
    return f"{ratio:,.{2 if ratio < 2 else 1 if ratio < 20 else 0}f}\N{MULTIPLICATION SIGN}"
