"""The CI recipes, as a fork's pull request runs them: with none of the repository's variables or secrets."""

import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import yaml

from tests.support.command import partita
from tests.support.http_requests import DEVICES_FILE, layers
from tests.support.server import shared_server

RECIPES = Path(__file__).parents[2] / "docker" / "recipes"
# `docker run` without a container: it refuses an empty image name, and gives what follows it to the command.
DOCKER = 'docker() { shift 6; test -n "$1" && shift && "$PYTHON" -m partita "$@"; }'


@pytest.mark.slow
def test_the_github_recipe_passes_its_gates_through_a_server(tmp_path):
    workflow = yaml.safe_load(
        re.sub(r"\$\{\{ (vars|secrets)\.\w+ }}", "''", (RECIPES / "github-actions.yml").read_text())
    )
    [step] = [each for each in workflow["jobs"]["partition"]["steps"] if "docker run" in each.get("run", "")]
    model, devices = tmp_path / "model.onnx", tmp_path / "devices.yaml"
    onnx.save(layers("recipe"), model)
    devices.write_text(DEVICES_FILE)
    assert partita("partition", model, "--devices", devices, "--out", tmp_path / "baseline").status == 0
    variables = {**os.environ, "PYTHON": sys.executable, **workflow.get("env", {}), **step.get("env", {})}
    script = f"{DOCKER}\n{step['run'].strip()} --server {shared_server().url}"
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=variables, check=True)
    assert "baseline" in (tmp_path / "gates.md").read_text()


def test_the_github_recipes_actions_run_on_node_24():
    first_on_node_24 = {"checkout": 5, "upload-artifact": 6}
    versions = dict(re.findall(r"uses: actions/([\w-]+)@v(\d+)", (RECIPES / "github-actions.yml").read_text()))
    assert versions.keys() == first_on_node_24.keys()
    assert all(int(versions[name]) >= first for name, first in first_on_node_24.items())


def test_the_image_installs_an_init_and_starts_with_it():
    # docker/check.sh sees it reap an orphan.
    dockerfile = (RECIPES.parent / "Dockerfile").read_text()
    assert re.search(
        r'apt-get install [^&]* tini .*^ENTRYPOINT \["tini", .*"partita"]', dockerfile, re.DOTALL | re.MULTILINE
    )


def test_the_gitlab_recipe_defines_every_variable_that_it_reads():
    text = (RECIPES / "gitlab-ci.yml").read_text()
    assert set(re.findall(r"\$(\w+)", text)) == yaml.safe_load(text)["partition"]["variables"].keys()
