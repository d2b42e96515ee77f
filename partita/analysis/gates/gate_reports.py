"""The gates' results in the formats that CI systems show."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from partita.analysis.gates.gate_checks import GateResult
from partita.analysis.offloading import offloading_text
from partita.analysis.summary import times_text
from partita.basics.errors import PartitaError, printable
from partita.basics.quantities import size
from partita.planning.plan import Plan

_MAX_NODES = 50
_PUNCTUATION = re.compile(r"[\\`*_{}\[\]<>|&~!#$@:]")


def junit_xml(plan: Plan, results: Sequence[GateResult]) -> str:
    """JUnit XML with a test case for each gate, and one for the plan, since some CI systems fail on an empty report."""
    made = GateResult(gate="plan", passed=True, message=f"Plan {plan.id} by {plan.partitioner}.")
    return _junit([made, *results])


def junit_without_plan(error: PartitaError) -> str:
    return _junit([GateResult(gate="plan", passed=False, message=" ".join(error.message.split()))])


def markdown_without_plan(error: PartitaError) -> str:
    return "\n\n".join(["## Partita: no plan", *(_escaped(line.strip()) for line in error.message.split("\n"))]) + "\n"


def _junit(results: Sequence[GateResult]) -> str:
    counts = {"tests": str(len(results)), "failures": str(sum(not result.passed for result in results))}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "partita", **counts, "errors": "0"})
    for result in results:
        case = ElementTree.SubElement(suite, "testcase", classname="partita", name=result.gate)
        # XML 1.0 has no way to write most control characters.
        message = printable(result.message)
        if result.passed:
            ElementTree.SubElement(case, "system-out").text = message
        else:
            failure = ElementTree.SubElement(case, "failure", message=message, type=result.gate)
            failure.text = "\n".join([message, *map(printable, result.nodes)])
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def markdown_summary(plan: Plan, results: Sequence[GateResult]) -> str:
    failed = sum(not result.passed for result in results)
    verdict = f"{failed} of {len(results)} gates failed" if failed else "all gates passed" if results else "plan made"
    lines = [
        f"## Partita: {verdict}",
        "",
        f"Plan `{plan.id}` " + _escaped(f"by {plan.partitioner}. {offloading_text(plan)} {times_text(plan)}"),
        "",
        "| device | nodes | subgraphs | weights | tensors moved |",
        "| --- | ---: | ---: | ---: | ---: |",
        *(
            f"| {_escaped(row.name)} | {row.nodes} | {row.subgraphs} | {size(row.weight_bytes)} | {row.moved_tensors} |"
            for row in plan.instances
        ),
    ]
    if results:
        lines += ["", "| gate | result | |", "| --- | --- | --- |"]
        lines += [f"| {r.gate} | {'passed' if r.passed else '**failed**'} | {_escaped(r.message)} |" for r in results]
    for result in results:
        if result.nodes:
            lines += ["", f"Nodes that fail {result.gate}:", ""]
            lines += [f'- "{_escaped(name)}"' for name in result.nodes[:_MAX_NODES]]
            lines += [f"- and {len(result.nodes) - _MAX_NODES} more"] * (len(result.nodes) > _MAX_NODES)
    for warning in plan.warnings:
        lines += ["", f"> Warning: {_escaped(warning)}"]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    """Writes the punctuation in users' text as character references, which no Markdown dialect takes for markup."""
    return _PUNCTUATION.sub(lambda match: f"&#{ord(match[0])};", printable(text))
