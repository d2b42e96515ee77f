"""What an operator's schema says only in prose: how its operands' shapes and its settings fit together.

A recipe takes the random source and the first operand's shape. It gives, by an input's position, a shape (a tuple)
or the very values (an array); and by name, a setting that is an attribute in some opsets and an input in others.
A key that ends in "!" is always given, even where the schema makes it optional.
What it leaves out is drawn from the schema alone. It needn't always be right: onnxruntime judges every node.
"""

import math
import random

import numpy as np

ENDS = (2**31 - 1, 2**63 - 1, -(2**63), 100, -100)


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def size(self):
        return self.choices((0, 1, 2, 3, 4, 5, 6, 8), (1, 6, 7, 7, 6, 2, 2, 1))[0]

    def shape(self, rank):
        return tuple(self.size() for _ in range(rank))

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def axis(self, rank):
        return self.randrange(-rank, rank) if rank else 0

    def axes(self, rank, least=1):
        chosen = self.sample(range(rank), self.randint(min(least, rank), rank))
        return [axis - rank * self.chance(0.3) for axis in chosen]

    def indexes(self, shape, size):
        low = -size if self.chance(0.4) else 0
        return np.reshape(self.ints(math.prod(shape), low, max(size - 1, 0)), shape).astype(np.int64)

    def broadcast(self, shape):
        """A shape that broadcasts with this one, and may be the larger."""
        sizes = [self.size() if size == 1 else 1 if self.chance(0.25) else size for size in shape]
        return (self.size(), *sizes) if self.chance(0.1) else tuple(sizes[self.choice((0, 0, 1, len(sizes))) :])

    def within(self, shape):
        return tuple(1 if self.chance(0.3) else size for size in shape[self.randint(0, len(shape)) :])


def _with(shape, axis, size):
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def _window(r, x):
    count = len(x) - 2
    settings = {"kernel_shape": r.ints(count, 1, 3), "strides": r.ints(count, 1, 3), "dilations": r.ints(count, 1, 2)}
    return settings | ({"pads": r.ints(2 * count, 0, 1), "auto_pad": None} if r.chance(0.6) else {})


