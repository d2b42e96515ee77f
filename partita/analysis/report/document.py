"""Writes the HTML report."""

from functools import cache
from itertools import pairwise
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from partita.analysis.accuracy_text import decibels, evidence
from partita.analysis.advice.advisor import advise
from partita.analysis.offloading import bytes_at_cuts, how_to_get_times, offloaded_share
from partita.analysis.phrases import CAUSE_LABELS, UNCHECKED
from partita.analysis.reasons.node_reasons import explain_plan
from partita.analysis.report import assets
from partita.analysis.report.graph_picture import BOX_HEIGHT, BOX_WIDTH, draw, why_no_graph
from partita.analysis.report.script_data import script_data
from partita.analysis.report.subgraph_details import brief_duration, colours_of, subgraph_details
from partita.analysis.report.verdict import verdict_of, warnings_of
from partita.basics.errors import printable
from partita.basics.progress import Progress, no_progress
from partita.basics.quantities import counted, percent, size
from partita.bundles.bundle import read_plan
from partita.bundles.opened_plan import open_plan
from partita.planning.plan import PlanFigures


def report_html(bundle: Path, title: str, progress: Progress = no_progress, variant: str | None = None) -> bytes:
    """Renders the report, which lists all variants and shows one in full. The same input gives the same bytes."""
    opened = open_plan(bundle, variant=variant)
    advice = advise(opened, progress)
    explanation = explain_plan(opened)
    subgraphs = subgraph_details(opened)
    no_graph = why_no_graph()
    page = _environment().get_template("report.html")
    return page.render(
        title=title,
        plan=opened.plan,
        variants=opened.plan.variants and read_plan(bundle).variants,
        verdict=verdict_of(opened.plan, opened.ms, advice.fallback_alone_ms),
        warnings=warnings_of(opened.plan, advice.warnings),
        advice=advice,
        bytes_at_cuts=bytes_at_cuts(opened.plan),
        how_to_get_times=how_to_get_times(opened.plan),
        explanation=explanation,
        colours=colours_of(opened.problem.instances),
        subgraphs=subgraphs,
        critical_edges=set(pairwise(each.number for each in subgraphs if each.critical)),
        no_graph=no_graph,
        drawing=None if no_graph else draw(subgraphs),
        has_units=any(node.members for node in opened.problem.nodes),
        data=script_data(opened, subgraphs, explanation),
    ).encode()


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_escape_controls,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters.update(counted=counted, duration=brief_duration, size=size)
    environment.filters.update(number="{:,}".format, percent=percent, decibels=decibels, evidence=evidence)
    environment.globals.update(assets=assets, cause_labels=CAUSE_LABELS, box=(BOX_WIDTH, BOX_HEIGHT))
    environment.globals.update(unchecked=UNCHECKED, figures_of=PlanFigures.of, offloaded_share=offloaded_share)
    return environment


def _escape_controls(value: object) -> object:
    """Escapes control characters, and those that reverse the text around them, which autoescaping leaves alone."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
