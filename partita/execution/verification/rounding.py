"""Measures how far rounding alone moves the whole model's outputs.

Where the pieces may round otherwise than the model does, the model's own tensors get random errors of that size. What
this does to each output is what a right bundle may do to it: nothing to one that those tensors don't reach, and much to
one that amplifies them. The method is Monte Carlo arithmetic. Each trial takes a few times one run of the model.
"""

import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, shape_inference

from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dependencies import reached_from
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.modelgraph.onnx_model.protos import graphs_of, nested_nodes
from partita.planning.plan import Plan
from partita.runtime.comparison.differences import ValueDifference
from partita.runtime.comparison.similarity import Similarity
from partita.runtime.values import Array

# A larger margin, or larger errors, fail fewer right bundles and hide larger faults.
MARGIN = 4
_TYPES = {
    "tensor(double)": (TensorProto.DOUBLE, 2.0**-20),
    "tensor(float)": (TensorProto.FLOAT, 2.0**-20),
    "tensor(float16)": (TensorProto.FLOAT16, 2.0**-10),
    "tensor(bfloat16)": (TensorProto.BFLOAT16, 2.0**-7),
}
# An optimized quantized kernel may be a step off, and may quantize what the model leaves as floats.
_QUANTIZED_ERROR = 2.0**-6
_PHASE = "partita/rounding_phase"
# A higher one gives nearer values unrelated errors, and leaves the sine's argument fewer bits for the phase.
_FREQUENCY = 3001
_PRODUCTS = ("MatMul", "Gemm", "Conv")
_QUANTIZED = ("uantize", "QLinear", "QGemm", "Integer", "MatMulNBits")


@dataclass(frozen=True)
class Allowance:
    """The most that rounding has moved one output, in the trials so far."""

    max_error: float = 0.0
    error_energy: float = 0.0
    unmatched: int = 0
    """How many elements became NaN or infinite, or ceased to be."""
    changes_form: bool = False
    """Whether its shape changed, or its text."""

    def including(self, moved: ValueDifference) -> "Allowance":
        sums = moved.similarity or Similarity()
        return Allowance(
            max(self.max_error, moved.max_error),
            max(self.error_energy, sums.error_energy),
            max(self.unmatched, sums.unmatched),
            self.changes_form or _is_unmeasured(moved),
        )

    def covers(self, difference: ValueDifference) -> bool:
        if self.changes_form or _is_unmeasured(difference):
            return self.changes_form
        sums = difference.similarity or Similarity()
        return (
            difference.max_error <= MARGIN * self.max_error
            and sums.error_energy <= MARGIN**2 * self.error_energy
            and sums.unmatched <= MARGIN * self.unmatched
        )


def _is_unmeasured(difference: ValueDifference) -> bool:
    return bool(difference.mismatch or (difference.wrong and difference.similarity is None))


def rounds_otherwise(plan: Plan, other_kernels: Collection[str]) -> bool:
    """Whether right pieces may differ from the model at all."""
    has_halves = any(each.dtype in ("float16", "bfloat16") for each in plan.tensors)
    return bool(other_kernels or plan.rewrites or plan.cache or has_halves)


def add_rounding_errors(
    file: EditableModel, types: Mapping[str, str], plan: Plan, other_kernels: Collection[str]
) -> None:
    """Puts nodes that add a random error after each tensor that the pieces may compute otherwise.

    Those are the 16-bit floats, which the CPU rounds at a cut and not within a piece, the results of rewritten nodes,
    and all that the instances in `other_kernels` compute. `types` has onnxruntime's type of each tensor.
    """
    graph = ir.read_body(file.proto.graph)
    pieces = [subgraph for subgraph in plan.subgraphs if subgraph.device in other_kernels]
    is_quantized = any(word in node.op_type for node in file.nodes() for word in _QUANTIZED)
    # The plan names neither the nodes of a body, nor the QuantizeLinear and DequantizeLinear around an operator.
    alike = {name for subgraph in plan.subgraphs if subgraph.device not in other_kernels for name in subgraph.nodes}
    at_cuts = {each.name for each in plan.tensors}
    approximations = _largest_errors(graph, plan)
    names = ir.Names(ir.tensor_names(graph))
    types = {**_types_in_bodies(file, graph), **types}

    def errors_after(node: ir.Node, varying: set[str], is_inexact: bool, absolute: float | None) -> list[NodeProto]:
        """`absolute` is None unless the node was rewritten."""
        for proto, body in zip(graphs_of(node.proto), node.bodies.values(), strict=True):
            inner = reached_from(body, {*varying, *body.inputs})
            rewritten = None if absolute is None else 0
            added = {each: errors_after(each, inner, is_inexact, rewritten) for each in body.nodes}
            # Unlike the main graph, a body must stay in order.
            constants = [each for each in proto.node if each.output and each.output[0] in body.constants]
            ordered = [*constants, *(new for each in body.nodes for new in (each.proto, *added[each]))]
            in_order = GraphProto(node=ordered)
            del proto.node[:]
            proto.node.extend(in_order.node)
        nodes = []
        for position, name in enumerate(node.outputs):
            # Any other constant may be a Resize's scale, and an error in that would change a shape.
            if types.get(name) not in _TYPES or not (name in varying or node.op in _PRODUCTS or absolute):
                continue
            dtype, relative = _TYPES[types[name]]
            if is_inexact or absolute is not None or dtype in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
                exact = node.proto.output[position] = names.fresh("exact")
                relative = max(relative, _QUANTIZED_ERROR * (is_inexact and is_quantized))
                inexact = names.fresh("inexact") if name in at_cuts else name
                nodes += _with_error(exact, inexact, dtype, relative, absolute or 0, names, seed=name)
                if inexact != name:
                    # onnxruntime drops a Cast to float16 before its own Cast back, unless a node lies between.
                    nodes.append(helper.make_node("Identity", [inexact], [name]))
        return nodes

    varying = reached_from(graph, graph.inputs)
    for node in graph.nodes:
        is_inexact = bool(pieces) and node.name not in alike
        file.proto.graph.node.extend(errors_after(node, varying, is_inexact, approximations.get(node.name)))
    # An input that is a weight too may be left out, from IR version 4 on.
    file.proto.ir_version = max(file.proto.ir_version, 4)
    file.proto.graph.input.append(helper.make_tensor_value_info(_PHASE, TensorProto.FLOAT, []))
    file.proto.graph.initializer.append(helper.make_tensor(_PHASE, TensorProto.FLOAT, [], [0]))


