"""Finds in a plan the inputs and outputs that onnxruntime-genai manages, or says why it can't run the plan."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from partita.basics.errors import InputError, listed, quoted
from partita.feeds.original_form import original_form
from partita.modelgraph.open_sizes import open_axes
from partita.planning.plan import Plan, PlannedTensor
from partita.runtime.value_text import shape_text

_MASK, _POSITIONS, _LOGITS = "attention_mask", "position_ids", "logits"
_INTEGERS, _FLOATS = ("int32", "int64"), ("float32", "float16", "bfloat16")
# genai makes each name with snprintf, in a buffer of 64 bytes.
_LAYER_NAME = re.compile(r"([^%]{0,40}?)(0|[1-9]\d{0,3})([^%\d]{0,19})", re.ASCII)
_USE_CACHE = "Partition with --cache, whose export keeps a cache of any form."


@dataclass(frozen=True)
class Decoder:
    """The tensors of the original model, also where the plan has a fixed cache."""

    tokens: PlannedTensor
    mask: PlannedTensor | None
    positions: PlannedTensor | None
    logits: PlannedTensor
    cache: list[PlannedTensor]
    """The inputs that hold keys and values."""

    @property
    def vocabulary(self) -> int | None:
        return fixed_size(self.logits, 2)


@dataclass(frozen=True)
class GrowingCache:
    """A cache that genai keeps itself."""

    inputs: list[str]
    """The names of the keys and of the values, with %d for the layer."""
    outputs: list[str]
    heads: int | None
    head_size: int | None


def fixed_size(tensor: PlannedTensor, axis: int) -> int | None:
    size = (tensor.shape or [])[axis]
    return size if isinstance(size, int) else None


def find_decoder(planned: Plan) -> Decoder:
    plan = original_form(planned)
    inputs = {each.name: each for each in plan.tensors if each.role == "input" and each.name not in plan.fixed_values}
    logits = _logits(plan)
    cache = [inputs.pop(each.input) for each in plan.state if each.output]
    if not cache:
        raise _refused(
            "This plan has no state, and onnxruntime-genai runs only a decoder with a key-value cache. Partition it "
            "with --state auto or --cache. If the model has no cache, export it as text-generation-with-past."
        )
    mask = inputs.pop(planned.cache.mask if planned.cache else _MASK, None)
    positions = inputs.pop(_POSITIONS, None)
    decoder = Decoder(_tokens(list(inputs.values())), mask, positions, logits, cache)
    for tensor in filter(None, (decoder.tokens, mask, positions)):
        _check_form(tensor, 2, _INTEGERS)
    if (batch := fixed_size(decoder.tokens, 0)) not in (None, 1):
        raise _refused(f"The plan's batch is fixed at {batch}. For onnxruntime-genai, partition with a batch of 1.")
    if others := [each.name for each in plan.tensors if each.kind != "tensor"]:
        raise _refused(
            f"onnxruntime-genai passes only tensors between stages, and {listed(others)} would be a sequence, a map or "
            "an optional. Keep the nodes that write and read them on one device, and partition again."
        )
    return decoder


def _logits(plan: Plan) -> PlannedTensor:
    state = {each.output for each in plan.state}
    outputs = {each.name: each for each in plan.tensors if each.role == "output" and each.name not in state}
    if _LOGITS not in outputs:
        raise _refused(
            f"--format genai is for a language model's decoder, which has the output {quoted(_LOGITS)}. This model "
            f"gives {listed(plan.outputs)}. Leave --format out, to export it as one ONNX file."
        )
    _check_form(outputs[_LOGITS], 3, _FLOATS)
    return outputs[_LOGITS]


def _tokens(inputs: Sequence[PlannedTensor]) -> PlannedTensor:
    """The one input that is left once the mask, the positions and the cache are known."""
    if len(inputs) != 1:
        others = [each.name for each in inputs if each.name != "input_ids"]
        problem = f"This model also takes {listed(others)}" if others else "This model takes no tokens"
        raise _refused(
            f"onnxruntime-genai feeds a pipeline only tokens, {_MASK}, {_POSITIONS} and a cache. {problem}. Fix a "
            "constant input with --value, and partition again. Or leave --format out, to export one ONNX file."
        )
    return inputs[0]


def _check_form(tensor: PlannedTensor, rank: int, dtypes: Sequence[str]) -> None:
    if tensor.shape is None or len(tensor.shape) != rank or tensor.dtype not in dtypes:
        shape = "of unknown rank" if tensor.shape is None else shape_text(tensor.shape)
        raise _refused(
            f"onnxruntime-genai needs {quoted(tensor.name)} to have {rank} axes and the type {' or '.join(dtypes)}, as "
            f"in a language model's decoder. It is {tensor.dtype} {shape}. Leave --format out, to export one ONNX file."
        )


def growing_cache(plan: Plan, decoder: Decoder) -> GrowingCache:
    """How genai keeps the cache of a plan that has no fixed one."""
    if plan.variants or fixed_size(decoder.tokens, 1) or not all(each.growing_axes for each in plan.state):
        raise _refused(
            "onnxruntime-genai feeds any number of tokens and a cache that grows, and this plan has variants, fixed "
            "lengths or other state. Partition with --cache for fixed sizes, or with --state auto and open lengths."
        )
    if decoder.mask and decoder.positions and decoder.mask.dtype != decoder.positions.dtype:
        raise _refused(f"onnxruntime-genai needs one type for {_MASK} and {_POSITIONS}. {_USE_CACHE}")
    first = decoder.cache[0]
    for state, tensor in zip(plan.state, decoder.cache, strict=True):
        is_alike = (tensor.dtype, _head_sizes(tensor)) == (first.dtype, _head_sizes(first))
        if len(tensor.shape or ()) != 4 or state.growing_axes != [2] or not is_alike:
            raise _refused(
                "onnxruntime-genai grows keys and values of one type and one shape, [batch, heads, tokens, head size], "
                f"and {quoted(tensor.name)} is {tensor.dtype} {shape_text(tensor.shape or ())}. {_USE_CACHE}"
            )
    inputs, outputs = _templates([(each.input, str(each.output)) for each in plan.state])
    return GrowingCache(inputs, outputs, fixed_size(first, 1), fixed_size(first, 3))


def _head_sizes(tensor: PlannedTensor) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in (tensor.shape or [])[1::2]]


def _templates(pairs: Iterable[tuple[str, str]]) -> tuple[list[str], list[str]]:
    """The two patterns of the inputs' names, and those of their outputs. genai treats keys and values alike."""
    layers: dict[tuple[str, str], set[str]] = {}
    for names in pairs:
        past, present = map(_LAYER_NAME.fullmatch, names)
        if not past or not present or past[2] != present[2]:
            raise _unnumbered(names[0])
        layers.setdefault((f"{past[1]}%d{past[3]}", f"{present[1]}%d{present[3]}"), set()).add(past[2])
    if len(layers) != 2 or len(set(map(frozenset, layers.values()))) != 1:
        raise _unnumbered(list(layers)[-1][0])
    return [past for past, _ in layers], [present for _, present in layers]


def _unnumbered(name: str) -> InputError:
    return _refused(
        "onnxruntime-genai grows one key and one value for each layer, with the layer's number in their names, as in "
        f"past_key_values.0.key. {quoted(name)} doesn't fit that. {_USE_CACHE}"
    )


def most_tokens(plan: Plan, decoder: Decoder) -> int | None:
    """The longest sequence that the plan is for, if it has a limit."""
    if plan.cache:
        return plan.cache.length
    axes = [(each, 2) for each in decoder.cache] + ([(decoder.mask, 1)] if decoder.mask else [])
    names = [dict(open_axes(tensor.name, tensor.shape)).get(axis) for tensor, axis in axes]
    return min((plan.up_to[name] for name in names if name in plan.up_to), default=None)


def _refused(message: str) -> InputError:
    return InputError("not-exportable", message, "bundle")
