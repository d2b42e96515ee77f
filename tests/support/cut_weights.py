"""Finds weights that cross a cut, from a bundle's pieces and indexes alone."""

import json

import onnx

_RANDOM = ("Random", "Bernoulli", "Multinomial")


def _nested(node):
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _nested(inner)


def weights_at_cuts(bundle):
    """The names of the tensors that pass between pieces, and that no input or random operator leads to."""
    plan = json.loads((bundle / "plan.json").read_text())
    varying, found = set(), []
    for subgraph in plan["subgraphs"]:
        inputs = zip(subgraph["input_names"], subgraph["input_indexes"], strict=True)
        live = {name for name, index in inputs if index < 0 or index in varying}
        for node in onnx.load(bundle / subgraph["file"], load_external_data=False).graph.node:
            if any(each.op_type.startswith(_RANDOM) or not live.isdisjoint(each.input) for each in _nested(node)):
                live.update(filter(None, node.output))
        for name, index in zip(subgraph["output_names"], subgraph["output_indexes"], strict=True):
            if index >= 0 and name in live:
                varying.add(index)
            elif index >= 0:
                found.append(name)
    return found
