"""The report as a file, offline, in Chromium."""

import re
import sys

import onnx
import pypdfium2
import pytest
from playwright.sync_api import expect

from tests.support.awkward_names import AWKWARD_NAMES, awkward_case
from tests.support.browser import chromium, opened
from tests.support.command import partita, partition
from tests.support.json_graphs import CPU, ONE_MS, chain, graph_of, node, npu

pytestmark = pytest.mark.slow

PHONE = {"width": 390, "height": 700}


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def shown(browser, tmp_path_factory):
    """Loads a report. A new tab costs more than most tests, so they share one, whose faults are reported at the end."""
    (file := tmp_path_factory.mktemp("shown") / "report.html").touch()
    with opened(browser, file.as_uri(), offline=True) as tab:
        usual = tab.viewport_size

        def load(report, viewport=usual, color_scheme="light"):
            tab.set_viewport_size(viewport)
            tab.emulate_media(color_scheme=color_scheme)
            tab.goto("about:blank")
            file.write_bytes(report.read_bytes())
            tab.goto(file.as_uri())
            return tab

        yield load


def report_file(folder, graph, devices, *flags, planning=()):
    if isinstance(graph, str):
        onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}'), folder / "model.onnx")
        graph = folder / "model.onnx"
    partition(graph, devices, folder / "bundle", *planning)
    assert partita("report", folder / "bundle", "--out", folder / "report.html", *flags).status == 0
    return folder / "report.html"


@pytest.fixture(scope="module")
def long_chain(tmp_path_factory):
    """120 nodes in 80 subgraphs. The slowest is n77."""
    graph = chain(*["Conv", "Relu", "Erf"] * 40, **ONE_MS)
    graph["nodes"][77]["cost_ms"] = {"npu": 9, "cpu": 9}
    return report_file(tmp_path_factory.mktemp("report"), graph, [npu("Conv", "Relu", launch_ms=0.5), CPU])


@pytest.fixture(scope="module")
def sprawl(tmp_path_factory):
    """Wider and longer than a page: 8 branches side by side, a chain of 24 subgraphs, and one of 130 nodes."""
    branches = [node(f"branch{at}", "Wide", "x", cost_ms={"gpu": 1 + (at == 5), "cpu": 9}) for at in range(8)]
    ops = [op for at in range(12) for op in (f"AnOperatorWithALongName{at}", "Relu")] + ["Erf"] * 130
    names = [f"/model/decoder/layers.{at}/self_attention/output_projection" for at in range(len(ops) - 2)]
    names += ["to_cpu", "output_projection"]
    inputs = [[each["name"] for each in branches], *([name] for name in names)]
    rest = [node(name, op, *before, **ONE_MS) for name, op, before in zip(names, ops, inputs, strict=False)]
    devices = [npu("Relu", max_weight_bytes=2**20), {"name": "gpu", "ops": ["Wide"], "count": 8}, CPU]
    pins = [word for at in range(8) for word in ("--pin", f"branch{at}=gpu:{at}")]
    return report_file(tmp_path_factory.mktemp("report"), graph_of(*branches, *rest), devices, planning=pins)


def names_in_table(tab):
    return tab.locator("#rows td:first-child").all_text_contents()


def test_the_table_pages_searches_and_filters(shown, long_chain):
    tab = shown(long_chain)
    expect(tab.locator("#count")).to_have_text("1 to 25 of 120 nodes")
    tab.click("#next")
    assert names_in_table(tab) == [f"n{at}" for at in range(25, 50)]

    tab.keyboard.press("/")
    tab.keyboard.type("ERF n11")
    assert names_in_table(tab) == ["n11", "n110", "n113", "n116", "n119"]
    expect(tab.locator("#rows tr").first).to_contain_text("npu: not in its ops")
    tab.select_option("#where", label="npu")
    expect(tab.locator("#count")).to_have_text("No node matches.")

    tab.click("#reasons button")
    expect(tab.locator("#count")).to_have_text("1 to 25 of 40 nodes")
    tab.select_option("#order", "time")
    assert names_in_table(tab)[0] == "n77"
    tab.locator("#rows button").first.click()
    expect(tab.locator("#detail h3")).to_have_text("Subgraph 51 on cpu")
    expect(tab.locator("#box-51")).to_be_in_viewport()


