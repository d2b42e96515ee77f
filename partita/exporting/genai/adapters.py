"""The three small CPU stages that feed a fixed cache inside onnxruntime-genai, as `CacheSteps` does in the executor.

genai's own window can't do that. Its sliding cache is only for uint8 in one layout. Its sliding inputs are padded with
the pad token, which then stays in the sequence, and which can't be told from the same token in a prompt.

With neither sliding, genai still runs the pipeline once for each window of the new tokens, and gives it all of them
each time. So these stages count the tokens and keep the cache themselves, in the tensors that genai holds between runs.
"""

from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.helper import np_dtype_to_tensor_dtype

from partita.exporting.genai.decoder import Decoder
from partita.modelgraph.fixed_cache import FixedCache
from partita.planning.plan import Plan, PlannedTensor
from partita.runtime.values import numpy_dtype

# The pieces have tensors of the usual names, and genai must not take those for its own.
INPUTS = {
    "input_ids": "genai/input_ids",
    "attention_mask": "genai/attention_mask",
    "position_ids": "genai/position_ids",
    "past_key_names": "genai/past.%d.key",
    "past_value_names": "genai/past.%d.value",
}
OUTPUTS = {"logits": "genai/logits"}
# How many tokens have been run, how many of this chunk's are no padding, and how many are left after it.
_SEEN, _COUNT, _LEFT = "genai/seen", "genai/count", "genai/left"
# The first in which ConstantOfShape has every floating-point type.
_OPSET, _IR_VERSION = 20, 9


@dataclass(frozen=True)
class Adapter:
    model: ModelProto
    forwarded: dict[str, str]
    """The outputs that later runs read under another name."""


