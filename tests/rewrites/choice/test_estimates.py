import pytest

from benchmarks.rewrite_models import lstm_tagger, mobilenet_v3
from partita.api.request import PartitionRequest
from partita.basics.progress import no_progress
from partita.devices.devices_file import devices_from
from partita.devices.presets import preset_operators
from partita.planning.inputs.instances import instances_of
from partita.rewrites.choice.estimates import rewritable_nodes
from partita.rewrites.choice.node_rewrites import NodeRewrites
from partita.rewrites.choice.user_constraints import UserConstraints
from tests.support.onnx_models import floats, model_from, npu, saved


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["nnapi", "coreml-mlprogram", "coreml-neuralnetwork"])
def test_the_estimate_is_what_rewriting_finds(tmp_path, preset):
    """It goes by operators' names, so under a preset's conditions it may promise more."""
    for proto in (mobilenet_v3(32), lstm_tagger(2, 4)):
        request = PartitionRequest(saved(proto, tmp_path), devices_from(npu(*sorted(preset_operators(preset)))))
        model, devices = request.read(), request.devices
        instances = instances_of(devices, request.problem(model.graph).costs, request.options)
        rewrites = NodeRewrites(
            model, devices, UserConstraints(model.graph, devices, instances, request.options), False, no_progress
        ).all
        assert rewrites
        assert rewritable_nodes(model.graph, devices.devices[0]).keys() == {
            rewrite.nodes[0].name for rewrite in rewrites
        }


def test_it_counts_the_nodes_that_a_form_brings_onto_the_device(tmp_path):
    text = "g (float[2,4,4] x) => (y) { [a] t = MatMul(x, w) [b] y = MatMul(t, x) }"
    devices = devices_from("coreml-neuralnetwork")
    graph = PartitionRequest(saved(model_from(text, w=floats(4, 4)), tmp_path), devices).read().graph
    assert rewritable_nodes(graph, devices.devices[0]) == {"a": "matmul-in-rank-2"}


def test_it_promises_nothing_that_the_device_cannot_do(tmp_path):
    model = model_from("g (float[n] x) => (float[n] y) { [a] t = HardSwish(x) [b] y = Erf(t) }")
    graph = PartitionRequest(saved(model, tmp_path), devices_from("nnapi")).read().graph

    def estimate(*ops, approximate=False, **fields):
        return set(rewritable_nodes(graph, devices_from(npu(*ops, **fields)).devices[0], approximate))

    assert estimate("Mul", "Add", "Tanh") == set()
    assert estimate("Mul", "Add", "Tanh", "Clip") == {"a"}
    assert estimate("Mul", "Add", "Tanh", approximate=True) == {"b"}
    assert estimate("Mul", "Add", "Clip", static_shapes_only=True) == set()
