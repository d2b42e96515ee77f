"""Runs a rewrite beside the nodes that it replaces, on seeded inputs."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from partita.modelgraph.graph import Tensor
from partita.modelgraph.onnx_model.agreement import agree
from partita.modelgraph.onnx_model.dtypes import CODES
from partita.modelgraph.onnx_model.node_runner import loaded
from partita.modelgraph.onnx_model.protos import use_full_precision
from partita.modelgraph.onnx_model.shapes.lone_node import TRIED_EMPTY
from partita.rewrites.attention_feeds import ATTENTION, attention_feeds
from partita.rewrites.excerpt import Array, Excerpt
from partita.rewrites.rule_types import NotCoveredError
from partita.runtime.random_tensors import random_tensor

MAX_BYTES = 256 << 20
MAX_FLOPS = 10e9
"""Larger nodes are run on smaller inputs. Higher limits make planning take more memory and time."""
_TOO_LARGE = "it is too large to be checked"
_CANNOT_RUN = "it can't be run alone to be checked"

# Two threads that each restore the filters that they found would leave the caller's warnings off for good.
_WARNING_FILTERS = threading.Lock()

_Runner: TypeAlias = Callable[[dict[str, Array]], Sequence[Any]]
# The size of every open dimension. It is small, for speed, and odd, so that it seldom equals a fixed one.
_FREE_SIZE = 7
_RECURRENT = ("RNN", "GRU", "LSTM")
_EXTREMES = (100.0, -100.0, math.nan, math.inf, -math.inf, 0.0, 1e4, -1e4, 3e9, -3e9)
# Only these are tried on extremes. In others one NaN spreads, and just how far is no part of the operator's meaning.
_ELEMENTWISE = frozenset(
    {
        "Abs",
        "Celu",
        "Clip",
        "Elu",
        "Erf",
        "Gelu",
        "HardSigmoid",
        "HardSwish",
        "IsNaN",
        "LeakyRelu",
        "Max",
        "Min",
        "Mish",
    }
    | {"Neg", "Pow", "PRelu", "Reciprocal", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Sub", "Swish", "Tanh"}
)


def check(excerpt: Excerpt, nodes: Sequence[NodeProto], weights: Sequence[TensorProto], max_error: float) -> None:
    """Raises NotCoveredError unless `nodes` are seen to give the results of the excerpt.

    They run on onnxruntime, or on ONNX's reference evaluator if onnxruntime doesn't run the original.
    """
    tensors = _small_enough(excerpt)
    inputs = [tensors[name] for name in excerpt.inputs]
    if any(t.kind != "tensor" or t.dtype is None for t in inputs):
        raise NotCoveredError(_CANNOT_RUN)
    random = np.random.default_rng(0)
    large = {t.name: _weight(excerpt, t, random) for t in inputs if t.constant and t.name not in excerpt.small_values}
    original = excerpt.model([each for node in excerpt.nodes for each in _time_major(node)], [], large)
    for node in original.graph.node:
        use_full_precision(node)
    rewritten = excerpt.model(nodes, weights, large)
    shrunk = {name for name, tensor in tensors.items() if tensor.shape != excerpt.tensors[name].shape}
    for value in (*original.graph.input, *rewritten.graph.input):
        if value.name in shrunk:
            value.type.tensor_type.ClearField("shape")
    fed = [tensors[value.name] for value in original.graph.input]
    usual = list(_feeds(excerpt, fed, random))
    tries = ((loaded, usual), (loaded, _fitted_feeds(excerpt, fed, random)), (_on_evaluator, usual))
    for start, drawn in tries:
        feeds = list(drawn)
        wanted = _results(start, original, [feed for feed, _ in feeds])
        runnable = [(*feed, want) for feed, want in zip(feeds, wanted, strict=True) if want is not None]
        if not runnable:
            continue
        results = _results(start, rewritten, [feed for feed, _, _ in runnable])
        for (feed, is_extreme, want), got in zip(runnable, results, strict=True):
            if got is None and start is _on_evaluator:
                raise NotCoveredError(_CANNOT_RUN)
            if got is None:
                raise NotCoveredError(
                    _TOO_LARGE if shrunk else "onnxruntime runs the node, but not what it would become"
                )
            if is_extreme:
                want = [_without_overflow(feed["in0"], got[0], want[0])]
            if not all(agree(*pair, is_extreme, max_error) for pair in zip(got, want, strict=True)):
                where = " on huge, infinite or NaN inputs" if is_extreme else ""
                raise NotCoveredError(_TOO_LARGE if shrunk else f"its result would differ{where}")
        return
    raise NotCoveredError(_CANNOT_RUN)


def _small_enough(excerpt: Excerpt) -> Mapping[str, Tensor]:
    """The excerpt's tensors, with their largest sizes opened until the check is within its limits.

    The sizes that a weight has are opened last, since the node may then refuse its inputs.
    """
    tensors = excerpt.tensors
    of_weights = {size for t in tensors.values() if t.constant for size in t.shape or ()}
    sizes = {size for t in tensors.values() for size in t.shape or () if isinstance(size, int) and size > _FREE_SIZE}
    closed = sorted(sizes, key=lambda size: (size not in of_weights, size))
    flops = sum(node.flops for node in excerpt.originals)
    while True:
        size = sum(tensor.bytes * _growth(tensor) for tensor in tensors.values())
        growth = max((_growth(t) for name, t in tensors.items() if name not in excerpt.inputs), default=1)
        if size <= MAX_BYTES and flops * growth <= MAX_FLOPS:
            return tensors
        if not closed:
            raise NotCoveredError(_TOO_LARGE)
        opened = closed.pop()
        tensors = {name: _with_open(tensor, opened) for name, tensor in tensors.items()}


def _with_open(tensor: Tensor, opened: int) -> Tensor:
    if tensor.constant or tensor.shape is None:
        return tensor
    return replace(tensor, shape=tuple(None if size == opened else size for size in tensor.shape))


def _time_major(node: NodeProto) -> list[NodeProto]:
    """The node, or for a batch-first RNN, GRU or LSTM, which onnxruntime lacks, its usual form between Transposes."""
    if node.op_type not in _RECURRENT or not any(each.name == "layout" and each.i for each in node.attribute):
        return [node]
    inputs, outputs, before, after = list(node.input), list(node.output), [], []
    # The data and the initial states have a batch axis.
    for position, name in enumerate(node.input):
        if name and position in (0, 5, 6):
            inputs[position] = f"{node.name}/in{position}"
            before.append(helper.make_node("Transpose", [name], [inputs[position]], perm=[1, 0, 2]))
    for position, name in enumerate(node.output):
        if name:
            outputs[position] = f"{node.name}/out{position}"
            perm = [1, 0, 2] if position else [2, 0, 1, 3]
            after.append(helper.make_node("Transpose", [outputs[position]], [name], perm=perm))
    attributes = [each for each in node.attribute if each.name != "layout"]
    return [*before, NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=attributes), *after]


def _free_shape(tensor: Tensor, empty_axis: int | None = None) -> Sequence[int]:
    sizes = enumerate(tensor.shape or ())
    return [size if isinstance(size, int) else 0 if axis == empty_axis else _FREE_SIZE for axis, size in sizes]


def _growth(tensor: Tensor) -> float:
    """The tensor's size in the check, divided by the size that its costs assume."""
    return math.prod(_free_shape(tensor)) / max(1, math.prod(tensor.assumed_shape or ()))


