"""The graph of subgraphs, its critical path and its DOT, as Graphviz itself reads them."""

import itertools
from xml.etree import ElementTree

import networkx
import pygraphviz
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partita.analysis.report.edges import edges_to_draw
from partita.analysis.report.graph_picture import BOX_HEIGHT, BOX_WIDTH, draw
from partita.analysis.report.subgraph_details import subgraph_details
from partita.bundles.opened_plan import open_plan
from tests.support.awkward_names import AWKWARD_NAMES, awkward_case
from tests.support.command import partita, partition
from tests.support.json_graphs import CPU, graph_of, node, npu, random_graph


def dot_of(bundle, *flags):
    out = bundle.with_name("plan.DOT")
    assert partita("report", bundle, "--out", out, *flags).status == 0
    return pygraphviz.AGraph(string=out.read_text(encoding="utf-8"))


def drawn_texts(graph):
    picture = ElementTree.fromstring(graph.draw(format="svg", prog="dot"))
    return [element.text for element in picture.iterfind(".//{*}text")]


def test_dot_has_the_subgraphs_or_the_nodes(tmp_path):
    nodes = node("p", "a", "x"), node("q", "a", "x"), node("join", "b", "p", "q")
    graph = graph_of(*nodes, sizes={"p": 2048, "q": 10})
    partition(graph, [npu("a", count=2), CPU], tmp_path / "bundle", "--pin", "p=npu:0", "--pin", "q=npu:1")

    coarse = dot_of(tmp_path / "bundle")
    assert {edge: edge.attr["label"].strip() for edge in coarse.edges()} == {
        ("s0", "s2"): "2.0 KiB",
        ("s1", "s2"): "10 B",
    }
    assert {"0: npu:0", "1: npu:1", "2: cpu"} <= set(drawn_texts(coarse))

    fine = dot_of(tmp_path / "bundle", "--nodes")
    assert [[each.attr["label"] for each in cluster] for cluster in fine.subgraphs()] == [
        [r"p\na"],
        [r"q\na"],
        [r"join\nb"],
    ]
    assert fine.number_of_edges() == 2


def test_names_are_text_in_dot(tmp_path):
    partition(*awkward_case(), tmp_path / "bundle")
    coarse, fine = (drawn_texts(dot_of(tmp_path / "bundle", *flags)) for flags in ((), ("--nodes",)))
    for number, name in enumerate(AWKWARD_NAMES):
        assert {name, f"{number}: {name}"} <= set(coarse)
        assert (fine.count(name), fine.count(f"{number}: {name}")) == (2, 1)


@pytest.mark.parametrize("seed", range(4))
def test_the_pictures_agree_with_the_plan(tmp_path, seed):
    devices = [npu("a", count=2, launch_ms=0.3, link={"gb_per_s": 1e-4, "latency_ms": 0.1}), CPU]
    plan = partition(random_graph(seed, 40), devices, tmp_path / "bundle", "--pin", "n*[13579]=cpu")
    details = subgraph_details(open_plan(tmp_path / "bundle"))

    for each, planned in zip(details, plan["subgraphs"], strict=True):
        assert (each.start_ms, each.start_ms + each.ms) == pytest.approx((planned["start_ms"], planned["end_ms"]))
    passed = [tensor for tensor in plan["tensors"] if tensor["role"] == "internal"]
    edges = {(tensor["writer"], reader) for tensor in passed for reader in tensor["readers"]}
    assert {(source, each.number) for each in details for source in each.sources} == edges

    path = [each for each in details if each.critical]
    assert sum(each.ms for each in path) == pytest.approx(plan["predicted"]["latency_ms"])
    assert all(a.number in b.sources or a.device == b.device for a, b in itertools.pairwise(path))

    drawing = draw(details)
    assert {(arrow.source, arrow.target) for arrow in drawing.arrows} == edges
    assert all(drawing.corners[source][1] < drawing.corners[target][1] for source, target in edges)
    assert all(
        0 <= x <= drawing.width - BOX_WIDTH and 0 <= y <= drawing.height - BOX_HEIGHT for x, y in drawing.corners
    )
    for (x, y), (other_x, other_y) in itertools.combinations(drawing.corners, 2):
        assert abs(x - other_x) >= BOX_WIDTH or abs(y - other_y) >= BOX_HEIGHT


@pytest.mark.slow
@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=False))
def test_a_crowded_graph_loses_only_edges_that_paths_imply(dice):
    sources = [[], *([at - 1, *range(at - 1)] for at in range(1, 15))]
    sources += [dice.sample(range(at), dice.randrange(4)) for at in range(15, 50)]

    def edges(lists):
        return {(source, target) for target, each in enumerate(lists) for source in each}

    assert edges(edges_to_draw(sources)) == set(networkx.transitive_reduction(networkx.DiGraph(edges(sources))).edges)
