"""The form of the page at `/`, and the one at `/docs`, in Chromium against a real server."""

import json
import re

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from partita.api.examples import example_bytes
from partita.service.jobs.request_fields import FIELD_NAMES
from tests.support.awkward_names import AWKWARD_NAMES, awkward_case
from tests.support.browser import opened
from tests.support.command import partita, write_json
from tests.support.http_requests import layers
from tests.support.json_graphs import CPU, chain, npu
from tests.support.onnx_models import floats, model_from, saved
from tests.support.page_steps import (
    downloaded,
    drop,
    id_from_curl,
    page_of,
    partitioned,
    report_in,
    roles,
    set_option,
    wait_until_ready,
)
from tests.support.server import shared_server

pytestmark = pytest.mark.slow

FORM = "multipart/form-data"
COSTS = {"format_version": 1, "kinds": [{"kind": "npu", "launch_ms": 7}]}
DEVICES = {"devices": [npu("Conv"), CPU]}


def plan_of(plan_id):
    return shared_server().http.get(f"/v1/partitions/{plan_id}").json()


def test_from_upload_to_report_to_download(browser, tmp_path):
    model = tmp_path / "model.onnx"
    onnx.save(
        onnx.load_from_string(example_bytes("two-branches.onnx")), model, save_as_external_data=True, location="w"
    )
    others = {"config.json": {"layers": 2}, "npu.json": DEVICES, "times.json": COSTS}
    with page_of(browser) as tab:
        files = [*(write_json(tmp_path / name, each) for name, each in others.items()), tmp_path / "w", model]
        tab.set_input_files("#model", files)
        expect(tab.locator("#files li")).to_have_count(5)
        assert list(roles(tab).values()) == ["Not used", "Devices", "Cost table", "Weight data", "Model"]
        assert "layers" not in tab.evaluate("JSON.stringify(localStorage)")
        with_costs = partitioned(tab)
        assert plan_of(with_costs)["predicted"]["latency_ms"] > 7
        report = report_in(tab)
        report.get_by_role("link", name="Nodes").click()
        report.locator("#search").fill("relu")
        expect(report.locator("#count")).to_contain_text("2 ")

        bundle = downloaded(tab, "Download bundle", tmp_path / "bundle.zip")
        assert partita("verify", bundle, "--model", model).status == 0
        assert json.loads(downloaded(tab, "plan.json", tmp_path / "plan.json").read_bytes())["id"] == with_costs
        saved = downloaded(tab, "Save report", tmp_path / "report.html")
        assert id_from_curl(tab, tmp_path) == with_costs

        tab.goto(f"{shared_server().url}/v1/partitions/{with_costs}/report")
        expect(tab.locator("#count")).to_have_text("7 nodes")
        expect(tab.get_by_role("button", name="Apply")).to_have_count(0)

        # The server has the model by now, and the browser the cost table.
        tab.goto(shared_server().url)
        assert partitioned(tab) == with_costs
        tab.get_by_label("Remove times.json").click()
        assert plan_of(partitioned(tab))["predicted"]["latency_ms"] < 7
    with opened(browser, saved.as_uri(), offline=True) as tab:
        expect(tab.locator("#count")).to_have_text("7 nodes")


def test_samples_go_from_the_page_into_the_plan(browser, tmp_path):
    model = saved(model_from("g (float[4] x) => (float[4] y) { y = Relu(x) }"), tmp_path)
    devices = write_json(tmp_path / "npu.json", {"devices": [npu("Relu", computes_in=["float16"]), CPU]})
    for seed in range(2):
        np.savez(tmp_path / f"{seed}.npz", x=floats(4, seed=seed))
    with page_of(browser) as tab:
        tab.set_input_files("#model", [model, devices, *tmp_path.glob("*.npz")])
        expect(tab.locator("#files li")).to_have_count(4)
        set_option(tab, "min_sqnr_db", "40")
        made = partitioned(tab)
        assert {"samples": 2, "min_sqnr_db": 40}.items() <= plan_of(made)["accuracy"].items()
        assert id_from_curl(tab, tmp_path) == made


