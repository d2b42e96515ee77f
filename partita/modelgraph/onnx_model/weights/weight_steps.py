"""Finds the nodes that depend on weights alone. It reads no weight."""

from collections.abc import Collection

from partita.modelgraph.onnx_model.program import Step
from partita.modelgraph.onnx_model.shapes.lone_node import is_random
from partita.modelgraph.onnx_model.shapes.runtime_inference import has_kernel
from partita.modelgraph.onnx_model.shapes.scope import Scope


def mark_weights(scope: Scope) -> set[Step]:
    """The main graph's steps whose results are weights. Their facts become `constant`."""
    steps, facts = scope.body.steps, scope.facts
    checked = _checked_on_loading(scope)
    ordinary = {step for step in steps if not checked.isdisjoint(step.outputs)}
    while True:
        found, made = set[Step](), set[str]()
        for step in steps:
            is_fixed = step not in ordinary and all(facts[name].constant or name in made for name in step.reads)
            if is_fixed and _can_be_computed(step, scope):
                found.add(step)
                made.update(filter(None, step.outputs))
        if not (leaking := _leaking(found, scope)):
            break
        ordinary |= leaking
    for name in made:
        facts[name] = facts[name]._replace(constant=True)
    return found


def _checked_on_loading(scope: Scope) -> set[str]:
    """Operands that onnxruntime's kernel takes, but that ONNX's inference may refuse once it sees them as constants."""
    refused = {name for step in scope.body.steps if step.name in scope.failures for name in step.reads}
    # Before opset 11 it refuses negative indices, and a weight's values aren't known here.
    is_old = scope.opsets.get("", 0) < 11
    return refused | {name for step in scope.body.steps if is_old and step.op == "OneHot" for name in step.inputs[:1]}


def _leaking(found: Collection[Step], scope: Scope) -> set[Step]:
    """An initializer can't hold a sequence, so one is a weight only on the way to a tensor."""
    writers = {name: step for step in found for name in step.outputs if name and scope.facts[name].container}
    if not writers:
        return set()
    leaking, needed = set[Step](), set(scope.body.outputs)
    for step in reversed(scope.body.steps):
        if any(name in needed and name in writers for name in step.outputs):
            leaking.add(step)
        if step in leaking or step not in found:
            needed.update(step.reads)
    return leaking


def _can_be_computed(step: Step, scope: Scope) -> bool:
    """Whether onnxruntime runs it on the CPU, with the same result each time."""
    results = [fact for fact in scope.results(step) if fact]
    if step.name in scope.failures or is_random(step.proto, scope.operands(step)):
        return False
    if not all(fact.is_typed for fact in results):
        return False
    if step in scope.inner:
        return all(_can_be_computed(each, inner) for inner in scope.inner[step] for each in inner.body.steps)
    if step.bodies:
        return False
    if all(fact.numbers is not None for fact in results):
        return True
    return has_kernel(step.proto, scope.facts, scope.opsets.get(step.op.rpartition(":")[0], 1))