def test_the_timeline_and_the_graph_open_subgraphs(shown, long_chain):
    tab = shown(long_chain)
    bar = tab.locator('[data-subgraph="51"]')
    assert bar.bounding_box()["width"] / tab.locator("#track").bounding_box()["width"] == pytest.approx(9 / 148, 0.05)
    bar.click()
    expect(tab.locator("#box-51")).to_have_attribute("aria-selected", "true")
    tab.keyboard.press("ArrowRight")
    assert tab.locator("#detail li > :first-child").all_text_contents() == ["n78", "n79"]

    tab.keyboard.type("+++")
    assert bar.bounding_box()["width"] / tab.locator("#track").bounding_box()["width"] == pytest.approx(72 / 148, 0.05)
    expect(tab.locator('[data-subgraph="0"]')).to_have_count(0)
    tab.click("#zoom-fit")
    expect(tab.locator("#bars .critical-path")).to_have_count(80)

    tab.click("#box-53")
    tab.keyboard.press("End")
    expect(tab.locator("#chosen-summary")).to_contain_text("Subgraph 79 on cpu: 1 node")
    tab.get_by_role("button", name="in the table").click()
    assert names_in_table(tab) == ["n119"]


def test_exact_names_come_first_and_a_device_finds_its_own_nodes(shown, sprawl):
    tab = shown(sprawl)
    for typed, order in (("output_projection", ""), (" OUTPUT_projection", "time")):
        tab.select_option("#order", order)
        tab.fill("#search", typed)
        assert names_in_table(tab)[0] == "output_projection"
        expect(tab.locator("#count")).to_contain_text("of 153 nodes")
    tab.select_option("#order", "")

    for typed, count in {"cpu": 142, "NPU": 12, "gpu": 8, "gpu:3": 1, "cpu relu": 0, "cpu erf": 130}.items():
        tab.fill("#search", typed)
        assert re.findall(r"(\d+) nodes?$", tab.text_content("#count")) == [str(count)] * bool(count), typed

    tab.fill("#search", "")
    tab.select_option("#where", label="gpu")
    assert names_in_table(tab) == [f"branch{at}" for at in range(8)]
    tab.select_option("#where", label="gpu:3")
    assert names_in_table(tab) == ["branch3"]


def test_a_found_node_is_marked_and_in_view_in_its_subgraph(shown, sprawl):
    tab = shown(sprawl)
    for size, name in (({"width": 1366, "height": 660}, "layers.60/"), (PHONE, "to_cpu")):
        tab.set_viewport_size(size)
        tab.fill("#search", name)
        tab.click("#rows button")
        marked = tab.locator("#detail [aria-current]")
        expect(marked).to_contain_text(name)
        expect(marked).to_be_in_viewport(ratio=0.95)
        expect(marked).to_be_focused()
        expect(tab.locator("#detail h3")).to_be_in_viewport()
    tab.locator("#box-0").dispatch_event("click")
    expect(marked).to_have_count(0)


def test_the_graph_and_the_timeline_mark_one_critical_path(shown, sprawl):
    tab = shown(sprawl)
    boxes = tab.locator(".box:has(.critical-path)")
    bars = tab.locator("[data-subgraph]:has(.critical-path)")
    assert boxes.evaluate_all("all => all.map(box => box.id)") == bars.evaluate_all(
        "all => all.map(bar => `box-${bar.dataset.subgraph}`)"
    )
    assert re.findall(r"gpu:\d", " ".join(boxes.all_text_contents())) == ["gpu:5"]
    widths = tab.locator(".arrow").evaluate_all("all => all.map(arrow => getComputedStyle(arrow).strokeWidth)")
    assert (boxes.count(), widths.count("2px"), widths.count("1px")) == (26, 25, 7)


def printed_text(tab):
    """What lies within the pages, without its white space."""
    pages = pypdfium2.PdfDocument(tab.pdf(format="A4"))
    return "".join("".join(page.get_textpage().get_text_bounded() for page in pages).split())


def test_all_of_it_is_printed(shown, sprawl):
    tab = shown(sprawl, color_scheme="dark")
    places = "#picture b, #lanes li, #advice h3, :is(#memory, #reasons) :is(th, td)"
    wanted = tab.locator(places).all_text_contents()
    tab.locator("#track").press_sequentially("+++")
    printed = printed_text(tab)
    assert [text for text in wanted if "".join(text.split()) not in printed] == []
    assert {int(at) for at in re.findall(r"layers\.(\d+)/", printed)} == set(range(152))
    assert "162nodes" in printed
    assert "0ms50ms100ms" in printed

    assert len(names_in_table(tab)) == 25
    assert tab.locator("details[open], #sheets svg").count() == 0


