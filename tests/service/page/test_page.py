"""The page at `/`, in Chromium, against a real server."""

import json
import os
import re
import shutil
import subprocess

import onnx
import pytest
from playwright.sync_api import expect

from partita.api.examples import example_bytes
from tests.support.awkward_names import AWKWARD_NAMES, awkward_case
from tests.support.browser import chromium, opened
from tests.support.command import partita, write_json
from tests.support.json_graphs import CPU, chain, npu, random_graph
from tests.support.server import Server, eventually, shared_server

pytestmark = pytest.mark.slow

DROP = """([name, text, onto = "body"]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([text], name));
  const drop = new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true});
  return document.querySelector(onto).dispatchEvent(drop);
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def page_of(browser, server=None, **options):
    permissions = ["clipboard-read", "clipboard-write"]
    return opened(browser, f"{(server or shared_server()).url}/", permissions=permissions, **options)


def wait_until_ready(tab):
    expect(tab.locator("#submit")).to_be_enabled()


def report_in(tab):
    """The report's frame, once its script has run."""
    frame = tab.frame_locator("#frame:not([hidden]) iframe")
    expect(frame.locator("#count")).to_contain_text("node")
    return frame


def downloaded(tab, link, path):
    with tab.expect_download() as download:
        tab.get_by_role("link", name=link).press("Enter")
    download.value.save_as(path)
    return path


def id_from_curl(tab, folder, **variables):
    """Copies the command, and runs it in `folder`."""
    if not shutil.which("curl"):
        pytest.skip("needs curl on PATH")
    tab.click("#copy")
    expect(tab.locator("#copy")).to_have_text("Copied")
    command = tab.evaluate("navigator.clipboard.readText()")
    environment = {**os.environ, "no_proxy": "*", **variables}
    done = subprocess.run(["sh", "-c", command], cwd=folder, env=environment, capture_output=True, check=True)
    return json.loads(done.stdout)["id"]


def open_id(tab):
    return tab.url.partition("#")[2]


def test_a_presets_file_shows_its_source_and_can_be_narrowed(browser, tmp_path):
    (tmp_path / "model.onnx").write_bytes(example_bytes("two-branches.onnx"))
    with page_of(browser) as tab:
        wait_until_ready(tab)
        expect(tab.locator("#preset")).to_have_value("nnapi")
        tab.set_input_files("#model", tmp_path / "model.onnx")
        tab.select_option("#preset", "qnn-htp")
        expect(tab.locator("#devices")).to_have_value(re.compile("Source: .*QNN"))
        require = "    require: [{op: Relu, max_dim: 1}]\n    ops:\n"
        tab.fill("#devices", tab.input_value("#devices").replace("    ops:\n", require))
        tab.click("#submit")
        expect(report_in(tab).locator("body")).to_contain_text("it takes dimensions up to 1, not")


def test_from_upload_to_report_to_download(browser, tmp_path):
    model = tmp_path / "model.onnx"
    onnx.save(
        onnx.load_from_string(example_bytes("two-branches.onnx")), model, save_as_external_data=True, location="w"
    )
    with page_of(browser) as tab:
        wait_until_ready(tab)
        tab.set_input_files("#model", [write_json(tmp_path / "config.json", {}), tmp_path / "w", model])
        assert tab.evaluate(DROP, ["costs.json", "{}", "#costs"]), "the field's own handling of a drop was prevented"
        assert tab.text_content("#model-name") == "model.onnx"
        tab.select_option("#preset", "coreml-mlprogram")
        tab.click("#submit")
        report = report_in(tab)
        expect(report.locator("#lanes")).to_contain_text("coreml-mlprogram")
        report.get_by_role("link", name="Nodes").click()
        report.locator("#search").fill("relu")
        expect(report.locator("#count")).to_have_text("2 nodes")

        bundle = downloaded(tab, "Download bundle", tmp_path / "bundle.zip")
        assert partita("verify", bundle, "--model", model).status == 0
        assert json.loads(downloaded(tab, "plan.json", tmp_path / "plan.json").read_bytes())["id"] == open_id(tab)
        saved = downloaded(tab, "Save report", tmp_path / "report.html")
        assert id_from_curl(tab, tmp_path) == open_id(tab)

        tab.goto(f"{shared_server().url}/v1/partitions/{open_id(tab)}/report")
        expect(tab.locator("#count")).to_have_text("7 nodes")
    with opened(browser, saved.as_uri(), offline=True) as tab:
        expect(tab.locator("#count")).to_have_text("7 nodes")


