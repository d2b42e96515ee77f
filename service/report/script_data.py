"""The data that the report's script reads. Thousands of nodes share a few operators and reasons, which stand once."""

from collections.abc import Sequence
from typing import Any

from modelgraph.errors import printable
from service.analysis.opening import OpenedPlan
from service.analysis.results import Explanation, NodeReasons
from service.report.palette import colours_of
from service.report.subgraphs import SubgraphFacts

_REMOVED = {
    "constant": "A constant: stored with each subgraph that reads it.",
    "folded": "Computed once, while planning.",
    "unused": "No output depends on it.",
    "inlined": "Replaced by the nodes of its body.",
}


def script_data(opened: OpenedPlan, subgraphs: Sequence[SubgraphFacts], explanation: Explanation) -> dict[str, Any]:
    texts: dict[str, int] = {}
    instances = opened.problem.instances
    priority = {name: each.device_index for each in instances for name in (each.name, each.device.name)}

    def shared(text: str) -> int:
        return texts.setdefault(text, len(texts))

    def row(node: NodeReasons) -> list[Any]:
        own = 0 if node.instance is None else priority[node.instance]
        # People ask why a node missed a device of higher priority. The other reasons are only remarks.
        asked, rest = (
            [f"{each.device}: {each.message}" for each in node.reasons if (priority[each.device] <= own) == higher]
            for higher in (True, False)
        )
        if node.planned_as:
            rest = [*rest, f"Planned as {node.planned_as}"]
        if node.removed:
            rest = [_REMOVED.get(node.removed, node.removed)]
        reasons = [[shared(line) for line in part] for part in (asked, rest)]
        return [printable(node.name), shared(node.op), node.subgraph, _rounded(node.ms), *reasons]

    rows = [row(node) for node in explanation.nodes]
    rows_of: dict[str, list[int]] = {}
    for number, node in enumerate(explanation.nodes):
        rows_of.setdefault(node.name, []).append(number)
    return {
        "latency": opened.timing.latency_ms,
        "instances": [
            {"name": printable(instance.name), "colour": colour}
            for instance, colour in zip(instances, colours_of(instances), strict=True)
        ],
        "subgraphs": [
            {
                "instance": each.instance,
                "start": each.start_ms,
                "phases": [_rounded(ms) for ms in each.phases_ms],
                "sources": list(each.sources),
                "critical": each.critical,
                "file": printable(planned.file or ""),
                "inputs": [printable(name) for name in planned.input_names],
                "outputs": [printable(name) for name in dict.fromkeys(planned.output_names)],
            }
            for each, planned in zip(subgraphs, opened.plan.subgraphs, strict=True)
        ],
        "nodes": rows,
        "groups": [[at for name in group.nodes for at in rows_of.get(name, ())] for group in explanation.groups],
        "texts": [printable(text) for text in texts],
    }


def _rounded(milliseconds: float) -> float:
    return float(f"{milliseconds:.6g}")
