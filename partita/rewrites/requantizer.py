"""Makes each new node of a rewritten quantized unit a unit itself, by quantizing the tensors between them.

A tensor that is only rearranged keeps the scale of the unit's input or output, which is exact. Any other needs a scale
that the model doesn't have. It gets the range that it takes on seeded inputs, and the error is measured on others.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from partita.modelgraph.graph import Tensor
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.node_runner import RunError, run_nodes
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE
from partita.modelgraph.onnx_model.passes.dequantize_last import REARRANGING
from partita.modelgraph.onnx_model.quantized_units import TAKE_A_BIAS
from partita.modelgraph.onnx_model.signatures import data_positions
from partita.rewrites.equivalence import MAX_BYTES
from partita.rewrites.excerpt import Array, Excerpt
from partita.rewrites.expansion import Expansion, named_for_content
from partita.rewrites.rule_types import NotCoveredError

ESTIMATED = "estimate-scales"
"""In an expansion's rules, if it has scales that the model doesn't."""
LARGEST_ERROR = 1 / 16
"""As a share of the output's range."""
_MOVING = (*REARRANGING, "Concat", "Identity")
_MIXES = ((0.0, 1.0), (1 / 8, 0.0), (1 / 100, 1 / 500))
"""A bell curve's width, as a share of an input's range; and the share of values that come from all over the range.

The last is how a transformer's activations look, whose range a few outliers set.
"""
_FREE_SIZE = 7
_FEWEST_VALUES, _MOST_ROUNDS = 4096, 16


class _Grid(NamedTuple):
    scale: float
    zero_point: int
    dtype: str

    def rounded(self, value: Array) -> Array:
        limits = np.iinfo(self.dtype)
        levels = np.clip(
            np.rint(np.nan_to_num(value / np.float64(self.scale))) + self.zero_point, limits.min, limits.max
        )
        return np.asarray((levels - self.zero_point) * self.scale)

    def holds(self, value: Array) -> bool:
        return bool(np.allclose(self.rounded(value), value, rtol=1e-6, atol=0))


def requantized(excerpt: Excerpt, expansion: Expansion, dtype: str) -> Expansion:
    """`excerpt` is a unit's operator, and `expansion` its float form. New scales are for `dtype`."""
    unit, proto = excerpt.originals[0], excerpt.nodes[0]
    given = {
        name: t for name, t in zip(proto.input, unit.operands, strict=True) if t and t.name != excerpt.real_names[name]
    }
    results = {name: _grid_of(t) for name, t in zip(proto.output, unit.results, strict=True) if name in excerpt.outputs}
    if any(node.attribute and ir.read_node(node, "").bodies for node in expansion.nodes):
        raise NotCoveredError("it would become control flow")
    fixed = {
        name: excerpt.source.value_of(excerpt.real_names[name])
        for name in excerpt.inputs
        if excerpt.tensors[name].constant
    }
    weights = {name: value for name, value in fixed.items() if value is not None}
    weights |= {weight.name: numpy_helper.to_array(weight) for weight in expansion.weights}
    ranges, constants = _observed(excerpt, expansion.nodes, given, weights)
    grids = _inherited(expansion.nodes, {name: _grid_of(t) for name, t in given.items()}, results)
    wanted = _to_quantize(excerpt, expansion.nodes, given, ranges, constants)
    # Samples reach the ends of an elementwise function's range, but not those of a sum's. 16 bits have room to spare.
    has_sums = any(re.search("Reduce|MatMul|Gemm|Conv|Pool|Norm", node.op_type) for node in expansion.nodes)
    is_exact, headroom = True, 1 if not has_sums else 2 if "16" in dtype else 1.25
    for name in dict.fromkeys(name for names in wanted for name in names.values()):
        if name in constants:
            known = (grid for tensor in given.values() if (grid := _grid_of(tensor)) and grid.dtype != "int32")
            grids[name] = next((each for each in known if each.holds(constants[name])), _spanning(ranges[name], dtype))
            is_exact &= grids[name].holds(constants[name])
        elif name not in grids:
            low, high = ranges[name]
            grids[name], is_exact = _spanning((low * headroom, high * headroom), dtype), False
    domain = next(member.op for member in unit.members if member.op in DEQUANTIZE).rpartition(":")[0]
    nodes, parameters = _with_converters(excerpt, expansion.nodes, wanted, grids, domain)
    result = replace(expansion, nodes=nodes, weights=(*expansion.weights, *parameters))
    if is_exact and not expansion.max_error:
        return result
    weights |= {weight.name: numpy_helper.to_array(weight) for weight in parameters}
    error = _largest_error(excerpt, nodes, given, weights, results, dtype)
    return replace(result, rules=(*result.rules, ESTIMATED), max_error=error)


def _grid_of(tensor: Tensor | None) -> _Grid | None:
    if tensor is None or not isinstance(tensor.scale, float) or not isinstance(tensor.zero_point, int):
        return None
    is_plain = tensor.scale > 0 and tensor.dtype in ("int8", "uint8", "int16", "uint16", "int32")
    return _Grid(tensor.scale, tensor.zero_point, tensor.dtype or "") if is_plain else None


def _spanning(extent: tuple[float, float], dtype: str) -> _Grid:
    low, high, limits = min(extent[0], 0), max(extent[1], 0), np.iinfo(dtype)
    scale = float(np.float32((high - low) / (limits.max - limits.min))) or 1.0
    return _Grid(scale, min(limits.max, limits.min - round(low / scale)), dtype)


