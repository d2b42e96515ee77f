"""To rewrite the published schemas, run this file with Python."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from partita.api.examples import example_bytes
from partita.devices.cost_tables import CostTable
from partita.devices.presets import preset_file
from partita.devices.spec import PRESET_NAMES, DeviceList

ROOT = Path(__file__).parents[2]
MODELS = {"devices": DeviceList, "costs": CostTable}


def path_of(name):
    return ROOT / "docs" / "schemas" / f"{name}.schema.json"


def schema_of(name):
    schema = MODELS[name].model_json_schema()
    schema["properties"]["$schema"] = {"type": "string"}
    if name == "devices":
        schema["patternProperties"] = {"^x-": {"description": "Ignored: a place for YAML anchors."}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


@pytest.mark.parametrize("name", MODELS)
def test_the_published_schema_is_current(name):
    assert json.loads(path_of(name).read_text()) == schema_of(name), __doc__


@pytest.mark.slow
def test_the_devices_schema_takes_good_files_and_refuses_bad_ones():
    validator = jsonschema.Draft202012Validator(schema_of("devices"))
    for name in PRESET_NAMES:
        validator.validate(json.loads(json.dumps(yaml.safe_load(preset_file(name)))))
    validator.validate(json.loads(example_bytes("two-branches.devices.json")))
    validator.validate({"devices": [{"name": "npu", "max_weight_bytes": "8MiB"}]})
    for bad in ({"cuont": 2}, {"count": 0}, {"gflops": -1}, {"ops": [{"op": "Conv", "dtypes": ["float"]}]}):
        assert not validator.is_valid({"devices": [{"name": "npu", **bad}]}), bad


if __name__ == "__main__":
    for name in MODELS:
        path_of(name).write_text(json.dumps(schema_of(name), indent=2) + "\n")