def _conv(r, x, weight=1):
    window, group = _window(r, x), r.choice((1, 1, x[1] or 1))
    maps = group * r.randint(1, 2)
    kernel = (maps, x[1] // group, *window["kernel_shape"])
    return window | {weight: kernel, "group!": group, 2 if weight == 1 else 8: (maps,)}


def _conv_transpose(r, x):
    window, maps, count = _window(r, x), r.randint(1, 3), len(x) - 2
    extra = {"output_shape": r.ints(count, 2, 9)} if r.chance(0.2) else {"output_padding": r.ints(count, 0, 1)}
    return window | extra | {1: (x[1], maps, *window["kernel_shape"]), 2: (maps,)}


def _deform_conv(r, x):
    out = (abs(x[2] - 1), abs(x[3] - 1))
    return {1: (2, x[1], 2, 2), 2: (x[0], 8, *out), 3: (2,), 4: (x[0], 4, *out)}


def _unpool(r, x):
    count = len(x) - 2
    wanted = [*x[:2], *(2 * size + r.randint(0, 1) for size in x[2:])]
    return {1: np.zeros(x, np.int64), "kernel_shape": [2] * count, "strides!": [2] * count, "output_shape": wanted}


def _col2im(r, x):
    return {"image_shape": [x[2] + 1, 1], "block_shape": [2, 1]} if x[1] % 2 == 0 else {1: _i(x[2], 1), 2: _i(1, 1)}


def _right_matrix(r, x):
    return (x[-1],) if r.chance(0.15) else (*r.broadcast(x[:-2]), x[-1], r.size())


def _gemm(r, x):
    flip_a, flip_b, columns = r.randint(0, 1), r.randint(0, 1), r.size()
    right = (x[1 - flip_a], columns)[:: -1 if flip_b else 1]
    return {"transA!": flip_a, "transB!": flip_b, 1: right, 2: r.within((x[flip_a], columns))}


def _einsum(r, x):
    left, sizes = "abcde"[: len(x)], dict(zip("abcde", x, strict=False)) | {"z": r.size()}
    right = "".join(r.sample(list(sizes), r.randint(1, len(sizes))))
    other = tuple(r.size() if sizes[name] == 1 else 1 if r.chance(0.2) else sizes[name] for name in right)
    kept = "".join(name for name in dict.fromkeys(left + right) if r.chance(0.6))
    if r.chance(0.25):
        return {"equation": r.choice(("...a,...a->...", "...a,...a", "...,...->...")), 1: r.broadcast(x), "count": 2}
    if r.chance(0.2):
        return {"equation": r.choice((f"{left}->{left[::-1]}", left[::-1], "aa->a", "...a->...")), "count": 1}
    return {"equation": f"{left},{right}" + r.choice((f"->{kept}", f" -> {kept}", "")), 1: other, "count": 2}


def _reshape(r, x):
    cut = r.randint(0, len(x))
    sizes = r.choice(([math.prod(x[:cut]), *x[cut:]], [*x[:cut], math.prod(x[cut:])], [*x[:cut], 1, *x[cut:]], x[::-1]))
    sizes = [0 if x[axis : axis + 1] == (size,) and r.chance(0.3) else size for axis, size in enumerate(sizes)]
    return {"shape": list(_with(sizes, r.axis(len(sizes)), -1)) if sizes and r.chance(0.5) else sizes}


def _slice(r, x):
    axes = r.axes(len(x))
    starts, ends = ([r.choice(ENDS) if r.chance(0.25) else r.randint(-4, 5) for _ in axes] for _ in range(2))
    return {"starts": starts, "ends": ends, "axes": axes, "steps": [r.choice((1, 1, 1, 2, -1, -2)) for _ in axes]}


def _split(r, x):
    axis, count = r.axis(len(x)), r.randint(1, 3)
    parts = np.diff([0, *sorted(r.ints(count - 1, 0, x[axis])), x[axis]]).tolist()
    return {"axis!": axis, "outputs": count} | ({"split!": parts} if r.chance(0.6) else {"num_outputs!": count})


def _pad(r, x):
    axes = r.axes(len(x)) if r.chance(0.3) else None
    return {"pads": r.ints(2 * len(axes or x), -r.chance(0.3), 2), "axes!": axes, 2: ()}


def _resize(r, x):
    axes = r.axes(len(x)) if r.chance(0.2) else None
    spatial = [bool(axes) or axis >= len(x) - 2 for axis in axes or range(len(x))]
    scales = [r.choice((0.5, 0.6, 1.0, 1.5, 2.0, 2.0, 3.0, 5 / 3)) if is_scaled else 1.0 for is_scaled in spatial]
    sizes = [r.randint(1, 7) if is_scaled else x[axis] for axis, is_scaled in enumerate(spatial)]
    wanted = {"scales!": scales, "sizes": None} if r.chance(0.6) else {"scales!": [], "sizes!": sizes}
    return wanted | {"axes!": axes, "roi": []}


def _gather(r, x):
    axis = r.axis(len(x))
    return {"axis!": axis, 1: r.indexes(r.shape(r.choice((0, 0, 1, 1, 2))), x[axis])}


def _elements(r, x):
    axis = r.axis(len(x))
    shape = _with(x, axis, 1)
    return {"axis!": axis, 1: r.indexes(shape, x[axis]), 2: shape}


def _gather_nd(r, x):
    batch = r.randint(0, min(1, len(x) - 1))
    depth = r.randint(1, len(x) - batch)
    return {"batch_dims!": batch, 1: r.indexes((*x[:batch], *r.shape(r.randint(0, 1)), depth), min(x))}


def _concat(r, x):
    axis = r.axis(len(x))
    return {"axis": axis, 1: _with(x, axis, r.size()), 2: _with(x, axis, r.size())}


def _recurrent(gates):
    def recipe(r, x):
        direction, hidden = r.choice(("forward", "reverse", "bidirectional")), r.randint(1, 3)
        sides = 1 + (direction == "bidirectional")
        state, rows = (sides, x[1], hidden), gates * hidden
        weights = {1: (sides, rows, x[2]), 2: (sides, rows, hidden), 3: (sides, 2 * rows), 7: (sides, 3 * hidden)}
        lengths = _i(*r.ints(x[1], 1, max(x[0], 1)))
        return weights | {4: lengths, 5: state, 6: state, "direction!": direction, "hidden_size!": hidden}

    return recipe


def _layer_norm(r, x):
    axis = r.axis(len(x))
    return {"axis!": axis, 1: x[axis:], 2: x[axis:]}


def _quantize(r, x):
    axis = r.axis(len(x))
    shape = (x[axis],) if x and r.chance(0.3) else ()
    return {"axis!": axis if shape else None, 1: np.full(shape, 0.25), 2: shape}


def quarter_scales(*positions):
    return {position: np.array(0.25) for position in positions} | {f"{position + 1}!": () for position in positions}


def _attention(r, x):
    length, past, heads = r.randint(1, 4), r.size(), r.choice((1, x[1]))
    value = r.randint(1, 3)
    inputs = {1: (x[0], heads, length, x[3]), 2: (x[0], heads, length, value), 3: None, 4: None, 5: None, 6: None}
    cache = {"past_key!": (x[0], heads, past, x[3]), "past_value!": (x[0], heads, past, value), "outputs": 3}
    return inputs | (cache if r.chance(0.5) else {3: (x[2], length), "outputs": 1})


def _stft(r, x):
    signal, length = (r.size(), r.randint(5, 9), *r.choice(((), (1,), (2,)))), r.randint(2, 5)
    return {0: signal, "frame_step": r.randint(1, 3), 2: (length,), "frame_length": length}


def _loss(r, x):
    return {
        1: abs(r.indexes((x[0], *x[2:]), max(x[1] - 1, 0))),
        2: (x[1],),
        "reduction": r.choice(("none", "sum", "mean")),
    }


def _i(*values):
    return np.array(values, np.int64)


def each(names, ranks, recipe):
    return dict.fromkeys(names.split(), (ranks, recipe))


ANY, SOME, MATRICES, IMAGES = (0, 1, 2, 2, 3, 3, 4), (1, 2, 2, 3, 3, 4), (2, 2, 3, 4), (3, 4, 4)
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

# By operator: the ranks of its first operand, or None if the recipe gives that too; and its recipe.
RECIPES = {
    **each("AveragePool LpPool MaxPool", IMAGES, _window),
    **each("GlobalAveragePool GlobalLpPool GlobalMaxPool", IMAGES, lambda r, x: {}),
    **each("ArgMax ArgMin Flatten Hardmax LogSoftmax LpNormalization Softmax Unique", SOME, lambda r, x: {}),
    **{f"Reduce{kind}": (ANY, lambda r, x: {"axes": r.axes(len(x), 0)}) for kind in _REDUCTIONS.split()},
    **each("BatchNormalization", (2, *IMAGES), lambda r, x: {1: x[1:2], 2: x[1:2], 3: x[1:2], 4: np.ones(x[1])}),
    **each("InstanceNormalization", IMAGES, lambda r, x: {1: x[1:2], 2: x[1:2]}),
    **each("GroupNormalization", IMAGES, lambda r, x: {1: x[1:2], 2: x[1:2], "num_groups": r.choice((1, x[1]))}),
    **each("LayerNormalization RMSNormalization", SOME, _layer_norm),
    **each("GatherElements Scatter ScatterElements", SOME, _elements),
    **each("QuantizeLinear DequantizeLinear", ANY, _quantize),
    **each("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", MATRICES, _loss),
    **each("BlackmanWindow HammingWindow HannWindow", None, lambda r, x: {"size": r.randint(2, 6)}),
    **each("CumProd CumSum", SOME, lambda r, x: {"axis": r.axis(len(x))}),
    **each("DepthToSpace SpaceToDepth", (4,), lambda r, x: {"blocksize": r.choice((1, 2, 2))}),
    **each("SequenceAt SequenceErase", ANY, lambda r, x: {"position": r.randint(-1, 1)}),
    "Resize": (MATRICES, _resize),
    "Upsample": (MATRICES, lambda r, x: {"scales": [*[1.0] * (len(x) - 2), r.choice((1.0, 1.5)), 2.0]}),
    "AffineGrid": (None, lambda r, x: {0: (2, 2, 3), "size": [2, 1, r.size(), r.size()]}),
    "Attention": ((4,), _attention),
    "CenterCropPad": (SOME, lambda r, x: {"axes!": (axes := r.axes(len(x))), "shape": r.ints(len(axes), 1, 6)}),
    "Clip": (ANY, lambda r, x: {"min": r.choice((-1.0, 0.0, 2.0)), "max": r.choice((1.0, 6.0))}),
    "Col2Im": ((3,), _col2im),
    "Compress": (SOME, lambda r, x: {1: (r.randint(0, min(x)),)}),
    "Concat": (SOME, _concat),
    "ConcatFromSequence": (ANY, lambda r, x: {"axis": r.randint(-1, 1)}),
    "ConstantOfShape": (None, lambda r, x: {"input": list(r.shape(r.randint(0, 3)))}),
    "Conv": (IMAGES, _conv),
    "ConvInteger": (IMAGES, lambda r, x: _conv(r, x) | {2: (), 3: ()}),
    "ConvTranspose": (IMAGES, _conv_transpose),
    "DFT": (None, lambda r, x: {0: (*r.shape(3), r.randint(1, 2)), "dft_length": r.randint(1, 6), "axis": r.axis(3)}),
    "DeformConv": ((4,), _deform_conv),
    "Det": (None, lambda r, x: {0: (*r.shape(r.randint(0, 2)), 2, 2)}),
    "Dropout": (ANY, lambda r, x: {"ratio": 0.5, "training_mode": False}),
    "Einsum": (SOME, _einsum),
    "Expand": (ANY, lambda r, x: {"shape": list(r.broadcast(x))}),
    "EyeLike": ((2,), lambda r, x: {"k": r.randint(-1, 1)}),
    "GRU": ((3,), _recurrent(3)),
    "Gather": (SOME, _gather),
    "GatherND": (SOME, _gather_nd),
    "Gemm": ((2,), _gemm),
    "GridSample": ((4,), lambda r, x: {1: (x[0], *r.shape(2), 2)}),
    "LRN": ((4,), lambda r, x: {"size": r.choice((1, 3))}),
    "LSTM": ((3,), _recurrent(4)),
    "MatMul": (SOME, lambda r, x: {1: _right_matrix(r, x)}),
    "MatMulInteger": (SOME, lambda r, x: {1: _right_matrix(r, x), 2: (), 3: ()}),
    "MaxRoiPool": ((4,), lambda r, x: {1: np.array([[0, 0, 0, 1, 1]] * r.randint(1, 3)), "pooled_shape": [1, 2]}),
    "MaxUnpool": (IMAGES, _unpool),
    "MeanVarianceNormalization": (MATRICES, lambda r, x: {"axes!": r.axes(len(x))}),
    "MelWeightMatrix": (None, lambda r, x: dict(enumerate(map(np.array, (r.randint(1, 4), 16, 8000, 0, 4000))))),
    "NonMaxSuppression": (None, lambda r, x: {0: (1, 4, 4), 1: (1, r.size(), 4), 2: _i(r.size()), 3: None, 4: None}),
    "OneHot": (ANY, lambda r, x: {"depth": r.choice((3, [2])), 2: (2,), "axis": r.axis(len(x) + 1)}),
    "Pad": (SOME, _pad),
    "QLinearConv": (IMAGES, lambda r, x: _conv(r, x, 3) | quarter_scales(1, 4, 6)),
    "QLinearMatMul": (SOME, lambda r, x: {3: _right_matrix(r, x)} | quarter_scales(1, 4, 6)),
    "RNN": ((3,), _recurrent(1)),
    **each("RandomNormal RandomUniform", None, lambda r, x: {"shape": list(r.shape(r.randint(1, 3)))}),
    "Multinomial": ((2,), lambda r, x: {"sample_size": r.randint(1, 3)}),
    "Range": (None, lambda r, x: {"start": r.randint(-1, 2), "limit": r.size(), "delta": r.choice((1, 1, 2, -1, 0.3))}),
    "RegexFullMatch": (ANY, lambda r, x: {"pattern!": "a.*"}),
    "Reshape": (ANY, _reshape),
    "ReverseSequence": (MATRICES, lambda r, x: {1: _i(*r.ints(x[1], 1, max(x[0], 1)))}),
    "RoiAlign": ((4,), lambda r, x: {1: np.array([[0, 0, 1, 2]] * 2), 2: _i(0, 0), "output_height": r.randint(1, 3)}),
    "RotaryEmbedding": (None, lambda r, x: {0: (2, r.size(), 3, 4), 1: (2, 3, 2), 2: (2, 3, 2), 3: None}),
    "STFT": (None, _stft),
    "ScatterND": (SOME, lambda r, x: {1: r.indexes((1, 1), x[0]), 2: (1, *x[1:])}),
    "SequenceInsert": (ANY, lambda r, x: {"position": r.randint(-1, 1)}),
    "Shape": (ANY, lambda r, x: {"start": r.randint(-5, 3), "end": r.randint(-3, 5)}),
    "Slice": (SOME, _slice),
    "Split": (SOME, _split),
    "SplitToSequence": (SOME, lambda r, x: {"split": r.randint(1, 2)}),
    "Squeeze": (ANY, lambda r, x: {"axes": [axis for axis in r.axes(len(x)) if x[axis] == 1]}),
    "TensorScatter": (IMAGES, lambda r, x: {1: _with(x, -2, 1), 2: np.zeros(x[0]), "axis": None}),
    "Tile": (ANY, lambda r, x: {"repeats": r.ints(len(x), not r.chance(0.2), 2)}),
    "TopK": (SOME, lambda r, x: {"axis!": (axis := r.axis(len(x))), "K": [k := r.randint(0, x[axis])], "k": k}),
    "Transpose": (ANY, lambda r, x: {"perm": r.sample(range(len(x)), len(x))}),
    "Trilu": (MATRICES, lambda r, x: {"k": r.randint(-2, 2)}),
    "Unsqueeze": (ANY, lambda r, x: {"axes": r.sample(range(-1, len(x) + 1), r.randint(1, 2))}),
}

# The words that a string attribute may be. Each operator refuses those that aren't its own.
WORDS = {
    "approximate": "none tanh",
    "auto_pad": "NOTSET VALID SAME_UPPER SAME_LOWER",
    "coordinate_transformation_mode": "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric "
    "output_half_pixel",
    "direction": "LEFT RIGHT",
    "keep_aspect_ratio_policy": "stretch not_larger not_smaller",
    "nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
    "padding_mode": "zeros border reflection",
    "reduction": "none add mul max min",
    "DepthToSpace.mode": "DCR CRD",
    "GridSample.mode": "linear bilinear nearest cubic bicubic",
    "Pad.mode": "constant reflect edge wrap",
    "Resize.mode": "nearest linear cubic",
    "RoiAlign.mode": "avg max",
    "Upsample.mode": "nearest linear",
}
SWITCHES = frozenset(
    "align_corners allowzero antialias ceil_mode center_point_box count_include_pad detect_negative detect_positive "  # noqa: SIM905
    "exclude_outside exclusive fmod input_forget interleaved inverse is_causal keepdims largest linear_before_reset "
    "new_axis noop_with_empty_axes onesided periodic reverse select_last_index storage_order unidirectional "
    "upper".split()
)
"""Attributes that are 0 or 1."""
