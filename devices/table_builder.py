"""Makes cost tables: from nodes' times, and from other tables."""

import json
import statistics
from collections.abc import Iterable, Sequence

from partita.devices.cost_tables import CostTable, KindCosts, NodeCost, NodeKey, fastest, node_key
from partita.modelgraph.graph import Node
from partita.runtime.runtime_settings import Runtime


def node_costs(times: Iterable[tuple[Node, float]]) -> list[NodeCost]:
    """A table's entries for these times. Nodes with the same key get their mean, which keeps the model's total."""
    by_key: dict[NodeKey, list[float]] = {}
    for node, ms in times:
        by_key.setdefault(node_key(node), []).append(ms)
    return [
        NodeCost(
            op=op,
            attributes=dict(attributes),
            inputs=list(inputs),
            outputs=list(outputs),
            ms=rounded(statistics.fmean(samples)),
        )
        for (op, attributes, inputs, outputs), samples in by_key.items()
    ]


def rounded(value: float) -> float:
    """`value` to five digits, which is more than any measurement has."""
    return float(f"{value:.5g}")


def merge_tables(tables: Sequence[CostTable]) -> CostTable:
    """One table that gives the prices which all of them give as `--costs`."""
    groups: dict[tuple[str, Runtime | None], list[KindCosts]] = {}
    for table in tables:
        for kind in table.kinds:
            groups.setdefault((kind.kind, kind.runtime), []).append(kind)
    return CostTable(format_version=1, kinds=[fastest(group) for group in groups.values()])


def table_json(table: CostTable) -> bytes:
    """A table's file, with a line for each node so that it reads and compares well."""
    kinds = []
    for kind in table.kinds:
        head = json.dumps(kind.model_dump(exclude={"nodes"}, exclude_none=True))
        nodes = ",".join(f"\n    {json.dumps(cost.model_dump(exclude_defaults=True))}" for cost in kind.nodes)
        kinds.append(f'\n  {head[:-1]}, "nodes": [{nodes}\n  ]}}')
    return f'{{"format_version": {table.format_version}, "kinds": [{",".join(kinds)}\n]}}\n'.encode()
