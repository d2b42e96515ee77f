"""Measures the computed weights whose size depends on values, since a memory limit can't rest on a guess."""

import math
from collections.abc import Collection
from contextlib import suppress

from partita.basics.errors import InputError
from partita.modelgraph.onnx_model.program import Program, Step
from partita.modelgraph.onnx_model.shapes.facts import Fact
from partita.modelgraph.onnx_model.shapes.lone_node import MAX_TRIED_ELEMENTS
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.weights.weight_values import WeightValues


def measured_weights(program: Program, scope: Scope, weight_steps: Collection[Step]) -> dict[str, Fact]:
    """The first tensor of open size on each path, which is computed unless a large one leads to it."""
    facts = scope.facts
    steps = [step for step in program.main.steps if step in weight_steps]
    values = WeightValues(program, facts, steps)
    found: dict[str, Fact] = {}
    blocked: set[str] = set()
    for step in steps:
        is_large = any(math.prod(facts[name].static_shape or ()) > MAX_TRIED_ELEMENTS for name in step.reads)
        if is_large or not blocked.isdisjoint(step.reads):
            blocked.update(step.outputs)
            continue
        for name in filter(None, step.outputs):
            if facts[name].static_shape is None and not facts[name].container:
                blocked.add(name)
                with suppress(InputError):  # It is reported if a piece must store the weight.
                    found[name] = Fact(facts[name].dtype, values.array(name).shape)
    return found
