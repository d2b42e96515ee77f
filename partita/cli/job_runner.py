"""Calls a job's function, and prints its result."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import partita
from partita.basics.errors import printable
from partita.basics.quantities import counted
from partita.cli.progress_line import shown_progress

_NOT_KEYWORDS = ("command", "run", "main", "version", "json", "all")


def run_job(arguments: argparse.Namespace) -> int:
    """Calls the public function of the command's name with the flags as keywords, and returns the exit status."""
    job = arguments.command
    keywords = {
        name: value for name, value in vars(arguments).items() if value is not None and name not in _NOT_KEYWORDS
    }
    if job in ("run", "bench"):
        keywords["on_trace"] = _print_to_stderr
    if job == "report" and keywords["out"] == Path("-"):
        del keywords["out"]
    function = getattr(partita, job)
    with shown_progress() as progress:
        result = function(**keywords, progress=progress)
    text = _FORMATTERS.get(job, _text)(result, arguments)
    # Nothing may follow the arrays that `run` wrote there.
    print(text, end="", flush=True, file=sys.stderr if keywords.get("out") == Path("/dev/stdout") else sys.stdout)
    for warning in getattr(result, "warnings", ()):
        _print_to_stderr(f"warning: {printable(warning)}")
    for gate in getattr(result, "gates", ()):
        _print_to_stderr(f"{'passed' if gate.passed else 'FAILED'} {gate.gate}: {gate.message}")
    return 0 if getattr(result, "ok", True) else 1


def _print_to_stderr(text: str) -> None:
    print(text, file=sys.stderr)


def _text(result: Any, arguments: argparse.Namespace) -> Any:
    if arguments.json:
        return result.json_text(indent=1 if arguments.command in ("compare", "sweep", "diff", "explain") else None)
    return result.text(arguments.all) if "all" in arguments else result.text()


def _plan_text(plan: Any, arguments: argparse.Namespace) -> Any:
    return plan.to_json().decode() if arguments.json else plan.text(with_warnings=False)


def _outputs_text(outputs: Any, arguments: argparse.Namespace) -> str:
    if arguments.json:
        fallbacks = {"declined": [each.model_dump() for each in outputs.declined], "warnings": outputs.warnings}
        return json.dumps({"out": str(arguments.out), "outputs": outputs.forms(), **fallbacks}) + "\n"
    lines = [*(f"{name}: {form}" for name, form in outputs.forms().items()), f"Wrote {arguments.out}"]
    return "".join(f"{printable(line)}\n" for line in lines)


def _table_text(table: Any, arguments: argparse.Namespace) -> str:
    if arguments.json:
        kinds = [{**kind.model_dump(exclude={"nodes"}), "nodes": len(kind.nodes)} for kind in table.kinds]
        return json.dumps({"out": str(arguments.out), "kinds": kinds}) + "\n"
    held = ", ".join(f"{counted(len(kind.nodes), 'node time')} for {kind.kind}" for kind in table.kinds)
    return printable(f"Wrote {arguments.out}: {held or 'empty'}.") + "\n"


def _report_text(report: Any, arguments: argparse.Namespace) -> str:
    if arguments.out == Path("-"):
        sys.stdout.buffer.write(report.content)
    else:
        _print_to_stderr(f"Wrote {printable(str(arguments.out))}.")
    return ""


_FORMATTERS = {"partition": _plan_text, "run": _outputs_text, "costs": _table_text, "report": _report_text}