def _weight(excerpt: Excerpt, tensor: Tensor, random: np.random.Generator) -> Array:
    """A weight's value. A rewrite that didn't look at the weights holds for any, so random ones save reading them."""
    value = excerpt.value_of(tensor.name) if excerpt.has_read_weights else None
    # A byte may hold several numbers, so all its bits must vary.
    top = 255 if tensor.dtype == "uint8" else 2
    return _made_up(tensor, tensor.assumed_shape or (), random, 0.1, top) if value is None else value


def _made_up(tensor: Tensor, shape: Sequence[int], random: np.random.Generator, spread: float, top: int = 2) -> Array:
    dtype = helper.tensor_dtype_to_np_dtype(CODES[tensor.dtype or ""])
    integers = (0, 1) if tensor.dtype == "bool" else range(1, top + 1)
    # Weights may be large, and float32 draws them in half the memory.
    return random_tensor(random, dtype, shape, spread=spread, integers=integers, precision=np.float32)


def _feeds(
    excerpt: Excerpt, tensors: list[Tensor], random: np.random.Generator
) -> Iterator[tuple[dict[str, Array], bool]]:
    """The feeds, each with whether it holds extreme values. The node may refuse some for their integers."""
    op = excerpt.originals[0].op
    if op in ATTENTION:
        for each in attention_feeds(excerpt, tensors, lambda tensor, shape: _made_up(tensor, shape, random, 1.0)):
            yield each, False
        return

    def feed(shape_of: Callable[[Tensor], Sequence[int]], spread: float, top: int) -> dict[str, Array]:
        made = {t.name: _made_up(t, shape_of(t), random, spread if t.name == "in0" else 0.3, top) for t in tensors}
        return made | {name: value for name, value in excerpt.small_values.items() if name in made}

    first = feed(_free_shape, 3.0, 2)
    yield first, False
    is_small = sum(t.bytes for t in tensors) <= MAX_BYTES // 64
    yield feed((lambda t: t.assumed_shape or ()) if is_small else _free_shape, 0.5, 1), False
    open_axes = {axis for t in tensors for axis, size in enumerate(t.shape or ()) if not isinstance(size, int)}
    for axis in sorted(open_axes) if op in TRIED_EMPTY else ():
        yield feed(partial(_free_shape, empty_axis=axis), 3.0, 2), False
    data = first.get("in0")
    if op in _ELEMENTWISE and data is not None and data.dtype.kind == "f" and data.size > 0:
        # The square root of minus infinity is NaN by Sqrt, and infinity by Pow.
        extremes = [value for value in _EXTREMES if op != "Pow" or value != -math.inf]
        for start in range(0, len(extremes), data.size):
            with np.errstate(over="ignore"):
                values = np.resize(np.roll(extremes, -start).astype(data.dtype), data.shape)
            yield first | {"in0": values}, True


