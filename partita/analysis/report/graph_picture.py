"""Positions for the graph of subgraphs, from Graphviz's `dot`. It is given numbers only, never a user's text."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module

from partita.analysis.report.edges import edges_to_lay_out
from partita.analysis.report.subgraph_details import SubgraphDetails

BOX_WIDTH, BOX_HEIGHT = 252, 48
_APT_PACKAGES = "libexpat1 libglib2.0-0 libx11-6 libxext6 libxrender1"
_MARGIN = 16
_POINTS_PER_INCH = 72
# nslimit, nslimit1 and mclimit cap dot's iterations. Higher values give fewer crossings and straighter edges, slowly.
_SETTINGS = (
    "nslimit=2; nslimit1=2; mclimit=0.5; nodesep=0.25; ranksep=0.42; "
    f'node [shape=box, label="", fixedsize=true, width={BOX_WIDTH / _POINTS_PER_INCH}, '
    f"height={BOX_HEIGHT / _POINTS_PER_INCH}]; edge [arrowsize=0.6];"
)

_Point = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Arrow:
    source: int
    target: int
    path: str
    """SVG path data."""
    middle: _Point


@dataclass(frozen=True, slots=True)
class Drawing:
    width: int
    height: int
    corners: list[_Point]
    """The top left corner of each subgraph's box. If the graph is too large, only the first subgraphs have one."""
    arrows: list[Arrow]
    implied: int
    """How many edges between the boxes have no arrow, because longer paths imply them."""


def why_no_graph() -> str | None:
    """A message if Graphviz can't be loaded. Its Linux wheel needs system libraries that a bare container lacks."""
    try:
        import_module("pygraphviz")
    except ModuleNotFoundError:
        return "The graph of subgraphs is left out, since pygraphviz is not installed, as on Windows on Arm."
    except ImportError as error:
        return (
            f"The graph of subgraphs is left out, since Graphviz didn't load ({error}). "
            f"On Debian or Ubuntu, run: apt-get install {_APT_PACKAGES}"
        )
    return None


def draw(subgraphs: Sequence[SubgraphDetails]) -> Drawing:
    import pygraphviz

    edges = edges_to_lay_out([subgraph.sources for subgraph in subgraphs])
    pairs = [(source, target) for target, sources in enumerate(edges) for source in sources]
    statements = [*map(str, range(len(edges))), *(f"{source} -> {target}" for source, target in pairs)]
    with pygraphviz.AGraph(string=f"digraph {{ {_SETTINGS} {'; '.join(statements)} }}") as graph:
        graph.layout(prog="dot")
        left, bottom, right, top = map(float, graph.graph_attr["bb"].split(","))

        def point(text: str) -> _Point:
            x, y = map(float, text.removeprefix("e,").split(","))
            return round(x - left) + _MARGIN, round(top - y) + _MARGIN

        centres = [point(graph.get_node(number).attr["pos"]) for number in range(len(edges))]
        splines = [[point(each) for each in graph.get_edge(*pair).attr["pos"].split()] for pair in pairs]
    return Drawing(
        width=round(right - left) + 2 * _MARGIN,
        height=round(top - bottom) + 2 * _MARGIN,
        corners=[(x - BOX_WIDTH // 2, y - BOX_HEIGHT // 2) for x, y in centres],
        arrows=[_arrow(*pair, spline) for pair, spline in zip(pairs, splines, strict=True)],
        implied=sum(len(subgraph.sources) for subgraph in subgraphs[: len(edges)]) - len(pairs),
    )


def _arrow(source: int, target: int, spline: list[_Point]) -> Arrow:
    """Turns a Graphviz spline, which has the tip first and then the control points of cubic curves, into an arrow."""
    tip, start, *controls = (f"{x},{y}" for x, y in spline)
    return Arrow(source, target, f"M{start}C{' '.join(controls)}L{tip}", spline[(len(spline) + 1) // 2])
