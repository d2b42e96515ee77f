"""Inference through control-flow bodies and model-local functions."""

from collections.abc import Sequence

from onnx import TensorProto

from partita.basics.errors import InputError, quoted
from partita.modelgraph.onnx_model.program import Step
from partita.modelgraph.onnx_model.shapes.facts import UNKNOWN, Fact, common, rank_only
from partita.modelgraph.onnx_model.shapes.scope import BodyRunner, Scope, declared_fact
from partita.modelgraph.onnx_model.shapes.symbolic import Size

_MAX_DEPTH = 100
_LOOP_ROUNDS = 3
BRANCHES_MAY_DIFFER = 11
"""The first opset in which the branches of an If may give different shapes."""


def infer(inference: BodyRunner, step: Step, scope: Scope) -> list[Fact] | None:
    """The results of a node that holds or calls graphs, or None to leave them to its schema."""
    if scope.depth > _MAX_DEPTH:
        message = f"Operator {quoted(step.op)} calls itself, or nests over {_MAX_DEPTH} levels deep. Flatten it."
        raise InputError("too-deep", message, "model")
    operands = [fact or UNKNOWN for fact in scope.operands(step)]
    results = None
    if function := inference.program.function_of(step):
        body, opsets = scope.functions.bind(function, step, inference.program.opsets)
        known = dict.fromkeys(body.captures, UNKNOWN) | dict(zip(body.inputs, operands, strict=False))
        scope.inner[step] = [inference.run(body, opsets, dict.fromkeys(body.inputs, UNKNOWN) | known, scope.depth + 1)]
        results = scope.inner[step][0].outputs
    elif step.op == "If" and len(step.bodies) == 2 and operands:
        results = _if(inference, step, scope, operands[0])
    elif step.op == "Loop" and set(step.bodies) == {"body"} and len(operands) >= 2:
        results = _loop(inference, step, scope, operands[2:])
    elif step.op == "Scan" and set(step.bodies) == {"body"} and scope.opsets.get("", 0) >= 9:
        results = _scan(inference, step, scope, operands)
    elif step.bodies:
        scope.inner[step] = [inference.run_inner(body, (), scope) for body in step.bodies.values()]
    if results is None:
        return None
    padded = [*results, *[UNKNOWN] * len(step.outputs)][: len(step.outputs)]
    return [fact._replace(constant=False) for fact in padded]


def chosen_branch(condition: Fact) -> str | None:
    if condition.numbers is None or condition.numbers.size != 1:
        return None
    return "then_branch" if condition.numbers.item() else "else_branch"


def branches_differ(branches: Sequence[Scope]) -> bool:
    return len({tuple(fact.shape for fact in branch.outputs) for branch in branches}) > 1


def _if(inference: BodyRunner, step: Step, scope: Scope, condition: Fact) -> list[Fact]:
    branches = {name: inference.run_inner(body, (), scope) for name, body in step.bodies.items()}
    scope.inner[step] = list(branches.values())
    if scope.opsets.get("", 0) < BRANCHES_MAY_DIFFER and branches_differ(scope.inner[step]):
        scope.irregular.add(step.name)
    merged = [common(*pair) for pair in zip(*(branch.outputs for branch in branches.values()), strict=False)]
    chosen = branches.get(chosen_branch(condition) or "")
    if chosen is None:
        return merged
    # A sequence takes the type of both: it is optional if either branch says so.
    return [both if both.container else fact for fact, both in zip(chosen.outputs, merged, strict=False)]


def _loop(inference: BodyRunner, step: Step, scope: Scope, initial: list[Fact]) -> list[Fact]:
    """Carried tensors may change shape, so their facts are weakened until a round keeps them."""
    body = step.bodies["body"]
    carried = [Fact(fact.dtype, fact.shape, container=fact.container) for fact in initial]
    # Few rounds in inner loops, or the work would grow exponentially with the depth.
    for rounds_left in range(_LOOP_ROUNDS if scope.depth < 3 else 0, -1, -1):
        if not rounds_left:
            carried = [common(fact, UNKNOWN) for fact in carried]
        counters = [Fact(TensorProto.INT64), Fact(TensorProto.BOOL)]
        for position, name in enumerate(body.inputs[:2]):
            counters[position] = counters[position]._replace(shape=declared_fact(body, name).shape)
        inner = inference.run_inner(body, [*counters, *carried], scope)
        following = [*inner.outputs[1:], *[UNKNOWN] * len(carried)]
        weakened = [common(*pair) for pair in zip(carried, following, strict=False)]
        if weakened == carried:
            break
        carried = weakened
    scope.inner[step] = [inner]
    rows = inner.outputs[1 + len(carried) :]
    if rows and not _runs_once(*scope.operands(step)[:2]):
        # With no round, onnxruntime makes an empty tensor of the shape that its own inference found for the body.
        scope.irregular.add(step.name)
        declared = (declared_fact(body, name).shape for name in body.outputs[1 + len(carried) :])
        rows = [
            rank_only(row) if row.shape is not None and len(row.shape) == len(shape or ()) else Fact(row.dtype)
            for row, shape in zip(rows, declared, strict=True)
        ]
    return [*carried, *(_stacked(row, 0, None) for row in rows)]


def _runs_once(*limits: Fact | None) -> bool:
    """Of a Loop with this trip count and condition."""
    return all(fact.numbers is not None and (fact.numbers > 0).all() for fact in limits if fact)


def _scan(inference: BodyRunner, step: Step, scope: Scope, operands: list[Fact]) -> list[Fact]:
    states = len(operands) - step.attribute("num_scan_inputs", 0)
    inputs = [Fact(fact.dtype, fact.shape) for fact in operands[:states]]
    input_axes, output_axes = (dict(enumerate(step.attribute(f"scan_{k}_axes", []))) for k in ("input", "output"))
    length: Size = None
    for position, fact in enumerate(operands[states:]):
        sizes, axis = list(fact.shape or ()), input_axes.get(position, 0)
        if -len(sizes) <= axis < len(sizes):
            length = sizes.pop(axis)
            inputs.append(Fact(fact.dtype, tuple(sizes)))
        else:
            inputs.append(Fact(fact.dtype))
    inner = inference.run_inner(step.bodies["body"], inputs, scope)
    scope.inner[step] = [inner]
    stacked = enumerate(inner.outputs[states:])
    return [*inputs[:states], *(_stacked(f, output_axes.get(index, 0), length) for index, f in stacked)]


def _stacked(fact: Fact, axis: int, length: Size) -> Fact:
    if fact.shape is None:
        return Fact(fact.dtype)
    axis %= len(fact.shape) + 1
    return Fact(fact.dtype, (*fact.shape[:axis], length, *fact.shape[axis:]))