# The sideways overflow of anything that scrolls or clips, but for a name that is shortened on purpose.
CUT_OFF = """() => [...document.querySelectorAll("html, section, section :is(div, table, td, li)")]
  .filter((each) => each.clientWidth && each.scrollWidth > each.clientWidth + 1)
  .map((each) => each.id || each.outerHTML.slice(0, 80))"""


def test_on_a_phone_nothing_is_cut_off_and_it_follows_the_colour_scheme(shown, sprawl):
    tab = shown(sprawl, viewport=PHONE)
    assert tab.evaluate(CUT_OFF) == []
    label = "cell => getComputedStyle(cell, '::before').content"
    assert tab.locator("#memory td").last.evaluate(label) == '"Moved "'
    tab.click("#fit-graph")
    assert tab.evaluate(CUT_OFF) == ["canvas"]
    expect(tab.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    tab.emulate_media(color_scheme="dark")
    expect(tab.locator("body")).to_have_css("background-color", "rgb(18, 21, 26)")


def test_the_verdict_and_the_graph_need_no_script(browser, long_chain):
    with opened(browser, long_chain.as_uri(), java_script_enabled=False) as tab:
        assert "slower than cpu alone" in tab.inner_text("h1")
        assert tab.is_visible("#box-79")
        assert not tab.is_visible("#search")


def test_without_graphviz_the_timeline_and_the_table_open_subgraphs(shown, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    tab = shown(report_file(tmp_path, chain("a", "b", "a"), [npu("a"), CPU]))
    expect(tab.locator("#canvas")).to_contain_text("pygraphviz is not installed")
    tab.click('[data-subgraph="1"]')
    expect(tab.locator("#detail h3")).to_have_text("Subgraph 1 on cpu")
    tab.locator("#rows button").last.click()
    expect(tab.locator("#detail h3")).to_have_text("Subgraph 2 on npu")


def test_of_many_lanes_the_chosen_one_and_the_axis_are_in_view(shown, tmp_path):
    graph = graph_of(*(node(f"n{at}", "a", "x") for at in range(40)))
    report = report_file(tmp_path, graph, [npu("a", count=40), CPU], planning=["--partitioner", "branch-parallel"])
    tab = shown(report)
    # Off the screen, as in a capture of the whole page.
    assert tab.locator("#box-0 b").evaluate("text => text.checkVisibility({contentVisibilityAuto: true})")
    tab.locator("#chart").evaluate("chart => chart.scrollIntoView()")
    lowest = tab.locator("#lanes li").last
    expect(lowest).not_to_be_in_viewport()
    tab.locator(".box", has_text="npu:39").dispatch_event("click")
    expect(lowest).to_be_in_viewport(ratio=0.9)
    expect(tab.locator("#bars text").first).to_be_in_viewport()


def test_a_quantized_unit_is_counted_and_timed_once(shown, tmp_path):
    model = """g (int8[64] x) => (int8[64] y) <float s = {0.1}, int8 z = {0}> {
        [dq] a = DequantizeLinear(x, s, z)  [op] b = Sigmoid(a)  [q] y = QuantizeLinear(b, s, z) }"""
    tab = shown(report_file(tmp_path, model, [npu("Sigmoid"), CPU]))
    assert names_in_table(tab) == ["dq", "op", "q"]
    assert [bool(ms) for ms in tab.locator("#rows .figure").all_text_contents()] == [False, True, False]
    for place in ("#box-0", "#chosen-summary", "#verdict"):
        assert "1 node" in tab.text_content(place)


def test_rewrites_show_their_new_nodes_their_error_and_what_stayed(shown, tmp_path):
    model = """g (float[64] x, float[64] s) => (float[64] y) {
        [erf] a = Erf(x)  [relu] b = Relu(a)  [norm] y = LayerNormalization(b, s) }"""
    devices = [npu("Relu", "Mul", "Add", "Tanh", launch_ms=0, gflops=1e4, memory_gb_per_s=1e4), CPU]
    tab = shown(report_file(tmp_path, model, devices, planning=["--rewrite", "--approximate"]))
    assert "because of 1 approximate rewrite" in tab.text_content("#verdict")
    tab.fill("#search", "rewritten from erf")
    assert set(tab.locator("#rows td:nth-child(2)").all_text_contents()) == {"Mul", "Add", "Tanh"}
    assert len(set(names_in_table(tab))) == len(names_in_table(tab))
    tab.fill("#search", "not rewritten")
    assert names_in_table(tab) == ["norm"]


def test_names_are_text(shown, tmp_path):
    report = report_file(tmp_path, *awkward_case(), "--title", f"{AWKWARD_NAMES[0]}\u202e\0")
    tab = shown(report)
    assert tab.text_content("#title") == f"{AWKWARD_NAMES[0]}\\u202e\\x00"
    assert AWKWARD_NAMES[-1] in tab.text_content(".lead")
    for place in ("#rows td:nth-child(1)", "#rows td:nth-child(2)", "#lanes bdi", ".box b bdi", "#memory bdi"):
        assert tab.locator(place).all_text_contents() == AWKWARD_NAMES
    for number, name in enumerate(AWKWARD_NAMES):
        tab.click(f"#box-{number}")
        # The device, the input, the output, the node and its operator.
        shown = tab.locator("#detail bdi").all_text_contents()
        assert shown == [name, ["x", *AWKWARD_NAMES][number], name, name, name]
    assert (tab.locator("img").count(), tab.locator("script").count()) == (0, 2)
    assert "bold" not in tab.locator("b").all_text_contents()


# The left edge of each word in an element's text.
LEFT_EDGES = """(element, words) => words.map((word) => {
  const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), range = new Range();
  while (texts.nextNode() && !texts.currentNode.data.includes(word));
  const at = texts.currentNode.data.indexOf(word);
  range.setStart(texts.currentNode, at);
  range.setEnd(texts.currentNode, at + word.length);
  return range.getBoundingClientRect().left;
})"""


def test_joined_and_right_to_left_names_show_as_written(shown, tmp_path):
    persian, emoji, first, second = "شتاب\u200cگر", "👩\u200d💻", "שכבה", "בדיקה"
    rest = node(f"{first} 2\u200f", first, emoji, cost_ms={persian: 0.1, "cpu": 1}), node("last", second, emoji)
    graph = graph_of(node(emoji, "a", "x"), *rest)
    tab = shown(report_file(tmp_path, graph, [{"name": persian, "ops": ["a"]}, CPU]))
    assert "\\u" not in tab.text_content("main")
    assert names_in_table(tab) == [emoji, f"{first} 2\u200f", "last"]
    tab.fill("#search", persian.replace("\u200c", ""))
    assert names_in_table(tab) == [emoji]

    # Left to itself, a browser would put the figure after each name before it.
    in_order = [
        (tab.locator("#chosen-summary"), [persian, "1 node"]),
        (tab.locator("#advice h3", has_text="(1 more").first, [persian, "1 more"]),
        (tab.locator("#reasons .chip", has_text=first), [first, "1"]),
        (tab.locator("#box-1 p").last, re.findall(f"{first}|{second}", tab.text_content("#box-1"))),
    ]
    for element, words in in_order:
        assert element.count() == 1, words
        left, right = element.evaluate(LEFT_EDGES, words)
        assert left < right, words


def test_its_policy_stops_a_script_that_is_not_its_own(browser, long_chain):
    inject = "document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = true'}))"
    with pytest.raises(AssertionError, match="Content Security Policy"), opened(browser, long_chain.as_uri()) as tab:
        assert tab.evaluate(f"{inject}, window.ran") is None


@pytest.mark.parametrize(("nodes", "is_floor"), [(6, False), (360, True)])
def test_raising_a_memory_limit_gains_what_the_advice_says(shown, tmp_path, nodes, is_floor):
    graph = chain(*["a"] * nodes, cost_ms={"npu": 1, "cpu": 4}, weight_bytes=6)
    flags = ["--partitioner", "cost-based"]
    report = report_file(tmp_path, graph, [npu("a", max_weight_bytes=nodes), CPU], planning=flags)
    tab = shown(report)
    before = float(tab.locator(".stats strong").first.inner_text().split()[0].replace(",", ""))
    advice = tab.locator("#advice li", has_text="Raise max_weight_bytes").first.inner_text()
    assert ("at least" in advice, "This is a floor" in advice) == (is_floor, is_floor)
    limit = int(re.search(r"set max_weight_bytes\D+(\d+)", advice)[1])
    promised = float(re.search(r"Saves\D+([\d.]+) ms", advice)[1])
    followed = partition(graph, [npu("a", max_weight_bytes=limit), CPU], tmp_path / "followed", *flags)
    gained = before - followed["predicted"]["latency_ms"]
    assert gained >= promised if is_floor else gained == promised
