"""A sweep in words and as a table, for the terminal and for its page."""

from partita.analysis.phrases import ASSUMED_TIMES
from partita.analysis.sweeps.grid import settings_text, value_text
from partita.analysis.sweeps.sweep_results import Sweep, SweepRow
from partita.basics.errors import printable
from partita.basics.quantities import counted, duration
from partita.basics.text_tables import text_table

FIGURES = ("latency", "period", "subgraphs", "instances used")


def sweep_text(sweep: Sweep) -> str:
    header = (*(each.name for each in sweep.varied), *FIGURES)
    table = text_table([header, *((*values_of(row), *figures_text(row)) for row in sweep.rows)], 0).split("\n")
    remarks = ["", *(remark(sweep, row) for row in sweep.rows)]
    lines = [
        f"{heading(sweep)}.",
        *[ASSUMED_TIMES] * (sweep.basis == "assumed"),
        *(f"{line}  {words}".rstrip() for line, words in zip(table, remarks, strict=True)),
        verdict(sweep) + (":" if sweep.least else "."),
        *(f"  {settings_text(settings)}" for settings in sweep.least),
        *why_no_plan(sweep),
    ]
    return "".join(f"{printable(line)}\n" for line in lines)


def heading(sweep: Sweep) -> str:
    return f"{counted(len(sweep.rows), 'point')}, planned by {sweep.partitioner} for {sweep.objective}"


def values_of(row: SweepRow) -> list[str]:
    return [value_text(name, value) for name, value in row.settings.items()]


def figures_text(row: SweepRow) -> list[str]:
    if row.latency_ms is None or row.period_ms is None:
        return ["-"] * len(FIGURES)
    return [duration(row.latency_ms), duration(row.period_ms), f"{row.subgraphs:,}", f"{row.instances_used:,}"]


def remark(sweep: Sweep, row: SweepRow) -> str:
    if row.error:
        return "no plan"
    parts = [f"fails {', '.join(row.failed_gates)}" if row.failed_gates else "meets"] if sweep.has_gates else []
    if row.settings in sweep.least:
        parts.append("least")
    if row.planned_at:
        differing = {name: value for name, value in row.planned_at.items() if value != row.settings[name]}
        parts.append(f"with the plan of {settings_text(differing)}")
    return ", ".join(parts)


def verdict(sweep: Sweep) -> str:
    if not any(row.error is None for row in sweep.rows):
        return "No point has a plan"
    if not sweep.least:
        return "No point meets the gates"
    return f"The least hardware that {'meets the gates' if sweep.has_gates else 'has a plan'}"


def why_no_plan(sweep: Sweep) -> list[str]:
    """The error of the last row without a plan. Values usually rise, so that row is the nearest to having one."""
    failed = [row for row in sweep.rows if row.error][-1:]
    return [f"At {settings_text(row.settings)}: {' '.join((row.error or '').splitlines())}" for row in failed]
