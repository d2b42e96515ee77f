"""Inference through control-flow bodies and model-local functions."""

from collections.abc import Sequence
from itertools import zip_longest

from onnx import TensorProto

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.expanded_size import MAX_DEPTH, too_deep_error
from partita.modelgraph.onnx_model.shapes.scope import BodyRunner, Scope, declared_info
from partita.modelgraph.onnx_model.shapes.symbolic import Size
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, Shape, TensorInfo, common, rank_only

_LOOP_ROUNDS = 3
"""How often a Loop's body is inferred in search of stable shapes. After that only the types are kept."""
BRANCHES_MAY_DIFFER = 11
"""The first opset in which the branches of an If may give different shapes."""


def infer(inference: BodyRunner, node: ir.Node, scope: Scope) -> list[TensorInfo] | None:
    """Return the results of a node that holds or calls graphs, or None to leave them to its schema."""
    if scope.depth > MAX_DEPTH:
        raise too_deep_error(node.op)
    operands = [info or UNKNOWN for info in scope.operands(node)]
    results = None
    if function := inference.model.function_of(node):
        body, opsets = scope.functions.bind(function, node, inference.model.opsets)
        known = dict.fromkeys(body.captures, UNKNOWN) | dict(zip(body.inputs, operands, strict=False))
        scope.inner[node] = [inference.run(body, opsets, dict.fromkeys(body.inputs, UNKNOWN) | known, scope.depth + 1)]
        results = scope.inner[node][0].outputs
    elif node.op == "If" and len(node.bodies) == 2 and operands:
        results = _if(inference, node, scope, operands[0])
    elif node.op == "Loop" and set(node.bodies) == {"body"} and len(operands) >= 2:
        results = _loop(inference, node, scope, operands[2:])
    elif node.op == "Scan" and set(node.bodies) == {"body"} and scope.opsets.get("", 0) >= 9:
        results = _scan(inference, node, scope, operands)
    elif node.bodies:
        scope.inner[node] = [inference.run_inner(body, (), scope) for body in node.bodies.values()]
    if results is None:
        return None
    padded = [*results, *[UNKNOWN] * len(node.outputs)][: len(node.outputs)]
    return [info._replace(constant=False) for info in padded]


def chosen_branch(condition: TensorInfo) -> str | None:
    """Return the attribute name of the branch that an If takes, if the condition is known."""
    if condition.numbers is None or condition.numbers.size != 1:
        return None
    return "then_branch" if condition.numbers.item() else "else_branch"


def branches_differ(branches: Sequence[Scope]) -> bool:
    return len({tuple(info.shape for info in branch.outputs) for branch in branches}) > 1


def _if(inference: BodyRunner, node: ir.Node, scope: Scope, condition: TensorInfo) -> list[TensorInfo]:
    branches = {name: inference.run_inner(body, (), scope) for name, body in node.bodies.items()}
    scope.inner[node] = list(branches.values())
    if scope.opsets.get("", 0) < BRANCHES_MAY_DIFFER and branches_differ(scope.inner[node]):
        scope.nonconforming.add(node.name)
    merged = [common(*pair) for pair in zip(*(branch.outputs for branch in branches.values()), strict=False)]
    chosen = branches.get(chosen_branch(condition) or "")
    if chosen is None:
        return merged
    # A sequence takes the type of both: it is optional if either branch says so.
    return [both if both.container else info for info, both in zip(chosen.outputs, merged, strict=False)]


def _loop(inference: BodyRunner, node: ir.Node, scope: Scope, initial: list[TensorInfo]) -> list[TensorInfo]:
    """Infer a Loop by iterating to a fixed point.

    Carried tensors may change shape, so what is known of them is weakened until one more iteration keeps it.
    """
    body = node.bodies["body"]
    carried = [TensorInfo(info.dtype, info.shape, container=info.container) for info in initial]
    # Few rounds in inner loops, or the work would grow exponentially with the depth.
    for rounds_left in range(_LOOP_ROUNDS if scope.depth < 3 else 0, -1, -1):
        if not rounds_left:
            carried = [common(info, UNKNOWN) for info in carried]
        counters = [TensorInfo(TensorProto.INT64), TensorInfo(TensorProto.BOOL)]
        for position, name in enumerate(body.inputs[:2]):
            counters[position] = counters[position]._replace(shape=declared_info(body, name).shape)
        inner = inference.run_inner(body, [*counters, *carried], scope)
        following = [*inner.outputs[1:], *[UNKNOWN] * len(carried)]
        weakened = [common(*pair) for pair in zip(carried, following, strict=False)]
        if weakened == carried:
            break
        carried = weakened
    scope.inner[node] = [inner]
    rows = inner.outputs[1 + len(carried) :]
    if rows and not _runs_at_least_once(*scope.operands(node)[:2]):
        # With no iteration, onnxruntime makes an empty tensor of the shape that its own inference found for the body.
        scope.nonconforming.add(node.name)
        declared = [declared_info(body, name).shape for name in body.outputs[1 + len(carried) :]]
        if any(map(_has_undeclared_number, rows, declared)):
            scope.shape_sensitive.add(node.name)
        rows = [
            rank_only(row) if row.shape is not None and len(row.shape) == len(shape or ()) else TensorInfo(row.dtype)
            for row, shape in zip(rows, declared, strict=True)
        ]
    return [*carried, *(_stacked(row, 0, None) for row in rows)]


def _has_undeclared_number(row: TensorInfo, declared: Shape | None) -> bool:
    return any(
        isinstance(size, int) and size != stated for size, stated in zip_longest(row.shape or (), declared or ())
    )


def _runs_at_least_once(*limits: TensorInfo | None) -> bool:
    """Whether a Loop with this trip count and condition is sure to run its body."""
    return all(info.numbers is not None and (info.numbers > 0).all() for info in limits if info)


def _scan(inference: BodyRunner, node: ir.Node, scope: Scope, operands: list[TensorInfo]) -> list[TensorInfo]:
    states = len(operands) - node.attribute("num_scan_inputs", 0)
    inputs = [TensorInfo(info.dtype, info.shape) for info in operands[:states]]
    input_axes, output_axes = (dict(enumerate(node.attribute(f"scan_{k}_axes", []))) for k in ("input", "output"))
    length: Size = None
    for position, info in enumerate(operands[states:]):
        sizes, axis = list(info.shape or ()), input_axes.get(position, 0)
        if -len(sizes) <= axis < len(sizes):
            length = sizes.pop(axis)
            inputs.append(TensorInfo(info.dtype, tuple(sizes)))
        else:
            inputs.append(TensorInfo(info.dtype))
    inner = inference.run_inner(node.bodies["body"], inputs, scope)
    scope.inner[node] = [inner]
    stacked = enumerate(inner.outputs[states:])
    return [*inputs[:states], *(_stacked(each, output_axes.get(index, 0), length) for index, each in stacked)]


def _stacked(info: TensorInfo, axis: int, length: Size) -> TensorInfo:
    """Return the tensor that stacks `length` copies of `info` along a new axis."""
    if info.shape is None:
        return TensorInfo(info.dtype)
    axis %= len(info.shape) + 1
    return TensorInfo(info.dtype, (*info.shape[:axis], length, *info.shape[axis:]))
