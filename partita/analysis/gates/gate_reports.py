"""The gates' results in the formats that CI systems show."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from partita.analysis.gates.gate_checks import GateResult
from partita.analysis.known_facts import known_facts
from partita.analysis.summary import times_of
from partita.basics.errors import PartitaError, printable
from partita.basics.quantities import size
from partita.planning.plan import Plan

_MOST_NODES = 50
_PUNCTUATION = re.compile(r"[\\`*_{}\[\]<>|&~!#$@:]")


def junit_xml(plan: Plan, results: Sequence[GateResult]) -> str:
    """One test case for the plan itself, since some CI systems fail on an empty report, and one for each gate."""
    made = GateResult(gate="plan", passed=True, message=f"Plan {plan.id} by {plan.partitioner}.")
    return _junit([made, *results])


def junit_without_plan(error: PartitaError) -> str:
    return _junit([GateResult(gate="plan", passed=False, message=" ".join(error.message.split()))])


def markdown_without_plan(error: PartitaError) -> str:
    return "\n\n".join(["## Partita: no plan", *(_text(line.strip()) for line in error.message.split("\n"))]) + "\n"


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
        f"Plan `{plan.id}` by {_text(plan.partitioner)}. {_text(known_facts(plan))} {_text(times_of(plan))}",
        "",
        "| device | nodes | subgraphs | weights | tensors moved |",
        "| --- | ---: | ---: | ---: | ---: |",
        *(
            f"| {_text(row.name)} | {row.nodes} | {row.subgraphs} | {size(row.weight_bytes)} | {row.moved_tensors} |"
            for row in plan.instances
        ),
    ]
    if results:
        lines += ["", "| gate | result | |", "| --- | --- | --- |"]
        lines += [f"| {r.gate} | {'passed' if r.passed else '**failed**'} | {_text(r.message)} |" for r in results]
    for result in results:
        if result.nodes:
            lines += ["", f"Nodes that fail {result.gate}:", ""]
            lines += [f'- "{_text(name)}"' for name in result.nodes[:_MOST_NODES]]
            lines += [f"- and {len(result.nodes) - _MOST_NODES} more"] * (len(result.nodes) > _MOST_NODES)
    for warning in plan.warnings:
        lines += ["", f"> Warning: {_text(warning)}"]
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    """Users' text as character references, which no Markdown dialect takes for markup."""
    return _PUNCTUATION.sub(lambda match: f"&#{ord(match[0])};", printable(text))