class _Graph:
    """Builds a graph node by node. `input`, `op` and `size` return the name of the tensor that they add."""

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []
        self._constants: list[TensorProto] = []
        self._forwarded: dict[str, str] = {}

    def input(self, name: str, dtype: str | None, shape: list[int | None], starts_as_zeros: bool = False) -> str:
        """An input that no run has written yet has its initializer, which is empty along each open axis."""
        self._inputs.append(helper.make_tensor_value_info(name, _type(dtype), shape))
        if starts_as_zeros:
            zeros = np.zeros([size or 0 for size in shape], numpy_dtype(str(dtype)))
            self._constants.append(numpy_helper.from_array(zeros, name))
        return name

    def output(self, value: str, name: str, dtype: str | None, shape: list[int | None], is_state: bool = False) -> None:
        """State replaces the input of the same name."""
        own = f"{name}/next" if is_state else name
        self._nodes.append(helper.make_node("Identity", [value], [own]))
        self._outputs.append(helper.make_tensor_value_info(own, _type(dtype), shape))
        if is_state:
            self._forwarded[own] = name

    def op(self, op: str, *inputs: str | int | list[int], name: str | None = None, **attributes: object) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        result = f"genai/t{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, names, [result], name, None, None, None, **attributes))
        return result

    def size(self, value: str, axis: int) -> str:
        """A tensor's size along an axis, with the shape [1]."""
        return self.op("Shape", value, start=axis, end=axis + 1)

    def _constant(self, value: int | list[int]) -> str:
        name = f"genai/c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.array(value, np.int64), name))
        return name

    def adapter(self, name: str) -> Adapter:
        graph = helper.make_graph(self._nodes, name, self._inputs, self._outputs, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        return Adapter(model, self._forwarded)


def _type(dtype: str | None) -> int:
    return np_dtype_to_tensor_dtype(numpy_dtype(str(dtype)))


def _inputs(plan: Plan) -> dict[str, PlannedTensor]:
    return {each.name: each for each in plan.tensors if each.role == "input"}


def _any_rows(tensor: PlannedTensor, axis: int) -> list[int | None]:
    return [None if at == axis else int(size or 0) for at, size in enumerate(tensor.shape or ())]


def _new_rows(name: str) -> str:
    return f"genai/new/{name}"


def chunk_inputs(plan: Plan, cache: FixedCache, decoder: Decoder, prompt_chunk: int) -> Adapter:
    """Makes the pieces' inputs for the next chunk of the new tokens."""
    graph, inputs = _Graph(), _inputs(plan)
    tokens = graph.input(INPUTS["input_ids"], "int64", [1, None])
    # genai's mask has a one for each token of the sequence, so it only tells their number.
    total = graph.size(graph.input(INPUTS["attention_mask"], "int64", [1, None]), 1)
    seen = graph.input(_SEEN, "int64", [1], starts_as_zeros=True)
    new, waiting = graph.size(tokens, 1), graph.op("Sub", total, seen)
    width = graph.op("Where", graph.op("Greater", new, [1]), [prompt_chunk], [1])
    count = graph.op("Min", width, waiting)
    graph.output(count, _COUNT, "int64", [1])
    graph.output(graph.op("Sub", waiting, count), _LEFT, "int64", [1])
    graph.output(graph.op("Add", seen, count), _SEEN, "int64", [1], is_state=True)

    def counting_to(end: str) -> str:
        return graph.op("Range", 0, graph.op("Squeeze", end), 1)

    def give_row(row: str, name: str) -> None:
        cast = graph.op("Cast", graph.op("Unsqueeze", row, [0]), to=_type(inputs[name].dtype))
        graph.output(cast, name, inputs[name].dtype, [1, None])

    # The padding repeats the last token.
    picked = graph.op("Min", counting_to(width), graph.op("Sub", count, [1]))
    indexes = graph.op("Add", picked, graph.op("Sub", new, waiting))
    give_row(graph.op("Gather", graph.op("Squeeze", tokens, [0]), indexes), decoder.tokens.name)
    for name in filter(None, (cache.positions, decoder.positions.name if decoder.positions else None)):
        give_row(graph.op("Add", picked, seen), name)
    columns = counting_to(graph.op("Add", [cache.length], width))
    give_row(graph.op("GreaterOrEqual", columns, graph.op("Sub", [cache.length], seen)), cache.mask)
    for each in cache.tensors:
        _shift(graph, inputs[each.input], each.axis, cache.length)
    return graph.adapter("chunk_inputs")


def _shift(graph: _Graph, tensor: PlannedTensor, axis: int, length: int) -> None:
    """Appends the last chunk's rows to one tensor of the cache, and drops as many. It starts as zeros."""
    shape = _any_rows(tensor, axis)
    old = graph.input(tensor.name, tensor.dtype, shape, starts_as_zeros=True)
    rows = graph.input(_new_rows(tensor.name), tensor.dtype, shape, starts_as_zeros=True)
    missing = graph.op("Sub", [length], graph.size(old, axis))
    sizes = graph.op("Concat", *(missing if size is None else [size] for size in shape), axis=0)
    zero = numpy_helper.from_array(np.zeros(1, numpy_dtype(str(tensor.dtype))))
    kept = graph.op("Slice", old, graph.size(rows, axis), [length], [axis])
    shifted = graph.op("Concat", graph.op("ConstantOfShape", sizes, value=zero), kept, rows, axis=axis)
    graph.output(shifted, tensor.name, tensor.dtype, shape, is_state=True)


def new_rows(plan: Plan, cache: FixedCache) -> Adapter:
    """Keeps the chunk's keys and values, without those of the padding."""
    graph, inputs = _Graph(), _inputs(plan)
    count = graph.input(_COUNT, "int64", [1])
    for each in cache.tensors:
        dtype, shape = inputs[each.input].dtype, _any_rows(inputs[each.input], each.axis)
        rows = graph.op("Slice", graph.input(each.output, dtype, shape), [0], count, [each.axis])
        graph.output(rows, _new_rows(each.input), dtype, shape)
    return graph.adapter("new_rows")


def last_logits(cache: FixedCache, decoder: Decoder, vocabulary: int) -> Adapter:
    """Picks the last token's logits. It fails if genai has not run every chunk, which would give wrong ones."""
    graph, logits = _Graph(), decoder.logits
    count, left = graph.input(_COUNT, "int64", [1]), graph.input(_LEFT, "int64", [1])
    last = graph.op("Sub", count, [1]) if logits.name in cache.token_axes else [0]
    checked = graph.op("Gather", last, left, name="this onnxruntime-genai did not run each chunk of the prompt")
    picked = graph.op("Gather", graph.input(logits.name, logits.dtype, [1, None, vocabulary]), checked, axis=1)
    graph.output(picked, OUTPUTS["logits"], logits.dtype, [1, 1, vocabulary])
    return graph.adapter("last_logits")
