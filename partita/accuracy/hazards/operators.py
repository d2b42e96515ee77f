"""The kinds of operators that the analysis tells apart."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MERGE = "merge"
"""Stands for a tensor that is one of several others, as the result of an If is."""

CAPTURE = "capture"
"""Stands for a tensor as a body sees it. The body may not run, so its uses tell nothing of the tensor outside."""

KEEP_ALL = _names("Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile DepthToSpace SpaceToDepth")
"""The result has every element of the first input, and no other."""
LOOKUPS = _names("Gather GatherElements GatherND")
KEEP_SOME = (
    LOOKUPS | _names("Slice Split Compress ReverseSequence ReduceMax ReduceMin SequenceAt SplitToSequence") | {CAPTURE}
)
"""The results have only elements of the first input."""
JOINS = _names("Concat SequenceConstruct ConcatFromSequence") | {MERGE}
"""The result has the elements of all inputs."""
CASTS = _names("Cast CastLike")
COPIES = KEEP_ALL | KEEP_SOME | JOINS | CASTS

READ_NO_VALUES = _names("Shape Size SequenceLength EyeLike RandomNormalLike RandomUniformLike")
COMPARISONS = _names("Equal Less LessOrEqual Greater GreaterOrEqual")
ROUNDINGS = _names("Ceil Floor Round")
HASHING = _names("Mod BitShift BitwiseAnd BitwiseOr BitwiseXor BitwiseNot com.microsoft:MurmurHash3")

RANKINGS = _names("ArgMax ArgMin TopK Hardmax NonMaxSuppression Unique")
"""They select by comparing their data's elements with each other."""
FILTERS = {"NonZero": 0, "Compress": 1}
"""They select by the condition at this position."""

CHEAP = (
    COPIES
    | COMPARISONS
    | ROUNDINGS
    | _names("Add Sub Mul Div Mod Neg Abs Sign Reciprocal Sqrt Pow Exp Log Sin Cos Min Max Sum Mean Clip Where Pad")
    | _names("Sigmoid Tanh Relu Softplus Softmax LogSoftmax ReduceSum ReduceMean ReduceProd CumSum")
    | _names("Range ConstantOfShape ScatterND ScatterElements DequantizeLinear com.microsoft:DequantizeLinear")
)
"""Arithmetic with a few operations for each element, such as a model's head ends in."""

SIZES = {"Range": (0, 1, 2), "Resize": (1, 2, 3), "Upsample": (1,), "OneHot": (0, 1), "If": (0,), "Loop": (0, 1, 2)}
"""Inputs that hold a size, an index or a condition, though the schema allows them other types than integers."""
CLAMPED = {"Slice": (1, 2, 4), "Loop": (0,), "NonMaxSuppression": (2,), "Trilu": (1,)}
"""Inputs for which any large number means "no limit"."""
