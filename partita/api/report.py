"""Shows a plan as one HTML file, or as DOT."""

import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from partita.analysis.report.document import report_html
from partita.analysis.report.dot import plan_dot
from partita.analysis.report.graph_picture import why_no_graph
from partita.api.argument_types import AnyPath
from partita.api.arguments import as_path, job
from partita.basics.errors import InputError, check_choice, quoted
from partita.basics.output_files import atomic_file
from partita.basics.progress import Progress, no_progress

# HTML under the name of a picture, or over one of a bundle's own files, is never what was meant.
_OTHER_SUFFIXES = (".json", ".onnx", ".zip", ".svg", ".png", ".pdf", ".md")


@dataclass(frozen=True)
class Report:
    content: bytes = field(repr=False)
    warnings: list[str]


@job
def report(
    bundle: AnyPath,
    out: AnyPath | None = None,
    *,
    format: Literal["html", "dot"] | None = None,  # noqa: A002
    nodes: bool = False,
    title: str | None = None,
    variant: str | None = None,
    progress: Progress = no_progress,
) -> Report:
    """The report, which is also written to `out` if that is given. It is DOT for a name that ends in .dot or .gv."""
    path, target = as_path(bundle, "bundle"), None if out is None else as_path(out, "out")
    suffix = target.suffix.lower() if target else ""
    if suffix in _OTHER_SUFFIXES:
        message = f"The report is HTML or DOT, and {quoted(str(out))} names another kind of file. Use .html or .dot."
        raise InputError("bad-out", message, "out")
    check_choice("format", format or "html", ("html", "dot"))
    is_dot = format == "dot" if format else suffix in (".dot", ".gv")
    if nodes and not is_dot:
        raise InputError("bad-option", "--nodes is for DOT. Add --format dot, or write to a .dot file.", "nodes")
    if title is None:
        real = Path(os.path.realpath(path))
        title = real.parent.name if real.name == "plan.json" else real.name
    # Opened first, so that a bad `out` fails before the work.
    with atomic_file(target) if target else nullcontext() as file:
        content = plan_dot(path, nodes, variant) if is_dot else report_html(path, title, progress, variant)
        if file:
            file.write(content)
    return Report(content, [warning] if not is_dot and (warning := why_no_graph()) else [])
