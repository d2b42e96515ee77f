"""A stored format doesn't follow the classes that Partita works with, so a new option or field can't change it.

`released_schemas.json` has every key of every format, as released. To add those of a new release, run
`python -m tests.formats.test_stored_schemas`. It changes no key that is there.
"""

import hashlib
import json
from pathlib import Path
from typing import Annotated

import pytest

import partita
from partita.basics.options.declaration import Option
from partita.basics.options.parsing import parse_options
from partita.bundles import problem_file
from partita.bundles.opened_plan import open_plan
from partita.bundles.problem_schema import StoredOptions, StoredProblem1
from partita.devices.answers import Answers
from partita.devices.cost_tables import CostTable, KindCosts
from partita.devices.rules import OpRule
from partita.devices.spec import Device, DeviceList, Link
from partita.devices.stored_devices import StoredAnswers, StoredDevice, StoredLink, StoredOpRule
from partita.devices.table_builder import table_json
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.plan import Plan, PlannedInstance
from partita.planning.problem import Problem
from partita.runtime.runtime_settings import Runtime
from partita.runtime.stored_runtime import StoredRuntime
from partita.service.jobs.job_queue import Job
from partita.service.jobs.upload import Upload
from tests.support import command
from tests.support.http_requests import DEVICES, chain

RELEASED = Path(__file__).with_name("released_schemas.json")
FORMATS = {"plan": Plan, "problem": StoredProblem1, "costs": CostTable, "queued-job": Upload, "ended-job": Job}
CLOSED = "closed object"


def keys_of(model):
    """What is written at each path of a format: its type, and its default if it has one."""
    schema = model.model_json_schema(mode="serialization")
    found = {}

    def describe(part, path, within):
        if reference := part.get("$ref"):
            if reference in within:
                return "recursive"
            return describe(schema["$defs"][reference.rpartition("/")[2]], path, {*within, reference})
        if "anyOf" in part:
            return " | ".join(describe(member, path, within) for member in part["anyOf"])
        for name, field in part.get("properties", {}).items():
            default = "required" if name in part.get("required", ()) else json.dumps(field.get("default"))
            found[f"{path}.{name}"] = f"{describe(field, f'{path}.{name}', within)}; {default}"
        if "properties" in part:
            return CLOSED if part.get("additionalProperties") is False else "object"
        inner = [part.get("items"), part.get("additionalProperties"), *part.get("prefixItems", ())]
        held = ", ".join(describe(each, path, within) for each in inner if isinstance(each, dict))
        return f"{part.get('enum') or part.get('const') or part.get('type', 'any')}" + f" of ({held})" * bool(held)

    found[""] = describe(schema, "", set())
    return found


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_stays_as_it_was_released(name):
    released, current = json.loads(RELEASED.read_text())[name], keys_of(FORMATS[name])
    assert {path: current.get(path) for path in released} == released, "A changed key needs a new format version."
    for path in current.keys() - released.keys():
        if (parent := path.rpartition(".")[0]) in released:
            assert CLOSED not in released[parent], f"Releases refuse {path}. Write it only in a new format version."
            assert not current[path].endswith("required"), f"What releases stored lacks {path}. Give it a default."


@pytest.mark.parametrize("name", FORMATS)
def test_no_format_is_written_by_the_classes_of_the_devices_file(name):
    live = {"DeviceList", *DeviceList.model_json_schema()["$defs"]}
    assert {"Device", "Link", "Runtime"} <= live
    assert live.isdisjoint(FORMATS[name].model_json_schema(mode="serialization").get("$defs", {}))


@pytest.mark.parametrize(("live", "stored"), [(Runtime, StoredRuntime), (Link, StoredLink)])
def test_plans_and_cost_tables_store_every_field(live, stored):
    fix = "Store the new field too: only where it is set, and then under a new format_version of plans and cost tables."
    assert live.model_fields.keys() == stored.model_fields.keys(), fix


@pytest.mark.parametrize(
    ("live", "stored", "required"),
    [
        (Device, StoredDevice, {"name": "npu"}),
        (Link, StoredLink, {"gb_per_s": 1}),
        (OpRule, StoredOpRule, {"op": "Conv"}),
        (Answers, StoredAnswers, {"provider": "qnn", "version": "1", "model_sha256": "0"}),
    ],
)
def test_what_a_problem_leaves_out_means_the_same_when_it_is_read(live, stored, required):
    assert live(**stored(**required).model_dump()) == live(**required)


def test_so_does_an_option_that_it_leaves_out(problem):
    assert problem.options == parse_options(PlanOptions, StoredOptions().model_dump())


def test_a_field_that_a_runtime_gains_is_not_written_by_accident():
    class LaterRuntime(Runtime):
        arena: bool = True

    def written(runtime):
        table = CostTable(format_version=1, kinds=[KindCosts(kind="npu", runtime=runtime)])
        return PlannedInstance(name="npu", device="npu", runtime=runtime).model_dump_json(), table_json(table)

    assert written(LaterRuntime(threads=2)) == written(Runtime(threads=2))


@pytest.fixture
def problem(tmp_path):
    partita.partition(chain("stored"), DEVICES, out=tmp_path / "bundle")
    return open_plan(tmp_path / "bundle").problem


class LaterOptions(PlanOptions):
    later_option: Annotated[bool, Option("", "An option of a later release.", default=False)]


class LaterDevice(Device):
    later_field: list[str] = []


class LaterDeviceList(DeviceList):
    devices: list[LaterDevice]


def as_a_later_release(problem, later_option=False, later_field=()):
    """The bytes of `problem.json` from a release that has one more option and one more field of a device."""
    devices = [LaterDevice(**dict(device), later_field=later_field) for device in problem.devices.devices]
    later = Problem(
        problem.graph, LaterDeviceList(devices=devices), problem.costs, problem.options | {"later_option": later_option}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(problem_file, "PlanOptions", LaterOptions)
        patch.setattr(problem_file, "DeviceList", LaterDeviceList)
        stored = problem_file.dump_problem(later)
        loaded = problem_file.load_problem(stored)
    assert (loaded.options, loaded.devices) == (later.options, later.devices)
    return stored


def test_an_option_or_a_field_that_is_not_used_changes_no_byte(problem, tmp_path):
    assert as_a_later_release(problem) == (tmp_path / "bundle" / "problem.json").read_bytes()


@pytest.mark.parametrize("used", [{"later_option": True}, {"later_field": ["float16"]}], ids=str)
def test_one_that_is_used_asks_for_an_upgrade(problem, tmp_path, used):
    stored, plan = as_a_later_release(problem, **used), json.loads((tmp_path / "bundle" / "plan.json").read_text())
    # Releases that read only format 1 go by this number.
    assert json.loads(stored)["format_version"] == 2
    (tmp_path / "bundle" / "problem.json").write_bytes(stored)
    plan["sha256"]["problem.json"] = hashlib.sha256(stored).hexdigest()
    command.write_json(tmp_path / "bundle" / "plan.json", plan)
    with pytest.raises(partita.PartitaError, match=f'(?s)Upgrade to read it.*"{next(iter(used))}"') as refused:
        partita.explain(tmp_path / "bundle")
    assert refused.value.code == "newer-format"


if __name__ == "__main__":
    earlier = json.loads(RELEASED.read_text()) if RELEASED.exists() else {}
    schemas = {name: keys_of(model) | earlier.get(name, {}) for name, model in FORMATS.items()}
    RELEASED.write_text(json.dumps(schemas, indent=1, sort_keys=True) + "\n")
