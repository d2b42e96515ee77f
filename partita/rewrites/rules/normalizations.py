"""Rules for normalizations. As in runtimes, the variance is taken around the mean, and in at least float32."""

import numpy as np

from partita.modelgraph.graph import Tensor
from partita.rewrites.rule import built_in
from partita.rewrites.rule_types import Value
from partita.rewrites.rules.shapes import reshaped_like
from partita.rewrites.site import Site


def _working_type(s: Site) -> str:
    return "float64" if s.x.dtype == "float64" else "float32"


def _normalized(
    s: Site, x: Value, axes: list[int], center: bool = True, epsilon: float = 1e-5
) -> tuple[Value, Value | None, Value]:
    """Return the normalized tensor; and the mean and the standard deviation, in the working type."""
    s.require(axes, "it has no axis to normalize")
    working = _working_type(s)
    wide = s.cast(x, s.x.dtype, working)
    mean = s.op("ReduceMean", wide, axes=axes) if center else None
    centered = s.op("Sub", wide, mean) if center else wide
    variance = s.op("ReduceMean", s.op("Mul", centered, centered), axes=axes)
    deviation = s.op("Sqrt", s.op("Add", variance, np.array(s.attributes.get("epsilon", epsilon), working)))
    return s.cast(s.op("Div", centered, deviation), working, s.x.dtype), mean, deviation


def normalized_last_axis(s: Site, x: Value, center: bool) -> Value:
    """Normalize the last axis, with the default epsilon of onnxruntime's own operators."""
    return _normalized(s, x, [-1], center, 1e-12)[0]


def _last_axes(s: Site) -> list[int]:
    axis = s.attributes.get("axis", -1)
    return list(range(axis, 0) if axis < 0 else range(axis, len(s.shape(s.x))))


def _affine(s: Site, value: Value, scale: Value, bias: Value | None) -> Value:
    scaled = s.op("Mul", value, scale)
    return scaled if bias is None else s.op("Add", scaled, bias)


def _layer(s: Site) -> list[Value | None]:
    result, mean, deviation = _normalized(s, s.x, _last_axes(s))
    statistics = (mean, s.op("Reciprocal", deviation))
    stashed = (
        s.cast(value, _working_type(s), wanted.dtype) if wanted and value else None
        for value, wanted in zip(statistics, s.results[1:], strict=False)
    )
    return [_affine(s, result, s.input(1), s.optional(2)), *stashed]


def _root_mean_square(s: Site) -> Value:
    result = _normalized(s, s.x, _last_axes(s), center=False)[0]
    return s.op("Mul", s.cast(result, s.x.dtype, s.input(1).dtype), s.input(1))


def _by_channel(s: Site, value: Value, rank: int) -> Value:
    """Reshape a vector so that it broadcasts along axis 1."""
    shape = [-1, *[1] * (rank - 2)]
    known = s.value(value) if isinstance(value, Tensor) and value in s.inputs else value
    if isinstance(known, np.ndarray):
        return known.reshape(shape)
    return s.op("Reshape", value, shape=shape) if rank > 2 else value


def _instance(s: Site) -> Value:
    rank = len(s.shape(s.x))
    result = _normalized(s, s.x, list(range(2, rank)))[0]
    return _affine(s, result, _by_channel(s, s.input(1), rank), _by_channel(s, s.input(2), rank))


def _group(s: Site) -> Value:
    shape, groups = s.shape(s.x), s.attributes["num_groups"]
    result = _normalized(s, s.op("Reshape", s.x, shape=[0, groups, -1]), [2])[0]
    # Before opset 21, the scale and the bias are by group.
    if s.opset < 21:
        return reshaped_like(s, _affine(s, result, *(_by_channel(s, s.input(at), 3) for at in (1, 2))), s.x)
    return _affine(s, reshaped_like(s, result, s.x), *(_by_channel(s, s.input(at), len(shape)) for at in (1, 2)))


def _batch(s: Site) -> Value:
    s.require(not s.attributes.get("training_mode") and len(s.results) == 1, "it is in training mode")
    s.require(s.attributes.get("spatial", 1), "its statistics are not by channel")
    rank, epsilon = len(s.shape(s.x)), s.attributes["epsilon"]
    known = [value.astype(np.float64) for at in range(1, 5) if (value := s.value(s.input(at))) is not None]
    if len(known) == 4:
        dtype = np.asarray(s.value(s.input(1))).dtype if s.input(1).dtype == s.x.dtype else np.dtype(s.x.dtype)
        with np.errstate(all="ignore"):
            factor = known[0] / np.sqrt(known[3] + epsilon)
            terms = [each.astype(dtype) for each in (factor, known[1] - known[2] * factor)]
        return _affine(s, s.x, *(_by_channel(s, term, rank) for term in terms))
    scale, bias, mean, variance = (s.cast(s.input(at), s.input(at).dtype, s.x.dtype) for at in range(1, 5))
    ratio = s.op("Div", scale, s.op("Sqrt", s.op("Add", variance, epsilon)))
    centered = s.op("Sub", s.x, _by_channel(s, mean, rank))
    return _affine(s, centered, _by_channel(s, ratio, rank), _by_channel(s, bias, rank))


_CORE = "ReduceMean Mul Add Sqrt Div"
RULES = (
    built_in("layernorm-by-means", "LayerNormalization", f"{_CORE} Sub", _layer),
    built_in("rmsnorm-by-means", "RMSNormalization", _CORE, _root_mean_square),
    built_in("rmsnorm-by-means", "SimplifiedLayerNormalization", _CORE, _root_mean_square),
    built_in("instancenorm-by-means", "InstanceNormalization", f"{_CORE} Sub", _instance),
    built_in("groupnorm-by-means", "GroupNormalization", f"{_CORE} Sub Reshape", _group),
    built_in("batchnorm-by-mul", "BatchNormalization", "Mul Add", _batch),
)