def _feeds(excerpt: Excerpt, given: Mapping[str, Tensor], seed: int) -> Iterator[dict[str, Array]]:
    random = np.random.default_rng(seed)
    tensors = [excerpt.tensors[name] for name in excerpt.inputs if not excerpt.tensors[name].constant]
    shapes = [[size if isinstance(size, int) else _FREE_SIZE for size in t.shape or ()] for t in tensors]
    count = max(int(np.prod(shape)) for shape in shapes)
    if 4 * count > MAX_BYTES // 8:
        raise NotCoveredError("it is too large to be tried in integers")
    for spread, share in _MIXES * min(_MOST_ROUNDS, -(-_FEWEST_VALUES // max(count, 1))):
        feed = {}
        for tensor, shape in zip(tensors, shapes, strict=True):
            if (grid := _grid_of(given.get(tensor.name))) is None or tensor.shape is None:
                raise NotCoveredError("an input has no known rank, or no single scale")
            low, high = grid.rounded(np.array([-np.inf, np.inf]))
            is_near_zero = random.random(shape) >= share
            value = np.where(
                is_near_zero, random.normal(0, spread * (high - low), shape), random.uniform(low, high, shape)
            )
            feed[tensor.name] = grid.rounded(value).astype(tensor.dtype)
        yield feed


def _run(
    excerpt: Excerpt, nodes: Sequence[NodeProto], values: Mapping[str, Array], outputs: Sequence[str]
) -> list[Array]:
    try:
        return run_nodes(nodes, values, outputs, excerpt.source.ir.opsets)
    except RunError as error:
        raise NotCoveredError(f"onnxruntime can't try it in integers: {str(error).rstrip('.')}") from None


def _observed(
    excerpt: Excerpt, nodes: Sequence[NodeProto], given: Mapping[str, Tensor], weights: Mapping[str, Array]
) -> tuple[dict[str, tuple[float, float]], dict[str, Array]]:
    """Each float tensor's range, and the values of those that are weights."""
    made = [name for node in nodes for name in node.output if name]
    constant = set(weights)
    for node in nodes:
        if constant.issuperset(filter(None, node.input)):
            constant.update(node.output)
    ranges: dict[str, tuple[float, float]] = {}
    for feed in _feeds(excerpt, given, 0):
        values = {**weights, **feed}
        values |= zip(made, _run(excerpt, nodes, values, made), strict=True)
        for name, value in values.items():
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                (low, high), finite = ranges.get(name, (0.0, 0.0)), value[np.isfinite(value)]
                ranges[name] = float(finite.min(initial=low)), float(finite.max(initial=high))
    return ranges, {name: values[name] for name in constant if name in ranges}


def _inherited(
    nodes: Sequence[NodeProto], inputs: Mapping[str, _Grid | None], outputs: Mapping[str, _Grid | None]
) -> dict[str, _Grid]:
    """The scales that pass on through nodes which only move data: forward from inputs, and back from outputs."""
    forward, backward = dict(inputs), dict(outputs)
    for node in nodes:
        sources = {forward.get(name) for name in _moved(node)}
        forward |= dict.fromkeys(node.output, sources.pop() if len(sources) == 1 else None)
    for node in reversed(nodes):
        for name in node.input:
            grid = backward.get(node.output[0]) if name in _moved(node) and len(node.output) == 1 else None
            backward[name] = grid if backward.get(name, grid) == grid else None
    return {name: grid for name, grid in (*backward.items(), *forward.items()) if grid}


def _moved(node: NodeProto) -> Sequence[str]:
    return () if node.op_type not in _MOVING else node.input if node.op_type == "Concat" else node.input[:1]


def _to_quantize(
    excerpt: Excerpt,
    nodes: Sequence[NodeProto],
    given: Mapping[str, Tensor],
    floats: Mapping[str, object],
    constants: Mapping[str, Array],
) -> list[dict[int, str]]:
    """For each node: its data inputs that no DequantizeLinear makes yet, by position."""
    # A bias is wider than any other operator takes.
    quantized, wanted = {name for name, tensor in given.items() if tensor.dtype != "int32"}, []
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


def _with_converters(
    excerpt: Excerpt, nodes: Sequence[NodeProto], wanted: list[dict[int, str]], grids: Mapping[str, _Grid], domain: str
) -> tuple[tuple[NodeProto, ...], tuple[TensorProto, ...]]:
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
                scale, zero_point, dtype = grids[name]
                parameters = weight(np.array(scale, floats)), weight(np.array(zero_point, dtype))
                steps = (("QuantizeLinear", name, integers), ("DequantizeLinear", integers, node.input[position]))
                result += [helper.make_node(op, [x, *parameters], [y], domain=domain or None) for op, x, y in steps]
        result.append(node)
    return tuple(result), tuple(weights.values())


def _largest_error(
    excerpt: Excerpt,
    nodes: Sequence[NodeProto],
    given: Mapping[str, Tensor],
    weights: Mapping[str, Array],
    results: Mapping[str, _Grid | None],
    dtype: str,
) -> float:
    """After the unit's own rounding. It is at least one step of that, since inputs that weren't tried may flip one."""
    largest = 0.0
    for feed in _feeds(excerpt, given, 1):
        got, want = (_run(excerpt, each, {**weights, **feed}, list(results)) for each in (nodes, excerpt.nodes))
        for grid, new, old in zip(results.values(), got, want, strict=True):
            if grid is None:
                raise NotCoveredError("an output has no single scale")
            error = float(np.abs(grid.rounded(new) - grid.rounded(old)).max(initial=grid.scale))
            share = error / float(np.ptp(grid.rounded(np.array([-np.inf, np.inf]))))
            if share > LARGEST_ERROR:
                raise NotCoveredError(f"in {dtype}, its result would be off by {share:.0%} of its range")
            largest = max(largest, error)
    return largest
