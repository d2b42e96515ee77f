import numpy as np
import onnx
import pytest
from onnx import helper

import partita
from partita.modelgraph.onnx_model.random_operators import RANDOM_OPERATORS, give_seed, may_be_random
from partita.runtime.operator_schemas import runtime_schemas
from tests.support.bundles import bundle_of, devices_for
from tests.support.onnx_models import model_from


def test_the_list_has_every_operator_that_takes_a_seed():
    found = {}
    for schema in [*onnx.defs.get_all_schemas(), *runtime_schemas()]:
        if "seed" in schema.attributes and schema.name != "MurmurHash3":
            found[schema.name] = schema.domain, {"FLOAT": float, "INT": int}[schema.attributes["seed"].type.name]
        elif any(each.name == "seed" for each in schema.inputs):
            found[schema.name] = schema.domain, type(None)
    assert {name: (domain, type(seed)) for name, (domain, seed) in RANDOM_OPERATORS.items()} == found


@pytest.mark.parametrize(("mode", "is_random"), [(None, True), (np.array(True), True), (np.array(False), False)])
def test_dropout_is_random_only_if_it_may_be_training(mode, is_random):
    assert may_be_random(helper.make_node("Dropout", ["x", "", "mode"], ["y"]), [None, None, mode]) == is_random
    assert not may_be_random(helper.make_node("Dropout", ["x", "ratio"], ["y"]))


def test_only_a_node_that_takes_a_seed_and_has_none_is_given_one():
    nodes = [
        helper.make_node("Bernoulli", ["x"], ["y"]),
        helper.make_node("Bernoulli", ["x"], ["y"], seed=5.0),
        helper.make_node("Bernoulli", ["x"], ["y"], domain="acme"),
        helper.make_node("Sampling", ["x"], ["y"], domain="com.microsoft"),
    ]
    for node in nodes:
        give_seed(node)
    assert [[each.f for each in node.attribute] for node in nodes] == [[1], [5], [], []]


def test_a_training_dropout_verifies(tmp_path):
    text = "g (float[99] x) => (float[99] y) { n = Neg(x) y = Dropout(n, ratio, training) }"
    model = model_from(text, ratio=np.float32(0.5), training=True)
    result = partita.verify(bundle_of(tmp_path, model, devices_for(["Neg"])), model)
    assert (result.ok, result.random_operators) == (True, ["Dropout"])
