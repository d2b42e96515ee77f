"""A plan in Graphviz's DOT language. Users' text stands only in quoted labels."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from partita.analysis.report.edges import edges_to_draw
from partita.analysis.report.subgraph_details import SubgraphDetails, brief_duration, subgraph_details
from partita.basics.errors import printable
from partita.basics.quantities import counted, size
from partita.bundles.opened_plan import OpenedPlan, open_variants

_LONGEST_LINE = 200
# The opacity of a box's fill, as two hexadecimal digits.
_TINT = "30"
# A label gives meaning to escapes such as \N, and to entities such as &lt;.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def plan_dot(bundle: Path, nodes: bool = False, variant: str | None = None) -> bytes:
    """The graph of subgraphs as DOT. With `nodes`, it has every node, in a cluster for its subgraph."""
    statements = [
        'graph [fontname="Helvetica", labelloc=t]',
        'node [shape=box, style="rounded,filled", fillcolor=white, fontname="Helvetica"]',
        'edge [fontname="Helvetica", fontsize=10]',
    ]
    for number, (name, opened) in enumerate(open_variants(bundle, only=variant).items()):
        details, prefix = subgraph_details(opened), f"v{number}_" * bool(name)
        own = list(_nodes(opened, details, prefix) if nodes else _subgraphs(details, prefix))
        if name:
            heading = _label(str(opened.plan.variant))
            own = [f"subgraph cluster_v{number} {{", *(f"  {statement}" for statement in (*own, heading)), "}"]
        statements += own
    return "\n".join(["digraph plan {", *(f"  {statement}" for statement in statements), "}\n"]).encode()


def _subgraphs(details: Sequence[SubgraphDetails], prefix: str) -> Iterator[str]:
    edges = edges_to_draw([each.sources for each in details])
    if implied := sum(len(each.sources) for each in details) - sum(map(len, edges)):
        yield _label(f"Left out, since longer paths imply them: {counted(implied, 'edge')}")
    for each in details:
        figures = f"{counted(each.nodes, 'node')}, {brief_duration(each.ms)}"
        label = _label(f"{each.number}: {each.device}", figures, each.ops)
        yield f"{prefix}s{each.number} [{label}, {_colours(each)}, penwidth={3 if each.critical else 1}]"
    for each, sources in zip(details, edges, strict=True):
        for source in sorted(sources):
            label = f" [{_label(f' {size(each.sources[source])}')}]" if each.sources[source] else ""
            yield f"{prefix}s{source} -> {prefix}s{each.number}{label}"


def _nodes(opened: OpenedPlan, details: Sequence[SubgraphDetails], prefix: str) -> Iterator[str]:
    nodes = opened.problem.nodes
    for each, subgraph in zip(details, opened.layout, strict=True):
        yield f"subgraph cluster_{prefix}{each.number} {{"
        yield f'  graph [{_label(f"{each.number}: {each.device}")}, style="rounded,filled", {_colours(each)}]'
        yield from (f"  {prefix}n{node} [{_label(nodes[node].name, nodes[node].op)}]" for node in subgraph.nodes)
        yield "}"
    for node, predecessors in enumerate(opened.problem.topology.predecessors):
        yield from (f"{prefix}n{before} -> {prefix}n{node}" for before in predecessors)


def _colours(subgraph: SubgraphDetails) -> str:
    return f'color="{subgraph.colour}", fillcolor="{subgraph.colour}{_TINT}"'


def _label(*lines: str) -> str:
    shortened = (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in lines)
    return 'label="' + "\\n".join(printable(line).translate(_ESCAPES) for line in shortened) + '"'
