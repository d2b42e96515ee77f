import json
import pickle

import pytest
import yaml

from partita import ModelPartitioner, Placement, Plan, partition
from tests.support.json_graphs import CPU, chain


@pytest.mark.parametrize("name", ["latency", "throughput"])
def test_an_objective_is_its_name_to_plug_ins_and_in_every_dump(name):
    seen = []

    class Watching(ModelPartitioner):
        name = "watching"

        def place(self, problem):
            seen.append(problem.objective)
            return Placement({node.name: "cpu" for node in problem.nodes})

    plan = partition(chain("a"), [CPU], partitioner=Watching(), objective=name)
    for objective in (*seen, plan.objective, pickle.loads(pickle.dumps(plan.objective))):
        assert (objective, {name: 1}[objective], f"{objective}", repr(objective)) == (name, 1, name, repr(name))
    assert len(seen) == 1
    assert partition(chain("a"), [CPU], objective=plan.objective).objective == name
    assert json.loads(plan.model_dump_json())["objective"] == name
    assert yaml.safe_dump(plan.model_dump(include={"objective"})) == f"objective: {name}\n"


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_a_schema_lists_the_names_in_place(mode):
    described = Plan.model_json_schema(mode=mode)["properties"]["objective"]
    assert (described["type"], described["enum"]) == ("string", ["latency", "throughput"])
