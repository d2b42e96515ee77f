"""What programs may rely on. A later release may add to these lists, and never take from them."""

import inspect
import subprocess
import sys
from operator import attrgetter

import pytest

import partita

CLASSES = "Executor ModelPartitioner PartitaError Placement Plan Problem RewriteRule"
FUNCTIONS = "bench compare compile costs diff explain export load_plan partition probe profile report run sweep verify"
# What stands before a * may be passed by position.
SIGNATURES = {
    "bench": "bundle model inputs * seconds in_flight progress options",
    "compare": "model devices * partitioner progress options",
    "compile": "bundle out * provider_option custom_ops progress",
    "costs": "tables * profile model kind provider out options",
    "diff": "before after *",
    "explain": "bundle node * advice replan progress",
    "load_plan": "bundle *",
    "partition": "model devices * partitioner out junit markdown server progress options",
    "probe": "model devices * out partitioner progress options",
    "profile": "model devices inputs * out seconds custom_ops provider_option progress options",
    "report": "bundle out * format nodes title progress",
    "run": "bundle inputs * out options",
    "sweep": "model devices * vary partitioner out progress options",
    "verify": "bundle model inputs * fuser rtol atol max_error min_cosine min_sqnr_db min_top_k top_k save_repro "
    "custom_ops provider_option progress",
    "Executor.open": "bundle * fuser executor in_flight custom_ops trace engine ray_address on_trace "
    "provider_option on_warning",
    "Executor.run": "self feed * cancel",
    "Executor.stream": "self feeds * in_flight",
    "ModelPartitioner.place": "self problem *",
    "Placement": "instances subgraphs *",
    "Plan.to_networkx": "self *",
    "Problem.candidates": "self node *",
    "Problem.launch_ms": "self instance *",
    "Problem.limits": "self instance *",
    "Problem.move_ms": "self tensor instance *",
    "Problem.price": "self placement *",
    "Problem.tensor_bytes": "self tensor *",
    "Problem.time_ms": "self node instance *",
    "Problem.to_networkx": "self *",
    "Problem.weight_bytes": "self node *",
    "RewriteRule": "name op build max_error *",
}


def test_the_public_names():
    assert dir(partita) == sorted(partita.__all__) == [*CLASSES.split(), *FUNCTIONS.split()]
    assert all(inspect.isclass(getattr(partita, name)) for name in CLASSES.split())
    assert all(inspect.isfunction(getattr(partita, name)) for name in FUNCTIONS.split())


@pytest.mark.parametrize("name", SIGNATURES)
def test_their_arguments(name):
    positional, keywords = (words.split() for words in SIGNATURES[name].split("*"))
    parameters = inspect.signature(attrgetter(name)(partita)).parameters
    assert [key for key, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD] == positional
    assert parameters.keys() >= set(keywords)


@pytest.mark.slow
def test_a_json_graph_is_planned_without_onnx():
    script = (
        "import sys; from partita import ModelPartitioner, Problem, partition\n"
        "partition({'inputs': ['x'], 'outputs': ['x'], 'nodes': []}, 'nnapi')\n"
        "print({'onnx', 'onnxruntime'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
