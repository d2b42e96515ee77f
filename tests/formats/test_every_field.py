"""Samples of released formats that use every field. `every_field.py` made them, and they are never rewritten."""

import dataclasses
import json
import shutil
import zipfile

import pytest

from partita.bundles.problem_file import dump_problem, load_problem
from partita.bundles.problem_schema import StoredCosts, StoredGraph, StoredNode, StoredTensor
from partita.devices.costs import DeviceCosts
from partita.modelgraph.graph import Graph, Node, Tensor
from tests.formats.every_field import GRAPH, LIMITED, MODELS, SAMPLES
from tests.support.command import partita, partition
from tests.support.onnx_models import CPU, saved
from tests.support.server import Server
from tests.support.stored_samples import holds, reasons

each_release = pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*/every-field")), ids=lambda at: at.parent.name)
each_bundle = pytest.mark.parametrize("name", [*MODELS, "graph"])


@pytest.mark.parametrize(
    ("kind", "schema"), [(Graph, StoredGraph), (Node, StoredNode), (Tensor, StoredTensor), (DeviceCosts, StoredCosts)]
)
def test_the_schema_stores_every_field_that_planning_has(kind, schema):
    # Only the joint graph of variants has counts, and it is never stored. The plan holds what the others decide.
    unstored = {"variant_counts", "growth", "cache", "part"}
    assert {field.name for field in dataclasses.fields(kind)} - unstored == schema.model_fields.keys()


@each_release
@each_bundle
def test_nothing_in_a_problem_is_lost(sample, name):
    with zipfile.ZipFile(sample / f"{name}.zip") as bundle:
        stored = bundle.read("problem.json")
    assert holds(json.loads(dump_problem(load_problem(stored))), json.loads(stored))


@each_release
@each_bundle
def test_a_bundle_is_explained_as_it_was(sample, name):
    explanation = partita("explain", sample / f"{name}.zip", "--json").json()
    assert reasons(explanation) == reasons(json.loads((sample / "explained.json").read_text())[name])
    assert explanation["advice"]["plan_id"] == explanation["plan_id"]


@pytest.mark.slow
@each_release
@each_bundle
def test_a_bundle_is_diffed_and_reported(sample, name, tmp_path):
    bundle = sample / f"{name}.zip"
    partition(saved(MODELS[name], tmp_path) if name in MODELS else GRAPH, [CPU], tmp_path / "on-the-cpu")
    assert partita("diff", bundle, bundle, "--json").json()["moved"] == []
    assert partita("diff", bundle, tmp_path / "on-the-cpu", "--json").json()["moved"]
    assert partita("report", bundle, "--out", tmp_path / "report.html").status == 0
    assert "npu" in (tmp_path / "report.html").read_text()


@each_release
@pytest.mark.parametrize("name", MODELS)
def test_a_bundle_verifies(sample, name, tmp_path):
    assert partita("verify", sample / f"{name}.zip", "--model", saved(MODELS[name], tmp_path)).status == 0


@each_release
def test_a_cost_table_prices_both_kinds_of_device(sample, tmp_path):
    flags = ["--value", "gain=0.5", "--costs", sample / "costs.json"]
    plan = partition(saved(MODELS["constrained"], tmp_path), [LIMITED, CPU], tmp_path / "new", *flags)
    assert [list(sources) for sources in plan["priced_by"].values()] == [["costs"], ["costs"]]


@pytest.mark.slow
@each_release
def test_jobs_that_a_killed_server_left_are_finished(sample, tmp_path):
    shutil.unpack_archive(sample / "data.zip", tmp_path / "data")
    with Server(tmp_path) as server:
        jobs = {name: server.ended(job) for name, job in json.loads((sample / "jobs.json").read_text()).items()}
        assert {job["state"] for job in jobs.values()} == {"succeeded"}
        plan = server.http.get(f"/v1/partitions/{jobs['form']['plan_id']}").json()
    assert [gate["gate"] for gate in jobs["form"]["gates"]] == ["max-subgraphs"]
    assert (plan["fixed_values"], list(plan["priced_by"]["npu"])) == ({"gain": 0.5}, ["costs"])