def test_content_tells_a_files_role_and_the_user_can_change_it(browser, tmp_path):
    yaml = "# Mine\r\ndevices:\r\n  - {name: cpu, ops: '*'}\r\n"
    plan = shared_server().http.post("/v1/partitions", json={"graph": chain("a"), "devices": [CPU]}).content
    cases = [
        (example_bytes("two-branches.onnx"), "Model"),
        (json.dumps(chain("devices", "kinds")).encode("utf-8-sig"), "Model"),
        (b'{"inputs": [], "nodes": [', "Model"),
        (b"\x08\x09\xff" + bytes(9), "Weight data"),
        (bytes(64), "Weight data"),
        (yaml.encode("utf-16"), "Devices"),
        (b"---\n- ops: '*'\n  name: cpu\n", "Devices"),
        (json.dumps([CPU], indent=1).encode(), "Devices"),
        (json.dumps(COSTS).encode("utf-16"), "Cost table"),
        (plan, "Baseline plan"),
        (b"# A model card\n", "Not used"),
    ]
    with page_of(browser) as tab:
        for number, (content, role) in enumerate(cases):
            tab.set_input_files("#model", {"name": f"{number}.bin", "mimeType": "text/plain", "buffer": content})
            expect(tab.locator("#notice")).to_have_text(f"{number}.bin was added.")
            assert roles(tab)[f"{number}.bin"] == role
        drop(tab, {"rules.txt": "a\n"})
        tab.get_by_label("Role of rules.txt").select_option("Partition config")
        expect(tab.locator("#partition_config")).to_have_value("a\n")
        expect(tab.get_by_label("Role of rules.txt")).to_be_focused()

        controls = tab.locator("#request [name]").evaluate_all("all => all.map(each => each.name)")
        choices = tab.locator("#files option").evaluate_all("all => all.map(each => each.value)")
        assert set(FIELD_NAMES) <= {*controls, *choices}


def test_typed_work_outlives_a_preset_the_example_and_a_reload(browser):
    mine = json.dumps(DEVICES)
    with page_of(browser) as tab:
        drop(tab, {"mine.json": chain("Conv")})
        tab.fill("#devices", mine)
        set_option(tab, "pin", "n0=cpu")
        tab.select_option("#preset", "rknn")
        expect(tab.locator("#devices")).to_have_value(re.compile("Source: .*RKNN"))
        tab.click("#example")
        expect(tab.locator("#pin")).to_have_value("")
        tab.reload()
        wait_until_ready(tab)
        expect(tab.locator("#partitioner")).to_have_value("branch-parallel")
        tab.dblclick("#undo")
        expect(tab.locator("#devices")).to_have_value(mine)
        expect(tab.locator("#pin")).to_have_value("n0=cpu")

        tab.fill("#devices", f"{mine} ")
        tab.click("#redo")
        expect(tab.locator("#preset")).to_have_value("rknn")
        tab.click("#undo")
        expect(tab.locator("#devices")).to_have_value(f"{mine} ")
        # It was never sent, so the reload lost it.
        tab.click("#submit")
        expect(tab.locator("#model-error")).to_have_text("The page no longer has mine.json. Choose it again.")
        drop(tab, {"mine.json": chain("Conv")})
        assert plan_of(partitioned(tab))["subgraphs"][0]["device"] == "cpu"


def test_a_model_is_sent_again_if_the_server_lost_it_and_refused_if_it_changed(browser, tmp_path):
    http, model = shared_server().http, write_json(tmp_path / "lost.json", chain("Conv", "lost"))
    with page_of(browser, refusals=[404]) as tab:
        tab.set_input_files("#model", model)
        tab.select_option("#preset", "rknn")
        expect(tab.locator("#devices")).to_have_value(re.compile("Source: .*RKNN"))
        partitioned(tab)
        assert http.delete(f"/v1/models/{http.get('/v1/models').json()['items'][0]['digest']}").is_success
        tab.fill("#devices", tab.input_value("#devices").replace("    ops:\n", "    except_ops: [Conv]\n    ops:\n"))
        assert [each["device"] for each in plan_of(partitioned(tab))["subgraphs"]] == ["cpu"]
        write_json(model, chain("changed"))
        tab.click("#submit")
        expect(tab.locator("#model-error")).to_contain_text("lost.json has changed on disk")


def test_errors_stand_beside_their_fields_and_name_no_flag(browser):
    def submit_fails(field, cause, button="#submit"):
        tab.click(button)
        expect(tab.locator(".error:visible")).to_have_id(f"{field}-error")
        expect(tab.locator(".error:visible")).to_contain_text(cause)
        expect(tab.locator(".error:visible")).to_be_in_viewport()

    with page_of(browser, refusals=[400, 404], viewport={"width": 360, "height": 700}) as tab:
        submit_fails("model", "Choose a model")
        drop(tab, {"broken.json": '{"nodes": ['})
        expect(tab.locator(".error:visible")).to_have_count(0)
        submit_fails("model", "JSON")
        drop(tab, {"graph.json": chain("a", "b")})
        tab.fill("#devices", "devices:\n  - name: npu\n    <b> --dim: [a]")
        submit_fails("devices", '"<b> --dim"')
        expect(tab.locator("#devices")).to_be_focused()
        tab.fill("#devices", json.dumps(DEVICES))
        submit_fails("vary", "Say what to vary", "#sweep")
        set_option(tab, "effort", "-1")
        tab.click("#planning-group summary")
        submit_fails("effort", "effort")
        tab.fill("#effort", "")
        tab.check("#approximate")
        submit_fails("approximate", "“Approximate” only widens “Rewrite”.")
        tab.uncheck("#approximate")
        drop(tab, {"costs.json": {"kinds": 1}})
        submit_fails("model", "not a cost table")
        tab.evaluate("location.hash = 'abc'")
        expect(tab.locator("#result-error")).to_contain_text("There is no plan")
        expect(tab.locator("#toolbar")).to_be_hidden()
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360


