"""To rewrite the published schemas, run `python -m tests.formats.test_plan_schemas`."""

import json
from pathlib import Path

import jsonschema
import pytest

from partita.bundles.problem_schema import StoredProblem
from partita.modelgraph.json_graph import JsonGraph
from partita.planning.plan import Plan
from tests.support.command import partita

SCHEMAS = Path(__file__).parents[2] / "docs" / "schemas"
MODELS = {"plan": Plan, "graph": JsonGraph, "problem": StoredProblem}


def schema_of(name):
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **MODELS[name].model_json_schema()}


def published(name):
    return json.loads((SCHEMAS / f"{name}.schema.json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_the_published_schema_is_current(name):
    assert published(name) == schema_of(name), __doc__


@pytest.mark.slow
def test_the_examples_meet_them(tmp_path):
    assert partita("example", tmp_path).status == 0
    jsonschema.validate(json.loads((tmp_path / "bundle" / "plan.json").read_text()), published("plan"))
    jsonschema.validate(json.loads((tmp_path / "two-branches.graph.json").read_text()), published("graph"))


if __name__ == "__main__":
    for name in MODELS:
        (SCHEMAS / f"{name}.schema.json").write_text(json.dumps(schema_of(name), indent=2) + "\n")
