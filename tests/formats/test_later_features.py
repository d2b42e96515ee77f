"""Samples with state, variants, compiled pieces, saved answers and sweep jobs. `later_features.py` made them."""

import json
import shutil
import zipfile

import numpy as np
import onnxruntime
import pytest

import partita
from partita.bundles.problem_file import dump_problem, load_problem
from tests.formats.later_features import MODELS, SAMPLES
from tests.support.decoders import cache_of, carrying_state
from tests.support.onnx_models import saved
from tests.support.providers import require
from tests.support.server import Server
from tests.support.stored_samples import holds, reasons

pytestmark = pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*/later-features")), ids=lambda at: at.parent.name)
each_bundle = pytest.mark.parametrize("name", [*MODELS, "answers"])


@each_bundle
def test_nothing_in_a_plan_or_its_problems_is_lost(sample, name):
    with zipfile.ZipFile(sample / f"{name}.zip") as bundle:
        plan = json.loads(bundle.read("plan.json"))
        problems = [bundle.read(file) for file in bundle.namelist() if file.endswith("problem.json")]
    assert holds(json.loads(partita.load_plan(sample / f"{name}.zip").to_json()), plan)
    assert len(problems) == (len(plan["variants"]) or 1)
    for stored in problems:
        assert holds(json.loads(dump_problem(load_problem(stored))), json.loads(stored))


@each_bundle
def test_a_bundle_is_explained_as_it_was(sample, name):
    def of_each_variant(explanation):
        return [reasons(each) for each in (explanation, *explanation["variants"].values())]

    explanation = partita.explain(sample / f"{name}.zip").model_dump(mode="json")
    assert of_each_variant(explanation) == of_each_variant(json.loads((sample / "explained.json").read_text())[name])


def test_a_growing_cache_is_carried_up_to_its_limit(sample):
    bundle = sample / "growing-state.zip"
    plan, whole = partita.load_plan(bundle), onnxruntime.InferenceSession(MODELS["growing-state"].SerializeToString())
    expected = carrying_state(whole, plan, cache_of(plan, 0))
    with partita.Executor.open(bundle) as executor, executor.sequence() as sequence:
        for tokens in ([3, 14, 15], [9], [2]):
            feed = {"input_ids": np.array([tokens])}
            np.testing.assert_allclose(sequence.run(feed)["logits"], expected(feed)["logits"], rtol=1e-3, atol=1e-3)
        with pytest.raises(partita.PartitaError, match="8"):
            sequence.run({"input_ids": np.zeros((1, 9), np.int64)})


def test_each_variant_verifies(sample, tmp_path):
    result = partita.verify(sample / "variants.zip", saved(MODELS["variants"], tmp_path))
    assert {name: each.ok for name, each in result.variants.items()} == {"prompt": True, "token": True}


def test_saved_answers_give_the_same_pieces_and_still_confirm_them(sample, tmp_path):
    plan = partita.partition(saved(MODELS["compiled"], tmp_path), sample / "probed.yaml")
    stored = partita.load_plan(sample / "answers.zip")
    assert [(each.device, each.nodes) for each in plan.subgraphs] == [(s.device, s.nodes) for s in stored.subgraphs]
    assert not [warning for warning in plan.warnings if "partita probe" in warning]


@pytest.mark.slow
def test_compiled_pieces_run_on_the_provider_that_compiled_them(sample, tmp_path):
    require("qnn")
    bundle = sample / "compiled.zip"
    if partita.load_plan(bundle).instances[0].compiled.version != pytest.importorskip("onnxruntime_qnn").__version__:
        pytest.skip("Another version of the provider compiled it.")
    assert partita.verify(bundle, saved(MODELS["compiled"], tmp_path)).ok


@pytest.mark.slow
def test_sweeps_and_plans_with_variants_outlive_a_killed_server(sample, tmp_path):
    shutil.unpack_archive(sample / "data.zip", tmp_path / "data")
    jobs = json.loads((sample / "jobs.json").read_text())
    with Server(tmp_path) as server:
        for job in jobs["finished"].values():
            assert holds(server.ended(job["id"]), job)
        sweep, plan = (server.ended(jobs["waiting"][name]) for name in ("sweep", "plan"))
        listed = {each["id"]: each["sizes"]["variants"] for each in server.http.get("/v1/partitions").json()["items"]}
        assert server.http.get(f"/v1/partitions/{plan['plan_id']}").json()["state"]
    assert sweep["sweep"]["least"] == [{"npu.count": 2}]
    assert listed == {
        jobs["finished"]["plan"]["plan_id"]: {"prompt": {"length": 4}, "token": {"length": 1}},
        plan["plan_id"]: {"prompt": {"length": 4}, "token": {"length": 2}},
    }
