"""The data that the report's script reads.

Thousands of nodes share a few operators and reasons, so each text is stored once and nodes refer to it by number.
"""

from collections.abc import Sequence
from typing import Any

from partita.analysis.report.node_rows import node_rows
from partita.analysis.report.subgraph_details import SubgraphDetails, colours_of
from partita.analysis.results import Explanation
from partita.basics.errors import printable
from partita.bundles.opened_plan import OpenedPlan


def script_data(opened: OpenedPlan, subgraphs: Sequence[SubgraphDetails], explanation: Explanation) -> dict[str, Any]:
    texts: dict[str, int] = {}
    instances = opened.problem.instances

    def text_index(text: str) -> int:
        return texts.setdefault(text, len(texts))

    rows: list[list[Any]] = []
    rows_of: dict[str, list[int]] = {}
    for number, row in enumerate(node_rows(opened, explanation)):
        lines = [[text_index(line) for line in part] for part in (row.reasons, row.remarks)]
        ms = None if row.ms is None else _rounded(row.ms)
        rows.append([printable(row.name), text_index(row.op), row.subgraph, ms, *lines])
        for name in row.user_names:
            rows_of.setdefault(name, []).append(number)
    return {
        "latency": opened.timing.latency_ms,
        "instances": [
            {"name": printable(instance.name), "device": printable(instance.device.name), "colour": colour}
            for instance, colour in zip(instances, colours_of(instances), strict=True)
        ],
        "subgraphs": [
            {
                "instance": each.instance,
                "count": each.nodes,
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
