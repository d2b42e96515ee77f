"""Turns the notes in onnxruntime's operator lists into rules, where they can be checked on a node.

A note is recognized by its words, so one that a later onnxruntime drops or rewords has no effect.
"""

from itertools import product
from typing import Any

from partita.devices.rules import OpEntry, OpRule

_Conditions = dict[str, Any]
_POOLS = "AveragePool MaxPool GlobalAveragePool GlobalMaxPool com.microsoft:QLinearAveragePool"
_SCALES = "All quantization scales and zero points should be constant"


def _constant(*positions: int) -> _Conditions:
    return {"constant_inputs": list(positions)}


def _rank(position: int, *ranks: int) -> _Conditions:
    return {"input_ranks": {position: list(ranks)}}


def _attributes(**allowed: list[Any]) -> _Conditions:
    return {"attributes": allowed}


# Each entry has the operators, words from their note, and the alternative conditions that satisfy it. An attribute may
# be None where some opsets don't have it.
_FOOTNOTES: tuple[tuple[str, str, list[_Conditions]], ...] = (
    (_POOLS, "Only 2D Pool is supported", [_rank(0, 4)]),
    # A convolution's weights have its input's rank, and theirs is known more often.
    ("Conv", "Only 2D Conv is supported", [_rank(1, 4)]),
    ("QLinearConv", "Only 2D Conv is supported", [_rank(3, 4)]),
    ("Conv", "Only 1D/2D Conv is supported", [_rank(1, 3, 4)]),
    ("Conv", "Weights and bias should be constant", [_constant(1, 2)]),
    ("QLinearConv", "Weights and bias should be constant", [_constant(3, 8)]),
    ("Conv", "Bias if provided must be constant", [_constant(2)]),
    ("ConvTranspose", "Weight and bias must be constant", [_constant(1, 2)]),
    ("ConvTranspose", "SAME_UPPER/SAME_LOWER is not supported", [_attributes(auto_pad=["NOTSET", "VALID", None])]),
    ("ConvTranspose", "output_shape is not supported", [_attributes(output_shape=[None])]),
    ("ConvTranspose", "output_padding must have default values", [_attributes(output_padding=[0, None])]),
    ("DepthToSpace", "Only DCR mode", [_attributes(mode=["DCR", None])]),
    ("QuantizeLinear DequantizeLinear", _SCALES, [_constant(1, 2)]),
    ("QLinearConv QLinearMatMul com.microsoft:QLinearAdd", _SCALES, [_constant(1, 2, 4, 5, 6, 7)]),
    ("com.microsoft:QLinearAveragePool com.microsoft:QLinearSigmoid", _SCALES, [_constant(1, 2, 3, 4)]),
    ("Gather", "indices should be constant if not int32", [_constant(1), {"input_dtypes": {1: ["int32"]}}]),
    ("Gather", "`indices` with scalar value is not supported", [_rank(1, *range(1, 9))]),
    ("GatherND", "batch_dims must be 0", [_attributes(batch_dims=[0, None])]),
    ("Gemm", "If input B is not constant, transB should be 1", [_constant(1), _attributes(transB=[1])]),
    ("Gemm MatMul", "Input B should be constant", [_constant(1)]),
    ("Gemm", "Input B must be constant", [_constant(1)]),
    ("GridSample Resize", "4D input", [_rank(0, 4)]),
    ("Pad", "Only constant mode", [_attributes(mode=["constant"])]),
    ("Pad", "pads and constant_value should be constant", [_constant(1, 2)]),
    ("Pad", "axes should be constant", [_constant(3)]),
    ("Pow", "both inputs are fp32", [{"input_dtypes": {0: ["float32"], 1: ["float32"]}}]),
    ("PRelu", "slope should be constant", [_constant(1)]),
    ("Resize", "Only 2D Resize is supported", [_rank(0, 4)]),
    ("Resize", "== `asymmetric`", [_attributes(coordinate_transformation_mode=["asymmetric", None])]),
    ("Resize", "`mode` == `linear` or `nearest`", [_attributes(mode=["linear", "nearest"])]),
    (
        "Resize",
        "`nearest_mode` == `floor`",
        [_attributes(nearest_mode=["floor", None]), _attributes(mode=["linear"])],
    ),
    ("Resize", "`exclude_outside` == false", [_attributes(exclude_outside=[0, None])]),
    ("Resize", "`scales` or `sizes` must be constant", [_constant(1, 2, 3)]),
    ("Shape", "`start` with non-default value is not supported", [_attributes(start=[0, None])]),
    ("Shape", "`end` is not supported", [_attributes(end=[None])]),
    ("Slice", "starts/ends/axes/steps must be constant", [_constant(1, 2, 3, 4)]),
    ("Slice", "and `steps` should be constant", [_constant(1, 2, 3, 4)]),
    ("Split", "split should be constant", [_constant(1)]),
    ("Split", "`splits` must be constant", [_constant(1)]),
    ("Squeeze Unsqueeze", "axes should be constant", [_constant(1)]),
    ("Tile", "Input rank up to 5", [{"max_rank": 5}]),
    ("Where", "must be float or float16", [{"dtypes": ["float32", "float16"]}]),
)


def entries_for(op: str, note: str) -> list[OpEntry]:
    """The `ops` entries for one row of a list: a rule for each way to satisfy its note, or else the bare name."""
    alternatives = [choices for ops, words, choices in _FOOTNOTES if words in note and op in ops.split()]
    if not alternatives:
        return [op]
    return [OpRule(op=op, **_merged(conditions)) for conditions in product(*alternatives)]


def is_applied(op: str, sentence: str) -> bool:
    """Whether `entries_for` turns this sentence of a note into a rule."""
    return any(words in sentence and op in ops.split() for ops, words, _ in _FOOTNOTES)


def _merged(conditions: tuple[_Conditions, ...]) -> _Conditions:
    merged: _Conditions = {}
    for condition in conditions:
        for key, value in condition.items():
            if key in merged:
                merged[key] = merged[key] | value if isinstance(value, dict) else sorted({*merged[key], *value})
            else:
                merged[key] = value
    return merged
