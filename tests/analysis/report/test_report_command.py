"""`partita report`, its routes, and what the file says without a browser."""

import os

import pytest

from tests.support.command import partita, partita_process, partition
from tests.support.json_graphs import CPU, ONE_MS, chain, graph_of, node, npu
from tests.support.report_text import words_of
from tests.support.server import shared_server


@pytest.fixture
def bundle(tmp_path):
    partition(chain("a", "b", "a"), [npu("a"), CPU], tmp_path / "bundle")
    return tmp_path / "bundle"


def report_of(bundle, *flags):
    outcome = partita("report", bundle, "--out", bundle.with_name("report.html"), *flags)
    assert outcome.status == 0, outcome.err
    return bundle.with_name("report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ms", "device", "expected"),
    [
        (0.25, npu("a"), "Predicted 2.0\u00d7 faster than cpu alone 1.5 ms against 3 ms. 1 of 3 nodes is left on cpu."),
        (1, npu("a", launch_ms=0.75), "Predicted 1.50\u00d7 slower than cpu alone 4.5 ms against 3 ms."),
        (1, npu("a", "b"), "Predicted no faster than cpu alone 3 ms against 3 ms. No node is left on cpu."),
        (1, npu("z"), "Everything runs on cpu"),
    ],
)
def test_the_verdict_compares_with_the_fallback_alone(tmp_path, ms, device, expected):
    partition(chain("a", "b", "a", cost_ms={"npu": ms, "cpu": 1}), [device, CPU], tmp_path / "bundle")
    words = words_of(report_of(tmp_path / "bundle"))
    assert expected in words
    assert words.count("slower than the fallback alone") == ("slower" in expected)


def test_a_fallback_that_cannot_run_the_model_is_not_compared_with(tmp_path):
    partition(chain("a", "b", **ONE_MS), [npu("a"), {"name": "cpu", "ops": ["b"]}], tmp_path / "bundle")
    assert "Predicted latency 2 ms, on 2 instances" in words_of(report_of(tmp_path / "bundle"))


def test_a_throughput_plan_is_judged_by_its_period(tmp_path):
    partition(chain("a", "b", **ONE_MS), [npu("a"), CPU], tmp_path / "bundle", "--objective", "throughput")
    words = words_of(report_of(tmp_path / "bundle"))
    assert "2.0\u00d7 faster than cpu alone 1 ms against 2 ms a result" in words
    assert "set by npu, with 3 in flight" in words
    assert "npu 100% busy cpu 100% busy" in words


def test_several_fallback_instances_are_compared_with_one(tmp_path):
    graph = graph_of(node("p", "a", "x", **ONE_MS), node("q", "a", "x", **ONE_MS))
    partition(graph, [CPU | {"count": 2}], tmp_path / "bundle", "--partitioner", "branch-parallel")
    words = words_of(report_of(tmp_path / "bundle"))
    assert "faster than one cpu alone 1 ms against 2 ms. All nodes are on 2 instances of cpu." in words


def test_times_below_a_microsecond_keep_their_figures(tmp_path):
    partition(chain("a", "b", cost_ms={"npu": 1e-5, "cpu": 4e-5}), [npu("a"), CPU], tmp_path / "bundle")
    assert "50 ns against 80 ns" in words_of(report_of(tmp_path / "bundle"))


@pytest.mark.slow
def test_without_graphviz_only_the_graph_is_missing(tmp_path, bundle):
    (tmp_path / "pygraphviz.py").write_text("raise ImportError('libX11.so.6: cannot open shared object file')")
    done = partita_process(
        "report", bundle, "--out", "-", env=os.environ | {"PYTHONPATH": str(tmp_path)}, encoding="utf-8"
    )
    assert done.status == 0
    for text in (done.err, words_of(done.out)):
        assert "libX11.so.6" in text
        assert "apt-get install libexpat1 libglib2.0-0 libx11-6 libxext6 libxrender1" in text
    assert "1 of 3 nodes is left on cpu" in done.out


