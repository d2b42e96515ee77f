"""Ray's tests are in ray_cases.py, and run in a network namespace that has only loopback."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.loopback import isolated_python
from tests.support.bundles import bundle_of, devices_for, layers, npz
from tests.support.command import partita

pytestmark = pytest.mark.slow


def test_in_a_namespace(tmp_path):
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the ray extra")
    python = isolated_python()
    if not python:
        pytest.skip("the system allows no network namespace")
    cases = Path(__file__).with_name("ray_cases.py")
    command = [*python, "pytest", "-xq", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}", cases]
    # Ray saves a token in the home folder.
    environment = {**os.environ, "HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    # gRPC's fork handlers can end the child that Ray's client server starts.
    environment["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr


def test_without_the_extra_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("partita.execution.ray_engine.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "ray", None)
    bundle = bundle_of(tmp_path, layers(), devices_for(["MatMul"]))
    inputs = npz(tmp_path / "in.npz", x=np.ones((1, 8), np.float32))
    outcome = partita("run", bundle, "--inputs", inputs, "--out", tmp_path / "out.npz", "--engine", "ray")
    assert outcome.status == 2
    assert "pip install '.[ray]'" in outcome.err
    assert not (tmp_path / "out.npz").exists()
