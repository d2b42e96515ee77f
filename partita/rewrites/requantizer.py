"""Makes each new node of a rewritten quantized unit a unit itself, by quantizing the tensors between them.

A tensor that is only rearranged keeps the scale of the unit's input or output, which is exact. Any other needs a scale
that the model doesn't have, and gets one by min-max calibration on seeded inputs:

- The new nodes run in floats, and each tensor's range is recorded.
- Each range, with some headroom, gives a scale and a zero point. A QuantizeLinear and a DequantizeLinear are inserted.
- The result runs beside the original on other seeded inputs. Its largest error is reported, or rules it out.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from partita.modelgraph.graph import Tensor
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.formal_parameters import data_positions
from partita.modelgraph.onnx_model.node_runner import run_nodes
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE
from partita.modelgraph.onnx_model.passes.dequantize_last import REARRANGING
from partita.modelgraph.onnx_model.quantized_units import TAKE_A_BIAS
from partita.rewrites.equivalence import MAX_BYTES
from partita.rewrites.excerpt import Array, Excerpt
from partita.rewrites.expansion import Expansion, named_for_content
from partita.rewrites.rule_types import NotCoveredError
from partita.runtime.reference import SessionError

ESTIMATED = "estimate-scales"
"""The name that is added to an expansion's rules if it has scales that the model doesn't."""
LARGEST_ERROR = 1 / 16
"""The largest error allowed, as a share of the output's range. More would admit coarser rewrites."""
_MOVING = (*REARRANGING, "Concat", "Identity")
_DISTRIBUTIONS = ((0.0, 1.0), (1 / 8, 0.0), (1 / 100, 1 / 500))
"""The distributions of the seeded inputs. Each mixes a bell curve around 0 with uniform values.

A pair has the curve's width, as a share of the input's range, and the share of the values that are uniform. The last is
how a transformer's activations look, whose range a few outliers set.
"""
_FREE_SIZE = 7
"""The size that every open dimension is given."""
_MIN_VALUES, _MAX_ROUNDS = 4096, 16
"""Small inputs are drawn again until one of these is reached. Higher ones find rarer extremes, in more time."""


class _QuantParams(NamedTuple):
    """The scale, zero point and integer type of a tensor."""

    scale: float
    zero_point: int
    dtype: str

    def rounded(self, value: Array) -> Array:
        """Return the value after quantizing and dequantizing it."""
        limits = np.iinfo(self.dtype)
        levels = np.clip(
            np.rint(np.nan_to_num(value / np.float64(self.scale))) + self.zero_point, limits.min, limits.max
        )
        return np.asarray((levels - self.zero_point) * self.scale)

    def is_exact_for(self, value: Array) -> bool:
        return bool(np.allclose(self.rounded(value), value, rtol=1e-6, atol=0))


def requantized(excerpt: Excerpt, expansion: Expansion, dtype: str) -> Expansion:
    """Return the expansion with its float tensors quantized. New scales are for `dtype`.

    `excerpt` is a unit's operator, and `expansion` its float form.
    """
    unit, proto = excerpt.originals[0], excerpt.nodes[0]
    integer_inputs = {
        name: t for name, t in zip(proto.input, unit.operands, strict=True) if t and t.name != excerpt.real_names[name]
    }
    results = {
        name: _params_of(t) for name, t in zip(proto.output, unit.results, strict=True) if name in excerpt.outputs
    }
    if any(node.attribute and ir.read_node(node, "").bodies for node in expansion.nodes):
        raise NotCoveredError("it would become control flow")
    fixed = {
        name: excerpt.source.value_of(excerpt.real_names[name])
        for name in excerpt.inputs
        if excerpt.tensors[name].constant
    }
    weights = {name: value for name, value in fixed.items() if value is not None}
    weights |= {weight.name: numpy_helper.to_array(weight) for weight in expansion.weights}
    ranges, constants = _observe(excerpt, expansion.nodes, integer_inputs, weights)
    input_params = {name: _params_of(tensor) for name, tensor in integer_inputs.items()}
    params_by_name = _inherited_params(expansion.nodes, input_params, results)
    wanted = _to_quantize(excerpt, expansion.nodes, integer_inputs, ranges, constants)
    reusable = [params for params in input_params.values() if params and params.dtype != "int32"]
    headroom, is_exact = _headroom(expansion.nodes, dtype), True
    for name in dict.fromkeys(name for names in wanted for name in names.values()):
        if name in constants:
            exact = (params for params in reusable if params.is_exact_for(constants[name]))
            params_by_name[name] = next(exact, _params_for_range(ranges[name], dtype))
            is_exact &= params_by_name[name].is_exact_for(constants[name])
        elif name not in params_by_name:
            low, high = ranges[name]
            params_by_name[name] = _params_for_range((low * headroom, high * headroom), dtype)
            is_exact = False
    domain = next(member.op for member in unit.members if member.op in DEQUANTIZE).rpartition(":")[0]
    nodes, parameters = _with_qdq_nodes(excerpt, expansion.nodes, wanted, params_by_name, domain)
    result = replace(expansion, nodes=nodes, weights=(*expansion.weights, *parameters))
    if is_exact and not expansion.max_error:
        return result
    weights |= {weight.name: numpy_helper.to_array(weight) for weight in parameters}
    error = _largest_error(excerpt, nodes, integer_inputs, weights, results, dtype)
    return replace(result, rules=(*result.rules, ESTIMATED), max_error=error)