def _fitted_feeds(
    excerpt: Excerpt, tensors: list[Tensor], random: np.random.Generator
) -> Iterator[tuple[dict[str, Array], bool]]:
    """Feeds for a node whose open sizes must equal a fixed one, as a batch must equal that of a constant state."""
    sizes = {size for t in excerpt.tensors.values() for size in t.shape or () if isinstance(size, int)}
    for fixed in sorted(sizes | {1}):
        shapes = [tuple(size if isinstance(size, int) else fixed for size in t.shape or ()) for t in tensors]
        if sum(map(math.prod, shapes)) <= MAX_BYTES // 64:
            fitted = [replace(t, shape=shape, assumed_shape=shape) for t, shape in zip(tensors, shapes, strict=True)]
            yield from _feeds(excerpt, fitted, random)


def _results(start: Callable[[ModelProto], _Runner], model: ModelProto, feeds: list[dict[str, Array]]) -> list[Any]:
    """The outputs for each feed, or None for one that fails. Neither runner's errors share a narrower class."""
    results: list[Any] = [None] * len(feeds)
    try:
        run = start(model)
    except MemoryError:
        raise
    except Exception:
        return results
    for position, feed in enumerate(feeds):
        try:
            results[position] = run(feed)
        except MemoryError:
            raise
        except Exception:
            continue
    return results


def _on_evaluator(model: ModelProto) -> _Runner:
    from onnx.reference import ReferenceEvaluator

    for node in model.graph.node:
        if node.op_type in _RECURRENT and not _is_plain_recurrence(node):
            raise NotImplementedError(node.op_type)
    evaluator = ReferenceEvaluator(model)

    def run(feed: dict[str, Array]) -> Any:
        with _WARNING_FILTERS, warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            return evaluator.run(None, feed)

    return run


def _is_plain_recurrence(node: NodeProto) -> bool:
    """Whether the reference evaluator can run it. That ignores the lengths, and all other attributes."""
    plain = {"hidden_size", "layout", "direction", "linear_before_reset"}
    return not any(node.input[4:5]) and all(attribute.name in plain for attribute in node.attribute)


def _without_overflow(x: Array, got: Array, want: Array) -> Array:
    """`want`, with the rewrite's values where the original overflows, as Softplus of 100 does in float16."""
    return (
        np.where(np.isfinite(x) & np.isinf(want), got, want).astype(want.dtype)
        if x.shape == got.shape == want.shape
        else want
    )