def test_names_are_text_on_the_page_and_in_its_command(browser, tmp_path):
    graph, devices = awkward_case()
    model = write_json(tmp_path / "-<b>it's; a,\\ $(false) 图.json", graph)
    (tmp_path / "devices.yaml").write_text(json.dumps({"devices": devices}, ensure_ascii=False), encoding="utf-16")
    with page_of(browser) as tab:
        tab.set_input_files("#model", [model, tmp_path / "devices.yaml"])
        expect(tab.locator("#preset")).to_have_value("")
        first = partitioned(tab)
        assert report_in(tab).locator("#rows td:first-child").all_text_contents() == AWKWARD_NAMES
        assert tab.text_content("#files bdi") == tab.text_content("#plan-title") == model.name
        assert id_from_curl(tab, tmp_path) == first
        tab.fill("#devices", json.dumps([CPU]))
        tab.goto(f"{shared_server().url}/#{first}..{partitioned(tab)}")
        expect(tab.locator("details td:first-child").first).to_be_visible()
        assert sorted(tab.locator("details td:first-child").all_text_contents()) == sorted(AWKWARD_NAMES)
        tab.click("#home")
        expect(tab.locator(f"#plan-{first}")).to_contain_text(", ".join(AWKWARD_NAMES[:4]))
        assert tab.locator("b, img[src=x]").count() == 0


def test_try_it_out_on_the_docs_page_works_as_offered(browser):
    def tried(name, **files):
        part = tab.locator(f"#operations-{name}")
        part.locator(".opblock-summary-control").dispatch_event("click")
        part.get_by_text("Try it out").click()
        for field, content in files.items():
            chosen = {"name": field, "mimeType": "text/plain", "buffer": content}
            part.locator(f'[data-property-name="{field}"] [type=file]').set_input_files(chosen)
        with tab.expect_response(lambda reply: reply.request.method == "POST") as sent:
            part.get_by_text("Execute", exact=True).press("Enter")
        assert sent.value.ok, sent.value.text()
        return sent.value.json()

    model, http = layers("docs").SerializeToString(), shared_server().http
    planning_paths = ("/v1/partitions", "/v1/comparisons", "/v1/sweeps")
    description = http.get("/openapi.json").json()
    posts = {path: description["paths"][path]["post"] for path in ("/v1/models", *planning_paths)}
    bodies = {path: post["requestBody"]["content"] for path, post in posts.items()}
    # Only the forms, since drawing the rest takes Swagger UI many seconds.
    paths = {
        path: {"post": post | {"responses": {}, "requestBody": {"content": {FORM: bodies[path][FORM]}}}}
        for path, post in posts.items()
    }
    forms = {name: schema for name, schema in description["components"]["schemas"].items() if name.endswith("Form")}
    # And each field only once.
    shared = forms["PartitionForm"]["properties"] | {"model": None, "devices": None}
    sweep = forms["SweepForm"]
    sweep["properties"] = {name: field for name, field in sweep["properties"].items() if field != shared.get(name)}
    description |= {"paths": paths, "components": description["components"] | {"schemas": forms}}
    # Swagger UI says this of every field for a file.
    with page_of(browser, refusals=["Could not find component: JsonSchema_string_binary"]) as tab:
        tab.route("**/openapi.json", lambda route: route.fulfill(json=description))
        tab.click('[href="docs"]')
        assert tried("models-upload_model", model=model)["name"] == "model"
        assert tried("plans-partition", model=model, devices=b"nnapi")["subgraphs"]
        assert len(tried("analysis-sweep", model=model, devices=b"nnapi")["rows"]) == 2
    assert bodies["/v1/partitions"][FORM]["encoding"]["pin"]["explode"]
    assert bodies["/v1/comparisons"] == bodies["/v1/partitions"]
    for path in planning_paths:
        offered = bodies[path]["application/json"]
        for body in [each["value"] for each in offered.get("examples", {}).values()] or [offered["example"]]:
            assert http.post(path, json=body).is_success


def test_only_the_pages_own_files_are_served():
    http = shared_server().http
    assert "default-src 'self'" in http.get("/").headers["content-security-policy"]
    names = ("form/draft.js", "form", "form_fields.py", "..%2Fform_fields.py")
    assert [http.get(f"/page/{name}").status_code for name in names] == [200, 404, 404, 404]