def _headroom(nodes: Sequence[NodeProto], dtype: str) -> float:
    """Return the factor by which observed ranges are widened, which trades precision for less clipping.

    Samples reach the ends of an elementwise function's range, but not those of a sum's. 16 bits have room to spare.
    """
    if not any(re.search("Reduce|MatMul|Gemm|Conv|Pool|Norm", node.op_type) for node in nodes):
        return 1
    return 2 if "16" in dtype else 1.25


def _params_of(tensor: Tensor | None) -> _QuantParams | None:
    """Return the tensor's parameters, if it has one scale and an integer type."""
    if tensor is None or not isinstance(tensor.scale, float) or not isinstance(tensor.zero_point, int):
        return None
    is_plain = tensor.scale > 0 and tensor.dtype in ("int8", "uint8", "int16", "uint16", "int32")
    return _QuantParams(tensor.scale, tensor.zero_point, tensor.dtype or "") if is_plain else None


def _params_for_range(extent: tuple[float, float], dtype: str) -> _QuantParams:
    """Return the parameters that cover a range, which is first widened to include 0."""
    low, high, limits = min(extent[0], 0), max(extent[1], 0), np.iinfo(dtype)
    scale = float(np.float32((high - low) / (limits.max - limits.min))) or 1.0
    return _QuantParams(scale, min(limits.max, limits.min - round(low / scale)), dtype)


