"""What programs may rely on. A later release may add to these lists, and never take from them."""

import dataclasses
import inspect
import subprocess
import sys

import pytest

import partita


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def test_the_public_names():
    assert dir(partita) == ["Executor", "ModelPartitioner", "PartitaError", "Placement", "Problem", "RewriteRule"]
    assert all(isinstance(getattr(partita, name), type) for name in partita.__all__)


def test_their_arguments():
    assert parameters(partita.ModelPartitioner.place) == ["problem"]
    assert [field.name for field in dataclasses.fields(partita.Placement)] == ["instances", "subgraphs"]
    assert parameters(partita.RewriteRule) == ["name", "op", "build", "max_error"]
    assert parameters(partita.Problem.candidates) == ["node"]
    assert parameters(partita.Problem.price) == ["placement"]
    assert parameters(partita.Executor.run) == ["feed"]
    assert parameters(partita.Executor.stream) == ["feeds", "in_flight"]
    assert parameters(partita.Executor.open) == [
        *("bundle", "fuser", "executor", "in_flight", "custom_ops", "trace", "engine", "ray_address")
    ]


@pytest.mark.slow
def test_names_load_lazily():
    script = (
        "import sys; from partita import ModelPartitioner, Problem; print({'onnx', 'onnxruntime'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