def _types_in_bodies(file: EditableModel, graph: ir.Graph) -> dict[str, str]:
    """The types that ONNX infers, since onnxruntime can't give out a body's tensors. Bodies may differ on a name."""
    if not any(node.bodies for node in graph.nodes):
        return {}
    found: dict[str, set[int]] = {}
    with suppress(shape_inference.InferenceError):
        for node in nested_nodes(shape_inference.infer_shapes(file.proto).graph.node):
            for value in (each for body in graphs_of(node) for each in (*body.value_info, *body.output)):
                found.setdefault(value.name, set()).add(value.type.tensor_type.elem_type)
    return {name: text for name, dtypes in found.items() for text, (dtype, _) in _TYPES.items() if dtypes == {dtype}}


def _largest_errors(graph: ir.Graph, plan: Plan) -> dict[str, float]:
    """By rewritten node: the absolute error that it may have. One from an inlined branch counts for each If.

    A fixed cache counts as an exact rewrite of every node, since its chunks and free rows change the order of sums.
    """
    known = {node.name for node in graph.nodes}
    with_bodies = [node.name for node in graph.nodes if node.bodies]
    errors = dict.fromkeys(known if plan.cache else (), 0.0)
    for rewrite in plan.rewrites:
        for name in known.intersection(rewrite.nodes) or with_bodies:
            errors[name] = max(errors.get(name, 0), rewrite.max_error or 0)
    return errors


def phase_of(trial: int) -> dict[str, Array]:
    """The input that chooses a trial's errors. Those of each second trial are the opposite of the last's.

    Trial 0 adds none, and only rounds the tensors at the cuts to their types. That finds values that become equal.
    """
    return {_PHASE: np.array((trial + 1) // 2 + (trial + 1) % 2 * np.pi if trial else 0, np.float32)}


def _with_error(
    exact: str, result: str, dtype: int, relative: float, absolute: float, names: ir.Names, seed: str
) -> list[NodeProto]:
    """The errors are a fast-changing sine of each value, since onnxruntime lacks random operators in some opsets."""
    nodes: list[NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [names.fresh("inexact")], **attributes))
        return str(nodes[-1].output[0])

    def number(value: float) -> str:
        return add("Constant", value=helper.make_tensor("", TensorProto.FLOAT, [], [value]))

    value = add("Cast", exact, to=TensorProto.FLOAT)
    phase = add("Add", _PHASE, number(zlib.crc32(seed.encode()) % 1000))
    # This is neither 0 nor infinite, whatever the value.
    magnitude = add("Add", add("Reciprocal", add("Add", add("Abs", value), number(1e-30))), number(1e-30))
    noise = add("Sin", add("Add", add("Mul", add("Log", magnitude), number(_FREQUENCY)), phase))
    noise = add("Mul", noise, add("Cast", add("Less", number(0), _PHASE), to=TensorProto.FLOAT))
    # Whole numbers get no relative error, since masks and sizes are exact in any kernel.
    has_fraction = add("Cast", add("Less", add("Floor", value), value), to=TensorProto.FLOAT)
    value = add("Mul", value, add("Add", number(1), add("Mul", add("Mul", noise, number(relative)), has_fraction)))
    if absolute:
        # An approximation's errors lean to one side, so they don't cancel in a sum.
        value = add("Add", value, add("Mul", add("Add", noise, add("Sin", phase)), number(absolute / 2)))
    return [*nodes, helper.make_node("Cast", [value], [result], to=dtype)]