def _feeds(excerpt: Excerpt, integer_inputs: Mapping[str, Tensor], seed: int) -> Iterator[dict[str, Array]]:
    """Yield float inputs that the unit's integer inputs can represent."""
    random = np.random.default_rng(seed)
    tensors = [excerpt.tensors[name] for name in excerpt.inputs if not excerpt.tensors[name].constant]
    shapes = [[size if isinstance(size, int) else _FREE_SIZE for size in t.shape or ()] for t in tensors]
    count = max(int(np.prod(shape)) for shape in shapes)
    if 4 * count > MAX_BYTES // 8:
        raise NotCoveredError("it is too large to be tried in integers")
    for spread, share in _DISTRIBUTIONS * min(_MAX_ROUNDS, -(-_MIN_VALUES // max(count, 1))):
        feed = {}
        for tensor, shape in zip(tensors, shapes, strict=True):
            if (params := _params_of(integer_inputs.get(tensor.name))) is None or tensor.shape is None:
                raise NotCoveredError("an input has no known rank, or no single scale")
            low, high = params.rounded(np.array([-np.inf, np.inf]))
            is_near_zero = random.random(shape) >= share
            value = np.where(
                is_near_zero, random.normal(0, spread * (high - low), shape), random.uniform(low, high, shape)
            )
            feed[tensor.name] = params.rounded(value).astype(tensor.dtype)
        yield feed


def _run(
    excerpt: Excerpt, nodes: Sequence[NodeProto], values: Mapping[str, Array], outputs: Sequence[str]
) -> list[Array]:
    try:
        return run_nodes(nodes, values, outputs, excerpt.source.ir.opsets)
    except SessionError as error:
        raise NotCoveredError(f"onnxruntime can't try it in integers: {str(error).rstrip('.')}") from None


def _observe(
    excerpt: Excerpt, nodes: Sequence[NodeProto], integer_inputs: Mapping[str, Tensor], weights: Mapping[str, Array]
) -> tuple[dict[str, tuple[float, float]], dict[str, Array]]:
    """Run the nodes, and return each float tensor's range, and the values of those that are weights."""
    made = [name for node in nodes for name in node.output if name]
    constant = set(weights)
    for node in nodes:
        if constant.issuperset(filter(None, node.input)):
            constant.update(node.output)
    ranges: dict[str, tuple[float, float]] = {}
    for feed in _feeds(excerpt, integer_inputs, 0):
        values = {**weights, **feed}
        values |= zip(made, _run(excerpt, nodes, values, made), strict=True)
        for name, value in values.items():
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                (low, high), finite = ranges.get(name, (0.0, 0.0)), value[np.isfinite(value)]
                ranges[name] = float(finite.min(initial=low)), float(finite.max(initial=high))
    return ranges, {name: values[name] for name in constant if name in ranges}


def _inherited_params(
    nodes: Sequence[NodeProto], inputs: Mapping[str, _QuantParams | None], outputs: Mapping[str, _QuantParams | None]
) -> dict[str, _QuantParams]:
    """Pass parameters through the nodes that only move data: forward from inputs, and back from outputs."""
    forward, backward = dict(inputs), dict(outputs)
    for node in nodes:
        sources = {forward.get(name) for name in _moved_inputs(node)}
        forward |= dict.fromkeys(node.output, sources.pop() if len(sources) == 1 else None)
    for node in reversed(nodes):
        for name in node.input:
            params = backward.get(node.output[0]) if name in _moved_inputs(node) and len(node.output) == 1 else None
            backward[name] = params if backward.get(name, params) == params else None
    return {name: params for name, params in (*backward.items(), *forward.items()) if params}


def _moved_inputs(node: NodeProto) -> Sequence[str]:
    return () if node.op_type not in _MOVING else node.input if node.op_type == "Concat" else node.input[:1]


def _to_quantize(
    excerpt: Excerpt,
    nodes: Sequence[NodeProto],
    integer_inputs: Mapping[str, Tensor],
    floats: Mapping[str, object],
    constants: Mapping[str, Array],
) -> list[dict[int, str]]:
    """Return, for each node, the data inputs that no DequantizeLinear makes yet, by position."""
    # A bias is wider than any other operator takes.
    quantized, wanted = {name for name, tensor in integer_inputs.items() if tensor.dtype != "int32"}, []
    for node in nodes:
        positions = data_positions(ir.read_node(node, ""), excerpt.source.ir.opsets) or ()
        is_weight = node.output[0] in constants
        if is_weight and node.op_type in REARRANGING and node.input[0] in quantized:
            quantized.update(node.output)
        if is_weight or node.op_type == "Identity":
            positions = ()
        names = {at: node.input[at] for at in positions if at != 2 or node.op_type not in TAKE_A_BIAS}
        wanted.append({at: name for at, name in names.items() if name in floats and name not in quantized})
    return wanted


def _with_qdq_nodes(
    excerpt: Excerpt,
    nodes: Sequence[NodeProto],
    wanted: list[dict[int, str]],
    params_by_name: Mapping[str, _QuantParams],
    domain: str,
) -> tuple[tuple[NodeProto, ...], tuple[TensorProto, ...]]:
    """Insert a QuantizeLinear and a DequantizeLinear before each wanted input. Return nodes and new weights."""
    result, weights, done = [], dict[str, TensorProto](), set[str]()
    floats = next(
        excerpt.tensors[name].dtype for name in excerpt.inputs if "float" in (excerpt.tensors[name].dtype or "")
    )

    def weight(value: Array) -> str:
        tensor = named_for_content(value)
        return weights.setdefault(tensor.name, tensor).name

    for original, names in zip(nodes, wanted, strict=True):
        node = NodeProto.FromString(original.SerializeToString())
        for position, name in names.items():
            integers, node.input[position] = f"{name}_quantized", f"{name}_dequantized"
            if name not in done:
                done.add(name)
                scale, zero_point, dtype = params_by_name[name]
                parameters = weight(np.array(scale, floats)), weight(np.array(zero_point, dtype))
                pair = (("QuantizeLinear", name, integers), ("DequantizeLinear", integers, node.input[position]))
                result += [helper.make_node(op, [x, *parameters], [y], domain=domain or None) for op, x, y in pair]
        result.append(node)
    return tuple(result), tuple(weights.values())


def _largest_error(
    excerpt: Excerpt,
    nodes: Sequence[NodeProto],
    integer_inputs: Mapping[str, Tensor],
    weights: Mapping[str, Array],
    results: Mapping[str, _QuantParams | None],
    dtype: str,
) -> float:
    """Return the largest error after the unit's own output rounding, or raise if that is too large.

    It is at least one quantization step, since inputs that weren't tried may round the other way.
    """
    largest = 0.0
    for feed in _feeds(excerpt, integer_inputs, 1):
        got, want = (_run(excerpt, each, {**weights, **feed}, list(results)) for each in (nodes, excerpt.nodes))
        for params, new, old in zip(results.values(), got, want, strict=True):
            if params is None:
                raise NotCoveredError("an output has no single scale")
            error = float(np.abs(params.rounded(new) - params.rounded(old)).max(initial=params.scale))
            share = error / float(np.ptp(params.rounded(np.array([-np.inf, np.inf]))))
            if share > LARGEST_ERROR:
                raise NotCoveredError(f"in {dtype}, its result would be off by {share:.0%} of its range")
            largest = max(largest, error)
    return largest