def test_advice_and_memory_show_their_figures(tmp_path):
    graph = chain("a", "b", "a", cost_ms={"npu": 0.25, "cpu": 1}, weight_bytes=256)
    partition(graph, [npu("a", max_weight_bytes=2048), CPU], tmp_path / "bundle")
    words = words_of(report_of(tmp_path / "bundle"))
    assert "Saves 0.75 ms 50% leaves 0.75 ms and 1 subgraph" in words
    assert "npu 512 B of 2.0 KiB · 25%" in words
    assert words.index("faster than") < words.index("Saves") < words.index("One request, as predicted")


@pytest.mark.parametrize(("limit", "share"), [(10**6, "<1%"), (1001, ">99%"), (1000, "100%")])
def test_a_share_near_none_or_all_is_not_rounded_to_a_false_one(tmp_path, limit, share):
    partition(chain("a", weight_bytes=1000), [npu("a", max_weight_bytes=limit), CPU], tmp_path / "bundle")
    assert f" · {share} " in words_of(report_of(tmp_path / "bundle"))


def test_a_graph_without_nodes_has_a_report(tmp_path):
    partition(graph_of(outputs=["x"]), [npu("a"), CPU], tmp_path / "bundle")
    assert "Everything runs on cpu" in words_of(report_of(tmp_path / "bundle"))


def test_a_graph_too_wide_to_lay_out_is_drawn_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr("partita.analysis.report.edges._MAX_CROWDING", 5)
    graph = graph_of(*(node(f"n{at}", f"op{at}", "x") for at in range(8)))
    partition(graph, [*({"name": f"d{at}", "ops": [f"op{at}"]} for at in range(7)), CPU], tmp_path / "bundle")
    report = report_of(tmp_path / "bundle")
    assert "it shows the first 5 of 8 subgraphs" in report
    assert report.count('role="option"') == 5


@pytest.mark.slow
def test_a_folder_its_zip_and_another_process_give_the_same_bytes(tmp_path, bundle):
    partition(chain("a", "b", "a"), [npu("a"), CPU], tmp_path / "bundle.zip")
    piped = partita_process("report", tmp_path / "bundle.zip", "--out", "-", "--title", "bundle", encoding="utf-8")
    assert (piped.out, piped.err) == (report_of(bundle), "")
    assert report_of(bundle) == piped.out


@pytest.mark.parametrize(
    ("source", "out", "flags", "cause"),
    [
        ("nowhere", "report.html", (), "There is no bundle"),
        ("bundle", "bundle", (), "is a folder"),
        ("bundle", "bundle/plan.json", (), "HTML or DOT"),
        ("bundle", "report.html", ("--nodes",), "--nodes is for DOT"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(tmp_path, bundle, source, out, flags, cause):
    (tmp_path / "report.html").write_text("an earlier report")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    outcome = partita("report", tmp_path / source, "--out", tmp_path / out, *flags)
    assert outcome.status == 2
    assert cause in outcome.err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.slow
def test_the_command_and_the_server_give_the_same_report_and_dot(tmp_path):
    http = shared_server().http
    plan = http.post("/v1/partitions", json={"graph": chain("a", "c", "a"), "devices": [npu("a"), CPU]}).json()
    address = f"/v1/partitions/{plan['id']}"
    bundle = tmp_path / "bundle.zip"
    bundle.write_bytes(http.get(f"{address}/bundle").content)

    reply = http.get(f"{address}/report")
    assert reply.headers["content-type"] == "text/html; charset=utf-8"
    assert reply.headers["content-security-policy"].startswith("default-src 'none'")
    assert reply.text == report_of(bundle, "--title", "") == http.get(f"{address}/report").text
    assert http.get(f"{address}/dot").text == report_of(bundle, "--format", "dot")
    assert http.get(f"{address}/dot?nodes=true").text == report_of(bundle, "--format", "dot", "--nodes")

    http.delete(address)
    assert {http.get(f"{address}/{name}").json()["code"] for name in ("report", "dot")} == {"plan-not-found"}