def test_the_example_by_keyboard_with_a_token(browser, tmp_path):
    def tab_to(selector):
        for _ in range(20):
            tab.keyboard.press("Tab")
            if tab.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab never reached {selector}")

    with Server(tmp_path, token="s3cret") as server, page_of(browser, server, refusals=[401]) as tab:
        expect(tab.locator("#token")).to_be_focused()
        tab.keyboard.type("wrong\n")
        expect(tab.locator("#token-error")).to_contain_text("The token is wrong")
        tab.keyboard.press("ControlOrMeta+a")
        tab.keyboard.type("s3cret\n")
        wait_until_ready(tab)
        tab_to("#example")
        tab.keyboard.press("Enter")
        expect(tab.locator("#model-name")).to_have_text("two-branches.onnx")
        tab_to("#submit")
        tab.keyboard.press("Enter")
        assert report_in(tab).locator("#lanes bdi").all_text_contents() == ["npu:0", "npu:1", "cpu"]

        assert "s3cret" not in tab.text_content("#curl")
        assert id_from_curl(tab, tmp_path, PARTITA_TOKEN="s3cret") == open_id(tab)
        tab.reload()
        report_in(tab)
        bundle = downloaded(tab, "Download bundle", tmp_path / "bundle.zip")
        assert bundle.read_bytes() == server.http.get(f"/v1/partitions/{open_id(tab)}/bundle").content


def test_errors_stand_beside_their_fields(browser):
    def submit_fails(field, cause):
        tab.click("#submit")
        expect(tab.locator(".error:visible")).to_have_id(f"{field}-error")
        expect(tab.locator(".error:visible")).to_contain_text(cause)

    with page_of(browser, refusals=[400, 404], viewport={"width": 360, "height": 700}) as tab:
        wait_until_ready(tab)
        submit_fails("model", "Choose a model")
        tab.evaluate(DROP, ["broken.json", '{"nodes": ['])
        expect(tab.locator(".error:visible")).to_have_count(0)
        submit_fails("model", "JSON")
        tab.evaluate(DROP, ["graph.json", json.dumps(chain("a", "b"))])
        tab.fill("#devices", "devices:\n  - name: npu\n    <b>opps: [a]")
        submit_fails("devices", '"<b>opps"')
        expect(tab.locator("#devices")).to_be_focused()
        tab.fill("#devices", json.dumps({"devices": [npu("a"), CPU]}))
        tab.click("#more summary")
        tab.fill("#effort", "-1")
        tab.click("#more summary")
        submit_fails("effort", "effort")
        tab.fill("#effort", "")
        tab.check("#approximate")
        submit_fails("approximate", "rewrite")
        tab.evaluate("location.hash = 'abc'")
        expect(tab.locator("#result-error")).to_contain_text("There is no plan")
        expect(tab.locator("#toolbar")).to_be_hidden()
        assert tab.evaluate("document.documentElement.scrollWidth") == 360


def test_names_are_text_on_the_page_and_in_its_command(browser, tmp_path):
    graph, devices = awkward_case()
    model = write_json(tmp_path / "-<b>it's; a,\\ $(false) 图.json", graph)
    (tmp_path / "devices.yaml").write_text(json.dumps({"devices": devices}, ensure_ascii=False), encoding="utf-16")
    with page_of(browser) as tab:
        wait_until_ready(tab)
        tab.set_input_files("#model", [model, tmp_path / "devices.yaml"])
        expect(tab.locator("#preset")).to_have_value("")
        tab.click("#submit")
        assert report_in(tab).locator("#rows td:first-child").all_text_contents() == AWKWARD_NAMES
        assert tab.text_content("#model-name") == tab.text_content("#plan-title") == model.name
        expect(tab.locator("#plans [aria-current=true]")).to_contain_text(", ".join(AWKWARD_NAMES[:4]))
        assert tab.locator("b, img[src=x]").count() == 0
        assert id_from_curl(tab, tmp_path) == open_id(tab)


def test_earlier_plans_are_listed_and_open(browser):
    bodies = [{"graph": chain(*["old"] * size), "devices": [CPU]} for size in range(1, 12)]
    ids = [shared_server().http.post("/v1/partitions", json=body).json()["id"] for body in bodies]
    with page_of(browser) as tab:
        expect(tab.locator("#plans a")).to_have_count(10)
        tab.click("#older")
        tab.click(f'#plans a[href="#{ids[0]}"]')
        expect(report_in(tab).locator("#count")).to_have_text("1 node")


def test_progress_shows_and_cancel_stops_the_job(browser):
    with page_of(browser) as tab:
        wait_until_ready(tab)
        tab.evaluate(DROP, ["graph.json", json.dumps(random_graph(1, 400))])
        tab.fill("#devices", json.dumps({"devices": [npu("a", "b", count=3, launch_ms=0.7), CPU]}))
        tab.select_option("#partitioner", "cost-based")
        tab.click("#submit")
        job = eventually(lambda: shared_server().http.get("/v1/jobs").json())[0]
        expect(tab.locator("#stage")).not_to_have_text("Uploading…")
        tab.click("#cancel")
        expect(tab.locator("#progress")).to_be_hidden()
        assert shared_server().ended(job["id"])["state"] == "cancelled"
        expect(tab.locator(".error:visible")).to_have_count(0)


def test_only_the_pages_own_files_are_served():
    http = shared_server().http
    assert "default-src 'self'" in http.get("/").headers["content-security-policy"]
    assert [http.get(f"/page/{name}").status_code for name in ("main.js", "files.py", "..%2Ffiles.py")] == [
        200,
        404,
        404,
    ]
