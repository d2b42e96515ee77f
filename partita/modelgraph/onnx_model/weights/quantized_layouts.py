"""Rearranges a quantized weight before it is dequantized, where the model does so after.

The values are the same. The DequantizeLinear is then next to its reader, so the two can be a quantized unit, and the
weight stays quantized on a device that lacks the Transpose.
"""

import math
from collections import Counter
from dataclasses import replace

from onnx import NodeProto, helper

from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE
from partita.modelgraph.onnx_model.program import Names, Program, Step, read_step, tensor_names
from partita.modelgraph.onnx_model.shapes.facts import Fact
from partita.modelgraph.onnx_model.shapes.runtime_inference import has_kernel
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.simplifier import renamed

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SELECTIONS = ("Slice", "Split", "Gather", "Tile", "Expand")
REARRANGING = ("Transpose", *_RESHAPES, *_SELECTIONS)
"""Each value of their results is one of their first input's."""
_ONE_SCALE = -1


def dequantized_last(program: Program, scope: Scope, weight_steps: set[Step]) -> Program:
    """It updates `scope` and `weight_steps` to match the program that it returns."""
    if not any(step.op in DEQUANTIZE for step in weight_steps):
        return program
    main, facts = program.main, scope.facts
    tensors, nodes = Names(tensor_names(main)), Names([*(step.name for step in main.steps), *program.removed])
    readers = Counter([*main.outputs, *(name for step in main.steps for name in step.reads)])
    converters: dict[str, Step] = {}
    steps: dict[Step, None] = {}
    for step in main.steps:
        source = converters.get(step.inputs[0]) if step in weight_steps and step.inputs else None
        axis = _axis_after(source, step, scope) if source else None
        new = [step]
        if source and axis is not None:
            integers = {name: tensors.fresh(f"{name}_quantized") for name in step.outputs if name}
            moved = renamed(step.proto, {**integers, step.inputs[0]: source.inputs[0]})
            if has_kernel(moved, facts, scope.opsets[""]):
                new = [read_step(moved, step.name, step.origins)]
                readers[step.inputs[0]] -= 1
                for name, quantized in integers.items():
                    facts[quantized] = Fact(facts[source.inputs[0]].dtype, facts[name].shape, constant=True)
                    node = _converter(source.proto, quantized, name, axis)
                    if not readers[step.inputs[0]] and source in steps:
                        del steps[source]
                        new.append(read_step(node, source.name, source.origins))
                    else:
                        new.append(read_step(node, nodes.fresh(source.name), source.origins or (source.name,)))
                weight_steps.update(new)
        steps |= dict.fromkeys(new)
        converters |= {each.outputs[0]: each for each in new if each.op in DEQUANTIZE and each in weight_steps}
    weight_steps.intersection_update(steps)
    scope.body = replace(main, steps=list(steps))
    return replace(program, main=scope.body)


def _axis_after(source: Step, step: Step, scope: Scope) -> int | None:
    """The axis of `step`'s result that the scales then lie along. None if the two can't change places."""
    if step.op not in REARRANGING or source.attribute("block_size"):
        return None
    before, scales = (scope.facts[name].static_shape for name in source.inputs[:2])
    if scales in ((), (1,)):
        return _ONE_SCALE
    after = scope.facts[step.outputs[0]].static_shape if step.outputs[0] else None
    if not before or not after or step.op in _SELECTIONS:
        return None
    axis = source.attribute("axis", 1) % len(before)
    if step.op == "Transpose":
        order = step.attribute("perm", list(reversed(range(len(before)))))
        return order.index(axis) if axis in order else None
    place = (math.prod(before[:axis]), before[axis])
    return next((new for new, size in enumerate(after) if (math.prod(after[:new]), size) == place), None)


def _converter(source: NodeProto, quantized: str, result: str, axis: int) -> NodeProto:
    node = helper.make_node(source.op_type, [quantized, *source.input[1:]], [result], domain=source.domain or None)
    node.attribute.extend(attribute for attribute in source.attribute if attribute.name != "axis")
    if axis != _ONE_SCALE:
        node.attribute.append(helper.make_attribute("axis", axis))
    return node
